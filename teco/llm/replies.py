"""Parses a model's reply: its text and tool calls, including calls that it wrote as JSON in the text."""

import ast
import contextlib
import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_FENCE = re.compile(r"^[ \t]*(`{3,})[^`\n]*\n(.*?)^[ \t]*\1[ \t\r]*$", re.MULTILINE | re.DOTALL)
_JSON_START = re.compile(r'\{\s*"|\[\s*\{')
_MOST_JSON_STARTS = 200
_CUT_OFF_REASONS = ("length", "max_tokens", "model_length", "content_filter")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # decoded as far as possible, and not yet validated


@dataclass(frozen=True)
class Reply:
    text: str  # without the model's thinking
    calls: tuple[ToolCall, ...]
    cut_off: bool


def read_reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    message = choice["message"]
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    text = content.rpartition("</think>")[2] if isinstance(content, str) else ""
    declared = message.get("tool_calls") or [message.get("function_call")]
    calls = _calls(declared) or tuple(call for value in json_values(text) for call in _calls(value))
    return Reply(text, calls, cut_off=str(choice.get("finish_reason")).lower() in _CUT_OFF_REASONS)


def decoded(value: Any) -> Any:
    """The data in a string of JSON, of JSON in JSON, or of a Python literal. Anything else is unchanged."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return decoded(json.loads(value, strict=False))
    try:
        literal = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, SystemError):
        return value
    return literal if isinstance(literal, dict | list) else value


def listed(value: Any) -> list[Any]:
    """A list, from one that was sent as a string, or from its only item."""
    value = decoded(value)
    return value if isinstance(value, list) else [value]


def json_values(text: str) -> Iterator[Any]:
    """The outermost JSON objects, and lists of them, that appear in the text."""
    decoder, position = json.JSONDecoder(strict=False), 0
    for _ in range(_MOST_JSON_STARTS):
        if not (start := _JSON_START.search(text, position)):
            return
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
        else:
            yield value


def code_blocks(text: str) -> list[str]:
    """A block that is never closed does not count."""
    return [textwrap.dedent(match[2]) for match in _FENCE.finditer(text)]


def unfenced(code: str) -> str:
    match = _FENCE.fullmatch(code.strip())
    return match[2] if match else code


def _calls(value: Any) -> tuple[ToolCall, ...]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if isinstance(call, dict) and "name" in call and call.keys() & {"arguments", "parameters"}:
            name = str(call["name"]).removeprefix("functions.")
            calls.append(ToolCall(name, decoded(call.get("arguments", call.get("parameters")))))
    return tuple(calls)
