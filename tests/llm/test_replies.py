"""Models that do not keep to the protocol."""

import json

import pytest

from teco.agents.optimizer.strategist import CandidateDraft, Decision
from teco.records.errors import ModelError
from teco.records.run.strategy import Strategy
from tests import scripted_server as reply
from tests.agents.fixtures import BRIEF, FASTER, SPEC, branch, in_turn, rigged

WRAPPER = FASTER[FASTER.index("def double(x)") :]
EDIT = {"edits": [{"old": "zeros_like", "new": "empty_like"}]}
CALL = json.dumps({"name": "edit_text", "arguments": EDIT})
UNDERSTOOD = {
    "a whole module in prose": reply.says(f"Here:\n```python\n{FASTER}```\nUse it so:\n```python\ny = double(x)\n```"),
    "one function in prose": reply.says(f"Change the wrapper:\n```\n{WRAPPER}```"),
    "imports and one function": reply.says(f"```py\nimport torch\n\n{WRAPPER}```"),
    "prose with CRLF": reply.says(f"```python\n{FASTER}```\n".replace("\n", "\r\n")),
    "thinking first": reply.says(f"<think>\n```\ndef BUG(): 1\n```\n</think>\n```python\n{WRAPPER}```"),
    "content in parts": reply.completion({"content": [{"type": "text", "text": f"```\n{FASTER}```"}]}),
    "a call as text": reply.says(f"<tool_call>\n{CALL}\n</tool_call>"),
    "a call in a block": reply.says(f"I call:\n```json\n{CALL}\n```"),
    "the old function_call": reply.completion({"function_call": json.loads(CALL)}),
    "no id, and an object": reply.completion({"tool_calls": [{"function": json.loads(CALL)}]}),
    "encoded twice": reply.calls(("edit_text", json.dumps(json.dumps(EDIT)))),
    "a Python dict": reply.calls(("edit_text", repr(EDIT))),
    "a bare list": reply.calls(("edit_text", EDIT["edits"])),
    "a list as a string": reply.calls(("edit_text", {"edits": json.dumps(EDIT["edits"])})),
    "one edit with no list": reply.calls(("edit_text", EDIT["edits"][0])),
    "raw newlines": reply.calls(("replace_definitions", f'{{"code": "{WRAPPER}"}}')),
    "a fenced argument": reply.writes(f"```python\n{FASTER}```"),
    "an extra argument": reply.calls(("replace_module", {"source": FASTER, "why": "faster"})),
}
MISTAKES = {
    "cut off": reply.truncated(reply.writes(FASTER[:200])),
    "cut off and": reply.truncated(reply.says(f"```python\n{WRAPPER}```\nAnd the kernel:\n```python\n@tri")),
    "not a valid JSON object": reply.calls(("replace_module", '{"source": "import to')),
    "source: Input should be a valid string": reply.calls(("replace_module", {"source": 42})),
    "source: Field required": reply.calls(("replace_module", {"code": FASTER})),
    "no such tool": reply.calls(("python", {"code": FASTER})),
    "final_answer": reply.calls(("final_answer", {"answer": 1}), ("final_answer", {"answer": 2})),
    "called no tool": reply.says(f"```python\n{FASTER}"),
    "the reply called": reply.completion({"content": None, "tool_calls": [None, 7]}),
    "not valid Python": reply.says("```python\ndef double(x:\n```"),
    "at most 40 calls": reply.calls(*[("edit_text", EDIT)] * 41),
    "far too long": reply.writes("#" * 500_000),
}


@pytest.mark.parametrize("form", UNDERSTOOD)
def test_a_rewrite_is_understood_with_no_second_call(form):
    with rigged(in_turn(UNDERSTOOD[form])) as rig:
        assert rig.write().source == FASTER + SPEC
    assert len(rig.requests) == 1


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_is_named_and_never_reaches_the_check(complaint):
    with rigged(in_turn(MISTAKES[complaint], reply.writes(FASTER))) as rig:
        rig.write()
    assert rig.check.sources == [FASTER + SPEC]
    assert complaint in rig.requests[1].text.partition("# Mistakes in your last reply")[2]


def test_docstrings_and_backslashes_arrive_unchanged():
    source = FASTER + 'NOTE = r"""\\d+ \\n ``` {{ x }} Observation: é"""\n'
    with rigged(in_turn(reply.writes(source))) as rig:
        assert rig.write().source == source + SPEC


def test_a_lone_surrogate_reaches_neither_the_check_nor_the_next_request():
    with rigged(in_turn(reply.writes(FASTER + "# BUG \ud83d\n"), reply.writes(FASTER))) as rig:
        assert rig.write().verdict.status == "pass"
    assert "# BUG ?" in rig.check.sources[0]


def test_a_useless_model_costs_a_bounded_number_of_calls():
    with rigged(in_turn(reply.says("Kernels are a kind of corn."))) as rig:
        assert rig.write() == CandidateDraft()
        with pytest.raises(ModelError, match="no usable answer to propose"):
            rig.agent.propose(BRIEF, 3)
    assert len(rig.requests) == 5 + 2


def test_mistyped_strategies_are_coerced():
    strategies = [
        {"name": "a", "family": "Split-Reduction", "idea": "A.", "confidence": "80%", "expects": "1, 7"},
        {"name": "b", "family": "magic", "idea": "B.", "confidence": "high", "expects": "all"},
        {"name": None, "family": "fusion", "idea": "C.", "confidence": float("nan"), "expects": [-1]},
        {"name": "no_idea"},
    ]
    with rigged(in_turn(reply.calls(("propose_strategies", {"strategies": json.dumps(strategies)})))) as rig:
        assert rig.agent.propose(BRIEF, 4) == [
            Strategy("a", "split_reduction", "A.", 0.8, (1,)),
            Strategy("b", "other", "B.", 0.75),
            Strategy("fusion", "fusion", "C.", 0.5),
        ]


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: {"strategies": items}, lambda items: items[0]])
def test_strategies_are_read_from_json_in_prose(wrap):
    with rigged(in_turn(reply.says(f"My plan:\n```json\n{json.dumps(wrap([reply.strategy('a')]))}\n```"))) as rig:
        assert [each.name for each in rig.agent.propose(BRIEF, 2)] == ["a"]


def test_decisions_are_read_from_json_in_prose():
    with rigged(in_turn(reply.says('[{"action": "Prune", "branch": 1, "confidence": 90}]'))) as rig:
        assert rig.agent.review(BRIEF, [branch("1")], 2) == [Decision("1", "prune", 0.9)]


def test_a_model_that_never_saw_the_tools_is_told_how_to_answer_in_text():
    def script(request):
        form = request.text.partition("If you have none, send JSON: ")[2].partition("\n")[0]
        return reply.says(form.replace('""', '"fusion"') or "You could fuse the launches.")

    with rigged(script) as rig:
        assert rig.agent.propose(BRIEF, 1) == [Strategy("fusion", "fusion", "fusion", 0.5, (0,))]
