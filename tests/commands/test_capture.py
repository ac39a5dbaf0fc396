import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from teco.commands.capture import CaptureSettings, capture
from tests.command_line import command, gpu_flag, teco_json
from tests.rewrites import kernel_path
from tests.workload.recorded.programs import write

ROTATE = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(table, index, cos, out, width, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        x = tl.load(table + tl.load(index + row) * width + at, mask=at < width)
        tl.store(out + row * width + at, x * tl.load(cos + at // 2, mask=at < width), mask=at < width)

    def rotate(table, index, cos):
        width = table.shape[1]
        out = table.new_empty(len(index), width)
        kernel[(len(index),)](table, index, cos, out, width, BLOCK=triton.next_power_of_2(width))
        return out
"""
TRAIN = """
    import time, torch
    from ops import rotate
    for _ in range(3):
        rotate(torch.randn({rows}, {width}), torch.arange(30) // 2 * {rows} // 16, torch.randn({width} // 2))
    print("ready", flush=True)
    time.sleep({seconds})
"""
TRAIN_FOR_EVER = """
    import itertools, torch
    from norm import rms_norm
    weight = torch.ones(256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for rows in itertools.cycle((64, 64, 512)):
        x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        rms_norm(x, weight).sum().backward()
"""


@pytest.mark.slow
def test_a_training_job_of_two_ranks_is_recorded_and_then_stopped(tmp_path, any_gpu):
    write(tmp_path, {"norm.py": kernel_path("rms_norm").read_text().partition("\ntarget =")[0], "t.py": TRAIN_FOR_EVER})
    job = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "t.py")
    with subprocess.Popen(
        command("capture", "norm:rms_norm", "--max-calls", 30, "--json", *gpu_flag(any_gpu), "--", *job),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    ) as process:
        result = json.load(process.stdout)
    assert (process.returncode, result["verdict"], len(result["cases"])) == (0, "pass", 2)
    profile = teco_json("profile", *shlex.split(result["next_command"])[2:], cwd=tmp_path)
    assert profile["timing"] == ("estimated" if any_gpu else "measured")
    assert all(len(case["launches"]) > 1 for case in profile["cases"])  # the backward pass too


@pytest.mark.slow
def test_ctrl_c_keeps_the_calls_and_no_file_is_replaced(tmp_path, virtual_gpu):
    mine = "# my own\n"
    write(tmp_path, {"ops.py": ROTATE, "ops_spec.py": mine, "train.py": TRAIN.format(rows=50, width=8, seconds=600)})
    with subprocess.Popen(
        command("capture", "ops:rotate", "--json", "--gpu", virtual_gpu, "--", sys.executable, "train.py"),
        cwd=tmp_path,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        assert "ready\n" in iter(process.stderr.readline, "")
        os.killpg(process.pid, signal.SIGINT)
        result = json.loads(process.communicate()[0])
    assert (process.returncode, result["verdict"], result["cases"][0]["calls"]) == (0, "pass", 3)
    assert result["next_command"] == f"teco optimize ops.py --spec ops_spec_2.py --gpu {virtual_gpu}"
    assert (tmp_path / "ops_spec.py").read_text() == mine and (tmp_path / "ops_spec_2.npz").is_file()


@pytest.mark.slow
def test_sizes_are_tied_where_the_original_fails_on_free_ones(tmp_path, monkeypatch, pool, virtual_gpu):
    source = ROTATE.replace("width = table.shape[1]", "width = 2 * len(cos)")
    write(tmp_path, {"ops.py": source, "train.py": TRAIN.format(rows=3001, width=1024, seconds=0)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = capture("ops:rotate", [sys.executable, "train.py"], CaptureSettings(gpu=virtual_gpu), pool=pool)
    assert result.verdict == "pass"
    assert "torch.randn(table_dim0, 2 * cos_len" in (tmp_path / "ops_spec.py").read_text()
