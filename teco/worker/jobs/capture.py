"""Records the calls that a kernel file's own tests and benchmarks make, or those of a TritonBench script."""

import ast
import contextlib
import inspect
import itertools
import random
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from teco.records.jobs.protocol import CaptureJob, Code
from teco.worker.device import Device
from teco.worker.faults import fault_from
from teco.worker.loading import load_module, scratch_copy, shown_file
from teco.worker.recorder.call_log import CallLog
from teco.worker.recorder.hooking import watch_entries
from teco.worker.recorder.triton_hooks import install_triton_hooks
from teco.worker.tracing import launches
from teco.worker.virtual.device import VirtualDevice
from teco.worker.virtual.recording import recording_on

_MAX_OPERATORS = 120_000  # about a minute of tracing
_MAX_PARAMETER_SETS = 32  # of one test
_SURVIVING = "__teco_surviving__"


class _TooManyOperators(Exception):
    pass


class _OperatorLimit(TorchDispatchMode):  # type: ignore[misc]
    """Stops a script that packs weights a column at a time. A count, unlike a clock, always stops at one place."""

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


def record_calls(job: CaptureJob, device: Device) -> None:
    log = CallLog(Path(job.folder))
    log.explain = lambda error: fault_from(error).of_original
    install_triton_hooks(log, skips_timing=True)
    watch_entries(lambda path: shown_file(path) == job.kernel.file, job.entries, log, in_torch=job.in_torch)
    with recording_on(device, log) if isinstance(device, VirtualDevice) else _on_a_real_gpu(device):
        module = load_module(job.kernel)
        if job.performance_script:
            torch.manual_seed(0)
            with log.surviving("the performance script"):
                _run_performance_script(job.performance_script, module, log)
            log.only = log.timed
        torch.manual_seed(0)
        _run_script(job.script, module, log)
        _run_what_was_not_called(job.script, module, log)


@contextlib.contextmanager
def _on_a_real_gpu(device: Device) -> Iterator[None]:
    with device.running(contents=True), launches.forced_autotuning(0, trial_runs=False):
        yield


def _run_script(script: Code, module: types.ModuleType, log: CallLog) -> None:
    """Runs it as `__main__`, except that a statement that fails does not keep the next from running."""

    def guarded(node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.If):
            node.body = list(map(guarded, node.body))
        guard = ast.Call(ast.Name(_SURVIVING, ast.Load()), [ast.Constant("a statement of the file's script")], [])
        return ast.copy_location(ast.With([ast.withitem(guard)], [node]), node)

    tree = ast.parse(script.source)
    tree.body = list(map(guarded, tree.body))
    sys.argv, module.__name__ = [script.file], "__main__"
    vars(module)[_SURVIVING] = log.surviving
    with contextlib.suppress(SystemExit):
        exec(compile(ast.fix_missing_locations(tree), scratch_copy(script), "exec"), vars(module))


def _run_what_was_not_called(script: Code, module: types.ModuleType, log: CallLog) -> None:
    called = {node.id for node in ast.walk(ast.parse(script.source)) if isinstance(node, ast.Name)}
    for name, value in list(vars(module).items()):
        if isinstance(value, triton.testing.Mark) and not getattr(value, "has_run", False):
            value.run()
        elif name.startswith("test") and inspect.isfunction(value) and name not in called:
            _run_test(value, [], log)
        elif name.startswith("Test") and isinstance(value, type) and name not in called:
            with log.surviving(name):
                for method, test in inspect.getmembers(value(), inspect.ismethod):
                    if method.startswith("test"):
                        _run_test(test, getattr(value, "pytestmark", []), log)


def _run_test(test: Any, outer_marks: list[Any], log: CallLog) -> None:
    """Runs a test as pytest would, but without fixtures."""
    marks = [*getattr(test, "pytestmark", []), *outer_marks]
    if any(mark.name == "skip" or (mark.name == "skipif" and mark.args[:1] == (True,)) for mark in marks):
        return
    axes = [_parameter_sets(*mark.args, **mark.kwargs) for mark in marks if mark.name == "parametrize"]
    every = list(itertools.islice(itertools.product(*axes), 2**16))
    chosen = random.Random(0).sample(range(len(every)), min(len(every), _MAX_PARAMETER_SETS))
    required = {name for name, item in inspect.signature(test).parameters.items() if item.default is item.empty}
    for index in sorted(chosen):
        keywords = {name: value for part in every[index] for name, value in part.items()}
        if missing := sorted(required - keywords.keys()):
            advice = "to run it with its fixtures, add `-- pytest FILE` to the command"
            log.write(failure=f"{test.__name__} was not run, as it needs `{missing[0]}`; {advice}")
            return
        with log.surviving(test.__name__):
            test(**keywords)


def _parameter_sets(argnames: Any, argvalues: Any, **_: Any) -> list[dict[str, Any]]:
    is_text = isinstance(argnames, str)
    names = argnames.replace(",", " ").split() if is_text else list(argnames)

    def values(row: Any) -> Any:
        return row.values if type(row).__name__ == "ParameterSet" else [row] if is_text and len(names) == 1 else row

    return [dict(zip(names, values(row), strict=False)) for row in argvalues]


def _run_performance_script(code: Code, module: types.ModuleType, log: CallLog) -> None:
    sys.modules["TritonBench_v1"] = types.ModuleType("TritonBench_v1")
    sys.modules[f"TritonBench_v1.{Path(str(module.__file__)).stem}"] = module
    sys.path.append(str(Path(code.file).parent.parent))
    script = load_module(code, name="teco_performance_script").performance_metrics()
    for note in build_inputs(script):
        log.write(failure=note)
    for position, inputs in enumerate(script.input_tensors):
        with log.benchmark_point(), log.surviving(f"input {position} of the performance script"):
            script.call_op(script.to_cuda(inputs))


def build_inputs(script: Any, most_operators: int = _MAX_OPERATORS) -> list[str]:
    """Fills the script's `input_tensors`, and gives a note if that had to stop early."""
    try:
        with _OperatorLimit(most_operators):
            script.get_input_tensors()
    except _TooManyOperators:
        cause = f"building more would take over {most_operators:,} torch operators"
        return [f"only the performance script's first {len(script.input_tensors)} inputs are used, as {cause}"]
    return []
