"""Provider differences: the request body, and workarounds for servers that reject part of it.

Providers are not listed by name. When a request fails, ChatModel looks for a workaround that matches the error's
text, and sends the request again with it. To add one: add a member to `Workaround`, the error's pattern to
`_ERROR_PATTERNS`, its effect to `request_body`, and a case to tests/llm/test_providers.py. Prices are in prices.py.
"""

import json
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

from teco.llm.endpoint import EndpointError, Json


class Workaround(Enum):
    """A change to the request that some servers need."""

    RENAME_TOKEN_LIMIT = auto()
    NO_TOKEN_LIMIT = auto()
    NO_TOOL_CHOICE = auto()
    TOOLS_IN_PROMPT = auto()
    NO_SYSTEM_ROLE = auto()


_OVERFLOW = (
    r"context.(length|size|window)|maximum context|(prompt|input) is too long|too many (input )?tokens"
    r"|exceeds the maximum number of tokens|maximum model length|request too large"
)
_UNSUPPORTED = r"(not support|unsupported|not enabled|not allowed|unrecognized|unknown (field|parameter))"
_TOOLS = r"\b(tools|tool use|(function|tool).calling)\b"
# In order of preference. A server may count the room for the reply against the context.
_ERROR_PATTERNS = {
    Workaround.RENAME_TOKEN_LIMIT: r"use .?max_completion_tokens",
    Workaround.NO_TOKEN_LIMIT: rf"max_(completion_|new_|output_)?tokens|{_OVERFLOW}",
    Workaround.NO_TOOL_CHOICE: r"tool.choice",
    Workaround.TOOLS_IN_PROMPT: (
        rf"{_UNSUPPORTED}.{{0,40}}{_TOOLS}|{_TOOLS}.{{0,40}}({_UNSUPPORTED}|requires)"
        r"|tool.choice|support tool use"
    ),
    Workaround.NO_SYSTEM_ROLE: rf"(system|developer).{{0,40}}{_UNSUPPORTED}|{_UNSUPPORTED}.{{0,40}}system",
}


def request_body(
    model: str, system: str, user: str, tools: Sequence[Json], limit: int, workarounds: Collection[Workaround]
) -> Json:
    """It has no `stop` and no temperature, which reasoning models refuse."""
    body: Json = {"model": model}
    if tools and Workaround.TOOLS_IN_PROMPT in workarounds:
        system += '\n\nTo call a tool, reply with only this JSON: {"name": ..., "arguments": {...}}. The tools:\n'
        system += "\n".join(json.dumps(tool["function"]) for tool in tools)
    elif tools:
        body["tools"] = list(tools)
        if Workaround.NO_TOOL_CHOICE not in workarounds:
            body["tool_choice"] = "required"
    if system and Workaround.NO_SYSTEM_ROLE not in workarounds:
        body["messages"] = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    else:
        body["messages"] = [{"role": "user", "content": f"{system}\n\n{user}".lstrip()}]
    if Workaround.NO_TOKEN_LIMIT not in workarounds:
        body["max_completion_tokens" if Workaround.RENAME_TOKEN_LIMIT in workarounds else "max_tokens"] = limit
    return body


def workaround_for(error: EndpointError, tried: Collection[Workaround]) -> Workaround | None:
    if error.status in (None, 401, 403, 429):
        return None
    untried = (each for each in _ERROR_PATTERNS if each not in tried)
    return next((each for each in untried if re.search(_ERROR_PATTERNS[each], error.detail, re.IGNORECASE)), None)


def is_overflow(error: EndpointError) -> bool:
    return error.status == 413 or bool(re.search(_OVERFLOW, error.detail, re.IGNORECASE))
