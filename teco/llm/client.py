"""The model client: it calls any OpenAI-compatible endpoint, and records every paid call so that it can be replayed."""

import difflib
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from teco.llm.endpoint import Endpoint, EndpointError, Json
from teco.llm.prices import usage_of
from teco.llm.providers import Workaround, is_overflow, request_body, workaround_for
from teco.llm.replies import Reply, read_reply
from teco.llm.settings import ModelSettings
from teco.records.errors import InputError, ModelError
from teco.records.run.model_calls import Exchange
from teco.records.text import one_line

_RETRIES = 5  # by the SDK, which obeys Retry-After and otherwise waits 15 s in all
_PREFLIGHT_TIMEOUT_S = 30.0
_BAD_KEY = r"api.?key|unauthori[sz]ed|authenticat"
_NO_CREDIT = r"insufficient.(quota|credit|balance)|credit balance"
_BAD_MODEL = r"model.{0,80}(not.found|not exist|is unknown)|(unknown|invalid|no such|not a valid) model"


@dataclass(frozen=True)
class Prompt:
    """The messages of one request to a model."""

    system: str
    user: str
    short_user: str  # for a model whose context cannot hold `user`
    identity: str  # the replay key: `user` without times and other values that differ when a step is run again

    def followed_by(self, line: str) -> "Prompt":
        return Prompt(self.system, *(f"{text}\n\n{line}" for text in (self.user, self.short_user, self.identity)))


class ChatModel:
    """A model that agents can ask. Safe to share between threads, as long as the callbacks are."""

    def __init__(
        self,
        settings: ModelSettings,
        recorded: Mapping[str, Exchange],
        on_exchange: Callable[[Exchange], None],
        before_call: Callable[[], None],
    ) -> None:
        if not settings.model.strip():
            raise InputError("the model's name is empty")
        self.name = settings.model
        self._settings = settings
        self._endpoint = Endpoint(settings)
        self._recorded, self._on_exchange, self._before_call = recorded, on_exchange, before_call
        self._workarounds: frozenset[Workaround] = frozenset()

    def preflight(self) -> None:
        """Raises InputError unless endpoint, key and model work. It costs a few tokens, once a run."""
        if self._endpoint.is_default and not self._endpoint.has_key:
            raise InputError("OpenAI's service needs a key: set OPENAI_API_KEY, or name another server with --base-url")
        prompt = Prompt("", *["Reply with OK."] * 3)
        key = self._key(prompt, ())
        timeout_s = min(self._settings.timeout_s, _PREFLIGHT_TIMEOUT_S)
        resumed = key in self._recorded
        try:
            if resumed:
                self._endpoint.model_names(timeout_s)
            else:
                # Only a real completion is proof: some servers list their models without asking for a key.
                self._record(key, "preflight", *self._send(prompt, (), 16, timeout_s, retries=1))
        except EndpointError as error:
            if (not resumed or error.status in (None, 401)) and (problem := self._diagnose(error)):
                raise InputError(problem) from None

    def ask(self, label: str, prompt: Prompt, tools: Sequence[Json]) -> Reply:
        """A recorded request is answered with no network, and reaches neither callback."""
        key = self._key(prompt, tools)
        if exchange := self._recorded.get(key):
            try:
                return read_reply(json.loads(exchange.reply))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ModelError(f"the journal's reply to {one_line(label)} is damaged") from error
        self._before_call()
        if self._endpoint.is_default and not self._endpoint.has_key:
            raise ModelError("no key is set, and no server is named")
        limit, timeout_s = self._settings.max_output_tokens, self._settings.timeout_s
        request, reply = self._send(prompt, tools, limit, timeout_s, _RETRIES)
        self._record(key, label, request, reply)
        return read_reply(reply)

    def close(self) -> None:
        """Ends the calls that other threads are waiting on, and any later ones, with ModelError."""
        self._endpoint.close()

    def _key(self, prompt: Prompt, tools: Sequence[Json]) -> str:
        """The replay key. It ignores workarounds and shortening, since only a live server's errors trigger those."""
        request = json.dumps([self._settings.model, prompt.system, prompt.identity, tools], sort_keys=True)
        return hashlib.sha256(request.encode()).hexdigest()[:32]

    def _send(
        self, prompt: Prompt, tools: Sequence[Json], limit: int, timeout_s: float, retries: int
    ) -> tuple[Json, Json]:
        workarounds, user = self._workarounds, prompt.user
        while True:
            body = request_body(self._settings.model, prompt.system, user, tools, limit, workarounds)
            try:
                reply = self._endpoint.complete(body, timeout_s, retries)
            except EndpointError as error:
                if workaround := workaround_for(error, workarounds):
                    workarounds |= {workaround}
                elif not is_overflow(error):
                    raise
                elif user != prompt.short_user:
                    user = prompt.short_user
                else:
                    detail = f"even the shortest prompt overflows the model's context ({error.detail})"
                    raise EndpointError(self._endpoint.address, detail, error.status) from None
            else:
                # A preflight, or a prompt that was too long anyway, says little about the server.
                if tools and user == prompt.user:
                    self._workarounds |= workarounds
                return body, reply

    def _record(self, key: str, label: str, request: Json, reply: Json) -> None:
        sent = self._endpoint.redact(json.dumps(request))
        usage = usage_of(reply.get("usage"), sent, json.dumps(reply["choices"][0]["message"]), self._settings)
        self._on_exchange(Exchange(key, label, sent, json.dumps(reply), usage))

    def _diagnose(self, error: EndpointError) -> str | None:
        """A message that says what to fix, or None for a transient failure such as a rate limit."""
        address = self._endpoint.address

        def says(pattern: str) -> bool:
            return bool(re.search(pattern, error.detail, re.IGNORECASE))

        if error.status in (None, 502, 503, 504):
            return f"{error}. Check --base-url, and that the server is running"
        if error.status == 402 or says(_NO_CREDIT):
            return f"the account has no credit: {error}"
        if error.status == 401 or (error.status in (200, 400, 403) and says(_BAD_KEY)):
            # The server's own words are left out, since they tend to quote part of the key.
            if self._endpoint.has_key:
                return f"{address} refused the key. Check OPENAI_API_KEY"
            return f"{address} needs a key. Set OPENAI_API_KEY"
        if says(_BAD_MODEL):
            return f"{address} has no model {one_line(self._settings.model)!r}{self._suggestions()}"
        if error.status in (200, 404, 405, 501):
            return f"{error}. Check --model, and --base-url, which usually ends in /v1"
        return str(error) if error.status == 403 else None

    def _suggestions(self) -> str:
        try:
            names = self._endpoint.model_names(timeout_s=5)
        except EndpointError:
            return ""
        closest = difflib.get_close_matches(self._settings.model, names, n=5, cutoff=0)
        return f". It offers {one_line(', '.join(closest))}" if closest else ""


def connect(
    settings: ModelSettings,
    *,
    recorded: Mapping[str, Exchange],
    on_exchange: Callable[[Exchange], None],
    before_call: Callable[[], None],
) -> ChatModel:
    """Touches no network. Whatever `before_call` raises reaches the agent's caller unchanged."""
    return ChatModel(settings, recorded, on_exchange, before_call)
