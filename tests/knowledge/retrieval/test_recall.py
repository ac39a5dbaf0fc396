import math
from dataclasses import replace

import pytest

from teco.knowledge.claims import Conditions, Evidence, Hypothesis, Lesson
from teco.knowledge.schema import AdviceUse, assess_advice
from teco.knowledge.starter import starter_entries
from teco.knowledge.vocabulary import TAGS
from teco.records.calls import Argument, Call, TensorMeta
from teco.records.profile import Finding
from teco.records.run.strategy import FAMILIES, Advice, Provenance
from tests.knowledge.samples import (
    A100,
    A100_40,
    H100,
    MATMUL,
    SOFTMAX,
    TILES,
    attempt,
    call,
    recall,
    run,
    winner,
)

SMALL, LARGE = {"BLOCK": 64}, {"BLOCK": 1024}


def paths(recalled):
    return [advice.path for advice in recalled.advice]


def tuned(run_id, small_ms, large_ms, timing="estimated", **changes):
    trials = [(SMALL, small_ms), (LARGE, large_ms)]
    return run(run_id, attempt(trials=trials, timing=timing), timing=timing, **changes)


def test_every_family_has_starter_knowledge_with_known_tags():
    assert starter_entries().keys() == FAMILIES.keys()
    assert all(entry.text and TAGS.issuperset(entry.tags) for entry in starter_entries().values())


def test_an_empty_store_recalls_nothing_for_a_kernel_that_no_example_fits(store):
    recalled = recall(store, findings=[Finding("atomics", "many", ("fewer_atomics",), 0.9)])
    assert (recalled.advice, recalled.configs, recalled.winners) == ((), (), ())


def test_the_starter_stores_estimates_do_not_correct_the_prior(store):
    assert recall(store).correction == ()


def test_advice_is_capped_and_has_room_for_lessons_and_patterns(store):
    store.record_run(run("a", *(attempt(family, 1.1 + n) for n, family in enumerate(list(FAMILIES)[:6]))))
    for number in range(5):
        store.add_lesson(Lesson(text=f"Rule {number}. " + "Very long. " * 500, evidence=(Evidence("a"),)))
    advice = recall(store).advice
    assert [each.path.split("/")[0] for each in advice] == ["lessons", "patterns", "lessons"]
    assert advice[1].family == list(FAMILIES)[5]
    assert max(len(each.text) for each in advice) < 1000


def test_what_people_write_in_a_pattern_reaches_the_advice(store):
    store.record_run(run())
    with (store.path / TILES).open("a") as file:
        file.write("\nOur rows are never longer than 4096.\n")
    text = recall(store).advice[0].text
    assert "never longer than 4096" in text and "won 1 of 1 estimated attempts" in text


def test_patterns_are_recalled_only_for_similar_kernels_and_related_gpus(store):
    store.record_run(run("a", attempt("fewer_atomics")))
    path = f"patterns/fewer_atomics--{A100}.md"
    assert path in paths(recall(store, fingerprint="another softmax"))
    assert "from another GPU" in recall(store, gpu=A100_40).advice[0].text
    assert path not in paths(recall(store, MATMUL, "a matmul"))
    assert path not in paths(recall(store, gpu=H100))


def test_advice_that_does_not_help_sinks_and_then_goes(store):
    good, bad = (store.add_lesson(Lesson(text=text)) for text in ("Zero nothing.", "Always unroll."))
    assert paths(recall(store))[:2] == [bad, good]
    for number in range(5):
        attempts = attempt("other", 0.9, advice=(bad,)), attempt("fusion", 1.5, advice=(good,))
        offered = recall(store).advice
        assert bad in [each.path for each in offered]
        store.record_run(run(f"run-{number}", *attempts, advice=assess_advice(offered, attempts)))
        assert paths(recall(store))[0] == good
    assert bad not in paths(recall(store))


def test_advice_is_assessed_by_citation_or_family():
    offered = [Advice("cited", ""), Advice("lost", "", "fusion"), Advice("idle", "", "persistent")]
    assert assess_advice(offered, [attempt(advice=("cited",)), attempt("fusion", None)]) == (
        AdviceUse("cited", "helped"),
        AdviceUse("lost", "did_not_help"),
        AdviceUse("idle", "unused"),
    )


@pytest.mark.parametrize(
    ("conditions", "applies"),
    [
        (Conditions(tags=("Softmax", "row-wise")), True),
        (Conditions(tags=("softmax", "backward")), False),
        (Conditions(gpus=("A100", "b200")), True),
        (Conditions(gpus=("H100",)), False),
        (Conditions(triton=("3.6",)), True),
        (Conditions(triton=("3.10",)), False),
    ],
)
def test_a_lesson_is_recalled_where_its_conditions_hold(store, conditions, applies):
    path = store.add_lesson(Lesson(text="A rule.", conditions=conditions))
    assert (path in paths(recall(store))) == applies


def test_faults_travel_between_gpus_and_speed_does_not(store):
    store.record_run(run("a", gpu=H100))
    speed = store.add_lesson(Lesson(text="Fast.", evidence=(Evidence("a", timing="estimated", speedup=2),)))
    anywhere = Conditions(kernels="any")
    fault = store.add_lesson(Lesson(text="Wrong.", kind="compile", conditions=anywhere, evidence=(Evidence("a"),)))
    assert speed in paths(recall(store, gpu=H100)) and speed not in paths(recall(store))
    assert fault in paths(recall(store, MATMUL))


def test_only_active_lessons_and_supported_hypotheses_are_recalled(store):
    lesson = store.add_lesson(Lesson(text="A rule."))
    hypothesis = store.add_hypothesis(Hypothesis(text="A guess.", source="the manual"))
    assert {lesson, hypothesis} & set(paths(recall(store))) == {lesson}
    store.mark_lesson(lesson, "contradicted", "It lost twice.")
    store.mark_hypothesis(hypothesis, "supported", "It won.", [Evidence(timing="measured", speedup=1.2)])
    assert {lesson, hypothesis} & set(paths(recall(store))) == {hypothesis}


def test_winners_are_this_kernels_own_with_measured_ones_first(store):
    store.record_run(run("measured", timing="measured", winners=(winner("proven"),)))
    store.record_run(run("later", winners=(winner("guessed", BLOCK=64), winner("proven"))))
    store.record_run(run("other", fingerprint="another", winners=(winner("foreign"),)))
    winners = recall(store).winners
    assert [(each.source, each.config) for each in winners] == [("proven", {}), ("guessed", SMALL)]
    assert {each.strategy.origin for each in winners} == {"store"}
    assert recall(store, fingerprint="new").winners == ()


def test_configs_follow_the_shape(store):
    store.record_run(tuned("narrow", 1.0, 3.0, cols=64))
    store.record_run(tuned("wide", 3.0, 1.0, cols=65536))
    assert recall(store, calls=[call(cols=96)]).configs == (SMALL, LARGE)
    assert recall(store, calls=[call(cols=50_000)]).configs == (LARGE, SMALL)


def test_configs_learn_that_a_tile_should_not_overhang(store):
    """The nearest shapes mislead here: 1025 is closest to 1024, and wastes half of two large tiles."""
    for cols in (900, 1000, 1024, 1500, 2000, 2100, 3000, 3100, 4096):
        times = [math.ceil(cols / block) * block * cost for block, cost in ((64, 1.2), (1024, 1.0))]
        store.record_run(tuned(f"cols-{cols}", *times, cols=cols))
    assert recall(store, calls=[call(cols=1023)]).configs[0] == LARGE
    assert recall(store, calls=[call(cols=1025)]).configs[0] == SMALL


def test_the_first_configs_cover_different_shapes(store):
    twin = {"BLOCK": 128}
    for cols, times in ((64, (1.0, 1.05, 2.0)), (65536, (1.5, 1.5, 1.0))):
        trials = list(zip((SMALL, twin, LARGE), times, strict=True))
        store.record_run(run(f"cols-{cols}", attempt(trials=trials), cols=cols))
    assert recall(store, calls=[call(cols=64), call(cols=65536)]).configs == (SMALL, LARGE, twin)


def test_a_better_config_found_once_overtakes_an_old_favourite(store):
    for number in range(6):
        store.record_run(tuned(f"old-{number}", 1.0, 2.0))
    store.record_run(run("new", attempt(trials=[(SMALL, 1.0), ({"BLOCK": 256}, 0.9)])))
    assert recall(store).configs[0] == {"BLOCK": 256}


def test_failed_configs_and_those_of_wrong_kernels_are_not_recalled(store):
    wrong = attempt(outcome="failed", trials=[({"BLOCK": 8}, 0.1)])
    store.record_run(run("a", attempt(trials=[(SMALL, 1.0), (LARGE, None)]), wrong))
    assert recall(store).configs == (SMALL,)


def test_measured_configs_come_before_any_number_of_estimated_ones(store):
    store.record_run(tuned("measured", 2.0, 1.9, timing="measured"))
    for number in range(5):
        store.record_run(tuned(f"estimated-{number}", 0.1, 9.0))
    assert recall(store).configs[0] == LARGE


def test_another_gpus_configs_serve_until_this_one_has_its_own(store):
    store.record_run(tuned("a100", 1.0, 2.0))
    assert recall(store, gpu=H100).configs[0] == SMALL
    store.record_run(tuned("h100", 1.3, 1.0, gpu=H100))
    assert (recall(store).configs[0], recall(store, gpu=H100).configs[0]) == (SMALL, LARGE)


def test_a_similar_kernel_lends_its_configs_whatever_its_arguments_are_called(store):
    store.record_run(tuned("narrow", 1.0, 3.0, cols=64))
    store.record_run(tuned("wide", 3.0, 1.0, cols=65536))
    for cols, best in ((64, SMALL), (65536, LARGE)):
        logits = Call((Argument("logits", "tensor", TensorMeta((64, cols), (cols, 1), "float16")),))
        assert recall(store, SOFTMAX, "another softmax", calls=[logits]).configs[0] == best
    assert recall(store, MATMUL, "a matmul").configs == ()


@pytest.mark.parametrize("odd", [Call(()), call(0, 0), Call((Argument("seed", "scalar", value=-(10**400)),))])
def test_odd_calls_still_get_configs(store, odd):
    store.record_run(tuned("a", 1.0, 2.0))
    store.record_run(replace(tuned("b", 1.0, 2.0), cases=(), attempts=()))
    assert recall(store, calls=[odd]).configs == (SMALL, LARGE)


def test_a_winner_names_the_run_that_first_emitted_it(store):
    first = Provenance("first", "2026-01-02T03:04:05+00:00", "model", "gpt-5")
    by_model = replace(winner("older format"), strategy=replace(winner().strategy, origin="model"))
    winners = (replace(winner("recalled"), provenance=first), by_model)
    store.record_run(run("later", winners=winners, model="other", time="2026-02-03T04:05:06+00:00"))
    assert [each.strategy.origin_in_words for each in recall(store).winners] == [
        "store: run first of 2026-01-02 03:04 UTC, by the model gpt-5",
        "store: run later of 2026-02-03 04:05 UTC, by the model other",
    ]
