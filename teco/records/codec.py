"""Converts records to and from JSON.

Decoding builds only the types that the receiver names, so a message can never run code. A record
inside a union carries its class name under "type". Unknown fields are ignored and missing ones take
their defaults, which lets records grow.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_PLAIN = frozenset({type(None), bool, int, float, str})


class DecodeError(ValueError):
    """The data does not have the form of the record that was asked for."""


def encode(value: Any, hint: Any = None) -> Any:
    """Plain JSON data for a record. `hint` is its declared type, which says whether it needs a tag."""
    if type(value) in _PLAIN:
        return value
    if dataclasses.is_dataclass(value):
        record: Any = type(value)
        fields = {name: encode(getattr(value, name), kind) for name, kind in _fields(record).items()}
        return {"type": type(value).__name__, **fields} if _is_tagged(hint) else fields
    members = _members(hint)
    if isinstance(value, Mapping):
        return {key: encode(item, members[-1]) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item, members[0]) for item in value]
    return value


def dumps(value: Any, hint: Any = None) -> str:
    return json.dumps(encode(value, hint))


def loads(kind: type[T], text: str | bytes) -> T:
    return typing.cast(T, loads_any(kind, text))


def loads_any(hint: Any, text: str | bytes) -> Any:
    """Like `loads`, for hints that are not classes, such as unions."""
    try:
        return decode(hint, json.loads(text))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DecodeError(f"not JSON: {error}") from error


def decode(hint: Any, data: Any) -> Any:
    if type(data) is hint and hint in _PLAIN:
        return data
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _decode_union(members, data)
    if dataclasses.is_dataclass(hint) and isinstance(data, dict):
        return _decode_record(hint, data)
    if origin is tuple and isinstance(data, list):
        kinds = [members[0]] * len(data) if members[-1] is Ellipsis else members
        if len(kinds) == len(data):
            return tuple(map(decode, kinds, data))
    if origin in (dict, Mapping) and isinstance(data, dict):
        return {key: decode(members[1], item) for key, item in data.items()}
    if hint is float and type(data) is int:
        return float(data)
    if type(data) is hint or (origin is Literal and data in members):
        return data
    expected = " or ".join(map(repr, members)) if origin is Literal else getattr(hint, "__name__", hint)
    raise DecodeError(f"expected {expected}, got {repr(data)[:80]}")


def prepare(hint: Any) -> None:
    """Reads the fields of every record that `hint` can hold, which each fork would otherwise do again."""
    waiting = [hint]
    for each in waiting:
        is_record = bool(dataclasses.is_dataclass(each))
        inner = _fields(each).values() if is_record else typing.get_args(each)
        waiting += [kind for kind in inner if kind not in waiting]


def _decode_union(options: tuple[Any, ...], data: Any) -> Any:
    if type(data) in options:
        return data
    if isinstance(data, dict) and "type" in data:
        options = tuple(option for option in options if getattr(option, "__name__", "") == data["type"])
    problems = []
    for option in options:
        try:
            return decode(option, data)
        except DecodeError as error:
            problems.append(str(error))
    raise DecodeError(problems[0] if problems else f"unknown record type {data['type']!r}")


def _decode_record(kind: Any, data: dict[str, Any]) -> Any:
    values = {}
    for name, hint in _fields(kind).items():
        try:
            if name in data:
                values[name] = decode(hint, data[name])
        except DecodeError as error:
            raise DecodeError(f"{name}: {error}") from error
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise DecodeError(f"{kind.__name__}: {error}") from error


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


@functools.cache
def _is_tagged(hint: Any) -> bool:
    return sum(map(dataclasses.is_dataclass, _options(hint))) > 1


@functools.cache
def _members(hint: Any) -> tuple[Any, ...]:
    return next(filter(None, map(typing.get_args, _options(hint))), (None,))


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
