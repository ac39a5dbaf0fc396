"""`FILE -- COMMAND...`: the user's own test or benchmark is the workload."""

import dataclasses
import sys
from pathlib import Path

import pytest
import typer.main

from teco.cli.app import app
from teco.commands.check_and_profile import check, profile
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.entry_points import with_every_entry
from teco.orchestration.optimize import Services, optimize, resume
from teco.records.errors import InputError, TecoError
from teco.records.run.journal import RunSettings
from tests.small_kernel import KERNEL
from tests.workload.recorded.programs import write

pytestmark = pytest.mark.usefixtures("unwidened")

MORE = """

def scale_twice(x):
    return scale(scale(x))


def describe(x):
    return x.shape
"""
TESTS = """
    import pathlib, pytest, torch
    from ops.kernel import describe, scale, scale_twice

    @pytest.fixture
    def device():
        pathlib.Path("ran").open("a").write("x")
        torch.set_default_device("cuda")
        return "cuda"

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    @pytest.mark.parametrize("size", [100, 1 << 24])
    def test_scale(size, device):
        x = torch.randn(size, generator=torch.Generator(device).manual_seed(0))
        assert x.is_cuda and describe(x) == (size,)
        torch.testing.assert_close(scale(x), 3 * x)

    def test_twice(device):
        on_host = torch.ones(3, device="cpu").pin_memory()
        moved = on_host.to(device).mul_(2)
        assert scale_twice(moved).cpu().tolist() == [18] * 3 and on_host.tolist() == [1] * 3
"""
BENCH = """
    import importlib.util, torch
    from triton.testing import do_bench

    spec = importlib.util.spec_from_file_location("loaded_by_path", "ops/kernel.py")
    kernel = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel)
    stream: torch.cuda.Stream | None = torch.cuda.current_stream()
    assert isinstance(stream, torch.cuda.Stream)
    with torch.random.fork_rng():
        kernel.scale(torch.randn(10, device="cuda"))
    for power in (20, 28):
        x = torch.randn(2**power, device="cuda")
        open("times", "a").write(f"{round(do_bench(lambda: kernel.scale(x)))} ")
    raise SystemExit("the plot failed")
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (folder := tmp_path / "my prójet").mkdir()
    write(folder, {"ops/__init__.py": "", "ops/kernel.py": KERNEL + MORE, "test_ops.py": TESTS, "bench.py": BENCH})
    monkeypatch.chdir(folder)


@pytest.mark.slow
def test_pytest_gives_every_entry_point_its_workload_and_runs_once(pool, any_gpu, tmp_path):
    command = (sys.executable, "-m", "pytest", "-q", "--rootdir", ".", "test_ops.py")
    around = with_every_entry(Services(KnowledgeStore(tmp_path / "store"), pool=pool))
    settings = RunSettings(gpu=any_gpu, iterations=1, beam=1, trials=1, command=command)
    result = optimize(Path("ops/kernel.py"), settings, around)
    cases = ["scale: x 100 float32", "scale: x 16777216 float32", "scale_twice: x 3 float32"]
    assert [case.case for case in result.cases] == cases and result.speedup > 1
    assert not any("failed" in note for note in result.notes)
    again = resume(result.run_id, lambda settings: settings, around)
    assert [case.case for case in again.cases] == cases and Path("ran").read_text() == "xxx"


def test_a_benchmark_is_recorded_without_being_timed_and_its_spec_can_be_edited(pool, any_gpu):
    setup = EvaluatorSetup(Path("ops/kernel.py"), gpu=any_gpu, command=(sys.executable, "bench.py"))
    result = profile(setup, pool=pool)
    assert [case.case for case in result.cases] == ["x 1048576 float32", "x 268435456 float32"]
    assert Path("times").read_text() == "1 1 " and any("the plot failed" in note for note in result.notes)
    spec = Path(result.notes[0].rpartition(": ")[2])
    spec.write_text(spec.read_text().replace("268435456", "4096"))
    with open_evaluator(dataclasses.replace(setup, spec=spec, command=()), pool=pool) as evaluator:
        assert [item.case.label for item in evaluator.workload.cases] == ["x 1048576 float32", "x 4096 float32"]
        assert [case.label for case in evaluator.workload.checks] == ["x 10 float32"]


def test_a_program_that_makes_no_new_call_is_ended(pool, virtual_gpu, monkeypatch):
    monkeypatch.setattr("teco.workload.recorded.recording.QUIET_SECONDS", 0.5)
    code = "import torch, ops.kernel\nwhile True: ops.kernel.scale(torch.randn(64).cuda())"
    result = profile(
        EvaluatorSetup(Path("ops/kernel.py"), gpu=virtual_gpu, command=(sys.executable, "-c", code)), pool=pool
    )
    assert len(result.cases) == 1 and any("no new kind of call" in note for note in result.notes)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('1 skipped')", "never loaded .*kernel.py. The command ended with status 0, after printing: 1 skipped"),
        ("import not_installed", "never loaded .*status 1.*No module named 'not_installed'"),
        ("import runpy; runpy.run_path('elsewhere/ops/kernel.py')", "loads .*elsewhere.*which differs"),
        ("import torch, ops.kernel as k; k.scale(torch.ones(4))", "scale raised ValueError.*cpu tensor"),
    ],
    ids=["idle", "broken", "another copy", "raising"],
)
def test_a_command_that_gives_no_call_is_explained(code, message, pool, virtual_gpu):
    write(Path.cwd(), {"elsewhere/ops/kernel.py": "older = True"})
    with pytest.raises(TecoError, match=message):
        check(EvaluatorSetup(Path("ops/kernel.py"), gpu=virtual_gpu, command=(sys.executable, "-c", code)), pool=pool)


@pytest.mark.parametrize(
    ("command", "message"),
    [((sys.executable, "-I", "-c", "pass"), "does not reach `python -I`"), (("pytest test_ops.py",), "without quotes")],
)
def test_a_command_that_the_recorder_cannot_enter_is_explained(command, message, pool):
    with pytest.raises(TecoError, match=message):
        check(EvaluatorSetup(Path("ops/kernel.py"), command=command), pool=pool)


@pytest.mark.parametrize(
    ("words", "candidate", "command"),
    [
        ("a.py -- pytest --json -k x -- y", None, ["pytest", "--json", "-k", "x", "--", "y"]),
        ("--gpu h100 a.py b.py -- python b.py", "b.py", ["python", "b.py"]),
        ("--gpu h100 -- a.py b.py", "b.py", []),
    ],
)
def test_the_words_after_two_dashes_are_the_command(words, candidate, command):
    given = typer.main.get_command(app).commands["check"].make_context("check", words.split()).params
    assert (given["file"], given["candidate"]) == (Path("a.py"), candidate and Path(candidate))
    assert list(given["command"] or ()) == command
    assert not given["as_json"]


@pytest.mark.parametrize("words", ["a.py --", "a.py --spec s.py -- pytest"])
def test_a_missing_command_and_one_beside_a_spec_are_refused(words):
    with pytest.raises(InputError, match="either with --spec, or as a command"):
        typer.main.get_command(app).commands["optimize"].make_context("optimize", words.split())
