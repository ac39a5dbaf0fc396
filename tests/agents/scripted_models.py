"""The scripted server, as the learning agents meet it."""

import contextlib

from teco.commands.learning.reflect_and_learn import LearningServices
from teco.llm.settings import ModelSettings, Price
from tests.scripted_server import ScriptedServer, calls, says


@contextlib.contextmanager
def with_model(store, script, pool=None):
    """Yields a Learning, and the requests other than the preflight."""
    requests = []

    def answer(request):
        if not request.tools:
            return says("OK")
        requests.append(request)
        return script(request)

    with ScriptedServer(answer, script_preflight=True) as server:
        yield LearningServices(store, ModelSettings(server.model, server.url, price=Price(1, 2)), pool=pool), requests


def teaches(*lessons):
    return lambda request: calls(("record_lessons", {"lessons": lessons}))


def guesses(*hypotheses):
    return lambda request: calls(("record_hypotheses", {"hypotheses": hypotheses}))
