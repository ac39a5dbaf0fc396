"""One log for all of the command's processes. Each call is appended at once, so a crash loses nothing."""

import contextlib
import hashlib
import inspect
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .values import Describer, Unrecordable

_MOST_DISTINCT_CALLS = 4096  # in one process
_MOST_IN_A_FAMILY = 8  # an integer with more values than this is a seed or a step count


class Logbook:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._families: dict[str, list[str]] = {}
        self._distinct = 0
        self._thread = threading.local()

    def write(self, **entry: Any) -> None:
        # Opened each time, since the program may close descriptors that it does not know.
        with contextlib.suppress(OSError), (self._folder / "calls.jsonl").open("ab", buffering=0) as log:
            log.write(json.dumps(entry).encode() + b"\n")

    @contextlib.contextmanager
    def call(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Looks before the call, which may change its arguments, and writes only if it returns."""
        if getattr(self._thread, "is_inside", False):
            yield
            return
        try:
            family, entry = self._entry(signature, args, kwargs)
        except Exception as error:
            family, entry = "", {"problem": str(error) if isinstance(error, Unrecordable) else repr(error)}
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False
        self.write(**entry)
        if "call" in entry:
            self._families.setdefault(family, []).append(entry["key"])
            self._distinct += 1

    def _entry(
        self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        describer = Describer()
        call = describer.call(signature, args, kwargs)
        family = _digest(describer.form)
        key, known = _digest((family, describer.integers)), self._families.get(family, [])
        if key in known:
            return family, {"key": key}
        if len(known) >= _MOST_IN_A_FAMILY:
            return family, {"key": known[0], "crowded": True}
        if self._distinct >= _MOST_DISTINCT_CALLS:
            raise Unrecordable(f"a process made more than {_MOST_DISTINCT_CALLS} distinct calls")
        describer.read_contents(self._folder)
        return family, {"key": key, "call": {**call, "family": family}}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
