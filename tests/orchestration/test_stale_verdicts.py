"""A verdict stands only while the files and versions that it rests on are the same."""

import dataclasses
import re
from pathlib import Path
from unittest import mock

import pytest

from teco.mcp.session import McpSession
from teco.orchestration.context import SilentObserver
from teco.orchestration.finishing.result import conclude
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import TecoError
from teco.records.jobs.protocol import Environment
from teco.records.run.basis import VerdictBasis, versions_of
from teco.records.run.journal import Finished, Resumed, Verified, read_journal
from teco.records.run.state import RunState
from teco.records.run.strategy import Strategy
from teco.records.verdict import Verdict
from teco.workload.local_files import needed_files
from tests import scripted_server as scripted
from tests.report.journals import events
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

INLINED = """
def scale(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 3, BLOCK=1024)
    return out
"""


@pytest.fixture
def file(tmp_path):
    """A kernel whose factor comes from another module, which it reads when it is called."""
    set_factor(tmp_path, 3)
    return kernel_file(
        tmp_path,
        ("size, BLOCK: tl", "size, factor, BLOCK: tl"),
        ("x * 3", "x * factor"),
        ("    BLOCK = 32\n", "    import factors\n\n    BLOCK = 32\n"),
        (", BLOCK=BLOCK", ", factors.FACTOR, BLOCK=BLOCK"),
    )


def set_factor(folder, factor):
    (folder / "factors.py").write_text(f"FACTOR = {factor}{' ' * factor}\n")  # Python's own cache goes by the size


def inlines(request):
    return scripted.proposes(scripted.strategy("inlined")) if request.task == "propose" else scripted.redefines(INLINED)


@pytest.mark.slow
def test_a_winner_is_not_applied_once_the_constant_that_it_inlined_has_changed(file, tmp_path, around, small):
    """First it changes during the run, and then between the run and `--resume --apply`."""

    class Editor(SilentObserver):
        def event(self, event, state):
            if isinstance(event, Finished) and event.result.patch:
                with_a_winner.append(Path(event.result.journal).read_bytes())
                set_factor(tmp_path, 4)

    text, with_a_winner = file.read_text(), []
    applying = dataclasses.replace(around, observer=Editor(), applies=True)
    with scripted.ScriptedServer(inlines) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url, trials=0)
        during = optimize(file, settings, applying)
    Path(during.journal).write_bytes(with_a_winner[0])
    after = resume(during.run_id, lambda old: old, applying)

    for result in (during, after):
        assert (result.speedup, result.applied, file.read_text()) == (1.0, False, text)
        assert any("(inlined) no longer passes the checks, and is rejected: wrong_values" in n for n in result.notes)
    assert around.store.find_run(after.run_id).winners == ()


def test_an_open_mcp_run_sees_an_edit(file, tmp_path, around, small):
    session, silent = McpSession(around.store, around.pool), SilentObserver()
    try:
        run_id = session.inspect(file, small, None, silent).run_id
        assert session.submit(run_id, Strategy("inlined", "other", "", 0.5), INLINED, None, 0, silent).wins
        set_factor(tmp_path, 4)
        result = session.emit(run_id, silent)
    finally:
        session.close()
    assert result.patch is None and any("no longer passes" in note for note in result.notes)


def test_a_gain_without_a_patch_fails_to_apply(tmp_path, around, small, monkeypatch):
    monkeypatch.setattr("teco.orchestration.run.conclude", lambda *run: dataclasses.replace(conclude(*run), speedup=2))
    settings, applying = dataclasses.replace(small, iterations=0), dataclasses.replace(around, applies=True)
    with pytest.raises(TecoError, match="nothing was applied, as no patch could be written"):
        optimize(kernel_file(tmp_path), settings, applying)


def test_verdicts_stand_only_on_the_same_basis():
    versions = versions_of(Environment("3.11", "2.9", "3.6"))
    basis = VerdictBasis(versions, {"kernel.py": "a"})
    started = dataclasses.replace(events()[0], basis=basis)

    def stands(now, **options):
        resumed = Resumed(started.settings, now, **options)
        return bool(RunState([started, Verified("key", Verdict("pass")), resumed]).verdicts)

    assert stands(basis) and not stands(basis, afresh=True)
    assert not stands(VerdictBasis(versions, {"kernel.py": "b"}))
    assert not any(stands(VerdictBasis(versions | {name: "0"}, basis.files)) for name in ("torch", "Triton", "TECO"))


def test_the_files_include_the_search_path_and_the_data_of_imported_modules(tmp_path):
    texts = {"kernel.py": "import shared", "lib/shared.py": "open('table.json')", "lib/table.json": "", "lib/x.py": ""}
    (tmp_path / "lib").mkdir()
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    found = needed_files([tmp_path / "kernel.py"], [tmp_path / "lib"])
    assert [path.name for path in found] == ["kernel.py", "shared.py", "table.json"]


def test_a_run_from_another_cost_model_is_estimated_again(tmp_path, around, small, monkeypatch):
    first = optimize(kernel_file(tmp_path), dataclasses.replace(small, trials=2), around)
    journal = Path(first.journal)
    then = RunState(read_journal(journal))
    journal.write_text(re.sub(r'"ms": ([\d.e-]+)', lambda ms: f'"ms": {float(ms[1]) / 2}', journal.read_text()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "teco.orchestration.beam_search.BeamSearch.estimate_again", mock.Mock(side_effect=KeyboardInterrupt)
        )
        resume(first.run_id, lambda settings: settings, around)
    again = resume(first.run_id, lambda settings: dataclasses.replace(settings, iterations=2), around)
    now = RunState(read_journal(journal))
    assert now.baseline == then.baseline and now.nodes["n1"].leaders == then.nodes["n1"].leaders
    assert then.nodes["n1"].trials and not now.nodes["n1"].trials
    assert again.speedup == pytest.approx(first.speedup, rel=0.05) == again.tuning_speedup
