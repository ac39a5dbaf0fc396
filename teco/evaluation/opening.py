"""From a file's path to an evaluator. Whatever is wrong with the input shows here, before any search."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from teco.evaluation.cards import Cards, cards_named
from teco.evaluation.evaluator import Evaluator, profile_on
from teco.evaluation.harness import Harness, replies_of
from teco.evaluation.pool import WorkerPool
from teco.evaluation.verifier import Verifier
from teco.hardware.gpus import DEFAULT_GPU, Gpu, find_gpu, installed_gpu
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.kernel import Location
from teco.records.probe import Inputs, Probe
from teco.records.profile import CaseProfile
from teco.records.protocol import CaptureJob, Code, DeviceChoice, Discovery, Environment, EnvironmentJob, SpecJob
from teco.records.text import one_line
from teco.records.verdict import Fault
from teco.records.workload import TimedCase, Workload
from teco.workload.discovery import KernelFile, discover, read_kernel_file
from teco.workload.modules import locate
from teco.workload.outline import Outline

T = TypeVar("T")

MOST_CAPTURED_CASES = 6

# Gives the workload with a working copy as its source, from the frames and kernels of its launches.
Gather = Callable[[Workload, Sequence[Location]], Workload]


@dataclass(frozen=True)
class Setup:
    file: Path
    spec: Path | None = None
    gpu: str | None = None
    python: str | None = None
    seed: int = 0
    allow_lower_precision: bool = False
    needs_real_gpu: bool = False
    target: str | None = None


@contextlib.contextmanager
def open_evaluator(
    setup: Setup,
    on_status: Callable[[str], None] = lambda text: None,
    pool: WorkerPool | None = None,
    while_starting: Callable[[], None] = lambda: None,
    gather: Gather | None = None,
) -> Iterator[Evaluator]:
    """Starts its own pool unless it is lent one. `while_starting` runs as the worker imports torch."""
    file = read_kernel_file(locate(setup.file, setup.python), setup.spec, setup.target)
    with contextlib.nullcontext(pool) if pool else WorkerPool(setup.python) as workers:
        on_status("starting the worker")
        while_starting()
        if setup.needs_real_gpu and not choose_device(setup.gpu, read_environment(workers))[1].real:
            raise UncheckableError(f"this needs a real {setup.gpu or 'NVIDIA GPU'}, and torch finds none here")
        harness, gpu, environment = open_harness(file, setup.gpu, workers)
        on_status("compiling and timing the original")

        def evaluator_of(described: Workload) -> Evaluator:
            # The knobs are found by the lines of the profiles, but every check is against the real file.
            searched = dataclasses.replace(harness, original=Code(described.file, described.source))
            workload, baseline = _time_original(searched if described.borrowed else harness, described, gpu)
            verifier = Verifier(harness, workload, seed=setup.seed, allow_lower_precision=setup.allow_lower_precision)
            return Evaluator(harness, workload, gpu, environment, verifier, baseline)

        workload = _describe(file, harness)
        if gather and file.outline.foreign_names():
            yield _with_working_copy(workload, harness, gather, evaluator_of)
        else:
            yield evaluator_of(workload)


def _with_working_copy(
    workload: Workload, harness: Harness, gather: Gather, evaluator_of: Callable[[Workload], Evaluator]
) -> Evaluator:
    """The copy has to pass as a candidate would. If it does not, only the file's own code is searched."""
    probes = [Probe(Inputs(item.case), dry=True) for item in _spread(workload.cases, MOST_CAPTURED_CASES)]
    sites = [site for seen in harness.observe(None, probes) for site in seen.conduct.sites]
    gathered = gather(workload, [place for site in sites for place in site])
    _require_editable(gathered)
    if not gathered.borrowed:
        return evaluator_of(workload)
    try:
        evaluator = evaluator_of(gathered)
        faults = evaluator.verify(gathered.source).faults
        if not faults:
            return evaluator
        reason = str(faults[0])
    except InputError as error:
        reason = str(error)
    note = f"code in other files is not changed, as a copy of it behaves differently: {one_line(reason)}"
    return evaluator_of(dataclasses.replace(workload, notes=(*workload.notes, note)))


def open_harness(file: KernelFile, gpu_name: str | None, pool: WorkerPool) -> tuple[Harness, Gpu, Environment]:
    environment = read_environment(pool)
    gpu, device = choose_device(gpu_name, environment)
    cards = Cards(cards_named(gpu_name, environment))

    def run(job: SpecJob | CaptureJob, failure: str) -> Discovery:
        outcome = (
            cards.use(pool, lambda _, on: on.run(job, patience=3)) if job.device.real else pool.run(job, patience=3)
        )
        if outcome.fault or not outcome.replies:
            raise _refusal(f"{file.path.name} {failure}", outcome.fault or Fault("crash", "it exited"))
        return replies_of(outcome, Discovery)[0]

    found = discover(file, run, device, pool.new_folder())
    return Harness(pool, file.library, found, device, environment.gpu_id, cards), gpu, environment


def read_environment(pool: WorkerPool) -> Environment:
    outcome = pool.run(EnvironmentJob())
    if outcome.fault:
        raise TecoError(f"the worker cannot read the GPU's properties: {outcome.fault.message}")
    return replies_of(outcome, Environment)[0]


def choose_device(name: str | None, environment: Environment) -> tuple[Gpu, DeviceChoice]:
    if (cards := cards_named(name, environment)) and (properties := cards[0].properties):
        installed = installed_gpu(properties)
        return installed, DeviceChoice(installed.name, real=True, properties=properties)
    gpu = find_gpu(name) if name else DEFAULT_GPU
    return gpu, DeviceChoice(gpu.name)


def _time_original(harness: Harness, workload: Workload, gpu: Gpu) -> tuple[Workload, list[CaseProfile]]:
    found, notes, remaining = harness.found, list(workload.notes), list(workload.cases)
    most = len(remaining) if found.origin == "spec" else MOST_CAPTURED_CASES
    profiles: dict[int, tuple[TimedCase, CaseProfile]] = {}
    faults: list[Fault] = []
    # Captured calls that the original fails on give way to their neighbours.
    while new := [item for item in _spread(remaining, most) if item.case.index not in profiles]:
        for item, profile in zip(new, _profile_in_parallel(harness, new, workload), strict=True):
            if fault := _unusable(profile, gpu):
                if found.origin == "spec" and fault.kind != "unsupported":
                    raise _refusal(f"the original fails on {item.case.label}", fault)
                faults.append(dataclasses.replace(fault, input=item.case.label))
                remaining.remove(item)
            else:
                profiles[item.case.index] = item, profile
    if not remaining:
        raise _refusal(f"the original fails on {faults[0].input}", faults[0])
    if faults:
        notes.append(
            f"{len(faults)} of the calls cannot be timed, such as {faults[0].input}: {one_line(faults[0].of_original)}"
        )
    if len(remaining) > most:
        notes.append(f"{most} of the {len(remaining)} captured calls are timed, evenly spread")
    cases, baseline = zip(*(profiles[item.case.index] for item in _spread(remaining, most)), strict=True)
    return dataclasses.replace(workload, cases=cases, notes=tuple(notes)), list(baseline)


def _describe(file: KernelFile, harness: Harness) -> Workload:
    """With every call as a case. Nothing has been timed yet."""
    found, seen, cases = harness.found, harness.found.discovery, _describe_cases(file, harness)
    wants_gradients = any(meta.requires_grad for item in cases for meta in item.call.tensors().values())
    workload = Workload(
        file=str(file.path),
        source=file.library.source,
        target=seen.target,
        origin=found.origin,
        cases=tuple(cases),
        checks=seen.cases if found.origin == "own_calls" else seen.checks,
        mode=seen.mode or ("forward_backward" if wants_gradients else "forward"),
        has_reference=seen.has_reference,
        has_compare=seen.has_compare,
        scratch=seen.scratch,
        edit=seen.edit,
        tests=seen.tests,
        notes=seen.notes,
        entries=seen.entries,
        separate_spec=file.spec is not None and file.spec.file != str(file.path),
    )
    if not file.outline.foreign_names():  # or else `edit` may name another file's code
        _require_editable(workload)
    return workload


def _require_editable(workload: Workload) -> None:
    if unknown := sorted(set(workload.edit) - Outline(workload.source).definitions().keys()):
        name = Path(workload.file).name
        raise InputError(f"`edit` names {unknown[0]!r}, which is not a function or class of {name}")


def _describe_cases(file: KernelFile, harness: Harness) -> list[TimedCase]:
    discovery = harness.found.discovery
    seen = harness.observe(None, [Probe(Inputs(case), dry=True, launch=False) for case in discovery.cases])
    cases = []
    for case, item, weight in zip(discovery.cases, seen, discovery.weights or [1.0] * len(seen), strict=True):
        if item.fault and item.fault.kind == "unsupported" and harness.device.real:  # building them takes contents
            [item] = harness.observe(None, [Probe(Inputs(case), launch=False)], real=True)
        if item.call is None:
            raise _refusal(
                f"{file.path.name}: the inputs of {case.label} cannot be built",
                item.fault or Fault("crash", ""),
            )
        cases.append(TimedCase(case, item.call, weight))
    for name in discovery.scratch:
        if not any(name in item.call.tensors() for item in cases):
            raise InputError(f"`scratch` names {name!r}, which is not a tensor argument of {discovery.target.name}")
    return cases


def _profile_in_parallel(harness: Harness, cases: Sequence[TimedCase], workload: Workload) -> list[CaseProfile]:
    with ThreadPoolExecutor(harness.pool.width) as threads:
        return list(threads.map(lambda item: profile_on(harness, None, [item.case], workload)[0], cases))


def _unusable(profile: CaseProfile, gpu: Gpu) -> Fault | None:
    if profile.fault is None and not profile.launches:
        return Fault("invalid_source", "it launches no Triton kernel")
    if profile.io_bytes > gpu.memory_bytes:
        return Fault("out_of_memory", f"its tensors take {profile.io_bytes / 2**30:.0f} GB, more than the GPU has")
    return profile.fault


def _spread(items: Sequence[T], count: int) -> list[T]:
    if len(items) <= count:
        return list(items)
    return [items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)]


def _refusal(context: str, fault: Fault) -> TecoError:
    if fault.missing_api:
        return InputError(f"the original cannot run here: {fault.of_original}")
    if fault.kind == "unsupported":
        return UncheckableError(f"{context} on the virtual GPU, and needs a real one: {fault.message}")
    return InputError(f"{context}: {fault.message}")
