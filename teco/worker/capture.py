"""Finds the workload of a file without a spec, by running the code that calls it."""

import contextlib
import functools
import inspect
import sys
import time
import types
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from teco.records.calls import Call
from teco.records.errors import InputError
from teco.records.protocol import CaptureJob, Discovery
from teco.records.workload import Case
from teco.worker import ir, launches
from teco.worker.device import Device
from teco.worker.faults import fault_from
from teco.worker.loading import execute, load_module, resolve
from teco.worker.recipes import save_recipe, size_variables
from teco.worker.signatures import Arguments, describe_call, named_values, same
from teco.worker.targets import describe_target
from teco.worker.virtual.sketch import SampleKeeper

_MAX_CALLS = 64
_MOST_OPERATORS = 120_000  # about a minute of tracing
_TEST_SECONDS = 15.0  # after this, the file's own test goes on without computing values


class _TooManyOperators(Exception):
    pass


class _OperatorLimit(TorchDispatchMode):  # type: ignore[misc]
    """Some scripts pack weights a column at a time. A count, unlike a clock, stops them at the same place each run."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._left = most

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._left -= 1
        if self._left < 0:
            raise _TooManyOperators
        return operator(*args, **kwargs or {})


class _Recorder:
    """Saves each distinct outermost call of an entry, if it launches a kernel."""

    def __init__(self, job: CaptureJob, module: types.ModuleType) -> None:
        self.cases: dict[str, dict[Call, Case]] = {name: {} for name in job.entries}
        self.notes: list[str] = []
        self.launches = 0
        self.samples = SampleKeeper()
        self.index = 0
        self._job = job
        self._namespace = dict(vars(module))
        self._depth = 0
        for name in job.entries:
            self._intercept(module, name)

    def _intercept(self, module: types.ModuleType, name: str) -> None:
        function = resolve(module, name)

        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._depth:
                return function(*args, **kwargs)
            return self._record(name, function, Arguments(args, kwargs))

        owner, _, attribute = name.rpartition(".")
        if owner:
            setattr(resolve(module, owner), attribute, staticmethod(recorded))
        for alias, value in self._namespace.items():
            if same(value, function) and (alias == name or alias not in self._job.entries):
                setattr(module, alias, recorded)

    def _record(self, name: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        call, known = describe_call(named_values(function, arguments)), self.cases[name]
        case = None
        if call not in known and len(known) < _MAX_CALLS:
            case = Case(_label(call), self._job.group, self.index, size_variables(call))
            try:
                save_recipe(Path(self._job.recipes), case, arguments, self._namespace, self.samples.sample_of)
            except Exception as error:
                self.notes.append(f"a call of {name} is left out, as its arguments cannot be saved: {error}")
                case = None
            self.index += 1
        before = self.launches
        self._depth += 1
        try:
            return arguments.call(function)
        finally:
            self._depth -= 1
            if case is not None and self.launches > before:
                known[call] = case


def discover(job: CaptureJob, device: Device) -> Discovery:
    own_calls = job.kind == "own_calls"
    with device.running(contents=own_calls, deadline=time.monotonic() + _TEST_SECONDS):
        module = load_module(job.kernel)
        targets = {name: describe_target(module, name) for name in job.entries}
        recorder = _Recorder(job, module)
        torch.manual_seed(0)
        (_run_own_calls if own_calls else _run_performance_script)(job, module, recorder)
    counts = Counter({name: len(cases) for name, cases in recorder.cases.items() if cases})
    if not counts:
        raise InputError("; ".join(["no call in it launches a Triton kernel", *recorder.notes[:1]]))
    entries = tuple(name for name, _ in counts.most_common())
    cases = tuple(recorder.cases[entries[0]].values())
    return Discovery(targets[entries[0]], cases, notes=tuple(recorder.notes), entries=entries)


def _run_own_calls(job: CaptureJob, module: types.ModuleType, recorder: _Recorder) -> None:
    skipped = False

    def run_if_possible(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal skipped
        recorder.launches += 1
        try:
            return run(kernel, *args, **kwargs)
        except (ir.TooSlow, ir.UnsupportedKernel):
            skipped = True
            return None

    sys.argv, module.__name__ = [job.kernel.file], "__main__"
    try:
        with (
            launches.patched(JITFunction, "run", run_if_possible),
            launches.forced_autotuning(0, trial_runs=False),
        ):
            with contextlib.suppress(SystemExit):
                execute(job.script, module)
            if not recorder.launches:
                for test in _uncalled_tests(module):
                    test()
    except Exception as error:
        if not any(recorder.cases.values()) or (isinstance(error, AssertionError) and not skipped):
            raise
        recorder.notes.append(f"the file's own test stopped early: {fault_from(error).of_original}")


def _uncalled_tests(module: types.ModuleType) -> list[Callable[[], Any]]:
    tests = [value for name, value in vars(module).items() if name.startswith("test") and inspect.isfunction(value)]
    return [test for test in tests if not inspect.signature(test).parameters]


def _run_performance_script(job: CaptureJob, module: types.ModuleType, recorder: _Recorder) -> None:
    def count(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        recorder.launches += 1

    sys.modules["TritonBench_v1"] = types.ModuleType("TritonBench_v1")
    sys.modules[f"TritonBench_v1.{Path(job.kernel.file).stem}"] = module
    sys.path.append(str(Path(job.script.file).parent.parent))
    with (
        recorder.samples,
        launches.patched(JITFunction, "run", count),
        launches.patched(Autotuner, "run", count),
    ):
        script = load_module(job.script, name="teco_performance_script").performance_metrics()
        recorder.notes += build_inputs(script)
        for position, inputs in enumerate(script.input_tensors):
            # Indices then match the script's recorded results, when it makes one call per input.
            recorder.index = max(recorder.index, position)
            try:
                script.call_op(script.to_cuda(inputs))
            except Exception as error:
                recorder.notes.append(f"input {position} of the performance script: {fault_from(error).of_original}")


def build_inputs(script: Any, most_operators: int = _MOST_OPERATORS) -> list[str]:
    """Fills the script's `input_tensors`, and gives a note if that had to stop early."""
    try:
        with _OperatorLimit(most_operators):
            script.get_input_tensors()
    except _TooManyOperators:
        cause = f"building more would take over {most_operators:,} torch operators"
        return [f"only the performance script's first {len(script.input_tensors)} inputs are used, as {cause}"]
    return []


def _label(call: Call) -> str:
    shapes: dict[str, str] = {}
    for path, meta in call.tensors().items():
        shapes.setdefault("x".join(map(str, meta.shape)) + f" {meta.dtype}", path)
    return ", ".join([f"{path} {shape}" for shape, path in shapes.items()][:3]) or str(call.sizes())
