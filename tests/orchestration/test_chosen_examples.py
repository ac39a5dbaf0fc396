"""The model picks its worked examples from a shortlist, once for a run."""

import dataclasses
import re
from pathlib import Path

import pytest

from teco.agents.optimizer.choosing import choose_examples
from teco.knowledge.characterize import characterize
from teco.knowledge.retrieval.recall import with_examples
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import ModelError
from teco.records.run.journal import RunSettings, read_journal
from teco.records.run.state import RunState
from teco.records.run.strategy import TUNING_FAMILIES, Advice
from tests.agents.fixtures import BRIEF, Rig, in_turn
from tests.scripted_server import ScriptedServer, calls, fails, gives_up, picks, proposes, says, strategy
from tests.small_kernel import kernel_file


@pytest.fixture(scope="module")
def shortlist(tmp_path_factory):
    kernel = characterize(BRIEF.workload, BRIEF.baseline, BRIEF.findings)
    return KnowledgeStore(tmp_path_factory.mktemp("store")).shortlist(BRIEF.gpu, "3.6.0", kernel, BRIEF.findings)


def chosen(shortlist, *replies):
    with ScriptedServer(None, chooses=in_turn(*replies)) as server:
        return choose_examples(Rig(server).model, BRIEF, shortlist, print), server.requests


def test_a_shortlist_has_every_family_of_rewrite_and_few_of_each(shortlist):
    families = [each.family for each in shortlist]
    assert len(shortlist) <= 40 and max(map(families.count, families)) <= 6
    assert len(set(families[:10])) == 10 and set(families).isdisjoint(TUNING_FAMILIES)
    assert len({(each.kernel, each.family) for each in shortlist}) == len(shortlist)


def test_a_choice_keeps_three_families_in_the_models_order(shortlist):
    twin = next(n for n, each in enumerate(shortlist[2:], 3) if each.family == shortlist[1].family)
    found, [request] = chosen(shortlist, picks(2, twin, 1, 4, 3))
    assert found == [shortlist[1], shortlist[0], shortlist[3]]
    assert f"2. {shortlist[1].technique} (" in request.text and "def double_kernel" in request.text


def test_a_number_that_is_not_listed_is_asked_for_again(shortlist):
    found, requests = chosen(shortlist, picks(0), says('{"examples": []}'))
    assert found == [] and "there is no example 0" in requests[1].text
    with pytest.raises(ModelError, match="no usable answer"):
        chosen(shortlist, says("The first one."))


@pytest.mark.parametrize(("given", "count"), [([1, "2"], 2), (None, 0)])
def test_bare_numbers_and_null_are_understood(shortlist, given, count):
    assert chosen(shortlist, calls(("choose_examples", {"examples": given})))[0] == shortlist[:count]


def test_chosen_examples_replace_recalled_ones_and_leave_the_lessons(shortlist):
    advice = [Advice("starter/examples/a--n1.md", ""), Advice("lessons/b.md", ""), Advice("examples/c--n1.md", "")]
    paths = [each.path for each in with_examples(advice, shortlist[:3])]
    assert paths == [shortlist[0].path, "lessons/b.md", shortlist[1].path]


def script(request):
    if request.task == "propose":
        return proposes(strategy("cheaper", "cheaper_math"))
    return gives_up() if request.task == "write" else says("[]")


def run(server, tmp_path, around, small):
    settings = dataclasses.replace(small, model=server.model, base_url=server.url, price="1,1", trials=0)
    return optimize(kernel_file(tmp_path), settings, around)


@pytest.mark.usefixtures("quickly_checked")
def test_the_choice_reaches_the_writer_and_the_store_and_is_paid_for_once(tmp_path, around, small):
    def chooses(request):
        return picks(int(re.search(r"^(\d+)\. \w+ \(cheaper_math\)", request.text, re.MULTILINE)[1]))

    with ScriptedServer(script, chooses=chooses) as server:
        result = run(server, tmp_path, around, small)
        resume(result.run_id, lambda old: dataclasses.replace(old, iterations=2), around)
    [advice] = RunState(read_journal(Path(result.journal))).advice
    [writing] = (each for each in server.requests if each.task == "write")
    assert [each.task for each in server.requests].count("choose") == 1
    assert advice.family == "cheaper_math" and advice.diff.strip() in writing.text
    assert [use.path for use in around.store.find_run(result.run_id).advice] == [advice.path]
    replayed = optimize(kernel_file(tmp_path), RunSettings(), around, replay=result.run_id)
    assert not any("no reply" in note and "write" in note for note in replayed.notes)
    assert RunState(read_journal(Path(replayed.journal))).advice == (advice,)


@pytest.mark.usefixtures("quickly_checked")
def test_a_failed_choice_does_not_stop_the_model_from_planning(tmp_path, around, small):
    with ScriptedServer(script, chooses=lambda request: fails(400)) as server:
        result = run(server, tmp_path, around, dataclasses.replace(small, iterations=2))
    state, tasks = RunState(read_journal(Path(result.journal))), [each.task for each in server.requests]
    assert state.advice == state.started.advice and "write" in tasks and "choose" not in tasks[tasks.index("propose") :]
