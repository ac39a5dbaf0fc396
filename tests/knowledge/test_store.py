import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from teco.knowledge.location import locate_store
from teco.knowledge.schema import AdviceUse, Mistake, StoredTrial
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import InputError, TecoError
from teco.records.timing import Duration
from teco.records.verdict import Fault
from tests.knowledge.samples import A100, MATMUL, SOFTMAX, TILES, attempt, header, recall, run, snapshot, winner


def test_a_run_comes_back_as_it_was_recorded(store):
    tried = attempt(trials=[({"BLOCK": 64}, 1.25), ({"BLOCK": 4096}, None)])
    tried = replace(tried, mistakes=(Mistake(Fault("compile_error", "bad \x1b[0m \udc80 é"), repaired=True),))
    record = run("first", tried, winners=(winner("# 注\r\n<<<<<<< x\n>>>>>>> y\n", BLOCK=64),), journal="out/j")
    assert store.record_run(record) == "runs/first.json"
    assert KnowledgeStore(store.path).find_run("first") == record
    assert json.loads((store.path / "runs/first.json").read_text())["format_version"] == 1
    assert json.loads((store.path / "index.json").read_text())["format_version"] == 1


def test_a_run_that_is_not_utf_8_opens(store):
    file = store.path / store.record_run(run("a", journal="out/j"))
    file.write_bytes(file.read_bytes().replace(b"out/j", b"out/\xe9"))
    assert store.find_run("a").journal == "out/\ufffd"


def test_a_pattern_counts_measured_and_estimated_attempts_apart(store):
    store.record_run(run("a", attempt(speedup=3.0), attempt(speedup=None), attempt(speedup=9, outcome="unchecked")))
    trials = [({"BLOCK": 32}, 1.9), ({"BLOCK": 64}, 1.6)]
    store.record_run(run("b", attempt(speedup=1.25, trials=trials, timing="measured"), timing="measured"))
    store.record_run(run("c", attempt(speedup=0.75), timing="measured"))
    fields = header(store.path / TILES)
    spread = {"min": 0.75, "median": 1.0, "max": 1.25}
    assert fields["measured"] == {"attempts": 2, "wins": 1, "failures": 0, "speedup": spread}
    assert fields["estimated"] == {
        "attempts": 2,
        "wins": 1,
        "failures": 1,
        "speedup": dict.fromkeys(spread, 3),
    }
    assert [link["path"] for link in fields["latest_runs"]] == ["runs/a.json", "runs/b.json", "runs/c.json"]
    [best] = fields["winning_configs"]
    assert (best["config"], best["timing"]) == ({"BLOCK": 64}, "measured")
    assert best["sizes"] == {"x.shape[0]": 64, "x.shape[1]": 1024}


def test_recording_an_id_again_replaces_its_evidence(store):
    store.record_run(run("a", attempt("tile_sizes"), attempt("fusion")))
    store.record_run(run("a", attempt("tile_sizes", 0.9), timing="measured"))
    assert [each.timing for each in store.runs()] == ["measured"]
    tiles = header(store.path / TILES)
    assert (tiles["status"], tiles["estimated"]["attempts"]) == ("unsupported", 0)
    assert header(store.path / f"patterns/fusion--{A100}.md")["status"] == "untested"


def test_latest_goes_by_the_time_of_the_run_and_skips_experiments(store):
    store.record_run(run("later", time="2026-01-01T10:00:00+00:00"))
    store.record_run(run("sooner", time="2026-01-01T11:00:00+02:00"))
    store.record_run(run("trial", time="2026-01-02T00:00:00Z", kind="experiment"))
    assert store.find_run("latest").run_id == "later"
    assert [each.run_id for each in store.runs(limit=2)] == ["trial", "later"]


def test_an_unknown_run_gets_near_matches(store):
    with pytest.raises(InputError, match="no run 'latest'"):
        store.find_run("latest")
    store.record_run(run("softmax-0101"))
    with pytest.raises(InputError, match="Did you mean softmax-0101"):
        store.find_run("softmax-0110")


@pytest.mark.parametrize(
    "changes",
    [
        {"run_id": "../outside"},
        {"run_id": "latest"},
        {"time": "yesterday"},
        {"attempts": (replace(attempt(), trials=(StoredTrial({}, (Duration(1.0, "measured"),)),)),)},
        {"attempts": (replace(attempt(), speedups=(1.0, 2.0)),)},
        {"attempts": (attempt(speedup=float("nan")),)},
    ],
)
def test_a_run_that_makes_no_sense_cannot_be_built(changes):
    with pytest.raises(ValueError):
        replace(run(), **changes)


def test_an_unknown_family_counts_as_other(store):
    store.record_run(run("a", attempt("../magic")))
    assert [path.name for path in (store.path / "patterns").iterdir()] == [f"other--{A100}.md"]


def test_reading_creates_nothing(store):
    def read(store):
        return store.query(A100), store.runs(), store.lessons(), store.problems(), recall(store)

    read(store)
    assert not store.path.exists()
    store.record_run(run())
    (store.path / "index.json").unlink()
    before = snapshot(store.path)
    assert read(KnowledgeStore(store.path))[0].results
    assert snapshot(store.path) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("won", "failed"),
        lambda text: text.replace('"layout": ', '"layout": 9'),
        lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> theirs\n",
    ],
)
def test_a_broken_index_heals(store, spoil):
    store.record_run(run())
    expected, index = store.query(A100), store.path / "index.json"
    index.write_text(spoil(index.read_text()))
    assert KnowledgeStore(store.path).query(A100) == expected
    assert "won" in str(json.loads(index.read_text())["runs"])


def test_a_stale_index_sees_added_edited_and_deleted_runs(store, tmp_path):
    def counts():
        [result] = KnowledgeStore(store.path).query(A100).results
        return result.wins, result.attempts

    store.record_run(run("a"))
    other = KnowledgeStore(tmp_path / "other")
    shutil.copy(other.path / other.record_run(run("b")), store.path / "runs")
    assert counts() == (2, 2)
    edited = store.path / "runs/a.json"
    edited.write_text(edited.read_text().replace('"won"', '"no_gain"'))
    assert counts() == (1, 2)
    (store.path / "runs/b.json").unlink()
    assert counts() == (0, 1)
    # Readers healed the index meanwhile. The next writer still knows that this pattern lags behind.
    KnowledgeStore(store.path).record_run(run("c", attempt("fusion")))
    assert header(store.path / TILES)["status"] == "unsupported_by_estimates"


def test_a_copy_of_a_run_counts_once(store):
    store.record_run(run("a"))
    shutil.copy(store.path / "runs/a.json", store.path / "runs/a (copy).JSON")
    assert (store.rebuild_index().runs, store.query(A100).results[0].attempts) == (1, 1)


def test_rebuilding_restores_a_deleted_pattern_and_changes_nothing_else(store):
    store.record_run(run("a", attempt(), attempt("fusion"), advice=(AdviceUse(TILES, "helped"),)))
    before = snapshot(store.path)
    (store.path / TILES).unlink()
    store.rebuild_index()
    assert snapshot(store.path) | {"index.json": b""} == before | {"index.json": b""}


DAMAGE = {
    "runs/cut.json": (b'{"format_version": 1, "run_id": "cu', "not JSON"),
    "runs/list.json": (b"[1]", "no format_version"),
    "runs/bare.json": (b'{"format_version": 1}', "run_id: Field required"),
    "runs/deep.json": (b"[" * 100_000, "not JSON"),
    "runs/a.json": (b"<<<<<<< HEAD\n{}\n=======\n{}\n>>>>>>> b\n", "merge conflict"),
    TILES: (b"---\r\n<<<<<<< HEAD\r\na: 1\r\n=======\r\na: 2\r\n>>>>>>> b\r\n---\r\nOurs.", "merge conflict"),
    "patterns/notes.md": (b"Some notes.", "needs a known `family`"),
    "lessons/open.md": (b"---\nkind: speed\nText.", "no closing"),
    "lessons/syntax.md": (b"---\nkind: speed\nreason: a: b\n---\nText.", "not YAML at line 3"),
    "lessons/status.md": (b"---\nstatus: maybe\n---\nText.", "status: Input should be"),
    "lessons/twice.md": (b"---\nstatus: active\nstatus: retired\n---\nText.", "`status` is given twice"),
    "lessons/nan.md": (b"---\nevidence: {timing: measured, speedup: nan}\n---\nText.", "positive and finite"),
    "lessons/alias.md": (b"---\na: &a [1]\nb: [*a, *a]\n---\nText.", "alias"),
    "lessons/deep.md": (b"---\na: " + b"[" * 100_000 + b"\n---\nText.", "not YAML"),
    "lessons/huge.md": (b"x" * (2**20 + 1), "larger than 1 MB"),
    "lessons/empty.md": (b"", "no text"),
    "lessons/cut.md": ("Text.".encode("utf-16") + b"\xe9", "not valid utf-16"),
    "hypotheses/vague.md": (b"Text.", "source: Field required"),
}


@pytest.mark.parametrize("path", DAMAGE)
def test_a_damaged_file_is_named_skipped_and_left_alone(store, path):
    content, cause = DAMAGE[path]
    (store.path / path).parent.mkdir(parents=True)
    (store.path / path).write_bytes(content)
    for _ in range(2):
        store.record_run(run("a", attempt(), attempt("fusion")))
    [problem] = store.rebuild_index().problems
    assert problem.path == path and cause in problem.message
    answer = KnowledgeStore(store.path).query(A100)
    assert answer.problems == (problem,)
    assert answer.results and path not in [result.path for result in answer.results]
    assert [each.run_id for each in store.runs()] == ["a"]
    assert (store.path / path).read_bytes() == content


def test_a_repaired_pattern_catches_up(store):
    store.record_run(run("a"))
    good = (store.path / TILES).read_bytes()
    (store.path / TILES).write_bytes(DAMAGE[TILES][0])
    store.record_run(run("b"))
    (store.path / TILES).write_bytes(good)
    store.record_run(run("c", attempt("fusion")))
    assert header(store.path / TILES)["run_count"] == 2
    assert store.problems() == ()


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("runs/new.json", '{"format_version": 2}'),
        ("lessons/new.md", "---\nformat_version: 2\nlaid out: in: some: new way\n---\n"),
        (TILES, "---\nformat_version: '2'\n---\n"),
    ],
)
def test_a_newer_format_is_refused_and_nothing_is_written(store, path, content):
    store.record_run(run("a"))
    (store.path / path).write_text(content)
    before = snapshot(store.path)
    for action in (lambda: store.query(A100), lambda: store.record_run(run("b")), store.rebuild_index):
        with pytest.raises(InputError, match=rf"{Path(path).name} has format_version 2.*Upgrade TECO"):
            action()
    assert snapshot(store.path) == before


def test_a_newer_index_is_refused_until_it_is_rebuilt(store):
    store.record_run(run())
    index = store.path / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}, indent=2))
    with pytest.raises(InputError, match="rebuild-index"):
        KnowledgeStore(store.path).runs()
    KnowledgeStore(store.path).rebuild_index()
    assert len(KnowledgeStore(store.path).runs()) == 1


def test_a_file_in_the_way_is_a_clear_error(store):
    store.path.mkdir()
    (store.path / "runs").touch()
    with pytest.raises(InputError, match="Cannot read the knowledge store"):
        store.runs()
    with pytest.raises(TecoError, match="Cannot write to the knowledge store"):
        store.record_run(run())


def test_the_store_is_the_flag_then_the_variable_then_the_local_folder_then_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TECO_KNOWLEDGE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (tmp_path / "knowledge/patterns").mkdir(parents=True)  # some other project's
    assert locate_store(None) == tmp_path / "data/teco/knowledge"
    (tmp_path / "knowledge/runs").mkdir()
    assert locate_store(None) == tmp_path / "knowledge"
    monkeypatch.setenv("TECO_KNOWLEDGE", "named")
    assert locate_store(None) == tmp_path / "named"
    assert locate_store(Path("flag")) == tmp_path / "flag"
    assert [path.name for path in tmp_path.iterdir()] == ["knowledge"]
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="must be a folder"):
        locate_store(Path("file/store"))


def test_running_totals_agree_with_a_rebuild_after_any_changes(store):
    dice = random.Random(0)
    for step in range(40):
        name = f"run-{dice.randrange(5)}"
        attempts = [attempt(dice.choice(["fusion", "tile_sizes"]), dice.choice([None, 0.9, 1.7, 3.1])) for _ in "ab"]
        advice = (AdviceUse(TILES, dice.choice(["helped", "did_not_help"])),)
        timing, kernel = dice.choice(["measured", "estimated"]), dice.choice([SOFTMAX, MATMUL])
        file = store.path / store.record_run(run(name, *attempts, timing=timing, characteristics=kernel, advice=advice))
        if dice.random() < 0.3:
            shutil.copy(file, file.with_name(f"copy {step}.json"))
        if dice.random() < 0.3:
            dice.choice(sorted(file.parent.iterdir())).unlink()
        answer = KnowledgeStore(store.path).query(A100, ["softmax"])
        if step % 8 == 7:
            store.rebuild_index()
            assert store.query(A100, ["softmax"]) == answer
