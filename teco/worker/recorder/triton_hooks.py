"""Tells the log when a kernel is launched, and which calls a benchmark makes. Benchmarks need not time anything."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .call_log import CallLog


def install_triton_hooks(log: CallLog, *, skips_timing: bool) -> None:
    """With `skips_timing`, and always on the virtual GPU, a benchmark makes each call once and is not timed."""
    import triton

    def skips() -> bool:
        return skips_timing or log.virtual_gpu is not None

    _count_launches(triton.runtime.jit.JITFunction, log)
    with contextlib.suppress(ImportError):  # it needs numpy
        _count_launches(importlib.import_module("triton.runtime.interpreter").InterpretedFunction, log)
    for name in ("do_bench", "do_bench_cudagraph"):
        setattr(triton.testing, name, _timer(getattr(triton.testing, name), log, skips))
    report = triton.testing.Mark.run

    @functools.wraps(report)
    def run(mark: Any, *args: Any, **kwargs: Any) -> Any:
        mark.has_run = True
        if not skips():
            with log.benchmark_point():
                return report(mark, *args, **kwargs)
        bound = inspect.signature(report).bind(mark, *args, **kwargs)
        return _call_every_point(mark, bound.arguments.get("kwargs", {}), log)

    triton.testing.Mark.run = run


def _count_launches(kind: Any, log: CallLog) -> None:
    run = kind.run

    @functools.wraps(run)
    def counted(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        log.launches += 1
        return run(kernel, *args, **kwargs)

    kind.run = counted


def _timer(real: Any, log: CallLog, skips: Callable[[], bool]) -> Callable[..., Any]:
    @functools.wraps(real)
    def timer(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "triton.runtime.autotuner":
            return real(fn, *args, **kwargs)
        with log.benchmark_point():
            if not skips():
                return real(fn, *args, **kwargs)
            fn()
        given = inspect.signature(real).bind(fn, *args, **kwargs).arguments
        count = len(given.get("quantiles") or ())
        return [log.dummy_ms] * max(count, 1) if count > 1 or given.get("return_mode") == "all" else log.dummy_ms

    return timer


def _call_every_point(mark: Any, keywords: dict[str, Any], log: CallLog) -> None:
    """What `perf_report` does, without tables or plots. One line may fail, as a comparison with cuBLAS does."""
    keywords = {name: value for name, value in keywords.items() if name not in ("diff_col", "save_precision")}
    for benchmark in mark.benchmarks if isinstance(mark.benchmarks, list | tuple) else [mark.benchmarks]:
        for x in benchmark.x_vals:
            sizes = x if isinstance(x, list | tuple) else [x] * len(benchmark.x_names)
            for line in benchmark.line_vals:
                point = dict(zip(benchmark.x_names, sizes, strict=False)) | {benchmark.line_arg: line}
                with log.benchmark_point(), log.surviving(f"the benchmark {mark.fn.__name__}"):
                    mark.fn(**point, **benchmark.args, **keywords)
