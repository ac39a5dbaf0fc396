from dataclasses import replace

import pytest

from teco.agents.reflector import agent
from teco.agents.reflector.agent import reflect_after_run
from teco.commands.learning.reflect_and_learn import LearningServices, reflect
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.schema import Mistake, WorkedExample
from teco.records.profile import Finding
from teco.records.verdict import Fault
from tests import scripted_server as scripted
from tests.agents.scripted_models import teaches, with_model
from tests.knowledge.samples import A100, H100, MATMUL, SOFTMAX, attempt, recall, run, snapshot

ARANGE = (
    "CompilationError: at 3:9:\ndef kernel(x_ptr):\n    at = tl.arange(0, {0})\n         ^\n"
    "arange's range must be a power of 2 (kernel.py:{0}: kernel[grid](x))"
)


def failing(run_id, kind="masked_lanes", message="max error 0.5", family="single_pass", **changes):
    broken = replace(attempt(family, None), mistakes=(Mistake(Fault(kind, message)),))
    return run(run_id, broken, **{"fingerprint": run_id} | changes)


def timed(run_id, speedup, timing="estimated", family="single_pass", **changes):
    return run(run_id, attempt(family, speedup), timing=timing, **{"fingerprint": run_id} | changes)


def record(store, *runs, model=None):
    paths = []
    for each in runs:
        store.record_run(each)
        paths += reflect_after_run(store, each, model)
    return paths


def only_lesson(store):
    (lesson,) = store.lessons().values()
    return lesson


def test_kernels_that_break_one_rule_share_its_lesson_and_reruns_add_nothing(store):
    first, second = record(store, failing("a"), failing("b"))
    assert first == second
    assert record(store, failing("again", fingerprint="a")) == []
    lesson = only_lesson(store)
    assert (lesson.kind, [each.run for each in lesson.evidence]) == ("correctness", ["a", "b"])


def test_compile_errors_become_the_compilers_complaint_without_the_kernel(store):
    record(store, *(failing(f"r{size}", "compile_error", ARANGE.format(size)) for size in (100, 384)))
    lesson = only_lesson(store)
    assert lesson.text == "Avoid what Triton 3.6 refuses to compile: arange's range must be a power of 2."
    assert (lesson.kind, lesson.conditions.triton, len(lesson.evidence)) == ("compile", ("3.6",), 2)


@pytest.mark.parametrize(
    "said, kept",
    [
        ("Input shapes should have M >= 1, N >= 1 and K >= 16", "and K >= 16."),
        ("ValueError('incompatible dimensions at index 0: 32 and 64')", ": incompatible dimensions."),
        ("Loop-carried variable acc has initial type <['32'], fp32> but", "variable X has initial type [...] but."),
    ],
)
def test_a_complaint_keeps_its_limits_and_loses_its_particulars(store, said, kept):
    record(store, failing("a", "compile_error", f"at 1:1:\nx\n^\n{said} (kernel.py:3: f(x))"))
    assert only_lesson(store).text.endswith(kept)


@pytest.mark.parametrize(
    "kind, message",
    [
        ("timeout", "slow"),
        ("unsupported", "no"),
        ("wrong_values", "relative error 7"),
        ("compile_error", "at 1:1:\nx\n^\nNameError('BLOK is not defined')"),
        ("compile_error", "RuntimeError: PassManager::run failed (kernel.py:3: f(x))"),
        ("compile_error", "at 1:1:\nx\n^\nRuntimeError('PassManager::run failed')"),
        ("compile_error", "at 1:1:\nx\n^\nAssertionError()"),
        ("compile_error", "at 1:1:\nx\n^ (kernel.py:3: f(x))"),
    ],
)
def test_a_fault_with_nothing_to_act_on_teaches_nothing(store, kind, message):
    assert record(store, failing("a", kind, message)) == []


def test_a_speed_lesson_needs_two_kernels_and_names_its_conditions(store):
    assert record(store, timed("a", 1.5), timed("a-again", 1.5, fingerprint="a")) == []
    record(store, timed("m", 1.0, characteristics=MATMUL))
    (path,) = record(store, timed("b", 1.6))
    lesson = only_lesson(store)
    assert (lesson.family, lesson.conditions) == ("single_pass", Conditions(("softmax",), (A100,)))
    assert {(each.timing, each.supports) for each in lesson.evidence} == {("estimated", True)}
    assert path in [each.path for each in recall(store, SOFTMAX, "new").advice]
    assert path not in [each.path for each in recall(store, MATMUL, "new").advice]


def test_an_estimate_and_a_measurement_do_not_add_up_to_a_lesson(store):
    assert record(store, timed("a", 1.5), timed("b", 1.5, "measured")) == []


def test_later_runs_contradict_a_lesson_and_measurements_reinstate_it(store):
    (path,) = record(store, timed("a", 1.5), timed("b", 1.5))
    record(store, timed("c", 1.0), timed("elsewhere", 1.0, gpu=H100), timed("m", 1.0, characteristics=MATMUL))
    assert store.lessons()[path].status == "active"
    record(store, timed("d", 0.9))
    assert (store.lessons()[path].status, store.lessons()[path].reason) == (
        "contradicted",
        "2 of 4 estimated runs contradict it",
    )
    assert path not in [each.path for each in recall(store, SOFTMAX, "new").advice]
    record(store, timed("e", 1.4, "measured"))
    assert store.lessons()[path].status == "active"


def test_estimates_never_overturn_measurements(store):
    (path,) = record(store, timed("a", 1.5, "measured"), timed("b", 1.5, "measured"))
    record(store, *(timed(f"e{number}", 1.0) for number in range(5)))
    assert store.lessons()[path].status == "active"


def test_exceptions_never_add_up_to_a_contradiction_but_a_turn_does(store, monkeypatch):
    monkeypatch.setattr(agent, "_MOST_EVIDENCE", 4)
    path = record(store, *(timed(f"r{n}", 1.0 if n % 4 == 3 else 1.5) for n in range(23)))[0]
    assert store.lessons()[path].status == "active"
    record(store, timed("turn", 1.0), timed("turn-2", 1.0))
    assert store.lessons()[path].status == "contradicted"


def test_a_warning_against_a_family_can_be_contradicted_too(store):
    (path,) = record(store, *(timed(name, 1.0) for name in "abc"))
    assert "seldom pays" in store.lessons()[path].text
    record(store, *(timed(name, 1.5) for name in "def"))
    assert store.lessons()[path].status == "contradicted"


def test_a_persons_lesson_is_checked_against_runs_and_their_own_status_stays(store):
    path = store.add_lesson(Lesson(text="Always go online.", family="single_pass", techniques=("Try single-pass",)))
    record(store, timed("a", 1.0), timed("b", 1.0))
    assert store.lessons()[path].status == "contradicted"
    store.mark_lesson(path, "active", "those two kernels are odd")
    assert reflect(LearningServices(store)).changes == ()


def renamed(record, name):
    [only] = record.attempts
    return replace(record, attempts=(replace(only, strategy=replace(only.strategy, name=name)),))


def test_only_the_same_technique_contradicts_a_lesson(store):
    (learned,) = record(store, timed("a", 1.5), timed("b", 1.5))
    older = store.add_lesson(Lesson(text="Read once.", family="single_pass", evidence=(Evidence("a"),)))
    vague = store.add_lesson(Lesson(text="Keep things on chip.", family="single_pass"))
    record(store, *(renamed(timed(name, 1.0), "online sum") for name in "cd"))
    assert {each.status for each in store.lessons().values()} == {"active"}
    record(store, timed("e", 1.0), timed("f", 1.0))
    statuses = [store.lessons()[path].status for path in (learned, older, vague)]
    assert statuses == ["contradicted", "contradicted", "active"]


def test_two_techniques_of_a_family_do_not_add_up_to_a_lesson(store):
    assert record(store, timed("a", 1.5), renamed(timed("b", 1.5), "online sum")) == []


def test_a_kernel_without_the_symptom_does_not_contradict_a_lesson(store):
    def with_symptom(name):
        won, kernel = timed(name, 1.5), replace(SOFTMAX, tags=(*SOFTMAX.tags, "needless_traffic"))
        symptom = Finding("needless_traffic", "reads each row twice", ("single_pass",), 0.5)
        example = WorkedExample(node="n1", strategy=won.attempts[0].strategy, won=True, parent="", symptoms=(symptom,))
        return replace(won, characteristics=kernel, examples=(example,))

    (path,) = record(store, with_symptom("a"), with_symptom("b"))
    record(store, timed("c", 1.0), timed("d", 1.0))
    lesson = store.lessons()[path]
    assert (lesson.status, lesson.conditions.tags) == ("active", ("softmax", "needless_traffic"))


@pytest.mark.parametrize("flaw", ["nothing emitted", "a guess"])
def test_a_gain_that_was_not_emitted_or_rests_on_a_guess_supports_nothing(store, flaw):
    def flawed(name):
        won = timed(name, 1.5)
        unchanged = tuple(replace(case, final=case.baseline) for case in won.cases)
        return replace(won, guesses=("data decide the trips",)) if flaw == "a guess" else replace(won, cases=unchanged)

    assert record(store, flawed("a"), flawed("b")) == []
    assert not any(result.wins for result in store.query(A100).results)


def test_a_lesson_quotes_the_steps_own_gain(store):
    tuned_too = replace(attempt("pipelining", 45.7), gains=(1.3,))
    record(store, *(run(name, tuned_too, fingerprint=name) for name in "ab"))
    assert {each.speedup for each in only_lesson(store).evidence} == {1.3}


def test_an_older_record_gives_a_rewrite_no_credit_for_the_tuning_beside_it(store):
    attempts = attempt("tile_sizes", 45.0), attempt("pipelining", 45.7)
    assert record(store, *(run(name, *attempts, fingerprint=name) for name in "ab")) == []


def test_runs_do_not_reinstate_a_lesson_that_a_person_keeps_contradicted(store):
    (path,) = record(store, timed("a", 1.5), timed("b", 1.5))
    record(store, timed("c", 1.0), timed("d", 0.9))
    store.mark_lesson(path, "contradicted", "it loses in production, whatever the runs say")
    record(store, timed("e", 1.4, "measured"))
    assert store.lessons()[path].status == "contradicted"


def test_duplicates_merge_and_opposites_do_not(store):
    texts = ["Load the padding as -inf.", "load padding as -inf!", "Load the padding as inf.", "8 beat 4", "4 beat 8"]
    paths = [store.add_lesson(Lesson(text=text)) for text in texts]
    (change,) = reflect(LearningServices(store)).changes
    assert change.change == "merged"
    assert {change.path, store.lessons()[change.path].merged_into} == set(paths[:2])


def test_a_merged_lesson_that_a_person_made_active_again_takes_in_no_lesson_that_it_points_to(store):
    first, second = (store.add_lesson(Lesson(text=text)) for text in ("Always mask the loads.", "Mask loads!"))
    store.merge(first, into=second)
    store.mark_lesson(first, "active", "I want it back")
    assert reflect(LearningServices(store)).changes == ()


def test_reflecting_again_changes_no_byte(store):
    runs = [timed(f"t{n}", speedup) for n, speedup in enumerate([1.5, 1.6, 1.0, 1.4, 1.3])]
    for each in [*runs, failing("a"), failing("b", "race", characteristics=MATMUL)]:
        store.record_run(each)
    assert len(reflect(LearningServices(store)).changes) == 3
    before = snapshot(store.path / "lessons")
    assert reflect(LearningServices(store)).changes == ()
    assert record(store, *runs) == []
    assert snapshot(store.path / "lessons") == before


def test_the_store_is_never_flooded(store, monkeypatch):
    kinds = ["race", "host_sync", "recompiles", "masked_lanes", "out_of_bounds"]
    wild = replace(attempt("fusion", None), mistakes=tuple(Mistake(Fault(kind, "bad")) for kind in kinds))
    assert len(record(store, run("wild", wild))) == 3
    monkeypatch.setattr(agent, "MAX_LESSONS", 3)
    assert record(store, failing("more", "stale_result")) == []
    assert "no more are added" in reflect(LearningServices(store)).notes[0]


def test_a_models_lesson_must_cite_runs_that_support_it(store):
    for each in (timed("won", 1.5), timed("lost", 1.0, family="fusion"), failing("broke")):
        store.record_run(each)
    script = teaches(
        dict(text="Read a long row once.", family="single_pass", runs=["won", "invented"], tags=["softmax"]),
        dict(text="Invented run.", family="single_pass", runs=["invented"]),
        dict(text="It never won.", family="persistent", runs=["won"]),
        dict(text="The opposite.", family="single_pass", pays=False, runs=["won"]),
        dict(text="Another fault.", fault="race", runs=["broke"]),
        dict(text="Another kernel.", family="single_pass", runs=["won"], tags=["matmul"]),
        dict(text="It is 1.5x faster.", family="single_pass", runs=["won"]),
        dict(text="Pad a 16x16 tile with -inf.", fault="masked_lanes", runs=["broke"]),
    )
    with with_model(store, script) as (learning, requests):
        result = reflect(learning)
        assert reflect(learning).changes == ()
    assert len(requests) == 1
    assert "# Run won" in requests[0].text and "# Run lost" not in requests[0].text
    kept = {
        each.text: [item.run for item in each.evidence]
        for each in store.lessons().values()
        if each.author == "scripted"
    }
    assert kept == {"Read a long row once.": ["won"], "Pad a 16x16 tile with -inf.": ["broke"]}
    assert result.usage.dollars > 0 and "refused" in result.notes[0]


def test_a_model_merges_paraphrases_and_adds_to_what_is_known(store):
    for text in ("A: pad with -inf.", "B: the padding must lose every comparison."):
        store.add_lesson(Lesson(text=text, kind="correctness"))

    def script(request):
        number = {line[17]: int(line[0]) for line in request.text.splitlines() if line[1:17] == ". (correctness) "}
        again = dict(text="Mind the padding.", fault="masked_lanes", runs=["a"], same_as=number["A"])
        merge = {"duplicate": number["B"], "into": number["A"]}
        return scripted.calls(("record_lessons", {"lessons": [again]}), ("merge_lessons", merge))

    with with_model(store, script) as (learning, _), learning.connected() as model:
        record(store, failing("a"), model=model)
    lessons = {each.text[:2]: each for each in store.lessons().values() if each.author != "statistics"}
    assert (sorted(lessons), lessons["B:"].status, lessons["A:"].evidence[0].run) == (["A:", "B:"], "merged", "a")


@pytest.mark.parametrize("reply", [scripted.fails(400), scripted.says("Hm.")], ids=["error", "prose"])
def test_the_hook_makes_one_call_at_most_and_survives_it(store, reply):
    with with_model(store, lambda request: reply) as (learning, requests), learning.connected() as model:
        assert record(store, timed("dull", 1.0), timed("tuned", 2.0, family="tile_sizes"), model=model) == []
        assert not requests
        assert len(record(store, failing("a"), model=model)) == 1
    assert len(requests) == 1
