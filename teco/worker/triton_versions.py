"""Shims for the differences between Triton versions. docs/environments.md lists those that were tried."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

_CACHE_BYTES = 256 * 2**20  # as in do_bench


def triton_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", triton.__version__)[:2])


def benchmark_cache() -> Any:
    """What do_bench zeroes between calls to empty the L2 cache. Drivers supply it from Triton 3.2."""
    driver = triton.runtime.driver.active
    if hasattr(driver, "get_empty_cache_for_benchmark"):
        return driver.get_empty_cache_for_benchmark()
    return torch.empty(_CACHE_BYTES // 4, dtype=torch.int32, device="cuda")


def descriptor_flags(descriptor: Any) -> list[bool]:
    """What an emulated tensor descriptor passes after its strides: nothing in Triton 3.4, and more since."""
    padding = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
    return padding + ([descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else [])


def time_on_the_virtual_clock() -> None:
    """Before Triton 3.3, do_bench puts its times in a tensor, which would lose them here."""
    if triton_version() < (3, 3):
        triton.testing.do_bench = triton.runtime.autotuner.do_bench = _bench_once


def _bench_once(
    fn: Callable[[], Any],
    warmup: float = 0,
    rep: float = 0,
    grad_to_none: Any = None,
    quantiles: Sequence[float] | None = None,
    **_: Any,
) -> float | list[float]:
    start, end = torch.cuda.Event(), torch.cuda.Event()
    fn()  # may autotune
    start.record()
    fn()
    end.record()
    ms = float(start.elapsed_time(end))
    return [ms] * len(quantiles) if quantiles and len(quantiles) > 1 else ms
