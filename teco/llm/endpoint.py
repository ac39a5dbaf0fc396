import contextlib
import functools
import json
import math
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any

import openai

from teco.llm.address import DEFAULT_BASE_URL, address_of
from teco.llm.responses import as_completion, is_responses_request
from teco.llm.settings import Json, ModelSettings
from teco.records.errors import InputError, ModelError
from teco.records.text import one_line

MAX_REPLY_BYTES = 2 << 20  # about 15 times a reply of the default length
_CONNECT_TIMEOUT_S = 5.0
_POLL_S = 0.05
_SHORTEST_SECRET = 8  # placeholders such as "x" or "EMPTY" are not secrets, and also occur in code
_SECRET_NAME = r"key|token|secret|passw|auth|credential"
_NEVER_SENT = ("ConnectError", "ConnectTimeout", "ProxyError")  # by name, as the SDK's HTTP library varies
_GATEWAY_TIMEOUTS = (408, 504, 524)  # the model behind the gateway may have finished
_STATUS_OF_CODE = {"server_error": 500, "rate_limit_exceeded": 429}  # of a failed response


class EndpointError(ModelError):
    """A failed request. `status` is None if nothing answered, and 200 if the answer was not a chat completion."""

    def __init__(
        self, address: str, detail: str, status: int | None = None, *, maybe_billed: bool = False, final: bool = False
    ) -> None:
        outcome = f"answered {status}" if status else "did not answer"
        warning = "; the provider may still bill the call" if maybe_billed and status != 200 else ""
        super().__init__(f"the model endpoint {address} {outcome}: {one_line(detail, 300)}{warning}")
        self.detail, self.status, self.maybe_billed = detail, status, maybe_billed
        self.transient = not final and (status is None or status in (408, 409, 429) or status >= 500)
        self.retry_after_s: float | None = None
        self.usage: Any = None  # as the failed reply reported it


class Endpoint:
    """HTTP to one server, with a deadline on every call and no secrets in errors. Safe to share between threads."""

    def __init__(self, settings: ModelSettings) -> None:
        self._key = (settings.api_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError("the API key holds a space or a character that is not ASCII; copy it again")
        self._server = address_of(settings)
        extra = dict(_strings(settings.extra_body))
        named = [text for path, text in extra.items() if re.search(_SECRET_NAME, path, re.IGNORECASE)]
        self._secrets = [self._key, *self._server.secrets, *named]
        # Any extra field may be a secret, but taking a word like "priority" out of a reply would damage its code.
        self._secrets_in_errors = [*self._secrets, *extra.values()]
        self.address = self._server.public
        self.has_key = bool(self._key)
        self.is_default = self.address == DEFAULT_BASE_URL
        self.names_responses = self._server.names_responses
        self._closed = threading.Event()

    def complete(self, body: Json, timeout_s: float, retries: int) -> Json:
        """A chat completion whose first choice has a message, for a request in either API.

        Only failures that cost nothing are retried. The SDK would also repeat those that may be billed.
        """
        deadline = time.monotonic() + timeout_s
        for attempt in range(retries):
            try:
                return self._post(body, deadline, timeout_s)
            except EndpointError as error:
                if error.maybe_billed or not error.transient:
                    raise
                pause = error.retry_after_s or min(0.5 * 2**attempt, 8) * random.uniform(0.75, 1)
                if time.monotonic() + pause > deadline:
                    detail = f"no reply within {timeout_s:g} s: {error.detail}"
                    raise EndpointError(self.address, detail, error.status, final=True) from None
                self._closed.wait(pause)
        return self._post(body, deadline, timeout_s)

    def shutdown_dates(self, timeout_s: float) -> dict[str, str | None]:
        """By model name. Free of charge. Not every server lists every name that it accepts."""
        deadline = time.monotonic() + timeout_s
        text = self._call(self._server.root, lambda sdk: sdk.models.with_streaming_response.list(), deadline, timeout_s)
        entries = _json_object(self.redact(text)).get("data")
        return {
            str(each["id"]): one_line(str(each["shutdown_date"]), 20) if each.get("shutdown_date") else None
            for each in (entries if isinstance(entries, list) else ())
            if isinstance(each, dict) and "id" in each
        }

    def model_names(self, timeout_s: float) -> list[str]:
        return list(self.shutdown_dates(timeout_s))

    def redact(self, text: str) -> str:
        return _without(self._secrets, text)

    def require_open(self) -> None:
        if self._closed.is_set():
            raise ModelError("the call to the model was cancelled")

    def close(self) -> None:
        self._closed.set()

    def _post(self, body: Json, deadline: float, timeout_s: float) -> Json:
        server, to_responses = self._server, is_responses_request(body)

        def send(sdk: openai.OpenAI) -> Any:
            # As `extra_body`, since the SDK refuses keywords that it does not know.
            if to_responses:
                named = body | {"model": server.deployment or body["model"]}
                return sdk.responses.with_streaming_response.create(model=named["model"], input=[], extra_body=named)
            return sdk.chat.completions.with_streaming_response.create(model="", messages=[], extra_body=body)

        text = self._call(server.root if to_responses else server.chat_root, send, deadline, timeout_s)
        # A value that the prompt holds too, such as a `prompt_cache_key` that names the kernel, belongs in the code.
        prompt = str(body.get("messages") or body.get("input"))
        reply = _json_object(
            _without([each for each in self._secrets if each == self._key or each not in prompt], text)
        )
        return self._completion(as_completion(reply) if to_responses else reply, text)

    def _call(self, url: str, send: Callable[[openai.OpenAI], Any], deadline: float, timeout_s: float) -> str:
        """The reply's body. The SDK's timeout restarts at every byte, so the deadline is kept from outside."""
        self.require_open()
        outcome: Future[str] = Future()

        def run(client: openai.OpenAI) -> None:
            try:
                with send(client) as response:
                    outcome.set_result(self._read(response))
            except Exception as error:
                if not outcome.done():
                    outcome.set_exception(error)

        try:
            # Each call has its own client, since closing it is what ends an abandoned call.
            with self._client(url, timeout_s) as client:
                threading.Thread(target=run, args=(client,), name="model call", daemon=True).start()
                while not wait([outcome], _POLL_S).done:
                    if self._closed.is_set() or time.monotonic() > deadline:
                        why = "the call was cancelled" if self._closed.is_set() else f"no reply within {timeout_s:g} s"
                        raise EndpointError(self.address, why, maybe_billed=True, final=True)
                return outcome.result()
        except ModelError:
            raise
        # No cause is chained, since the SDK's exceptions can quote the key.
        except openai.APIStatusError as error:
            raise self._error(error.response.text, error.status_code) from None
        except Exception as error:
            if isinstance(cause := error.__cause__ or error, EndpointError):  # older SDKs wrap what a hook raises
                raise cause from None
            sent = outcome.done() and type(cause).__name__ not in _NEVER_SENT
            detail = _without(self._secrets_in_errors, str(cause))
            raise EndpointError(self.address, detail, maybe_billed=sent) from None

    def _client(self, url: str, timeout_s: float) -> openai.OpenAI:
        is_azure = self._server.is_azure
        return openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the SDK insists on one
            default_query=self._server.query,
            default_headers={"api-key": self._key} if is_azure and self._key else None,
            max_retries=0,
            timeout=openai.Timeout(timeout_s + 1, connect=_CONNECT_TIMEOUT_S),
            # A redirect to another host loses the Authorization header, but would keep Azure's.
            http_client=openai.DefaultHttpxClient(
                verify=url.startswith("https:") or _shared_certificates(),
                follow_redirects=not is_azure,
                event_hooks={"response": [self._raise_for_status]},
            ),
        )

    def _raise_for_status(self, response: Any) -> None:
        """Before the SDK does, which would read an error's body however long it is."""
        if response.is_error:
            error = self._error(self._read(response), response.status_code)
            error.retry_after_s = _retry_after_s(response.headers)
            raise error

    def _read(self, response: Any) -> str:
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                detail, status = f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB", response.status_code
                raise EndpointError(self.address, detail, status, maybe_billed=status == 200, final=True)
        return body.decode(errors="replace")

    def _completion(self, reply: Json, text: str) -> Json:
        choices = reply.get("choices")
        choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
        if problem := reply.get("error") or choice.get("error"):
            code = str(problem.get("code")) if isinstance(problem, dict) else ""
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_CODE.get(code, 200)
            error = self._error(json.dumps({"error": problem}), status, began=bool(choice or reply.get("usage")))
        elif isinstance(choice.get("message"), dict) or choice.get("finish_reason"):
            # A model that spends the whole reply on thinking may send no message.
            message = choice["message"] if isinstance(choice.get("message"), dict) else {}
            kept = {name: reply[name] for name in ("id", "model", "usage") if name in reply}
            return kept | {"choices": [choice | {"message": message}]}
        else:
            error = self._error(f"not a chat completion: {text}", 200, began=True)
        error.usage = reply.get("usage")
        raise error

    def _error(self, text: str, status: int, *, began: bool = False) -> EndpointError:
        body = _json_object(text)
        error = body.get("error", body)
        if isinstance(error, dict) and "message" in error and "metadata" not in error:
            tags = ", ".join(error[key] for key in ("param", "code") if isinstance(error.get(key), str))
            text = f"{error['message']} ({tags})" if tags else str(error["message"])
        detail = _without(self._secrets_in_errors, text)[:2000] or "an empty body"
        return EndpointError(self.address, detail, status, maybe_billed=began or status in _GATEWAY_TIMEOUTS)


@functools.cache
def _shared_certificates() -> ssl.SSLContext:
    """Plain HTTP needs them only after a redirect, and loading them takes longer than the rest of a local call."""
    return ssl.create_default_context()


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 < (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    return None


def _strings(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every string in some JSON, with the names that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _strings(item, f"{path}.{name}")


def _without(secrets: list[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]").replace(json.dumps(secret)[1:-1], "[redacted]")
    return text


def _json_object(text: str) -> Json:
    try:
        data = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}
