"""The call log, which all of a command's processes share. Each call is appended at once, so a crash loses none."""

import contextlib
import hashlib
import inspect
import json
import math
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .values import Describer, Unrecordable, VirtualGpu

_MAX_DISTINCT_CALLS = 4096  # in one process
_MAX_CALLS_PER_FAMILY = 8  # an integer with more values than this is a step count, or a length that grows
_MAX_MAGNITUDES = 32  # of a family's integers, each of which is then recorded once


@dataclass(frozen=True)
class WatchedFunction:
    """A function whose calls are recorded."""

    name: str = ""
    must_launch: bool = False  # it is one of a file's possible entry points, and other calls do not count
    is_differentiated: Callable[[], bool] | None = None  # for an operator, whose body runs with gradients off
    namespace: object = None  # the globals of its file
    in_torch: bool = False  # then a call counts if it has a tensor, and the outermost of those is the entry point


class _ThreadState(threading.local):
    is_inside = False
    point: int | None = None


class CallLog:
    """Appends each recorded call, and each problem, to calls.jsonl. A repeated call is logged by its key alone."""

    def __init__(self, folder: Path, *, is_output_hidden: bool = True) -> None:
        # What an untimed benchmark gets. NaN cannot be taken for a result, but stops a script that rounds it.
        self.dummy_ms = 1.0 if is_output_hidden else math.nan
        self.launches = 0
        self.points = 0  # of benchmarks, so far
        self.timed: set[str] = set()  # the functions that benchmarks have called
        self.only: Collection[str] = ()  # if there are any, other functions are not recorded
        self.virtual_gpu: VirtualGpu | None = None
        self.explain: Callable[[BaseException], str] = lambda error: f"{type(error).__name__}: {error}"
        self._folder = folder
        # By family and benchmark point, as a benchmark may sweep an integer: each call's key, and its magnitudes.
        self._families: dict[tuple[str, int | None], dict[str, tuple[int, ...]]] = {}
        self._logged: set[str] = set()
        self._uncounted: set[str] = set()  # keys of calls that were passed over, so that their contents are read once
        self._calls = 0
        self._has_gradients = False
        self._thread = _ThreadState()

    @property
    def in_benchmark(self) -> bool:
        return self._thread.point is not None

    def write(self, **entry: Any) -> None:
        # Opened each time, since the program may close descriptors that it does not know.
        with contextlib.suppress(OSError), (self._folder / "calls.jsonl").open("ab", buffering=0) as log:
            log.write(json.dumps(entry).encode() + b"\n")

    @contextlib.contextmanager
    def benchmark_point(self) -> Iterator[None]:
        outer = self._thread.point
        if outer is None:
            self._thread.point, self.points = self.points, self.points + 1
        try:
            yield
        finally:
            self._thread.point = outer

    @contextlib.contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """A failure inside is logged, and whatever follows may still make calls."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            if type(error).__name__ not in ("Skipped", "SkipTest", "XFailed"):  # pytest's and unittest's
                self.write(failure=f"{what} failed: {self.explain(error)}")

    @contextlib.contextmanager
    def call(
        self,
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        function: WatchedFunction = WatchedFunction(),
    ) -> Iterator[None]:
        """Surrounds one call. Describes the arguments first, as the call may change them, and logs it if it returns."""
        if self._thread.is_inside or (self.only and function.name not in self.only) or self._is_own_backward(function):
            yield
            return
        with_gradients = (function.is_differentiated or sys.modules["torch"].is_grad_enabled)()
        describer = Describer(self.virtual_gpu, with_gradients=with_gradients)
        try:
            family, entry = self._entry(function.name, describer.call(signature, args, kwargs), describer)
        except Exception as error:
            family, entry = "", {"problem": str(error) if isinstance(error, Unrecordable) else repr(error)}
        # For a module, a function that makes its own tensors, or a call that no spec can make, record the inner calls.
        passed_over = ("opaque",) if function.in_torch else ("module", "opaque")
        is_plain = family and "tensor" in describer.kinds and describer.kinds.isdisjoint(passed_over)
        self._thread.is_inside = bool(is_plain) or not function.must_launch
        launches, calls = self.launches, self._calls
        if "call" in entry and is_plain:
            self.write(is_underway=True)
        try:
            yield
        except Exception as error:
            is_checkpointing = type(error).__name__ == "_StopRecomputationError"
            if not is_checkpointing and (self._calls == calls or self._thread.is_inside):
                self.write(problem=f"{function.name} raised {self.explain(error)}")
            raise
        finally:
            has_inner_calls, self._thread.is_inside = not self._thread.is_inside and self._calls > calls, False
        if function.must_launch and (
            has_inner_calls or not (is_plain if function.in_torch else self.launches > launches)
        ):
            if "call" in entry:
                self._uncounted.add(entry["key"])
                self.write(is_underway=False)
            return
        self.write(**entry)
        self._calls += "key" in entry
        self._has_gradients |= describer.has_gradients
        if "call" in entry:
            self._families.setdefault((family, self._thread.point), {})[entry["key"]] = _magnitudes(describer)
            self._logged.add(entry["key"])
            self.timed.update([function.name] * self.in_benchmark)

    def _is_own_backward(self, function: WatchedFunction) -> bool:
        """Whether the file's own backward pass makes the call, which is then part of the forward call's workload."""
        if not (function.must_launch and self._has_gradients) or sys.modules["torch"]._C._current_graph_task_id() < 0:
            return False
        frame: types.FrameType | None = sys._getframe()
        while frame and (package := str(frame.f_globals.get("__name__"))).partition(".")[0] != "torch":
            if frame.f_globals is function.namespace and frame.f_code.co_name == "backward":
                break  # above it, only its decorators remain
            if frame.f_globals is not function.namespace and not package.startswith((__package__, "contextlib")):
                return False
            frame = frame.f_back
        return True

    def _entry(self, name: str, call: dict[str, Any], describer: Describer) -> tuple[str, dict[str, Any]]:
        family = _digest((name, self.in_benchmark, describer.form))
        key, known = _digest((family, describer.integers)), self._families.get((family, self._thread.point), {})
        if key in self._logged or key in self._uncounted:
            return family, {"key": key}
        if is_crowded := len(known) >= _MAX_CALLS_PER_FAMILY:
            alike = {magnitudes: other for other, magnitudes in known.items()}
            if (own := _magnitudes(describer)) in alike or len(alike) >= _MAX_MAGNITUDES:
                return family, {"key": alike.get(own, next(reversed(known))), "crowded": True}
        if len(self._logged) >= _MAX_DISTINCT_CALLS:
            raise Unrecordable(f"a process made more than {_MAX_DISTINCT_CALLS} distinct calls")
        describer.read_contents(self._folder)
        call = {**call, "family": family, "function": name, "point": self._thread.point}
        return family, {"key": key, "call": call, "crowded": is_crowded}


def _magnitudes(describer: Describer) -> tuple[int, ...]:
    """Rounded logarithms. A counter then enters each at a value such as 46, which is unlikely to be a size too."""
    return tuple((number * number).bit_length() // 2 for number in describer.integers)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
