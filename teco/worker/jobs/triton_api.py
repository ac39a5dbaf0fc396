"""Lists the installed Triton's names, signatures and docstrings."""

import contextlib
import importlib
import inspect
import pkgutil
import re
from typing import Any

import triton

from teco.records.jobs.protocol import ApiEntry, TritonApi

# In order of preference: a function that several of these export is described under the first.
_MODULES = (
    "triton.language",
    "triton.language.math",
    "triton.language.extra",
    "triton.language.extra.libdevice",
    "triton.language.extra.cuda",
    "triton.language.extra.cuda.libdevice",
    "triton",
    "triton.testing",
    "triton.tools.tensor_descriptor",
)
_CLASSES = ("tensor", "tensor_descriptor")
_FILLED_IN_BY_THE_COMPILER = ("self", "_builder", "_semantic", "_generator")


def read_api() -> TritonApi:
    owners: dict[str, Any] = {}
    for name in _MODULES:
        with contextlib.suppress(ImportError):  # they come and go between releases
            owners[name.replace("triton.language", "tl")] = importlib.import_module(name)
    owners |= {f"tl.{name}": getattr(owners["tl"], name) for name in _CLASSES if hasattr(owners["tl"], name)}
    entries = [
        _entry(f"{prefix}.{name}", getattr(owner, name, None))
        for prefix, owner in owners.items()
        for name in dir(owner)
        if not name.startswith("_")
    ]
    names = {prefix: _names(owner) for prefix, owner in owners.items()}
    return TritonApi(str(triton.__version__), names, tuple(filter(None, entries)))


def _names(owner: Any) -> tuple[str, ...]:
    submodules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    return tuple(sorted({*dir(owner), *submodules}))


def _entry(name: str, value: Any) -> ApiEntry | None:
    function = getattr(value, "fn", value)  # what @triton.jit wraps
    if not callable(function) or not str(getattr(function, "__module__", "")).startswith("triton"):
        return None
    try:
        parameters = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(function).parameters.values()
            if each.name not in _FILLED_IN_BY_THE_COMPILER
        ]
    except (TypeError, ValueError):
        return None
    signature = re.sub(r" at 0x[0-9a-f]+", "", ", ".join(map(str, parameters)))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    keywords = None if takes_any else tuple(each.name for each in parameters)
    return ApiEntry(name, f"({signature})", keywords, inspect.cleandoc(value.__doc__ or function.__doc__ or ""))
