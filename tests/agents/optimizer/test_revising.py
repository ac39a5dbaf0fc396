"""The model sees a measurement after each version that passes, and its best version is kept."""

import re
from dataclasses import replace

import pytest

from teco.agents import prompting
from teco.agents.optimizer.agent import OptimizerAgent
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import InputError
from teco.records.kernel import Location
from teco.records.profile import Finding, Launch
from teco.records.run.measurement import CaseMeasurement, Measurement
from teco.records.run.strategy import Advice
from teco.records.work import KernelWork, Resources
from teco.source.editing import Excerpt
from teco.tools.example_search import ExampleSearch
from tests import scripted_server as reply
from tests.agents.fixtures import BRIEF, SOURCE, STRATEGY, Checker, branch, in_turn, rigged
from tests.scripted_server import strategy

FINISH = reply.calls(("finish", {}))


class Bench(Checker):
    """A source's speedup stands in its comment, times `scale`. At 9 it is at the roofline."""

    scale = 1.0

    def measure_start(self):
        return self.measure(SOURCE, None)

    def measure(self, source, previous):
        speedup = float((re.findall(r"# ([\d.]+)x", source) or [1])[0]) * self.scale
        case = CaseMeasurement(0, 1 / speedup, speedup, speedup / previous.score if previous else speedup)
        return Measurement("estimated", (case,), score=speedup, at_roofline=speedup >= 9)

    def compiled(self, source, kernel, form, case, page):
        if kernel != "double_kernel":
            raise InputError("it launches only double_kernel")
        return f"{form} listing {self.scale}"


def version(comment, *more, **words):
    code = SOURCE[SOURCE.index("def double(x)") : SOURCE.index("\n\ntarget")].replace("the result", comment)
    return reply.calls(("replace_definitions", {"code": code, **words}), *more)


def write(*replies, revisions=3, bench=None, brief=BRIEF, source=SOURCE, **options):
    with rigged(in_turn(*replies), **options) as rig:
        draft = rig.agent.write(replace(brief, revisions=revisions), STRATEGY, source, bench or Bench())
    return draft, rig


def test_the_fastest_version_is_kept_under_the_name_of_what_it_does():
    fused = version("3x", name="fused", family="Fusion", change="Fuses the fill.")
    draft, rig = write(version("2x"), fused, version("BUG 8x"), version("2.5x", name="worse"))
    assert ("# 3x" in draft.source, draft.verdict.status, len(rig.requests)) == (True, "pass", 4)
    assert draft.strategy.name == "fused"
    assert draft.strategy.idea == "Drop the zero-fill. Then: Fuses the fill."
    assert [setback.repaired for setback in draft.setbacks] == [True]
    assert "3.00x the original, 1.50x the code before" in rig.requests[2].text
    assert "Version 2 is your best so far" in rig.requests[3].text and "wrong_values" in rig.requests[3].text


@pytest.mark.parametrize(
    ("replies", "revisions", "requests"),
    [
        ((version("2x"), FINISH), 3, 2),
        ((version("2x"), version("2.02x"), FINISH), 3, 3),
        ((version("2x", ("finish", {})),), 3, 1),
        ((version("BUG", ("finish", {})), version("2x"), reply.gives_up()), 3, 3),
        ((FINISH, version("2x"), version("1x")), 1, 3),
        ((version("2x"),), 0, 1),
        ((version("2x"), reply.says("Done.")), 3, 3),
    ],
    ids=["finish", "a tie", "finish with the edit", "finish with a fault", "the limit", "no revisions", "idle"],
)
def test_how_the_work_ends(replies, revisions, requests):
    draft, rig = write(*replies, revisions=revisions)
    assert ("# 2x" in draft.source, draft.strategy, len(rig.requests)) == (True, None, requests)


def test_a_version_at_the_roofline_costs_no_further_call():
    assert len(write(version("9x"))[1].requests) == 1


def test_an_outage_keeps_the_best_version():
    draft, _ = write(version("2x"), version("BUG"), reply.fails(400))
    assert "# 2x" in draft.source and "answered 400" in draft.cut_short


def test_edits_can_go_on_from_an_earlier_version():
    back = reply.calls(("go_back", {"version": 1}), ("edit_text", {"edits": [{"old": "# 2x", "new": "# 4x"}]}))
    draft, rig = write(version("2x"), version("1x", name="detour"), back, FINISH)
    assert ("# 4x" in draft.source, draft.strategy.name) == (True, STRATEGY.name)
    assert "4.00x the original, 2.00x the code before" in rig.requests[3].text


def test_a_version_that_loses_to_its_start_is_not_passed_off_as_a_gain():
    _, rig = write(version("0.6x"), version("2x"), FINISH)
    assert ["does not beat the code that you started from" in each.text for each in rig.requests] == [
        False,
        True,
        False,
    ]


def test_the_next_review_learns_which_revisions_led_nowhere():
    speedups = {"Splits.": 2, "Transposes.": 1.5, "Fuses.": 3, "Halves the tiles.": 2.9}
    versions = (version(f"{speedup}x", change=change) for change, speedup in speedups.items())
    draft, _ = write(*versions, reply.calls(("finish", {"reason": "DRAM is full."})), revisions=4)
    assert draft.dead_ends == ("Halves the tiles.",)
    with rigged(in_turn(reply.calls(("decide", {"decisions": []})))) as rig:
        rig.agent.review(BRIEF, [replace(branch("n1"), dead_ends=draft.dead_ends, last_words=draft.last_words)], 1)
    assert (
        "A revision that gained nothing: Halves the tiles.\nWhy its writer stopped: DRAM is full."
        in rig.requests[0].text
    )


def test_a_long_account_keeps_its_latest_change():
    draft, _ = write(*(version(f"{n}x", change=f"{'word ' * 55}step {n}") for n in range(2, 9)), revisions=6)
    assert draft.strategy.idea.endswith("step 8") and len(draft.strategy.idea) <= 1500


def test_compiled_code_is_shown_on_request_until_the_next_version():
    reads = reply.calls(*(("read_code", {"kernel": name, "form": "PTX"}) for name in ("double_kernel", "other")))
    _, rig = write(version("2x"), reads, version("3x"), FINISH)
    assert ["ptx listing" in request.text for request in rig.requests] == [False, False, True, False]
    assert "Not available: it launches only double_kernel" in rig.requests[2].text


def test_a_replay_finds_every_reply_though_the_times_rank_the_versions_otherwise():
    read = reply.calls(("read_code", {"kernel": "double_kernel"}))
    _, rig = write(version("2x"), read, version("3x"), FINISH)
    other = Bench()
    other.scale = -1.0
    draft, again = write(reply.fails(400), bench=other, recorded=rig.exchanges)
    assert (again.requests, draft.cut_short, len(other.sources)) == ([], None, 2)


def test_what_does_not_change_comes_first_in_each_prompt():
    _, rig = write(version("2x"), version("BUG"), FINISH)
    assert len({request.text.partition("# Current module")[0] for request in rig.requests}) == 1
    assert "# Strategy" in rig.requests[0].text.partition("# Current module")[0]


@pytest.mark.parametrize("keeps_the_comment", [True, False])
def test_a_kernel_that_is_not_timed_is_left_out_and_put_back(keeps_the_comment):
    untimed = "@triton.jit\ndef backward_kernel(x_ptr):\n    tl.store(x_ptr, 12345)\n"
    source = SOURCE.replace("def double(x):", f"{untimed}\n\ndef double(x):")
    place, resources = Location("", 1, "double_kernel"), Resources(8, 0, 0, 4, 1)
    launch = Launch(place, (), (1, 1, 1), {}, {}, {}, resources, "", KernelWork(1))
    baseline = tuple(replace(profile, launches=(launch,)) for profile in BRIEF.baseline)
    brief = replace(BRIEF, workload=replace(BRIEF.workload, source=source), baseline=baseline)
    read = reply.calls(("read_code", {"kernel": "backward_kernel", "form": "python"}))
    edit = version("9x") if keeps_the_comment else reply.writes(SOURCE.replace("the result", "9x"))
    draft, rig = write(read, edit, brief=brief, source=source)
    assert ["12345" in request.text for request in rig.requests] == [False, True]
    assert draft.source.count(untimed) == 1 and "left out" not in draft.source
    assert (draft.source == source.replace("the result", "9x")) == keeps_the_comment


def test_host_code_that_the_target_never_reaches_is_left_out_too():
    def function(name, line):
        return f'def {name}(x):\n    """{"Long. " * 60}"""\n    return {line}\n\n\n'

    lines = {"helper": "x", "caller": "double(x) * math.pi", "launcher": "double_kernel[(1,)](x)", "listed": "x"}
    lines |= {"operators_helper": "x", "operator": "operators_helper(x)"}
    more = "".join(function(*each) for each in lines.items()) + "TABLE = [listed]\n\n\n"
    more = more.replace("def operator(", '@torch.library.custom_op("mine::op", mutates_args=())\ndef operator(')
    source = "import math\n" + SOURCE.replace("def double(x):\n", f"{more}def double(x):\n    x = helper(x)\n")
    found = Excerpt.of(source, ["double"]).without_untimed(["double"], ["double_kernel"], [])
    assert [name for name in lines if f"def {name}(" not in found.text] == ["caller"]
    assert found.restore(found.text) == source
    assert "import math\n" in found.restore(found.text.replace("import math\n", ""))  # it looks unused


def test_the_share_of_the_limit_is_a_range_where_a_mask_discards_work():
    brief = replace(BRIEF, roofline_shares=(0.3, 0.6), unmasked_shares=(0.3, 0.3))
    assert brief.share_in_words(0, 2) == "at 60% of the hardware's limit"
    assert brief.share_in_words(1, 2).startswith("at 60% to 100% of the hardware's limit")


def test_each_step_that_is_not_taken_has_a_reason():
    ideas = reply.proposes(strategy("a"), strategy("a"), strategy("empty", idea=""), strategy("b", confidence=0.9))
    steps = reply.decides(*(reply.deepen(at, strategy(name)) for at, name in [("n1", "c"), ("n1", "d"), ("n9", "e")]))
    passed_over = []
    with rigged(in_turn(ideas, steps)) as rig:
        agent = OptimizerAgent(rig.model, rig.steps.append, None, passed_over.append)
        taken = [*agent.propose(BRIEF, 1), *(each.strategy for each in agent.review(BRIEF, [branch("n1")], 1))]
    assert [each.name for each in taken] == ["a", "c"]
    reasons = {each.strategy.name: each.reason for each in passed_over}
    expected = {"a": "tried already", "empty": "no idea", "b": "listed it after", "d": "confident", "e": "no branch"}
    assert {name: text for name, text in expected.items() if text in reasons[name]} == expected


def test_the_diagnosis_quotes_the_line_that_it_counts_in_a_file_that_starts_blank():
    class Diagnosing(Bench):
        def measure_start(self):
            line = source.split("\n").index("def double(x):") + 1
            return replace(super().measure_start(), findings=(Finding("slow", f"at line {line}", (), 0.5),))

    source = f"\n\n{SOURCE}"
    _, rig = write(version("9x"), bench=Diagnosing(), source=source)
    assert "is `def double(x):`" in rig.requests[0].text


def test_the_model_queries_the_store_and_opens_an_example_and_a_replay_needs_neither(tmp_path):
    examples = ExampleSearch(KnowledgeStore(tmp_path), "a100")
    [first, *_] = examples.store.query("a100", ["paged", "decode"]).examples
    replies = (
        reply.calls(("query_store", {"tags": ["paged", "decode"]}), ("open_example", {"path": "nowhere"})),
        reply.calls(("open_example", {"path": first.path})),
        version("9x"),
    )
    draft, rig = write(*replies, examples=examples)
    assert first.path in rig.requests[1].text and "There is no example 'nowhere'" in rig.requests[1].text
    assert [first.diff in request.text for request in rig.requests] == [False, False, True]
    again, replayed = write(FINISH, examples=replace(examples, gpu="h100"), recorded=rig.exchanges)
    assert (again.source, replayed.requests) == (draft.source, [])


def test_a_recalled_example_of_the_strategys_family_comes_with_its_diff():
    def example(family):
        return Advice(f"examples/{family}.md", f"About {family}.", family, f"+lines of {family}")

    _, rig = write(version("9x"), brief=replace(BRIEF, advice=(example("persistent"), example(STRATEGY.family))))
    assert f"+lines of {STRATEGY.family}" in rig.requests[0].text and "of persistent" not in rig.requests[0].text


def test_a_trial_names_each_kernel_once():
    config = {"long_name.BLOCK": 64, "other.BLOCK": 32, "long_name.num_warps#2": 8}
    assert prompting._config(config) == "long_name BLOCK=64, num_warps#2=8; other BLOCK=32"


@pytest.mark.parametrize(("first", "family"), [("2x", STRATEGY.family), ("1.2x", "fusion")])
def test_the_family_whose_versions_gained_most_gets_the_credit(first, family):
    draft, _ = write(version(first), version("3x", name="fused", family="Fusion"), FINISH)
    assert (draft.strategy.name, draft.strategy.family) == ("fused", family)
