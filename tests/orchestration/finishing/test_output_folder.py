"""The output folder may be the user's own."""

import dataclasses
import errno
from pathlib import Path

import pytest

from teco.dispatch.plan import DispatchPlan, Finalist
from teco.dispatch.regimes import plan_dispatch
from teco.orchestration.finishing import output_folder
from teco.orchestration.finishing.file_change import FileChange
from teco.records.domain import Domain
from teco.records.errors import TecoError
from teco.records.timing import Duration
from teco.records.workload import GatheredDefinition

NAMES = ["softmax_optimized.py", "test_softmax_optimized.py", "softmax_optimized.patch", "softmax_working_copy.py"]


@pytest.fixture
def write(evaluator_for, virtual_gpu, tmp_path):
    """Writes the files of a run with a working copy, in which another block size won. Gives them with the notes."""
    evaluator = evaluator_for("softmax", virtual_gpu)
    borrowed = (GatheredDefinition("helper", "library", "helper", "library.py"),)
    workload = dataclasses.replace(evaluator.workload, borrowed=borrowed)
    baseline, calls = [each.time for each in evaluator.baseline], tuple(item.call for item in workload.cases)

    def written(block=512, name="fast"):
        source, notes = workload.source.replace("1024", str(block)), []
        times = tuple(Duration(time.ms / 2, time.timing) for time in baseline)
        finalist = Finalist(name, source, Domain(), times, calls, name)
        plan = plan_dispatch(workload, baseline, [finalist], margin=1.25) if block else DispatchPlan()
        return FileChange(evaluator, [(workload, plan)]).write(tmp_path, "optimized", notes.append), notes

    return written


@pytest.mark.parametrize(("name", "edited"), [(name, name == NAMES[0]) for name in NAMES])
def test_a_file_that_teco_did_not_write_stays(write, tmp_path, name, edited):
    if edited:
        write()
    (tmp_path / name).write_text("mine")
    files, notes = write(block=256)
    assert (tmp_path / name).read_text() == "mine"
    assert [Path(path).name for path in (files.module, files.test, files.patch)] == [
        each.replace("softmax", "softmax_2") for each in NAMES[:3]
    ]
    assert "'softmax_2_optimized.py'" in Path(files.test).read_text()
    assert name in notes[0] and "softmax_2_optimized.py" in notes[0] and "softmax_2_working_copy.py" in notes[1]


def test_a_link_is_not_written_through(write, tmp_path):
    (tmp_path / NAMES[0]).symlink_to(tmp_path / "elsewhere.py")
    assert write()[0].module == str(tmp_path / "softmax_2_optimized.py")
    assert not (tmp_path / "elsewhere.py").exists()


def test_tecos_own_files_are_replaced_and_only_its_own_patch_is_removed(write, tmp_path):
    first, _ = write()
    second, notes = write(block=None)
    assert (second.module, second.patch, Path(first.patch).exists(), len(notes)) == (first.module, None, False, 1)
    Path(first.patch).write_text("mine")
    write(block=None)
    assert Path(first.patch).read_text() == "mine"


def test_a_full_disk_names_the_path_and_what_was_saved(write, tmp_path, monkeypatch):
    whole = output_folder.write_atomically

    def filling(path, data, **options):
        if path.name == NAMES[1]:
            raise OSError(errno.ENOSPC, "No space left on device")
        whole(path, data, **options)

    with monkeypatch.context() as patched, pytest.raises(TecoError) as error:
        patched.setattr(output_folder, "write_atomically", filling)
        write()
    saved = f"Saved before that: {tmp_path / NAMES[0]}, {tmp_path / NAMES[2]}."
    assert f"cannot write {tmp_path / NAMES[1]}: no space left on device. {saved}" in str(error.value)
    assert write()[0].module == str(tmp_path / NAMES[0])


def test_a_models_control_and_bidirectional_characters_reach_no_file(write):
    files, _ = write(name="fast\x1b[2J\x00\x7f\x9b\r\x0c\u202e\u2066\u200f\u061c\u2028\ufeff\ud800 one")
    for path in (files.module, files.test, files.patch):
        text = Path(path).read_bytes().decode()
        assert "fast" in text and text.replace("\n", "").isprintable()
