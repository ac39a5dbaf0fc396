import os

import pytest

from teco.commands.doctor import examine_setup
from teco.evaluation.machine import read_environment
from tests import scripted_server as scripted
from tests.command_line import teco, teco_json


@pytest.fixture
def examined(pool, monkeypatch, tmp_path):
    monkeypatch.setattr("teco.commands.doctor.WorkerPool", lambda python: pool.lend())

    def examine(model=None, base_url=None):
        result = examine_setup(None, model, base_url, tmp_path / "store", lambda text: None)
        assert all(item.fix for item in result.checks if item.status != "ok")
        return result.ok, {item.name: item for item in result.checks}

    return examine


def test_a_working_setup_has_no_problem(examined):
    with scripted.ScriptedServer(lambda request: None) as server:
        ok, items = examined(server.model, server.url)
    assert ok and list(items) == [
        "torch and Triton",
        "GPU",
        "driver",
        "kernels",
        "ncu",
        "confinement",
        "endpoint",
        "store",
    ]
    assert items["kernels"].status == "ok" and "answers; its price is unknown" in items["endpoint"].detail


def test_each_problem_comes_with_its_fix(examined, pool, tmp_path, monkeypatch):
    if read_environment(pool).gpu:
        pytest.skip("torch sees a GPU")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '470.10, NVIDIA A100-SXM4-80GB'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "store" / "runs").mkdir(parents=True)
    (tmp_path / "store" / "runs" / "cut.json").write_text("{")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TECO_NCU", "/no/such/ncu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    ok, items = examined("gpt-5")

    assert not ok and "driver 470.10" in items["GPU"].fix and "OPENAI_API_KEY" in items["endpoint"].fix
    assert "TECO_NCU" in items["ncu"].fix and "cut.json" in items["store"].detail


def test_the_command_goes_on_after_a_problem(tmp_path):
    (tmp_path / "file").touch()
    flags = ("doctor", "--python", "no-such-python", "--knowledge", "file")
    result = teco_json(*flags, cwd=tmp_path, exit_code=1)
    assert [item["status"] for item in result["checks"]] == ["problem", "ok", "problem"]
    assert "Fix: " in teco(*flags, cwd=tmp_path).stdout


@pytest.mark.gpu
def test_a_real_card_is_found_and_times_a_kernel(examined):
    _, items = examined()
    assert items["GPU"].status == "ok" and "measured" in items["kernels"].detail
