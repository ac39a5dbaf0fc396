import pytest

from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.records.errors import InputError
from tests.knowledge.samples import A100, A100_40, H100, MATMUL, TILES, attempt, run


def families(answer):
    return [result.family for result in answer.results]


def test_tags_change_the_order_and_filter_nothing(store):
    store.record_run(run("softmax", attempt("single_pass")))
    store.record_run(run("matmul", attempt("program_order"), characteristics=MATMUL))
    assert families(store.query(A100, ["Softmax"])) == ["single_pass", "program_order"]
    assert families(store.query(A100, ["matmul"])) == ["program_order", "single_pass"]


def test_a_pattern_is_judged_by_the_runs_that_have_the_tags(store):
    store.record_run(run("softmax", attempt("fusion"), attempt("persistent", 0.9)))
    store.record_run(run("matmul", attempt("fusion", 0.9), attempt("persistent"), characteristics=MATMUL))
    assert families(store.query(A100, ["softmax"])) == ["fusion", "persistent"]
    assert families(store.query(A100, ["matmul"])) == ["persistent", "fusion"]


def test_larger_and_more_frequent_wins_rank_higher(store):
    attempts = [
        ("single_pass", 3.0),
        ("persistent", 1.2),
        ("fusion", 1.2),
        ("fusion", None),
        ("coalescing", 0.5),
    ]
    store.record_run(run("a", *(attempt(*each) for each in attempts)))
    assert families(store.query(A100)) == ["single_pass", "persistent", "fusion", "coalescing"]


def test_estimates_never_outrank_or_dilute_a_measurement(store):
    store.record_run(run("measured", attempt("tile_sizes", 1.04), timing="measured", characteristics=MATMUL))
    [alone] = store.query(A100, ["softmax"]).results
    for number in range(5):
        store.record_run(run(f"estimated-{number}", attempt("tile_sizes", 9), attempt("fusion", 50)))
    first, second = store.query(A100, ["softmax"]).results
    assert (first.path, first.score, second.basis) == (TILES, alone.score, "estimated")
    assert "5 estimated attempts are not counted" in first.why


def test_other_gpus_are_filtered_or_discounted_and_marked(store):
    for gpu in (H100, A100_40, A100):
        store.record_run(run(gpu, gpu=gpu))
    answer = store.query("NVIDIA A100 SXM4 80GB")
    assert [result.factors.trust for result in answer.results] == [1, 0.5]
    assert f"from another GPU ({A100_40})" in answer.results[1].why
    assert H100 in answer.notes[0] and "--all-gpus" in answer.notes[0]
    assert store.query(A100, all_gpus=True).results[2].path == f"patterns/tile_sizes--{H100}.md"


def test_another_triton_is_discounted_and_marked(store):
    store.record_run(run("old", attempt("fusion"), triton_version="3.1.0"))
    store.record_run(run("new", attempt("persistent"), triton_version="3.10.0+git1"))
    answer = store.query(A100)
    assert (answer.triton, families(answer)) == ("3.10", ["persistent", "fusion"])
    assert "from another Triton (3.1)" in answer.results[1].why
    assert families(store.query(A100, triton_version="3.1.2")) == ["fusion", "persistent"]


def test_lessons_rank_by_tags_and_support(store):
    def add(text, tag, *supports):
        evidence = tuple(Evidence(f"run-{n}", each) for n, each in enumerate(supports))
        return store.add_lesson(Lesson(text=text, conditions=Conditions((tag,)), evidence=evidence))

    expected = [add("c", "dot", True, True), add("b", "dot", True, False), add("a", "scan", True, True)]
    assert [result.path for result in store.query(A100, ["dot"]).results] == expected


def test_unknown_names_get_near_matches(store):
    with pytest.raises(InputError, match=f"Did you mean {A100}"):
        store.query("a100-sxm4-08gb")
    store.record_run(run(gpu="Tesla T4"))
    answer = store.query("NVIDIA T4", ["sofmax", "gemm", "softmax"])
    assert families(answer) == ["tile_sizes"]
    assert answer.notes == (
        "Unknown tag 'sofmax'. Did you mean softmax?",
        "Unknown tag 'gemm'. Did you mean matmul?",
    )
