import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from teco.agents.optimizer.strategist import CandidateDraft, Decision
from teco.records.errors import ModelError
from teco.records.kernel import Location
from teco.records.profile import Launch
from teco.records.run.strategy import Advice, Strategy
from teco.records.verdict import Fault, Setback, Verdict
from teco.records.work import KernelWork, Resources
from tests import scripted_server as reply
from tests.agents.fixtures import (
    BRIEF,
    FASTER,
    KERNEL,
    SOURCE,
    SPEC,
    STRATEGY,
    branch,
    in_turn,
    make_brief,
    rigged,
)
from tests.scripted_server import strategy

FIX = reply.edits(("zeros_like", "empty_like"))
BREAK = reply.edits(("zeros_like(x)", "empty_like(BUG)"))
REPAIR = reply.edits(("BUG", "x"))


def test_propose_returns_at_most_the_count_with_distinct_names():
    ideas = [strategy("a", "fusion", 0.7, [1]), strategy("a"), strategy("b"), strategy("c")]
    with rigged(in_turn(reply.proposes(*ideas))) as rig:
        assert rig.agent.propose(BRIEF, 2) == [
            Strategy("a", "fusion", "Apply a.", 0.7, (1,)),
            Strategy("b", "other", "Apply b.", 0.6),
        ]
    (request,) = rig.requests
    assert KERNEL in request.text
    assert "def inputs" not in request.text
    assert "1: x=float32[1000000]\n   original: 0.0123 ms estimated" in request.text
    assert "Consider: remove_host_work" in request.text


@pytest.mark.parametrize(("family", "names"), [("fusion", ["a", "b"]), ("persistent", ["a", "c"])])
def test_examples_cost_a_second_call_only_if_they_bring_a_new_family(family, names):
    replies = reply.proposes(strategy("a"), strategy("b", "fusion")), reply.proposes(strategy("c", family))
    with rigged(in_turn(*replies)) as rig:
        strategies = rig.agent.propose(make_brief(advice=(Advice("examples/a.md", "Recalled.", family, "+x"),)), 2)
    assert [each.name for each in strategies] == names
    assert [request.text.count("Recalled") for request in rig.requests] == [0, 1][: 1 + ("c" in names)]


def test_one_strategy_never_sees_the_advice_and_the_rest_see_three_items():
    advice = tuple(Advice(f"patterns/{n}.md", f"Recalled {n}.", "fusion") for n in range(5))
    with rigged(in_turn(reply.proposes(strategy("a", advice=[1]), strategy("b", advice=[2, 4])))) as rig:
        strategies = rig.agent.propose(make_brief(advice=advice), 3)
    assert [(each.name, each.advice) for each in strategies] == [("a", ()), ("b", ("patterns/1.md",))]
    assert [request.text.count("Recalled") for request in rig.requests] == [0, 3]


def test_a_failure_of_the_second_proposal_keeps_the_first():
    with rigged(in_turn(reply.proposes(strategy("a")), reply.fails(400))) as rig:
        strategies = rig.agent.propose(make_brief(advice=(Advice("a.md", "Recalled."),)), 3)
    assert [each.name for each in strategies] == ["a"]


@pytest.mark.parametrize("allowed", [False, True])
def test_the_prompt_states_the_precision_rule(allowed):
    with rigged(in_turn(FIX)) as rig:
        rig.write(make_brief(allow_lower_precision=allowed))
    assert ("Lower precision is allowed" in rig.requests[0].text) == allowed
    assert ("Keep the precision" in rig.requests[0].text) != allowed


@pytest.mark.parametrize(
    "answer", [FIX, reply.writes(FASTER), reply.redefines(FASTER[FASTER.index("def double(x)") :])]
)
def test_a_pass_ends_the_work_after_one_call(answer):
    with rigged(in_turn(answer)) as rig:
        assert rig.write() == CandidateDraft(FASTER + SPEC, Verdict("pass"))
    assert len(rig.requests) == len(rig.check.sources) == len(rig.steps) == 1
    assert rig.exchanges[0].label == "write no_fill"


def test_a_fault_goes_back_for_repair():
    with rigged(in_turn(BREAK, REPAIR)) as rig:
        rig.check.message = 'File "/tmp/teco-x1/candidate.py", line 15, at 0x7f3a12345678'
        draft = rig.write()
    fault = Fault("wrong_values", rig.check.message)
    assert draft == CandidateDraft(FASTER + SPEC, Verdict("pass"), (Setback(fault, repaired=True),))
    first, second = rig.requests
    assert (first.attempt, second.attempt) == (1, 2)
    assert first.body["messages"][0] == second.body["messages"][0]
    assert "empty_like(BUG)" in second.module
    assert 'wrong_values: File "<file>", line 15, at 0x...' in second.text
    assert "line 15 of the whole file is `y = torch.empty_like(BUG)" in second.text


def test_repairs_are_limited():
    with rigged(lambda request: reply.writes(f"{KERNEL}BUG = {request.attempt}\n")) as rig:
        draft = rig.write()
    assert len(rig.requests) == 3
    assert "BUG = 3" in draft.source
    assert draft.verdict.status == "fail"
    assert [setback.repaired for setback in draft.setbacks] == [False]


def test_an_unchecked_version_goes_back_with_the_reason():
    verdicts = [Verdict("unchecked", not_checked=("inline assembly",)), Verdict("pass")]
    with rigged(in_turn(BREAK, REPAIR)) as rig:
        draft = rig.agent.write(BRIEF, STRATEGY, SOURCE, lambda source: verdicts.pop(0))
    assert draft.verdict.status == "pass"
    assert "inline assembly" in rig.requests[1].text


def test_the_parent_and_a_known_failure_are_not_checked_again():
    with rigged(in_turn(reply.writes(KERNEL), reply.writes(KERNEL + "BUG\n"))) as rig:
        rig.write()
    assert len(rig.check.sources) == 1
    assert len({exchange.key for exchange in rig.exchanges}) == len(rig.requests) == 5


def test_the_calls_of_one_reply_apply_in_order_and_are_checked_once():
    steps = [("zeros_like", "a_like"), ("a_like", "b_like"), ("b_like", "empty_like")]
    answer = reply.calls(*(("edit_text", {"edits": [{"old": old, "new": new}]}) for old, new in steps))
    for call in answer.body["choices"][0]["message"]["tool_calls"]:
        call["id"] = "same"
    with rigged(in_turn(answer)) as rig:
        rig.write()
    assert rig.check.sources == [FASTER + SPEC]


def test_a_half_applied_reply_is_finished_before_it_is_checked():
    half = reply.edits(("zeros_like(x)", "empty_like(BUG)"), ("no such text", "x"))
    with rigged(in_turn(half, REPAIR)) as rig:
        rig.write()
    assert rig.check.sources == [FASTER + SPEC]
    assert "edit 2 (`no such text`) was not applied" in rig.requests[1].text


def test_giving_up_leaves_no_draft():
    with rigged(in_turn(reply.gives_up("No fill here."))) as rig:
        assert rig.write() == CandidateDraft(last_words="No fill here.")
    assert rig.steps == ["write no_fill, step 1: gave up: No fill here."]


def test_a_failed_repair_call_keeps_the_draft():
    with rigged(in_turn(BREAK, reply.fails(400))) as rig:
        assert rig.write().verdict.status == "fail"
    assert "answered 400" in rig.steps[-1]


def test_docs_are_offered_only_when_given():
    with rigged(in_turn(FIX)) as rig:
        rig.write()
    assert rig.requests[0].tools == ["edit_text", "replace_definitions", "replace_module", "give_up"]
    search = reply.calls(("search_docs", {"query": "tl.dot"}))
    with rigged(in_turn(search, FIX), search_docs=lambda query: f"All about {query}") as rig:
        assert rig.write().verdict.status == "pass"
    assert "All about tl.dot" in rig.requests[1].text


def test_a_donor_is_shown_as_its_change():
    with rigged(in_turn(FIX)) as rig:
        rig.agent.write(BRIEF, STRATEGY, SOURCE, rig.check, SOURCE.replace("return y", "return y.view(-1)"))
    assert "+    return y.view(-1)" in rig.requests[0].text


def test_writes_run_at_the_same_time_and_do_not_mix():
    together = threading.Barrier(4, timeout=60)

    def script(request):
        together.wait()
        return reply.edits(("the result", request.strategy))

    with rigged(script) as rig, ThreadPoolExecutor(4) as pool:
        names = [f"idea_{n}" for n in range(4)]
        drafts = pool.map(lambda n: rig.agent.write(BRIEF, replace(STRATEGY, name=n), SOURCE, rig.check), names)
        assert [draft.source for draft in drafts] == [SOURCE.replace("the result", name) for name in names]


def test_review_prunes_deepens_combines_and_starts_afresh():
    answer = reply.decides(
        reply.prune("n2"),
        reply.prune("n3"),
        reply.fresh(strategy("anew", confidence=0.5)),
        reply.deepen("n1", strategy("both", confidence=0.7), combine_with="n2"),
        reply.deepen("n2", strategy("too_many", confidence=0.1)),
        reply.deepen("n3", strategy("closed", confidence=0.9)),
        reply.deepen("n9", strategy("unknown", confidence=0.9)),
    )
    failed = branch("n3", None, None, can_deepen=False, fault=Fault("race", "two programs"))
    with rigged(in_turn(answer)) as rig:
        decisions = rig.agent.review(BRIEF, [branch("n1"), branch("n2", parent="n1"), failed], 2)
    assert decisions == [
        Decision("n3", "prune", 0.9),
        Decision("n1", "deepen", 0.7, Strategy("both", "other", "Apply both.", 0.7), donor="n2"),
        Decision(None, "deepen", 0.5, Strategy("anew", "other", "Apply anew.", 0.5)),
    ]
    (request,) = rig.requests
    assert request.branches == {"n1": "no_fill", "n2": "no_fill"}
    assert "estimated: 1.40x, n/a" in request.text
    assert "race: two programs" in request.text


def test_review_may_decide_nothing():
    with rigged(in_turn(reply.decides())) as rig:
        assert rig.agent.review(BRIEF, [branch("n1")], 2) == []


def test_a_review_of_unknown_branches_is_asked_once_more():
    with (
        rigged(in_turn(reply.decides(reply.prune("n9")))) as rig,
        pytest.raises(ModelError, match="no branch"),
    ):
        rig.agent.review(BRIEF, [branch("n1")], 2)
    assert len(rig.requests) == 2


def test_steps_are_single_harmless_lines_and_nothing_else_is_printed(capfd):
    with rigged(in_turn(reply.says("?"), reply.proposes(strategy("a\x1b[2J\n[/bold]")))) as rig:
        (proposed,) = rig.agent.propose(BRIEF, 1)
    assert proposed.name == "a[2J [/bold]"
    assert rig.steps[1] == "propose, step 2: proposed; a[2J [/bold] (other, 60%)"
    assert capfd.readouterr() == ("", "")


def test_the_agent_loads_neither_torch_nor_a_dotenv_file(tmp_path):
    (tmp_path / ".env").write_text("OPENAI_BASE_URL=http://127.0.0.1:1/v1\n")
    code = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parents[3])!r})
import teco.agents.optimizer.strategist, teco.llm.settings
assert not {{"openai", "smolagents"}} & sys.modules.keys()
from tests.agents.fixtures import FASTER, in_turn, rigged
from tests.scripted_server import writes
with rigged(in_turn(writes(FASTER))) as rig:
    assert rig.write().source
assert "torch" not in sys.modules and "OPENAI_BASE_URL" not in os.environ
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_review_is_told_each_cases_leader_and_how_much_is_left():
    with rigged(in_turn(reply.decides())) as rig:
        rig.agent.review(make_brief(roofline_shares=(0.5, 0.25)), [branch("n1")], 2)
    assert "0: n1, 1.40x, at 70% of the hardware's limit\n1: the original, 1.00x, at 25%" in rig.requests[0].text


def test_planning_leaves_out_kernels_that_are_not_timed():
    untimed = "@triton.jit\ndef backward_kernel(x_ptr):\n    tl.store(x_ptr, 12345)\n"
    untimed += "def double(x):\n    backward_kernel\n"
    launch = Launch(
        Location("", 1, "double_kernel"), (), (1, 1, 1), {}, {}, {}, Resources(8, 0, 0, 4, 1), "", KernelWork(1)
    )
    brief = replace(
        BRIEF,
        workload=replace(BRIEF.workload, source=BRIEF.workload.source.replace("def double(x):\n", untimed)),
        baseline=tuple(replace(profile, launches=(launch,)) for profile in BRIEF.baseline),
    )
    with rigged(in_turn(reply.proposes(strategy("a")))) as rig:
        rig.agent.propose(brief, 1)
    assert "def double_kernel" in rig.requests[0].text
    assert "# backward_kernel is not timed" in rig.requests[0].text
    assert "12345" not in rig.requests[0].text
