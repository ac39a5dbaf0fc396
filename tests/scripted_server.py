"""A scripted OpenAI-compatible server on 127.0.0.1, for driving the real smolagents and openai clients.

The script is a function from a Request to a Reply. Requests come concurrently, so choose by what a request
says and never by the order of arrival:

    def script(request):
        if request.task == "propose":
            return proposes(strategy("split", "split_reduction", expects=[0]), strategy("rows"))
        if request.task == "review":
            return decides(*map(prune, request.branches))
        if request.strategy == "split":
            return writes(BROKEN) if request.attempt == 1 else edits(("BLOK", "BLOCK"))
        return writes(ROWS)

    with ScriptedServer(script) as server:
        run("teco", "optimize", file, "--model", server.model, "--base-url", server.url)
    assert len(server.requests) == 5

The server answers the preflight itself, and leaves it out of `requests`, unless `script_preflight` is set.
It chooses no examples, unless `chooses` is a script for that.
With `key`, it refuses any other. An exception in the script is raised again when the server closes.
When advice was recalled, "propose" is asked twice; giving the same list both times is fine.
"""

import contextlib
import json
import re
import threading
import uuid
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
_TASKS = {"propose_strategies": "propose", "replace_module": "write", "decide": "review", "choose_examples": "choose"}


@dataclass(frozen=True)
class Request:
    body: dict
    authorization: str

    @property
    def text(self):
        """Every message."""
        return "\n".join(message["content"] for message in self.body["messages"])

    @property
    def tools(self):
        """Their names, whether they came as a parameter or in the prompt."""
        offered = [tool["function"]["name"] for tool in self.body.get("tools", [])]
        return offered or re.findall(r'^\{"name": "(\w+)"', self.text, re.MULTILINE)

    @property
    def task(self):
        """One of "propose", "write", "review", "choose" and "preflight"."""
        return next((_TASKS[name] for name in self.tools if name in _TASKS), "preflight")

    @property
    def step(self):
        """1 for a task's first request."""
        return int(self._find(r"^This is reply (\d+)") or 1)

    @property
    def strategy(self):
        """Of a write: the strategy's name."""
        return self._find(r"^# Strategy: (.*)")

    @property
    def module(self):
        """Of a write: the code that edits apply to."""
        return self._find(r"(?s)^# Current module\n```python\n(.*?)^```$")

    @property
    def attempt(self):
        """Of a write: 1, then 2 for the first repair."""
        return 1 + int(self._find(r"^# Check of your version (\d+), the latest") or 0)

    @property
    def branches(self):
        """Of a review: {id: strategy name} for the branches that can be deepened."""
        return dict(re.findall(r"^## (\S+) \(open\), from [^:]+: (.*) \(\w+\)$", self.text, re.MULTILINE))

    def _find(self, pattern):
        match = re.search(pattern, self.text, re.MULTILINE)
        return match and match[1]


@dataclass(frozen=True)
class Reply:
    body: dict | str
    status: int = 200
    headers: dict = field(default_factory=dict)
    delivery: str = "whole"  # or "stall", "trickle" or "drop"


def completion(message, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return Reply({"id": uuid.uuid4().hex, "object": "chat.completion", "choices": [choice], "usage": USAGE})


def says(text):
    return completion({"content": text})


def calls(*pairs):
    """Each pair is a tool's name and its arguments. Arguments that are a string are sent as they are."""
    tool_calls = [
        {
            "id": f"call_{uuid.uuid4().hex}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for name, given in pairs
    ]
    return completion({"content": None, "tool_calls": tool_calls}, "tool_calls")


def strategy(name, family="other", confidence=0.6, expects=(), **more):
    idea = f"Apply {name}."
    return {
        "name": name,
        "family": family,
        "idea": idea,
        "confidence": confidence,
        "expects": expects,
        **more,
    }


def proposes(*strategies):
    return calls(("propose_strategies", {"strategies": strategies}))


def picks(*numbers):
    return calls(("choose_examples", {"examples": [{"evidence": "Line 9.", "number": each} for each in numbers]}))


def writes(source):
    """A whole module."""
    return calls(("replace_module", {"source": source}))


def redefines(code):
    """Top-level definitions, in place of their namesakes."""
    return calls(("replace_definitions", {"code": code}))


def edits(*old_and_new):
    return calls(("edit_text", {"edits": [{"old": old, "new": new} for old, new in old_and_new]}))


def gives_up(reason="It does not apply."):
    return calls(("give_up", {"reason": reason}))


def decides(*decisions):
    return calls(("decide", {"decisions": decisions}))


def prune(branch, confidence=0.9):
    return {"action": "prune", "branch": branch, "confidence": confidence}


def deepen(branch, step, combine_with=""):
    return {"action": "deepen", "branch": branch, "combine_with": combine_with, **step}


def fresh(step):
    return {"action": "fresh", **step}


def fails(status, message="Something went wrong.", retry_after_ms=1, **fields):
    """The default Retry-After keeps the client's retries short."""
    return Reply({"error": {"message": message, **fields}}, status, {"retry-after-ms": str(retry_after_ms)})


def truncated(reply):
    return replace(reply, body={**reply.body, "choices": [{**reply.body["choices"][0], "finish_reason": "length"}]})


def with_usage(reply, usage):
    """None leaves it out."""
    body = {key: value for key, value in reply.body.items() if key != "usage"}
    return replace(reply, body=body if usage is None else {**body, "usage": usage})


def stalls():
    """Sends nothing until the server closes."""
    return Reply("", delivery="stall")


def trickles():
    """Sends a 200 and then blank lines forever, as gateways do to keep a connection alive."""
    return Reply("", delivery="trickle")


def drops():
    """Closes the connection with no answer."""
    return Reply("", delivery="drop")


class ScriptedServer:
    model = "scripted"

    def __init__(self, script, *, key=None, script_preflight=False, chooses=lambda request: picks()):
        self.requests, self._chooses = [], chooses
        self._script, self._key, self._script_preflight = script, key, script_preflight
        self._errors = []
        self._closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
        if self._errors:
            raise self._errors[0]

    def _answer(self, path, authorization, body):
        if self._key and authorization != f"Bearer {self._key}":
            return fails(401, f"Incorrect API key provided: {authorization}", code="invalid_api_key")
        if path == "/v1/models":
            return Reply({"object": "list", "data": [{"id": self.model, "object": "model"}]})
        if path != "/v1/chat/completions":
            return Reply("<html>Not found</html>", 404)
        if body["model"] != self.model:
            return fails(404, f"The model `{body['model']}` does not exist", code="model_not_found")
        request = Request(body, authorization)
        if request.task == "preflight" and not self._script_preflight:
            return with_usage(says("OK"), {"prompt_tokens": 10, "completion_tokens": 1})
        self.requests.append(request)
        try:
            return (self._chooses if request.task == "choose" else self._script)(request)
        except BaseException as error:
            self._errors.append(error)
            return fails(400, "The script failed.")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply = owner._answer(self.path, self.headers.get("Authorization", ""), body)
        if reply.delivery == "stall":
            owner._closing.wait()
        if reply.delivery in ("stall", "drop"):
            return
        with contextlib.suppress(OSError):  # the client may have given up
            self.send_response(reply.status)
            for name, value in {"Content-Type": "application/json", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode())
            while reply.delivery == "trickle" and not owner._closing.wait(0.02):
                self.wfile.write(b"\n")

    do_GET = do_POST

    def log_message(self, *_):
        pass
