"""`teco report` and `teco runs`."""

from dataclasses import replace

import pytest

from teco.commands.report import write_report
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.experience import run_record
from teco.records.errors import InputError
from teco.records.run.state import RunState
from tests.command_line import teco, teco_json
from tests.knowledge import samples
from tests.report.journals import events, save, save_bench

STORE = ("--knowledge", "store")


@pytest.fixture
def store(tmp_path):
    """A finished run, then a killed one, then an experiment."""
    store = KnowledgeStore(tmp_path / "store")
    for day, run in enumerate((events("measured", run_id="done"), events(run_id="killed")[:-1]), 1):
        record = run_record(RunState(run), save(tmp_path / f"résumé {run[0].run_id}", run))
        store.record_run(replace(record, time=f"2026-01-0{day}T00:00:00+00:00"))
    store.record_run(samples.run("trial", kind="experiment", time="2026-01-03T00:00:00+00:00"))
    return store


def test_runs_lists_the_newest_first_and_latest_names_the_last_optimisation(store, tmp_path):
    rows = [line.split() for line in teco("runs", *STORE, cwd=tmp_path).stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["trial", "1.50x"], ["killed", "unfinished"], ["done", "2.00x"]]
    assert (rows[0][2], rows[2][2]) == ("estimated", "measured")
    listed = teco_json("runs", "--limit", 2, *STORE, cwd=tmp_path)
    assert [(run["latest"], run["speedup"]) for run in listed["runs"]] == [(False, 1.5), (True, None)]
    assert listed["more"]
    written = teco_json("report", "latest", "--out", "new folder/Page.HTML", *STORE, cwd=tmp_path)
    assert (written["run_id"], written["format"], written["speedup"]) == ("killed", "html", None)
    assert written["path"] == str(tmp_path / "new folder" / "Page.HTML")
    assert "Unfinished" in (tmp_path / "new folder" / "Page.HTML").read_text()


def test_markdown_is_printed_or_saved_and_the_runs_out_setting_is_not_the_reports(store, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.teco]\nout = "results"\n')
    printed = teco("report", "done", "--markdown", *STORE, cwd=tmp_path).stdout
    assert printed.startswith("### softmax in `softmax.py`: 2.00x, measured")
    write_report("done", store, tmp_path / "pr.md")
    assert (tmp_path / "pr.md").read_text() == printed


def test_a_page_goes_beside_its_source_even_after_a_move(store, tmp_path):
    moved = save_bench(tmp_path / "bench").rename(tmp_path / "moved")
    assert write_report(str(moved), store).path == str(moved / "report.html")
    assert "split code" in (moved / "report.html").read_text()
    assert write_report(str(moved / "won"), store).path == str(moved / "won" / "report.html")


@pytest.mark.parametrize("name", ["README.md", "index.html"])
def test_out_replaces_a_report_and_nothing_else(store, tmp_path, name):
    out = tmp_path / name
    for run in ("killed", "done", str(save_bench(tmp_path / "bench")), "done"):
        write_report(run, store, out)
    assert "2.00x" in out.read_text()
    out.write_text("### My notes on TECO\n")
    with pytest.raises(InputError, match="is no report"):
        write_report("done", store, out)
    assert out.read_text() == "### My notes on TECO\n"


def test_an_empty_store_has_no_runs_and_stays_empty(tmp_path):
    assert "No runs" in teco("runs", *STORE, cwd=tmp_path).stdout
    assert "no run 'latest'" in teco_json("report", *STORE, cwd=tmp_path, exit_code=2)["error"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("run", "out", "cause"),
    [
        ("dome", None, "Did you mean done"),
        ("trial", None, "has no journal"),
        ("no/such/folder", None, "does not exist"),
        ("store", None, "holds no journal"),
        ("kernel.py", None, "line 1, is damaged"),
        ("store/index.json", None, "not the result of a bench"),
        ("done", "kernel.py", r"ends in \.html or \.md"),
        ("done", "kernel.py/page.html", "cannot write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(store, tmp_path, monkeypatch, run, out, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.py").write_text("import triton\n")
    with pytest.raises(InputError, match=cause):
        write_report(run, store, out and tmp_path / out)
    assert (tmp_path / "kernel.py").read_text() == "import triton\n"
