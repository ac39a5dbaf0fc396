"""Finds a kernel file's workload: in a spec, in TritonBench's scripts, or in the file's own calls."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from teco.records.errors import InputError, NoWorkloadError
from teco.records.protocol import CaptureJob, Code, DeviceChoice, Discovery, InputSource, SpecJob
from teco.workload.files import read_source
from teco.workload.outline import Outline, mentioned_names
from teco.workload.unfilled import require_filled

_REQUIRED = ("target", "cases", "inputs")
_HOW_TO = "Define `target`, `cases` and `inputs` in it, or in a file given with --spec, which `teco capture` can write"
_NO_CALL = "no call in it launches"

# Runs a job in the worker. The text says what is being run, for the message if it fails.
Runner = Callable[[SpecJob | CaptureJob, str], Discovery]


@dataclass(frozen=True)
class KernelFile:
    """A kernel file and its spec, read and checked for syntax. Nothing has run yet."""

    path: Path
    outline: Outline
    spec: Code | None
    target: str | None = None  # None takes the main entry point

    @property
    def library(self) -> Code:
        return Code(str(self.path), self.outline.library())


@dataclass(frozen=True)
class Found:
    origin: Literal["spec", "own_calls", "tritonbench"]
    discovery: Discovery
    inputs: InputSource  # safe beside a candidate: it holds neither the original nor the reference
    trusted_inputs: InputSource  # also the spec's `reference` and `compare`


def spec_beside(file: Path) -> Path:
    """Where a file's spec is looked for when none is given."""
    return file.with_name(f"{file.stem}_spec.py")


def read_kernel_file(file: Path, spec: Path | None = None, target: str | None = None) -> KernelFile:
    outline = Outline(read_source(file))
    kernel = file.with_name(file.name.removesuffix("_spec.py") + ".py")
    if spec is None and spec_beside(kernel) == file and kernel.is_file() and not outline.entries():
        raise InputError(f"{file} is a spec. Name its kernel file, {kernel}")
    if spec is None and not all(map(outline.binds, _REQUIRED)) and spec_beside(file).is_file():
        spec = spec_beside(file)
    if spec:
        require_filled(spec, read_source(spec))
    spec_outline = Outline(read_source(spec)) if spec else outline
    missing = [name for name in _REQUIRED if not spec_outline.binds(name)]
    if missing and (spec or len(missing) == 1):
        raise InputError(f"{spec or file}: the spec lacks {' and '.join(f'`{name}`' for name in missing)}")
    if not missing:
        code = Code(str(spec.resolve()), spec_outline.library()) if spec else Code(str(file.resolve()), "")
        return KernelFile(file.resolve(), outline, code, target)
    if not outline.entries():
        raise InputError(
            f"{file} has no function that launches a Triton kernel, outside of classes. For a method such as an "
            "nn.Module's forward, add a function that calls it, and a spec with that as `target`"
        )
    if target not in (None, *outline.entries()):
        raise InputError(f"--target {target}: the entry points of {file.name} are {', '.join(outline.entries())}")
    return KernelFile(file.resolve(), outline, None, target)


def discover(file: KernelFile, run: Runner, device: DeviceChoice, recipes: Path) -> Found:
    virtual = dataclasses.replace(device, real=False)
    if file.spec:
        found = run(SpecJob(file.library, file.spec, virtual, file.target), "cannot be loaded")
        builders, trusted = {"cases", "checks", "inputs"}, {"reference", "compare"}
        if len(found.entries) > 1 and found.has_reference:
            raise InputError("a `reference` is for one function; give each entry point a spec of its own")
        return Found("spec", found, _spec_part(file, builders, found), _spec_part(file, builders | trusted, found))
    inputs = InputSource(recipes=str(recipes))
    script = Code(str(file.path), file.outline.script())
    entries = (file.target,) if file.target else file.outline.entries()
    own = CaptureJob(file.library, script, "own_calls", entries, "cases", str(recipes), device)
    timing_script = _tritonbench_script(file.path)
    if timing_script is None:
        try:
            found = run(own, f"gives no workload. {_HOW_TO}. Running its own calls")
        except InputError as error:
            raise NoWorkloadError(str(error)) if _NO_CALL in str(error) else error from None
        return Found("own_calls", found, inputs, inputs)
    timed = run(
        dataclasses.replace(own, script=timing_script, kind="tritonbench", device=virtual),
        "fails under its performance script",
    )
    try:
        checks = run(dataclasses.replace(own, entries=(timed.target.name,), group="checks"), "has no usable test")
        timed = dataclasses.replace(timed, checks=checks.cases, notes=timed.notes + checks.notes)
    except InputError as error:
        timed = dataclasses.replace(timed, notes=(*timed.notes, str(error)))
    return Found("tritonbench", timed, inputs, inputs)


def _spec_part(file: KernelFile, names: set[str], found: Discovery) -> InputSource:
    assert file.spec is not None
    spec = Outline(file.spec.source).needed_for(names)
    # Each call gets the classes of the version that it runs, so the inputs need only their constructors.
    outline = file.outline.with_hollow_methods() if found.target.kind == "module" else file.outline
    kernel = outline.needed_for(names | mentioned_names(spec))
    return InputSource(Code(str(file.path), kernel), Code(file.spec.file, spec), target=found.target.name)


def _tritonbench_script(file: Path) -> Code | None:
    if len(file.parents) < 3:
        return None
    script = file.parents[2] / "performance_metrics" / "perf_G" / "golden_metrics" / f"{file.stem}_perf.py"
    return Code(str(script), read_source(script)) if script.is_file() else None
