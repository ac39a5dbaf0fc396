"""`teco inductor`: lists the kernels that torch.compile generated, and makes a workload of one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.opening import EvaluatorSetup
from teco.evaluation.runner.pool import WorkerPool
from teco.orchestration.specs.trial import first_sound, next_command
from teco.records.errors import InputError
from teco.records.results.capture import GeneratedWorkload, KernelList, ListedKernel
from teco.records.text import one_line
from teco.workload.discovery import spec_beside
from teco.workload.inductor.dataflow import KernelBody
from teco.workload.inductor.kernel import InductorKernel, read_kernel
from teco.workload.inductor.launcher import TARGET, kernel_file
from teco.workload.inductor.resizing import shrinkable_rows
from teco.workload.inductor.sources import find_output_code
from teco.workload.inductor.spec import dynamic_sizes, spec_file
from teco.workload.inductor.wrapper import read_wrapper
from teco.workload.saving import require_free
from teco.workload.unfilled import unfilled_lines

_LONGEST_STEM = 80
_FIXED_CONFIG = (
    "the original has one fixed configuration, while Inductor may time several and choose a better one: "
    "a speedup is over this file, not over torch.compile"
)


@dataclass(frozen=True)
class _FoundKernel:
    kernel: InductorKernel
    place: str


def list_kernels(path: Path) -> KernelList:
    found, notes = _read(path)
    return KernelList(tuple(_listed(number, item) for number, item in enumerate(found, 1)), tuple(notes))


def extract(
    path: Path,
    choice: str,
    output: Path | None = None,
    *,
    force: bool = False,
    gpu: str | None = None,
    python: str | None = None,
    on_status: Callable[[str], None] = lambda text: None,
    pool: WorkerPool | None = None,
) -> GeneratedWorkload:
    chosen = _choose(_read(path)[0], choice)
    kernel = chosen.kernel
    if reason := kernel.refusal():
        raise InputError(f"{kernel.name} cannot become a workload: {reason}")
    file = output or Path(f"{kernel.name[:_LONGEST_STEM]}.py")
    if file.resolve() == path.resolve():
        raise InputError(f"{file} is the code that the kernel comes from; name another with --output")
    require_free(file, spec_beside, force=force)
    spec, body = spec_beside(file), KernelBody(kernel.function)
    rows = None if dynamic_sizes(kernel) else shrinkable_rows(kernel, body)
    resizable = kernel_file(kernel, body, rows, chosen.place), spec_file(kernel, body, rows, resizable=True)
    fixed = kernel_file(kernel, body, None, chosen.place), spec_file(kernel, body, None, resizable=False)
    versions = dict.fromkeys([resizable, fixed])  # they are the same if no size can change
    on_status(f"trying {file} on its spec")
    (_, written), trial = first_sound(EvaluatorSetup(file, spec, gpu, python), [file, spec], list(versions), pool)
    notes = [] if kernel.kind == "template" else [_FIXED_CONFIG]
    if kernel.kind == "template" and not kernel.is_matmul:
        notes.append("the template's tiles decide its grid, so only warps and stages can be tuned")
    if written == fixed[1]:
        notes.append("no size can shrink, so every check runs at the full size")
    if len(kernel.launches) > 1:
        notes.append(f"the graph launches it {len(kernel.launches)} times, and the spec has the first of those calls")
    return GeneratedWorkload(
        file=str(file.resolve()),
        spec=str(spec.resolve()),
        target=TARGET,
        verdict=trial.verdict,
        reasons=trial.reasons,
        next_command=next_command(EvaluatorSetup(file, None, gpu, python)),
        notes=tuple(notes),
        unfilled=bool(unfilled_lines(written)),
    )


def _read(path: Path) -> tuple[list[_FoundKernel], list[str]]:
    found: dict[str, _FoundKernel] = {}
    notes = []
    for code in find_output_code(path):
        try:
            wrapper = read_wrapper(code.text)
            kernels = {name: read_kernel(name, wrapper) for name in wrapper.sources}
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            notes.append(f"{code.place} is truncated or damaged: {one_line(str(error))}")
            continue
        for kernel in filter(None, kernels.values()):
            found.setdefault(kernel.identity, _FoundKernel(kernel, code.place))
        notes += [f"{name} is not in the form of torch 2.4 or later" for name, kernel in kernels.items() if not kernel]
    if not found:
        advice = "Run the program on a GPU with TORCH_TRACE=FOLDER or TORCH_COMPILE_DEBUG=1, and name what it writes"
        raise InputError(f"{path} holds no Triton kernel from torch.compile. {notes[0] if notes else advice}")
    return list(found.values()), notes


def _listed(number: int, found: _FoundKernel) -> ListedKernel:
    kernel = found.kernel
    sizes = {axis.rstrip("_"): kernel.number(f"{axis}numel") for axis in kernel.axes}
    if kernel.is_matmul:
        given = {axis: kernel.constant(axis) for axis in "MNK"}
        sizes = {axis: size if type(size) is int else kernel.number(size) for axis, size in given.items()}
    words = ", ".join(f"{axis}={'?' if size is None else size}" for axis, size in sizes.items())
    words += " (dynamic)" * bool(kernel.launches and dynamic_sizes(kernel))
    parts = [(kernel.extent(name), dtype[1]) for name in kernel.parameters if (dtype := kernel.dtype_of(name))]
    total = sum(extent * width for extent, width in parts if extent) if all(extent for extent, _ in parts) else None
    return ListedKernel(
        number, kernel.name, kernel.kind, words.strip(), len(kernel.launches), total, found.place, kernel.refusal()
    )


def _choose(found: list[_FoundKernel], choice: str) -> _FoundKernel:
    numbered = dict(enumerate(found, 1))
    if choice.isdecimal():
        matches = [number for number in numbered if number == int(choice)]
    else:
        matches = [number for number, item in numbered.items() if item.kernel.name.lower() == choice.lower()]
        matches = matches or [n for n, item in numbered.items() if choice.lower() in item.kernel.name.lower()]
    if not matches:
        raise InputError(f"none of the {len(found)} kernels is {one_line(choice)!r}; leave it out to list them")
    if len(matches) > 1:
        raise InputError(f"{one_line(choice)!r} fits kernels {', '.join(map(str, matches[:20]))}; give one's number")
    return numbered[matches[0]]
