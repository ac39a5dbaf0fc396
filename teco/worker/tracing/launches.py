"""Hooks into Triton's JIT and autotuner, the same on both devices."""

import contextlib
import dataclasses
import functools
import linecache
import math
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import torch
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from teco.records.kernel import Location
from teco.records.profile import ChosenConfig
from teco.worker import interpreter
from teco.worker.faults import fault_from
from teco.worker.inputs.arguments import dtype_name, storage_key
from teco.worker.loading import is_user_file, shown_file
from teco.worker.tracing import trace
from teco.worker.tracing.trace import LaunchEvent
from teco.worker.triton_versions import descriptor_flags

# A launcher takes the grid, the stream, the function, two kinds of metadata and two hooks first.
_LAUNCHER_PREFIX = 9
_RESETS = ("reset_to_zero", "reset_idx", "user_defined_pre_hook")  # an autotuner's attributes, in several versions


@functools.cache
def install_hooks() -> None:
    _wrap(CompiledKernel, "_init_handles", _load_and_watch)
    _wrap(JITFunction, "run", _note_failures)
    _wrap(Autotuner, "_bench", _bench_unrecorded)
    if hasattr(Autotuner, "check_disk_cache"):  # from Triton 3.4
        _wrap(Autotuner, "check_disk_cache", _tune_afresh)


def launch_event(compiled: Any, launcher_arguments: Sequence[Any]) -> LaunchEvent:
    x, y, z = map(int, launcher_arguments[:3])
    given, source = launcher_arguments[_LAUNCHER_PREFIX:], compiled.src
    names = source.fn.arg_names
    constants = {key if isinstance(key, str) else _path(names, key): v for key, v in source.constants.items()}
    # Before Triton 3.3, launchers are not given the constexpr arguments.
    given_names = names if len(given) == len(names) else [p.name for p in source.fn.params if not p.is_constexpr]
    values = dict(zip(given_names, given, strict=True))
    on_chip = compiled.metadata.target.arch >= 90
    passed = tuple(item for name, value in values.items() for item in _flattened(name, value, constants, on_chip))
    return LaunchEvent(compiled, (x, y, z), {name: values.get(name, constants.get(name)) for name in names}, passed)


def tensor_of(value: Any) -> torch.Tensor | None:
    """The tensor behind a pointer argument, which may be any object with a `data_ptr`."""
    if isinstance(value, torch.Tensor):
        return value
    held = getattr(value, "__dict__", {}).values() if hasattr(value, "data_ptr") else ()
    return next((item for item in held if isinstance(item, torch.Tensor)), None)


def kernel_location(compiled: Any) -> Location:
    function = compiled.src.fn.fn
    first = function.__code__.co_firstlineno  # of its first decorator
    lines = linecache.getlines(function.__code__.co_filename)[first - 1 :]
    offset = next((index for index, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return Location(shown_file(function.__code__.co_filename), first + offset, function.__name__)


@contextlib.contextmanager
def forced_autotuning(index: int, *, trial_runs: bool) -> Iterator[None]:
    """Autotuners take their `index`th usable configuration. With `trial_runs` they first run it, as they would."""

    def choose(prune: Callable[..., Any], tuner: Any, kwargs: Any) -> list[Any]:
        configs = list(prune(tuner, kwargs))
        if recorded := trace.active():
            recorded.autotune_configs = max(recorded.autotune_configs, len(configs))
            recorded.autotune_resets |= any(getattr(tuner, name, None) for name in _RESETS)
        tuner.teco_settled = False
        return configs[index % len(configs) :] + configs[: index % len(configs)]

    def bench(real: Callable[..., Any], tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
        if tuner.teco_settled or not _usable(tuner, config, args, meta | config.all_kwargs()):
            return [math.inf] * 3
        tuner.teco_settled = True
        if trial_runs:
            tuner.do_bench = lambda kernel_call, **_: kernel_call()
            real(tuner, *args, config=config, **meta)
        return [0.0] * 3

    with patched(Autotuner, "prune_configs", choose), patched(Autotuner, "_bench", bench):
        yield


@contextlib.contextmanager
def as_if_tuned_before() -> Iterator[None]:
    """Autotuners skip their own `pre_hook` and `reset_to_zero`, which run only on the call that tunes."""

    def choose(prune: Callable[..., Any], tuner: Any, kwargs: Any) -> Any:
        undo.callback(setattr, tuner, "pre_hook", tuner.pre_hook)
        tuner.pre_hook = lambda *_, **__: None
        return prune(tuner, kwargs)

    with contextlib.ExitStack() as undo, patched(Autotuner, "prune_configs", choose):
        yield


def share_of_configs(index: int, shares: int) -> contextlib.AbstractContextManager[None]:
    """Autotuners try only every `shares`th configuration."""

    def choose(prune: Callable[..., Any], tuner: Any, kwargs: Any) -> list[Any]:
        configs = list(prune(tuner, kwargs))
        return configs[index % len(configs) :: shares]

    return patched(Autotuner, "prune_configs", choose) if shares > 1 else contextlib.nullcontext()


@contextlib.contextmanager
def following_lines(module: ModuleType) -> Iterator[None]:
    """Inside, the lines that run in the module go to the active trace. Launches pause that, as it slows all Python."""

    def note(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_globals is not vars(module):
            return None
        if event == "line" and (recorded := trace.active()):
            recorded.host_lines.add(frame.f_lineno)
        return note

    def paused(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _tracing_with(None):
            return run(*args, **kwargs)

    with patched(JITFunction, "run", paused), _tracing_with(note):
        yield


@contextlib.contextmanager
def _tracing_with(function: Any) -> Iterator[None]:
    outer = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(outer)


@contextlib.contextmanager
def patched(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replaces a method with `wrapper(original, self, ...)`."""
    original = _wrap(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> Any:
    original = getattr(owner, name)
    setattr(owner, name, lambda self, /, *args, **kwargs: wrapper(original, self, *args, **kwargs))
    return original


def _flattened(path: str, value: Any, constants: Container[str], on_chip: bool) -> Iterator[tuple[str, Any]]:
    """Flattens a tuple or a tensor descriptor into IR parameters, as the compiler does."""
    if path in constants:
        return
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _flattened(f"{path}[{index}]", item, constants, on_chip)
    elif hasattr(value, "block_shape"):  # a tensor descriptor, which GPUs before Hopper only emulate
        extent = [*value.shape, *value.strides]
        emulation = [] if on_chip else [*extent, *descriptor_flags(value)]
        yield from ((path, item) for item in [value.base, *emulation, *extent])
    else:
        yield path, value


def _usable(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        with trace.recording(None):
            if config.pre_hook:  # it may set a descriptor's block, which is part of what is compiled
                config.pre_hook(tuner.nargs | kwargs)
            tuner.fn.run(*args, **kwargs | {"warmup": True})._init_handles()
    except Exception as error:
        if fault_from(error).kind == "out_of_resources" or "CompileTimeAssertion" in type(error).__name__:
            return False
        raise
    return True


def _load_and_watch(load: Callable[[Any], None], compiled: Any) -> None:
    if compiled.module is not None:
        return
    load(compiled)
    attribute = "_run" if "_run" in vars(compiled) else "run"
    launcher = vars(compiled)[attribute]
    if hasattr(launcher, "bind"):
        launcher.bind(compiled)

    def launch(*arguments: Any) -> None:
        launcher(*arguments)
        if (recorded := trace.active()) is not None:
            with torch._C.DisableTorchFunction():
                _record(recorded, launch_event(compiled, arguments))

    setattr(compiled, attribute, launch)


def _record(recorded: trace.Trace, event: LaunchEvent) -> None:
    if not math.prod(event.grid):
        return
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # its own would make a cycle
    chain = tuple(
        Location(shown_file(frame.f_code.co_filename), frame.f_lineno, frame.f_code.co_name)
        for frame in reversed(frames)
        if is_user_file(frame.f_code.co_filename)
    )
    tuners = [frame.f_locals["self"] for frame in frames if frame.f_code is Autotuner.run.__code__]
    tuners = [tuner for tuner in tuners if tuner.base_fn is event.compiled.src.fn.fn]  # a hook may launch another
    recorded.autotune_keys.update(repr(key) for tuner in tuners for key in tuner.cache)
    recorded.has_unguarded_launch |= not recorded.device_guards
    config, filled = _chosen(tuners[0]) if tuners else None, frozenset(recorded.from_kernels)
    recorded.launches.append(dataclasses.replace(event, chain=chain, config=config, from_kernels=filled))
    tensors = {i: t for i, (_, value) in enumerate(event.passed) if (t := tensor_of(value)) is not None}
    try:
        kernel = interpreter.load_kernel(event.compiled.asm["ttir"])
        read, written = kernel.read_arguments, kernel.written_arguments
        recorded.writes_indirectly |= kernel.writes_indirectly
    except interpreter.UnsupportedKernel:
        read = written = frozenset(tensors)
    recorded.note_reads({storage_key(tensors[index]) for index in read & tensors.keys()})
    for tensor in (tensors[index] for index in written & tensors.keys()):
        recorded.written.add(storage_key(tensor))
        recorded.from_kernels.add(storage_key(tensor))
        recorded.rounded[storage_key(tensor)] = dtype_name(tensor.dtype)


def _chosen(tuner: Any) -> ChosenConfig:
    config = tuner.best_config
    plain = {key: value for key, value in config.kwargs.items() if value is None or type(value) in (bool, int, str)}
    options = {"num_ctas": config.num_ctas if config.num_ctas != 1 else None, "maxnreg": config.maxnreg}
    return ChosenConfig(
        index=next((index for index, other in enumerate(tuner.configs) if other is config), 0),
        kwargs=plain,
        has_objects=len(plain) < len(config.kwargs),
        options={name: value for name, value in options.items() if value},
        pre_hook=config.pre_hook and getattr(config.pre_hook, "__qualname__", "<callable>"),
    )


def _note_failures(run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run(function, *args, **kwargs)
    except Exception as error:
        if (recorded := trace.active()) is not None:
            recorded.failed_launches.append(error)
        raise


def _bench_unrecorded(bench: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with trace.recording(None):
        return bench(tuner, *args, **kwargs)


def _tune_afresh(check: Callable[..., bool], tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
    """A forced or estimated choice must not reach Triton's cache, where a real GPU would take it as measured."""
    benchmark()
    return False


def _path(names: Sequence[str], key: int | tuple[int, ...]) -> str:
    first, *inner = (key,) if isinstance(key, int) else key
    return names[first] + "".join(f"[{index}]" for index in inner)
