"""The Experienced Code Optimizer: faster Triton kernels, with the evidence.

`teco.optimize`, `check`, `profile` and `query` return the records that the commands print with `--json`.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from teco.moves import OldPathFinder

if TYPE_CHECKING:
    from teco.api import (
        Answer,
        CheckResult,
        InputError,
        OptimizeResult,
        ProfileResult,
        TecoError,
        UncheckableError,
        check,
        optimize,
        profile,
        query,
        to_json,
    )

__all__ = [
    "Answer",
    "CheckResult",
    "InputError",
    "OptimizeResult",
    "ProfileResult",
    "TecoError",
    "UncheckableError",
    "check",
    "optimize",
    "profile",
    "query",
    "to_json",
]

sys.meta_path.insert(0, OldPathFinder())


def __getattr__(name: str) -> Any:
    """Late, since the worker imports this package without its dependencies."""
    if name not in __all__:
        raise AttributeError(f"module 'teco' has no attribute {name!r}")
    return getattr(importlib.import_module("teco.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
