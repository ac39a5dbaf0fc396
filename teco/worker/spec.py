"""Reads a spec: `target`, `cases`, `inputs` and the optional names."""

import inspect
import math
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import triton

from teco.records.errors import InputError
from teco.records.packages import place_of
from teco.records.protocol import Discovery, InputSource, SpecJob
from teco.records.workload import Case, Mode
from teco.worker.device import Device
from teco.worker.loading import load_module, load_spec
from teco.worker.signatures import Arguments, describe_target, dtype_name, same, walk

MAX_CASES = 64


def discover(job: SpecJob, device: Device) -> Discovery:
    with device.running(contents=False):
        kernel = load_module(job.kernel)
        names = load_spec(InputSource(job.kernel, job.spec), kernel)
        entries = _entries(job, kernel, names["target"])
        if job.target not in (None, *entries):
            raise InputError(f"--target {job.target}: the spec's `target` names only {', '.join(entries)}")
        target = describe_target(kernel, job.target or entries[0])
    cases = _cases(names, "cases")
    if not cases:
        raise InputError("`cases` is empty: list at least one dict of sizes to time")
    for name in ("inputs", "reference", "compare"):
        if names.get(name) is not None and not callable(names[name]):
            raise InputError(f"`{name}` must be a function")
    if names.get("mode") not in (None, *get_args(Mode)):
        raise InputError(f"`mode` must be one of {', '.join(get_args(Mode))}, not {names['mode']!r}")
    if not isinstance(names.get("tests"), str | None):
        raise InputError("`tests` must be a command, as a string")
    return Discovery(
        target=target,
        cases=cases,
        checks=_cases(names, "checks"),
        weights=_weights(names.get("weights"), len(cases)),
        mode=names.get("mode"),
        has_reference=names.get("reference") is not None,
        has_compare=names.get("compare") is not None,
        scratch=_strings(names, "scratch"),
        edit=_strings(names, "edit"),
        tests=names.get("tests"),
        entries=entries,
    )


def build_from_spec(names: Mapping[str, Any], case: Case, target: str = "") -> Arguments:
    keywords = {key: _resized(key, value, case.sizes) for key, value in names[case.group][case.index].items()}
    if target and "entry" in inspect.signature(names["inputs"]).parameters:
        keywords.setdefault("entry", target)
    built = names["inputs"](**keywords)
    if isinstance(built, dict):
        return Arguments((), built)
    if built is None:
        raise InputError("`inputs` returned None; it must return a tuple of arguments or a dict of keywords")
    return Arguments(tuple(built) if isinstance(built, tuple | list) else (built,), {})


def _resized(path: str, value: Any, sizes: Mapping[str, int]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_resized(f"{path}[{index}]", item, sizes) for index, item in enumerate(value))
    return sizes.get(path, value)


def _entries(job: SpecJob, kernel: types.ModuleType, target: Any) -> tuple[str, ...]:
    # A spec that imports from a package gets the objects of the package's own copy of the file.
    imported = (
        sys.modules.get(place_of(Path(job.kernel.file), job.kernel.source).module) if kernel.__package__ else None
    )
    known = [*vars(kernel).items(), *(vars(imported).items() if imported else ())]
    listed = target if isinstance(target, list | tuple) else [target]
    if not listed:
        raise InputError("`target` is empty: name the function that callers use")
    return tuple(dict.fromkeys(_target_name(known, each) for each in listed))


def _target_name(known: Sequence[tuple[str, Any]], target: Any) -> str:
    if isinstance(target, str):
        return target
    if isinstance(target, triton.runtime.KernelInterface):
        raise InputError("`target` is the kernel itself; name the Python function that launches it")
    if not callable(target):
        raise InputError(f"`target` must be a function, not {type(target).__name__}")
    names = [name for name, value in known if same(value, target)]
    own = getattr(target, "__name__", None)
    if public := [name for name in names if name != "target"]:
        return own if own in public else public[0]
    if inspect.ismethod(target):
        for name, value in known:
            if value is target.__self__ and isinstance(value, type):
                return f"{name}.{own}"
    if names:
        return "target"
    raise InputError("`target` must be a function that the kernel file defines, not one that wraps it")


def _cases(names: Mapping[str, Any], group: Literal["cases", "checks"]) -> tuple[Case, ...]:
    listed = names.get(group) or ()
    if not isinstance(listed, list | tuple) or not all(isinstance(case, dict) for case in listed):
        raise InputError(f"`{group}` must be a list of dicts, each holding keywords for `inputs`")
    if len(listed) > MAX_CASES:
        raise InputError(f"`{group}` has {len(listed)} entries, and the limit is {MAX_CASES}")
    return tuple(
        Case(
            label=", ".join(f"{key}={dtype_name(value)}" for key, value in case.items()) or "the only case",
            group=group,
            index=index,
            sizes={
                path: size
                for key, value in case.items()
                if not isinstance(value, dict)
                for path, size in walk(key, value)
                if type(size) is int and size > 0
            },
        )
        for index, case in enumerate(listed)
    )


def _weights(weights: Any, count: int) -> tuple[float, ...]:
    if weights is None:
        return (1.0,) * count
    valid = isinstance(weights, list | tuple) and len(weights) == count
    if not valid or not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights):
        raise InputError(f"`weights` must list one positive number for each of the {count} cases")
    return tuple(map(float, weights))


def _strings(names: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = names.get(key) or ()
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(item, str) for item in items):
        raise InputError(f"`{key}` must be a list of names")
    return tuple(sorted(items))
