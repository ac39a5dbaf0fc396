"""Kernels as people keep them: in packages, over several files, with several entry points."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from teco.evaluation.project_tests import run_own_tests
from teco.orchestration.entry_points import with_every_entry
from teco.orchestration.finishing.file_change import apply_result
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import InputError
from tests.rewrites import ROOT
from tests.small_kernel import SECOND_ENTRY, kernel_file
from tests.small_package import repository

pytestmark = pytest.mark.usefixtures("unwidened")

INTERPRETED = {"TRITON_INTERPRET": "1"}
USE = "import torch, toolbox; x = torch.randn(2000); assert torch.equal(toolbox.scale(x), 3 * x)"


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.py")}


@pytest.mark.slow
def test_a_call_through_three_files_gives_a_patch_to_one(tmp_path, around, small):
    project = tmp_path / "my project"
    file = repository(project, spec="tests = 'python -c \"import toolbox\"'\nedit = ['launch']\n")
    before = contents(project)

    result = optimize(file, dataclasses.replace(small, spec=str(project / "spec.py")), around)

    assert result.speedup > 1.25 and contents(project) == before
    assert not any("spec's tests" in text for text in result.not_checked)
    run("git", "apply", result.patch, cwd=result.patch_root)
    assert [path for path, data in contents(project).items() if data != before[path]] == [file]
    assert "def _launch_" in file.read_text() and "def times_kernel" not in file.read_text()  # it is imported
    run(sys.executable, "-c", USE, cwd=project / "src", **INTERPRETED)
    routes = ("-m", "pytest", "-q", "-k", "routed", "-p", "no:cacheprovider", result.test)
    assert " passed" in run(sys.executable, *routes, cwd=tmp_path, **INTERPRETED)


def test_a_copy_that_behaves_differently_is_not_searched(tmp_path, around, small):
    # The package changes the constant from outside, which reading the file cannot show.
    file = repository(tmp_path, times=("return x * 3", "return x * FACTOR"))
    with (tmp_path / "src/toolbox/kernels/times.py").open("a") as times:
        times.write("FACTOR = tl.constexpr(2)\n")
    with (tmp_path / "src/toolbox/kernels/__init__.py").open("a") as package:
        package.write("from . import times\ntimes.FACTOR = times.tl.constexpr(3)\n")

    result = optimize(file, dataclasses.replace(small, spec=str(tmp_path / "spec.py")), around)

    assert result.speedup == 1 and result.patch is None
    assert any("a copy of it behaves differently" in note for note in result.notes)
    assert any("out of the search's reach: times_kernel" in note for note in result.notes)


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        ("python -c 'import toolbox; assert toolbox.scale(1)'", "fail", "AssertionError"),
        ("python -c 'import toolbox'", "pass", ""),
        ("true", "unchecked", "never load"),
        ("false", "unchecked", "with the original too"),
    ],
)
def test_the_projects_tests_meet_the_change_and_not_an_installed_copy(
    tmp_path, pool, monkeypatch, command, status, reason
):
    file = repository(tmp_path)
    file.write_text("def scale(x):\n    return x\n")
    os.mkfifo(tmp_path / "pipe")  # which cannot be copied
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    found = run_own_tests(
        command, file, '"""Changed."""\nfrom __future__ import annotations\nscale = (0).__mul__', pool
    )
    assert found[0] == status and reason in found[1]


@pytest.mark.slow
def test_several_entry_points_share_a_module_and_a_patch_that_can_be_applied(tmp_path, around, small, monkeypatch):
    monkeypatch.setattr("teco.orchestration.finishing.result.serves_gaps", lambda *_: ("a gap",))
    file = kernel_file(tmp_path, spec=SECOND_ENTRY)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    file.chmod(0o755)
    original = file.read_bytes()

    result = optimize(file, small, with_every_entry(around))

    assert [case.case for case in result.cases] == ["scale: size=1048576", "scale_twice: size=1048576"]
    assert all(case.ms < case.baseline_ms for case in result.cases) and len(result.entry_runs) == 2
    assert result.not_served[0] == "scale: a gap" and "scale_twice: a gap" in result.not_served
    module = Path(result.module).read_text()
    assert "def _scale_config(" in module and "def _choose_scale_twice(" in module
    emitted_tests = Path(result.test).with_name("test_kernel_all_optimized_2.py")
    assert " passed" in run(
        sys.executable, "-m", "pytest", "-q", "-k", "check and 77", emitted_tests, cwd=tmp_path, **INTERPRETED
    )
    again = resume(result.run_id, lambda settings: settings, with_every_entry(around))
    assert again.entry_runs == result.entry_runs and again.speedup == pytest.approx(result.speedup)
    last = resume("latest", lambda settings: settings, with_every_entry(around))
    assert any(f"--resume {result.run_id}" in note for note in last.notes)

    assert apply_result(result).applied and file.stat().st_mode & 0o777 == 0o755
    assert b"_choose_scale_twice" in file.read_bytes() and b"\n" not in file.read_bytes().replace(b"\r\n", b"")
    with pytest.raises(InputError, match="has changed at line"):
        apply_result(result)
    run("git", "apply", "-R", result.patch, cwd=result.patch_root)
    assert file.read_bytes() == original


def test_entry_points_without_a_gain_each_give_their_reason(tmp_path, around, small):
    file, settings = kernel_file(tmp_path, spec=SECOND_ENTRY), dataclasses.replace(small, iterations=0)
    reason = optimize(file, settings, with_every_entry(around)).reason
    assert reason.startswith("scale: This run has 0 iterations") and " scale_twice: This run has 0" in reason


def test_an_unknown_entry_point_is_refused_with_the_known_ones(tmp_path, around, small):
    with pytest.raises(InputError, match="names only scale, scale_twice"):
        optimize(kernel_file(tmp_path, spec=SECOND_ENTRY), dataclasses.replace(small, targets=("other",)), around)


def test_an_unknown_module_is_refused(around, small):
    with pytest.raises(InputError, match="no such module is installed"):
        optimize(Path("liger_kernel.ops.no_such_kernel"), small, around)


@pytest.mark.slow
def test_ligers_cross_entropy_is_optimised_with_its_backward_pass(around, small):
    spec = ROOT / "examples" / "specs" / "liger_cross_entropy.py"
    result = optimize(Path("liger_kernel.ops.cross_entropy"), dataclasses.replace(small, spec=str(spec)), around)
    assert len(spec.read_text().splitlines()) <= 10
    assert result.trials > 1 and any("liger_kernel.ops.utils was searched" in note for note in result.notes)
    assert "class LigerCrossEntropyFunction" in Path(result.module).read_text()
