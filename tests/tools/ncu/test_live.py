"""Live profiling: with a stand-in for ncu, with the real one and no GPU, and on a GPU."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest

from teco.evaluation.machine import open_harness
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.tools.diagnosis import diagnose
from teco.tools.ncu import Ncu, live, read_report
from teco.tools.ncu.counters import Metric
from teco.workload.discovery import read_kernel_file
from tests.tools.ncu.installation import real_ncu
from tests.tools.ncu.pages import PLAIN, raw_page

SOFTMAX = Path(__file__).parents[3] / "examples" / "softmax.py"
PAGE = raw_page(("softmax_kernel", PLAIN))
STAND_IN = """#!{python}
import json, pathlib, sys, time
words = sys.argv[1:]
if "--import" in words:
    sys.exit(print(pathlib.Path(words[1]).read_text()))
with open({calls!r}, "a") as calls:
    print(json.dumps(words), file=calls)
pathlib.Path(words[-1], "replies.jsonl").touch()
report = pathlib.Path(words[words.index("--export") + 1])
{action}
"""
SUCCEED = f"report.write_text({PAGE!r})"


@pytest.fixture(scope="module")
def harness(pool):
    return open_harness(read_kernel_file(SOFTMAX, None), None, pool)[0]


class Rig:
    def __init__(self, harness, folder, real=True):
        self.notes, self.folder, self.case = [], folder / "my reports", harness.found.discovery.cases[0]
        self._calls = folder / "calls"
        self._calls.touch()
        harness = dataclasses.replace(harness, device=dataclasses.replace(harness.device, real=real))
        self.ncu = Ncu(harness, "forward", self.folder, self.notes.append)

    def profile(self, name="original-0", **options):
        return self.ncu.profile(None, self.case, name, **options)

    def calls(self):
        return [json.loads(line) for line in self._calls.read_text().splitlines()]


@pytest.fixture
def rig(harness, tmp_path, monkeypatch):
    def start(action, real=True):
        path = tmp_path / "ncu"
        path.write_text(STAND_IN.format(python=sys.executable, calls=str(tmp_path / "calls"), action=action))
        path.chmod(0o755)
        monkeypatch.setenv("TECO_NCU", str(path))
        return Rig(harness, tmp_path, real)

    return start


def test_the_virtual_gpu_is_never_profiled(rig):
    run = rig(SUCCEED, real=False)
    assert run.profile() is None
    assert run.calls() == run.notes == [] and not run.folder.exists()


def test_reports_are_kept_under_their_names_and_read(rig):
    run = rig(SUCCEED)
    assert run.profile().kernels[0].name == "softmax_kernel"
    assert run.profile("../2.1", light=True).gpu == "NVIDIA A100-SXM4-80GB"
    assert sorted(path.name for path in run.folder.iterdir()) == [".._2.1.ncu-rep", "original-0.ncu-rep"]
    full, light = run.calls()
    assert full[:2] == ["--set", "full"] and "--set" not in light and "SpeedOfLight" in light
    assert run.notes == []


def test_counters_survive_a_folder_that_cannot_be_written(rig):
    run = rig(SUCCEED)
    run.folder.touch()
    assert run.profile() is not None and run.profile() is not None
    [note] = run.notes
    assert "cannot be kept" in note


@pytest.mark.parametrize(
    ("action", "words", "tries"),
    [
        ("sys.exit('==ERROR== ERR_NVGPUCTRPERM - no permission')", "NVreg_RestrictProfilingToAdminUsers=0", 1),
        ("print('==ERROR== Profiling failed because a driver resource was unavailable.'); sys.exit(9)", "dcgmi", 1),
        ("sys.exit('==ERROR== Profiling is not supported on device 0.')", "not supported on device 0", 1),
        ("sys.exit('==ERROR== LaunchFailed\\x1b[2J')", "LaunchFailed[2J. It replays", 3),
        ("print('==WARNING== No kernels were profiled.')", "No kernels were profiled", 3),
        ("report.write_text('nonsense')", "cannot be diagnosed", 3),
    ],
)
def test_a_failure_is_explained_once_and_the_run_goes_on(rig, action, words, tries):
    run = rig(action)
    assert [run.profile() for _ in range(4)] == [None] * 4
    [note] = run.notes
    assert words in note and note.endswith("The diagnosis uses the compiled code instead.")
    assert len(run.calls()) == tries


def test_a_hanging_ncu_is_stopped(rig, monkeypatch):
    monkeypatch.setattr(live, "_FULL_SECONDS", 1)
    run = rig("time.sleep(60)")
    assert run.profile() is None
    assert "stopped after 1 s" in run.notes[0]


def test_one_bad_case_does_not_end_the_profiling_of_others(rig):
    run = rig(f"sys.exit('==ERROR== LaunchFailed') if '--set' in words else {SUCCEED}")
    assert [run.profile(light=light) is not None for light in (False, False, True) * 2] == [False, False, True] * 2


def test_a_missing_ncu_is_explained_once(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("TECO_NCU", str(tmp_path / "nowhere"))
    run = Rig(harness, tmp_path)
    assert run.profile() is None and run.profile() is None
    [note] = run.notes
    assert "TECO_NCU" in note


def test_the_real_ncu_gets_as_far_as_the_missing_driver(harness, tmp_path):
    real_ncu()
    if harness.device.real:
        pytest.skip("this machine has a driver")
    run = Rig(harness, tmp_path)
    assert run.profile() is None
    [note] = run.notes
    assert "does not work with this GPU or its driver" in note and "CUDA driver" in note


@pytest.mark.gpu
@pytest.mark.parametrize("light", [False, True])
def test_one_warmed_call_is_profiled_on_the_gpu(pool, tmp_path, light):
    real_ncu()
    notes = []
    with open_evaluator(EvaluatorSetup(SOFTMAX), pool=pool) as evaluator:
        ncu = Ncu(evaluator.harness, "forward", tmp_path, notes.append)
        counters = ncu.profile(None, evaluator.workload.cases[0].case, "original", light=light)
        if any("ERR_NVGPUCTRPERM" in note for note in notes):
            pytest.skip(notes[0])
        assert notes == []
        [kernel] = counters.kernels
        assert (kernel.name, kernel.values[Metric.PROGRAMS]) == ("softmax_kernel", 8)
        assert bool(counters.notes) == light
        assert read_report(tmp_path / "original.ncu-rep") == counters
        first = diagnose(evaluator.gpu, evaluator.baseline[:1], [counters])[0]
        assert first.name == "too_few_programs" and "(ncu)" in first.evidence
