"""The main job through the command line. With `-m gpu`, the same tests run on a real GPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from teco.records.run.journal import read_journal
from teco.records.run.state import RunState
from tests import scripted_server as scripted
from tests.command_line import command, gpu_flag, teco, teco_json
from tests.rewrites import ROW_TILE_SOFTMAX, SPLIT_SOFTMAX, kernel_path, rewrite
from tests.small_kernel import kernel_file

# Runs the emitted module on each side of a boundary, with Triton's own interpreter or on the GPU.
BOTH_SIDES = """
import json, os, sys, torch
import softmax_optimized as module

device = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
route = lambda shape: module._choose_softmax(torch.empty(shape, device=device)).__name__
chosen = set()
for line in ([(3, n) for n in range(1, 20_000)], [(n, 5) for n in range(1, 20_000)]):
    for sides in (pair for pair in zip(line, line[1:]) if route(pair[0]) != route(pair[1])):
        for shape in sides:
            x = torch.randn(shape, device=device)
            torch.testing.assert_close(module.softmax(x), torch.softmax(x, 1), rtol=1e-5, atol=0)
            chosen.add(route(shape))
assert "teco" not in sys.modules
print(json.dumps(sorted(chosen)))
"""


def two_regime_script(request):
    if request.task == "propose":
        return scripted.proposes(
            scripted.strategy("unstable", "cheaper_math"),
            scripted.strategy("split", "split_reduction", expects=[0]),
            scripted.strategy("tile", "rows_per_program", expects=[1]),
        )
    if request.strategy == "unstable":
        wrong = rewrite("softmax", "", ("peak = tl.max(peaks, axis=0)", "peak = 0.0")).source
        return scripted.writes(wrong) if request.attempt == 1 else scripted.gives_up()
    if request.strategy == "tile":
        return scripted.writes(rewrite("softmax", "", then=ROW_TILE_SOFTMAX).source.replace("honest = softmax", ""))
    if request.attempt == 1:
        misspelt = SPLIT_SOFTMAX.replace("peak = tl.max(x,", "peak = tl.maximum_of(x,")
        return scripted.writes(rewrite("softmax", "", then=misspelt).source.replace("honest = softmax", ""))
    assert "maximum_of" in request.text.partition("# Check of your version")[2]
    return scripted.edits(("tl.maximum_of(x,", "tl.max(x,"))


@pytest.mark.slow
def test_a_models_rewrites_become_one_module_with_two_regimes(tmp_path, any_gpu):
    text = kernel_path("softmax").read_text().replace(" dict(rows=4096, cols=4096),", "").replace("50_000", "200_000")
    file = tmp_path / "softmax.py"
    file.write_text(text)
    with scripted.ScriptedServer(two_regime_script) as server:
        model = ("--model", server.model, "--base-url", server.url, "--price", "1,4", "--revisions", 0)
        options = ("--iterations", 1, "--trials", 0, "--knowledge", "store", "--out", "out", *gpu_flag(any_gpu))
        result = teco_json("optimize", file, *model, *options, cwd=tmp_path)

    assert result["timing"] == ("estimated" if any_gpu else "measured")
    assert [case["strategy"] for case in result["cases"]] == ["split", "tile"]
    assert all(case["ms"] < case["baseline_ms"] for case in result["cases"])
    assert result["usage"]["dollars"] > 0
    assert file.read_text() == text
    nodes = {node.step.strategy.name: node for node in RunState(read_journal(Path(result["journal"]))).nodes.values()}
    assert nodes["unstable"].fault.kind == "input_range"
    assert [(each.fault.kind, each.repaired) for each in nodes["split"].written.setbacks] == [("compile_error", True)]

    environment = os.environ | ({"TRITON_INTERPRET": "1"} if any_gpu else {})
    sides = subprocess.run(
        [sys.executable, "-c", BOTH_SIDES],
        cwd=tmp_path / "out",
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert sides.returncode == 0, sides.stderr
    assert {"_softmax_split", "_softmax_tile"} <= set(json.loads(sides.stdout))

    found = teco_json("query", result["gpu"], "--tags", "softmax", "--knowledge", "store", cwd=tmp_path)["results"]
    assert any("split_reduction" in each["path"] for each in found)
    assert all((tmp_path / "store" / each["path"]).is_file() for each in found)


def test_with_no_model_a_run_tunes_patches_and_teaches_the_next(tmp_path, any_gpu):
    folder = tmp_path / "my kernels é"
    folder.mkdir()
    file = kernel_file(folder, ("1 << 20", "1 << 24"))
    saved = b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n")
    file.write_bytes(saved)
    options = ("--knowledge", "store", "--beam", 1, *gpu_flag(any_gpu))
    first = teco("optimize", file.name, "--trials", 3, "--iterations", 1, "--verbose", *options, cwd=folder)
    assert first.returncode == 0, first.stderr
    assert "n1 tries" in first.stderr
    assert ("estimated" if any_gpu else "measured") in first.stdout
    assert "\x1b" not in first.stdout + first.stderr
    assert file.read_bytes() == saved

    second = teco_json("optimize", file.name, "--iterations", 0, *options, cwd=folder)
    assert (second["speedup"] > 1.5, second["trials"]) == (True, 0)
    assert Path(second["module"]).parent == folder / "teco-out" / second["run_id"]
    environment = os.environ | ({"TRITON_INTERPRET": "1"} if any_gpu else {})
    own_test = subprocess.run(
        [sys.executable, "-m", "pytest", second["test"]], cwd=folder, env=environment, capture_output=True, check=False
    )
    assert own_test.returncode == 0, own_test.stdout
    shutil.copy(file, folder / "before.py")
    subprocess.run(["git", "apply", second["patch"]], cwd=folder, check=True)
    assert teco_json("check", "before.py", file.name, *gpu_flag(any_gpu), cwd=folder)["verdict"] == "pass"


def test_check_and_profile_keep_their_contract(tmp_path, any_gpu):
    file = kernel_file(tmp_path, ("[dict(size=1 << 20)]", "[dict(size=1 << 24), dict(size=64)]"), then="print('noise')")
    wrong = kernel_file(tmp_path, ("x * 3", "x * 4"), name="wrong.py")
    verdict = teco_json("check", file, wrong, *gpu_flag(any_gpu), cwd=tmp_path, exit_code=1)
    assert verdict["verdict"] == "fail"
    assert verdict["reasons"][0].startswith("wrong_values: result")
    profile = teco_json("profile", file, *gpu_flag(any_gpu), cwd=tmp_path)
    assert [case["case"] for case in profile["cases"]] == ["size=16777216", "size=64"]
    assert profile["cases"][0]["ms"] > profile["cases"][1]["ms"] > 0
    assert (profile["timing"], bool(profile["estimate_error"])) == (
        ("estimated", True) if any_gpu else ("measured", False)
    )
    assert all(finding["name"] and finding["evidence"] for finding in profile["findings"])


@pytest.mark.parametrize("ending", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_stopped_run_loses_nothing(ending, tmp_path, virtual_gpu):
    """Ctrl-C emits the best so far. After a kill, --resume pays only for the call that was in flight."""
    file = kernel_file(tmp_path)  # too small to reach the roofline, which would end the search
    stopped = []

    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("wider"))
        if request.task == "write":
            return scripted.edits(("BLOCK = 32", "BLOCK = 1024"))
        if not stopped:
            stopped.append(request)
            os.killpg(process.pid, ending)
            return scripted.stalls()
        return scripted.decides(*map(scripted.prune, request.branches))

    with scripted.ScriptedServer(script) as server:
        options = ("--model", server.model, "--base-url", server.url, "--trials", 0, "--gpu", virtual_gpu)
        options += ("--beam", 1, "--iterations", 2, "--revisions", 0)
        arguments = command("optimize", file, *options, "--knowledge", "store", "--json")
        # A shell's background job ignores SIGINT, and would pass that on. A handler is not passed on.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0)
        signal.signal(signal.SIGINT, inherited)
        output = process.communicate()[0]
        if ending == signal.SIGKILL:
            [journal] = tmp_path.glob("teco-out/*/*.jsonl")
            journal.write_bytes(journal.read_bytes() + b'{"type": "Tri')
            result = teco_json("optimize", "--resume", "latest", "--knowledge", "store", cwd=tmp_path)
        else:
            result = json.loads(output)

    assert result["cases"][0]["strategy"] == "wider"
    assert result["interrupted"] == (ending == signal.SIGINT)
    tasks = [request.task for request in server.requests]
    assert (tasks.count("write"), tasks.count("review")) == (1, 1 if ending == signal.SIGINT else 2)
    assert "propose" not in tasks[tasks.index("write") :]
