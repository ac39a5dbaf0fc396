"""Start-up patches that make jobs faster and change no result. A run loads the kernel file about 1,000 times."""

import ctypes
import functools
import inspect

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEPT_BYTES = 32 * 2**20  # the most that glibc takes as its mmap threshold


@functools.cache
def take_shortcuts() -> None:
    # `triton.jit` finds the end of each kernel by tokenising it, every time that its module is loaded.
    find = inspect.getblock
    block = functools.lru_cache(maxsize=256)(lambda lines: find(list(lines)))
    inspect.getblock = lambda lines: list(block(tuple(lines)))  # type: ignore[assignment]

    # torch queues the seed for other vendors' devices, with a formatted stack trace each time.
    for vendor in ("xpu", "mtia"):
        if hasattr(torch, vendor):
            getattr(torch, vendor).manual_seed_all = lambda seed: None

    # Executing IR frees and allocates large blocks all the time, and each fresh page costs a fault.
    _set_malloc_option(_M_MMAP_THRESHOLD, _KEPT_BYTES)
    _set_malloc_option(_M_TRIM_THRESHOLD, 8 * _KEPT_BYTES)


def keep_freed_memory() -> None:
    """For a short job whose many temporaries are larger than any mmap threshold."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**30)


def _set_malloc_option(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
