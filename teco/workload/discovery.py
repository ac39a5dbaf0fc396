"""Reads a kernel file with its spec, or builds the job that records the calls of one that has none."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from teco.records.errors import InputError
from teco.records.jobs.protocol import CaptureJob, Code, DeviceChoice, Discovery, InputSource, SpecJob
from teco.records.workload import Problem, WorkloadOrigin
from teco.source.files import normalised, read_source
from teco.source.outline import Outline, mentioned_names
from teco.workload.launchers import with_launchers
from teco.workload.problems.definition import ENTRY, definition_at, definition_problem, read_definition, read_workloads
from teco.workload.problems.definition_spec import definition_spec
from teco.workload.problems.kernelbench import kernelbench_problem, kernelbench_spec, with_answer_class
from teco.workload.unfilled import require_filled

_REQUIRED = ("target", "cases", "inputs")

# Runs a job in the worker. The text says what is being run, for the message if it fails.
Runner = Callable[[SpecJob, str], Discovery]


@dataclass(frozen=True)
class KernelFile:
    """A kernel file and its spec, read and checked for syntax. Nothing has run yet."""

    path: Path
    outline: Outline
    spec: Code | None
    target: str | None = None  # None takes the main entry point
    in_torch: bool = False  # its calls are recorded though they launch no Triton
    problem: Problem | None = None

    @property
    def entries(self) -> tuple[str, ...]:
        """Those to record."""
        return (
            (self.target,) if self.target else self.outline.torch_entries() if self.in_torch else self.outline.entries()
        )

    @property
    def library(self) -> Code:
        return Code(str(self.path), self.outline.library())


@dataclass(frozen=True)
class DiscoveredWorkload:
    origin: WorkloadOrigin
    discovery: Discovery
    inputs: InputSource  # safe in a candidate's process: it holds neither the original nor the reference
    trusted_inputs: InputSource  # also the spec's `reference` and `compare`


def spec_beside(file: Path) -> Path:
    """Where a file's spec is looked for when none is given."""
    return file.with_name(f"{file.stem}_spec.py")


def read_kernel_file(file: Path, spec: Path | None = None, target: str | None = None) -> KernelFile:
    if definition := definition_at(file):
        return _from_definition(definition, spec)
    source = read_source(file)
    outline = Outline(source)
    kernel = file.with_name(file.name.removesuffix("_spec.py") + ".py")
    if spec is None and spec_beside(kernel) == file and kernel.is_file() and not outline.entries():
        raise InputError(f"{file} is a spec. Name its kernel file, {kernel}")
    if spec is None and not all(map(outline.binds, _REQUIRED)) and spec_beside(file).is_file():
        spec = spec_beside(file)
    if spec is None and not outline.binds("cases") and (problem := kernelbench_problem(file, source)):
        outline = Outline(with_answer_class(source))
        written = Code(str(spec_beside(file.resolve())), kernelbench_spec(outline.library()))
        return KernelFile(file.resolve(), outline, written, target, problem=problem)
    if spec:
        require_filled(spec, read_source(spec))
    spec_outline = Outline(read_source(spec)) if spec else outline
    missing = [name for name in _REQUIRED if not spec_outline.binds(name)]
    if missing and (spec or len(missing) == 1):
        raise InputError(f"{spec or file}: the spec lacks {' and '.join(f'`{name}`' for name in missing)}")
    if not missing:
        code = Code(str(spec.resolve()), spec_outline.library()) if spec else Code(str(file.resolve()), "")
        if spec and not outline.entries():  # a recorded spec may name a launcher that the file itself lacks
            added = Outline(with_launchers(source))
            outline = added if mentioned_names(code.source).intersection(added.entries()) else outline
        return KernelFile(file.resolve(), outline, code, target)
    return _without_spec(file, Outline(with_launchers(source)), target)


def read_called_file(file: Path, target: str | None = None) -> KernelFile:
    """Reads a kernel file whose workload comes from `-- COMMAND`. Any spec is ignored."""
    source = read_source(file)
    if with_launchers(source) != source:
        raise InputError(
            f"{file} launches its kernels outside of any function that a command could call; name no command"
        )
    return _without_spec(file, Outline(source), target)


def _from_definition(file: Path, spec: Path | None) -> KernelFile:
    if spec:
        raise InputError(f"{file} comes with its workloads, so it takes no spec")
    definition, workloads = read_definition(file), read_workloads(file)
    outline = Outline(normalised(definition.reference))
    if not outline.binds(ENTRY):
        raise InputError(f"the reference in {file} defines no `{ENTRY}`")
    written = Code(str(spec_beside(file.resolve())), definition_spec(file, definition, workloads))
    return KernelFile(file.resolve(), outline, written, problem=definition_problem(definition, workloads))


def _without_spec(file: Path, outline: Outline, target: str | None) -> KernelFile:
    entries = tuple(dict.fromkeys(outline.entries() + outline.torch_entries()))
    if not entries:
        raise InputError(
            f"{file} has no function that launches a Triton kernel or uses torch, and no autograd function or "
            "nn.Module that does. For any other method, add a function that calls it"
        )
    if target not in (None, *entries):
        raise InputError(f"--target {target}: the entry points of {file.name} are {', '.join(entries)}")
    in_torch = outline.may_be_torch() and not (outline.foreign_names() and outline.entries())
    return KernelFile(file.resolve(), outline, None, target, in_torch)


def discover(file: KernelFile, run: Runner, device: DeviceChoice) -> DiscoveredWorkload:
    """Reads the file's spec."""
    assert file.spec is not None
    virtual = DeviceChoice(device.gpu, properties=device.properties)
    found = run(SpecJob(file.library, file.spec, virtual, file.target), "cannot be loaded")
    if len(found.entries) > 1 and found.has_reference:
        raise InputError("a `reference` is for one function; give each entry point a spec of its own")
    untrusted = {"cases", "checks", "inputs"} | ({"serves"} if found.sweeps else set())
    trusted = untrusted | {"reference", "compare"}
    return DiscoveredWorkload("spec", found, _spec_part(file, untrusted, found), _spec_part(file, trusted, found))


def capture_job(file: KernelFile, device: DeviceChoice, folder: Path) -> CaptureJob:
    """Records the file's own calls. A performance script's sizes may not fit any GPU, so it gets the virtual one."""
    script, timing_script = Code(str(file.path), file.outline.script()), _tritonbench_script(file.path)
    device = DeviceChoice(device.gpu, device.real and timing_script is None, device.properties)
    return CaptureJob(file.library, script, file.entries, str(folder), device, timing_script, file.in_torch)


def _spec_part(file: KernelFile, names: set[str], found: Discovery) -> InputSource:
    assert file.spec is not None
    spec = Outline(file.spec.source).needed_for(names)
    # Each call gets the classes of the version that it runs, so the inputs need only their constructors.
    outline = file.outline.with_hollow_methods() if found.target.kind == "module" else file.outline
    kernel = outline.needed_for(names | mentioned_names(spec))
    return InputSource(Code(str(file.path), kernel), Code(file.spec.file, spec), found.target.name, found.has_reference)


def _tritonbench_script(file: Path) -> Code | None:
    if len(file.parents) < 3:
        return None
    script = file.parents[2] / "performance_metrics" / "perf_G" / "golden_metrics" / f"{file.stem}_perf.py"
    return Code(str(script), read_source(script)) if script.is_file() else None
