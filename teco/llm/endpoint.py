import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any
from urllib.parse import unquote, urlsplit

import openai

from teco.llm.settings import ModelSettings
from teco.records.errors import InputError, ModelError
from teco.records.text import one_line

DEFAULT_BASE_URL = "https://api.openai.com/v1"
_CONNECT_TIMEOUT_S = 5.0
_POLL_S = 0.05
_SHORTEST_SECRET = 8  # placeholders such as "x" or "EMPTY" are not secrets, and also occur in code

Json = dict[str, Any]


class EndpointError(ModelError):
    """A failed request. `status` is None if nothing answered, and 200 if the answer was not a chat completion."""

    def __init__(self, address: str, detail: str, status: int | None = None) -> None:
        outcome = f"answered {status}" if status else "did not answer"
        super().__init__(f"the model endpoint {address} {outcome}: {one_line(detail, 300)}")
        self.detail, self.status = detail, status


class Endpoint:
    """HTTP to one server, with a deadline on every call and no secrets in errors. Safe to share between threads."""

    def __init__(self, settings: ModelSettings) -> None:
        url = (settings.base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_BASE_URL).strip()
        self._url = url.rstrip("/").removesuffix("/chat/completions")
        self._key = (settings.api_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError("the API key holds a space or a character that is not ASCII; copy it again")
        self.address = _public_address(self._url)
        secrets = (self._key, unquote(urlsplit(self._url).password or ""))
        self._secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        self.has_key = bool(self._key)
        self.is_default = self._url == DEFAULT_BASE_URL
        self._closed = threading.Event()

    def complete(self, body: Json, timeout_s: float, retries: int) -> Json:
        """A chat completion whose first choice has a message."""

        def post(client: openai.OpenAI, attempt: int = 0) -> Json:
            try:
                return self._completion(client.chat.completions.with_raw_response.create(**body).text)
            except EndpointError as error:
                # The SDK retries by HTTP status, so it misses a transient failure inside a 200.
                transient = error.status == 429 or (error.status or 0) >= 500
                if not transient or attempt >= min(retries, 2):
                    raise
            time.sleep(0.5 * 2**attempt)
            return post(client, attempt + 1)

        return self._call(post, timeout_s, retries)

    def model_names(self, timeout_s: float) -> list[str]:
        """Free of charge. Not every server lists every name that it accepts."""
        listing = self._call(lambda client: _json_object(client.models.with_raw_response.list().text), timeout_s, 0)
        entries = listing.get("data")
        if not isinstance(entries, list):
            return []
        return [self.redact(str(each["id"])) for each in entries if isinstance(each, dict) and "id" in each]

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def close(self) -> None:
        self._closed.set()

    def _call(self, work: Callable[[openai.OpenAI], Json], timeout_s: float, retries: int) -> Json:
        """The SDK's timeout restarts at every byte and every retry, so the deadline is kept from outside."""
        deadline = time.monotonic() + timeout_s
        outcome: Future[Json] = Future()

        def run(client: openai.OpenAI) -> None:
            try:
                outcome.set_result(work(client))
            except Exception as error:
                outcome.set_exception(error)

        try:
            # Each call has its own client, since closing it is what stops an abandoned call from retrying.
            with self._client(timeout_s, retries) as client:
                if not self._closed.is_set():
                    threading.Thread(target=run, args=(client,), name="model call", daemon=True).start()
                while not wait([outcome], _POLL_S).done:
                    if self._closed.is_set():
                        raise ModelError("the call to the model was cancelled")
                    if time.monotonic() > deadline:
                        raise EndpointError(self.address, f"no reply within {timeout_s:g} s")
                return outcome.result()
        except ModelError:
            raise
        # No cause is chained, since the SDK's exceptions can quote the key.
        except openai.APIStatusError as error:
            raise self._error(error.response.text, error.status_code) from None
        except Exception as error:
            raise EndpointError(self.address, self.redact(str(error.__cause__ or error))) from None

    def _client(self, timeout_s: float, retries: int) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",  # the SDK insists on one
            max_retries=retries,
            timeout=openai.Timeout(timeout_s + 1, connect=_CONNECT_TIMEOUT_S),
        )

    def _completion(self, text: str) -> Json:
        reply = _json_object(self.redact(text))
        choices = reply.get("choices")
        choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
        if error := reply.get("error") or choice.get("error"):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            raise self._error(json.dumps({"error": error}), int(code) if re.fullmatch(r"[45]\d\d", code) else 200)
        if not isinstance(choice.get("message"), dict):
            raise self._error(f"not a chat completion: {text}", 200)
        return reply

    def _error(self, text: str, status: int) -> EndpointError:
        body = _json_object(text)
        error = body.get("error", body)
        if isinstance(error, dict) and "message" in error and "metadata" not in error:
            tags = ", ".join(error[key] for key in ("param", "code") if isinstance(error.get(key), str))
            text = f"{error['message']} ({tags})" if tags else str(error["message"])
        return EndpointError(self.address, self.redact(text)[:2000] or "an empty body", status)


def _public_address(url: str) -> str:
    """The URL without the parts that can hold a secret."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return one_line(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
    raise InputError("the base URL must look like http://localhost:8000/v1 or https://HOST/v1")


def _json_object(text: str) -> Json:
    try:
        data = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}
