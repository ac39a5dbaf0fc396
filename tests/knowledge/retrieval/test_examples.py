"""Worked examples in the store: their pages, their recall, queries, and the starter store that TECO ships."""

from dataclasses import replace

import pytest

from benchmarks.starter_store.running import KERNELS
from teco import api
from teco.knowledge.claims import Evidence, Lesson
from teco.knowledge.examples import sheets_of
from teco.knowledge.retrieval.fit import KernelAsked
from teco.knowledge.schema import AdviceUse, WorkedExample
from teco.knowledge.starter import STARTER_STORE, starter_runs
from teco.knowledge.storage.formats import read_run
from teco.records.errors import InputError
from teco.records.profile import Finding
from tests.command_line import teco
from tests.knowledge.samples import A100, H100, attempt, kernel, recall, run
from tests.rewrites import ROOT

FEW = Finding("too_few_programs", "launches 4 programs", ("split_reduction", "finer_grid"), 0.8)
SCAN = replace(kernel("scan"), structure=("carried_state", "long_loop"))
CUMSUM = replace(kernel("reduction"), structure=("carried_state", "long_loop", "block_scan"))
ATTENTION = replace(kernel("scan"), structure=("loop_reduction", "long_loop", "dot"))


@pytest.fixture
def no_starter(monkeypatch):
    monkeypatch.setattr("teco.knowledge.retrieval.shelf.starter_runs", lambda: ())


def worked(run_id="a", gain=4.0, family="split_reduction", origin="model", symptoms=(FEW,), **changes):
    tried = attempt(family, gain, origin=origin)
    example = WorkedExample(
        node="n1",
        strategy=tried.strategy,
        won=gain > 1.1,
        parent="the tuned original",
        symptoms=symptoms,
        structure=SCAN.structure,
        diff="-for t in range(T):\n+for t in range(first, last):",
        gains=(gain,),
        configs=({"SPLITS": 16},),
        why="" if gain > 1.1 else "tuning alone gained as much",
    )
    return run(run_id, tried, **{"characteristics": SCAN, "fingerprint": run_id, "examples": (example,)} | changes)


def recalled(store, traits, findings=(FEW,), **options):
    return [each.path for each in recall(store, traits, "new", findings=findings, **options).advice]


def test_an_example_and_its_lesson_follow_the_structure_and_not_the_operation(store, no_starter):
    store.record_run(worked())
    lesson = store.add_lesson(Lesson(text="Split the scan.", family="split_reduction", evidence=(Evidence("a"),)))
    assert recalled(store, CUMSUM) == ["examples/a--n1.md", lesson]
    assert recalled(store, CUMSUM, gpu=H100) == ["examples/a--n1.md"]
    assert recalled(store, ATTENTION) == []


@pytest.mark.parametrize("findings", [(), (replace(FEW, severity=0.05),), (replace(FEW, name="tail_wave"),)])
def test_the_same_code_without_the_symptom_gets_nothing(store, no_starter, findings):
    store.record_run(worked())
    assert recalled(store, SCAN, findings) == []


def test_a_model_is_told_the_result_the_conditions_and_the_diff(store, no_starter):
    store.record_run(worked())
    [advice] = recall(store, SCAN, "new", findings=[FEW]).advice
    assert "4.00x estimated over the tuned original" in advice.text and "too few programs" in advice.text
    assert "+for t in range(first, last):" in advice.diff


def test_a_dead_end_is_recalled_with_why_and_recommends_nothing(store, no_starter):
    store.record_run(worked(gain=1.0))
    [advice] = recall(store, SCAN, "new", findings=[FEW]).advice
    assert advice.text.startswith("Dead end") and "tuning alone gained as much" in advice.text
    assert (advice.family, advice.diff) == (None, "")


def test_a_family_has_one_place_and_a_measurement_takes_it(store, no_starter):
    store.record_run(worked("estimated", 9.0))
    store.record_run(worked("measured", 2.0, timing="measured"))
    assert recalled(store, SCAN) == ["examples/measured--n1.md"]


def test_an_example_that_never_helps_goes(store, no_starter):
    store.record_run(worked())
    for number in range(5):
        store.record_run(run(f"r{number}", advice=(AdviceUse("examples/a--n1.md", "did_not_help"),)))
    assert recalled(store, SCAN) == []


def test_what_people_write_in_a_pattern_is_recalled_beside_the_example(store, no_starter):
    store.record_run(worked())
    with (store.path / (pattern := f"patterns/split_reduction--{A100}.md")).open("a") as file:
        file.write("Our scans are short.")
    assert recalled(store, SCAN) == ["examples/a--n1.md", pattern]


def test_track_records_count_kernels_and_keep_estimates_apart(store, no_starter):
    for name, gain in (("a", 2.0), ("b", 1.0), ("c", 1.0)):
        store.record_run(worked(name, gain, origin="built_in"))
    store.record_run(worked("c-again", 1.0, origin="built_in", fingerprint="c"))
    store.record_run(worked("m", 2.0, origin="built_in", timing="measured"))
    store.record_run(worked("plain", 1.0, origin="built_in", symptoms=()))
    records = [(each.diagnosed, each.wins, each.tries, each.timing) for each in recall(store).track_records]
    assert records == [(False, 0, 1, "estimated"), (True, 1, 3, "estimated")]


def test_a_later_dead_end_does_not_hide_the_kernels_win(store, no_starter):
    store.record_run(worked("first", 2.0, origin="built_in"))
    store.record_run(worked("second", 1.0, origin="built_in", fingerprint="first"))
    assert recalled(store, SCAN) == ["examples/first--n1.md"]
    assert [(each.wins, each.tries) for each in recall(store).track_records] == [(1, 1)]


def test_where_most_kernels_gained_nothing_the_dead_end_is_recalled(store, no_starter):
    for name, gain in (("a", 3.0), ("b", 1.0), ("c", 1.0)):
        store.record_run(worked(name, gain))
    assert recalled(store, SCAN) == ["examples/c--n1.md"]


def test_a_question_about_a_kernel_gives_its_own_examples_and_two_of_a_family(store, no_starter):
    for name in "abc":
        store.record_run(worked(name))
    store.record_run(worked("own", 1.3, "remove_host_work", symptoms=()))
    like = KernelAsked(SCAN, [FEW], "own")
    families = [each.family for each in store.query(A100, like=like).examples]
    assert families == ["remove_host_work", "split_reduction", "split_reduction"]
    assert store.query(A100, ["moe"], like=like).examples == ()


def test_rebuilding_restores_a_deleted_page(store):
    store.record_run(worked())
    (page := store.path / "examples/a--n1.md").unlink()
    assert store.query(A100, ["scan"]).examples[0].file.endswith("runs/a.json")
    store.rebuild_index()
    assert "SPLITS=16" in page.read_text()


def test_a_page_follows_its_run_until_a_person_edits_it(store):
    page = store.path / "examples/a--n1.md"
    store.record_run(worked(gain=4.0))
    store.record_run(worked(gain=5.0))
    assert "5.00x" in page.read_text() and "SPLITS=16" in page.read_text()
    store.record_run(worked(examples=()))
    assert not page.exists()
    store.record_run(worked())
    page.write_bytes(edited := page.read_bytes() + "Also on our fork, naïvely.\r\n".encode())
    for later in (worked(gain=6.0), worked(examples=())):
        store.record_run(later)
        assert page.read_bytes() == edited


def test_a_models_words_stay_text_on_a_page(store):
    [example] = worked().examples
    hostile = replace(example.strategy, name="`x` | y", idea="[see](http://a.b) <script> @all\n# title")
    store.record_run(worked(examples=(replace(example, node="../../n1", strategy=hostile, diff="+```\n+\x1b[2J"),)))
    [page] = store.path.rglob("a--*.md")
    text = page.read_text()
    assert page.parent.name == "examples" and "`[see](http://a.b) <script> @all #` title" in text
    assert "````diff" in text and "\x1b" not in text


def test_a_query_gives_the_technique_its_configs_and_its_diff_before_any_prose(store):
    store.record_run(worked())
    shown = teco("query", A100, "--tags", "scan", "--knowledge", store.path, cwd=ROOT).stdout
    parts = ["try split_reduction", "too few programs", "a case: SPLITS=16", f"{store.path}/examples/a--n1.md"]
    places = [shown.index(part) for part in (*parts, "patterns/split_reduction")]
    assert places == sorted(places)


def test_an_example_opens_by_the_path_that_a_query_gave(store):
    store.record_run(worked())
    own, shipped, *_ = store.query(A100, ["scan"]).examples
    assert (own.path, shipped.path.startswith("starter/")) == ("examples/a--n1.md", True)
    assert [store.example(each.path) for each in (own, shipped)] == [own, shipped]
    with pytest.raises(InputError, match="no example"):
        store.example("../runs/a.json")


@pytest.mark.parametrize("tag", ["paged", "decode", "moe", "quantisation", "layer_norm", "split_scan", "loss", "rope"])
def test_a_first_query_finds_examples_by_what_people_call_kernels(store, tag):
    answer = store.query(H100, [tag])
    first = answer.examples[0]
    assert (first.won, first.timing, first.file.startswith(str(STARTER_STORE))) == (True, "estimated", True)
    assert not any("Unknown" in note for note in answer.notes) and not store.path.exists()


def test_a_query_about_a_file_gives_what_fits_it(store, virtual_gpu):
    answer = api.query(virtual_gpu, like=ROOT / "tests/kernels/decay_scan.py", knowledge=store.path)
    assert "too few programs" in answer.kernel_has
    assert answer.examples[0].family in ("split_reduction", "finer_grid")
    assert not any("attention" in each.kernel and "linear" not in each.kernel for each in answer.examples)


def test_the_starter_store_is_what_its_kernels_give():
    runs = starter_runs()
    assert [each.run_id for each in runs] == list(KERNELS) and len(runs) >= 25
    assert list(runs) == [read_run(path) for path in sorted(STARTER_STORE.glob("runs/*"))]
    pages = {STARTER_STORE / sheet.path: sheet.page() for each in runs for sheet in sheets_of(each)}
    assert pages == {path: path.read_text(encoding="utf-8") for path in STARTER_STORE.glob("examples/*")}
    assert not any(each.journal or "/" in each.file for each in runs)
