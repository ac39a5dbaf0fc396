"""Opens an evaluator for a kernel file. Whatever is wrong with the input shows here, before any search."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.describing import describe_workload, memory_fault, refusal, require_editable
from teco.evaluation.evaluator import Evaluator, profile_on
from teco.evaluation.harness import Harness
from teco.evaluation.machine import Machine
from teco.evaluation.problem_sizes import with_true_sizes
from teco.evaluation.recorded_specs import MOST_CASES, record_command, untimed_note
from teco.evaluation.runner.deadline import Deadline
from teco.evaluation.runner.pool import WorkerPool
from teco.evaluation.served_calls import why_untimed
from teco.evaluation.verification.sizing import total_elements
from teco.evaluation.verification.verifier import Verifier
from teco.hardware.gpus import Gpu
from teco.records.calls import Call
from teco.records.errors import InputError, UncheckableError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import Code
from teco.records.kernel import Location
from teco.records.profile import CaseProfile
from teco.records.serves import not_covered
from teco.records.text import one_line
from teco.records.verdict import Fault
from teco.records.workload import Target, TimedCase, Workload
from teco.workload.discovery import read_called_file, read_kernel_file
from teco.workload.installed_modules import locate
from teco.workload.recorded.choosing import spread
from teco.workload.recorded.recording import Recording
from teco.workload.recorded.spec import RecordedWorkload

_SHARE_FOR_RECORDING, _SHARE_FOR_TIMING = 0.3, 0.1  # of the time until the deadline
_LONG_AUTOTUNE_LIST = 6

# Gives the workload with a working copy as its source, from the frames and kernels of its launches.
Gather = Callable[[Workload, Sequence[Location]], Workload]
# Gives a source without the table or dispatcher that an earlier run put in for the target.
Restore = Callable[[str, Target], str]


@dataclass(frozen=True)
class EvaluatorSetup:
    """What to evaluate, and on which GPU and Python."""

    file: Path
    spec: Path | None = None
    gpu: str | None = None
    python: str | None = None
    seed: int = 0
    allow_lower_precision: bool = False
    needs_real_gpu: bool = False
    target: str | None = None
    command: tuple[str, ...] = ()  # whose calls are the workload, unless a `spec` holds them already
    recording: Recording | None = None  # spares recording the same calls again for another entry point
    timed_calls: tuple[Call, ...] = ()  # of an earlier run, which is to go on with those of its recorded calls
    cuda_graph: bool = False


@contextlib.contextmanager
def open_evaluator(
    setup: EvaluatorSetup,
    on_status: Callable[[str], None] = lambda text: None,
    pool: WorkerPool | None = None,
    while_starting: Callable[[], None] = lambda: None,
    gather: Gather | None = None,
    restore: Restore | None = None,
    deadline: Deadline | None = None,
) -> Iterator[Evaluator]:
    """Starts its own pool unless it is lent one. `while_starting` runs as the worker imports torch."""
    path, has_command = locate(setup.file, setup.python), bool(setup.command and not setup.spec)
    file = read_called_file(path, setup.target) if has_command else read_kernel_file(path, setup.spec, setup.target)
    with contextlib.ExitStack() as stack:
        workers, recording = pool or stack.enter_context(WorkerPool(setup.python)), setup.recording
        if has_command and recording is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="teco-calls-", ignore_cleanup_errors=True))
            seconds = (deadline or Deadline()).seconds_left() * _SHARE_FOR_RECORDING
            recording = record_command(file, setup.command, setup.gpu, Path(folder).resolve(), on_status, seconds)
            if not (pool or setup.python) and recording.other_python():  # where the kernel's packages are
                workers.close()
                workers = stack.enter_context(WorkerPool(recording.other_python()))
        on_status("starting the worker")
        while_starting()
        machine = Machine(workers.until(deadline) if deadline and deadline.at else workers, setup.gpu)
        if setup.needs_real_gpu and not machine.device.real:
            raise UncheckableError(f"this needs a real {setup.gpu or 'NVIDIA GPU'}, and torch finds none here")

        def verifier_for(harness: Harness, workload: Workload) -> Verifier:
            return Verifier(harness, workload, seed=setup.seed, allow_lower_precision=setup.allow_lower_precision)

        recorded, known = None, None
        if file.problem and file.problem.suite == "KernelBench":
            file = with_true_sizes(file, machine.harness)
        if file.spec:
            harness = machine.harness(file)
            workload = describe_workload(file, harness)
            workload = workload.with_calls(setup.timed_calls) if workload.guessed_sizes else workload
        else:
            on_status("turning the recorded calls into a spec" if recording else "recording the file's own calls")
            specs = machine.recorded_specs(file, recording, "command" if has_command else None)
            if setup.timed_calls:
                opened = specs.with_calls(setup.timed_calls)
            else:
                opened, known = specs.choose(machine.gpu, verifier_for)
            harness, workload, recorded = opened.harness, opened.workload, RecordedWorkload(specs.whole, opened.written)
        harness.device = dataclasses.replace(harness.device, cuda_graph=setup.cuda_graph)
        on_status("compiling and timing the original")
        may_time_fewer = recorded and not setup.timed_calls
        last_start = deadline.share(_SHARE_FOR_TIMING) if deadline and may_time_fewer else Deadline()

        def evaluator_of(described: Workload) -> Evaluator:
            # The knobs are found by the lines of the profiles, but every check is against the real file.
            searched = dataclasses.replace(harness, original=Code(described.file, described.source))
            timed, baseline = _time_original(searched, described, machine.gpu, last_start)
            verifier = known if known and timed.cases == workload.cases else verifier_for(harness, timed)
            return Evaluator(harness, timed, machine.gpu, machine.environment, verifier, baseline, recorded)

        if restore and (plain := restore(workload.source, workload.target)) != workload.source:
            workload = dataclasses.replace(workload, source=plain, host=workload.source, patched=workload.source)
        if gather and file.outline.foreign_names() and not workload.in_torch:
            yield _with_working_copy(workload, harness, gather, evaluator_of)
        else:
            yield evaluator_of(workload)


def _with_working_copy(
    workload: Workload, harness: Harness, gather: Gather, evaluator_of: Callable[[Workload], Evaluator]
) -> Evaluator:
    """The copy has to pass as a candidate would. If it does not, only the file's own code is searched."""
    probes = [Probe(Inputs(item.case), dry=True) for item in spread(workload.cases, MOST_CASES)]
    searched = dataclasses.replace(harness, original=Code(workload.file, workload.source))
    sites = [site for seen in searched.observe(None, probes) for site in seen.conduct.sites]
    gathered = gather(workload, [place for site in sites for place in site])
    require_editable(gathered)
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


def _time_original(
    harness: Harness, workload: Workload, gpu: Gpu, last_start: Deadline
) -> tuple[Workload, list[CaseProfile]]:
    """A recorded or added call that the original fails on is left out, while a given one is the user's to correct."""
    profiles = _profiles_begun_by(last_start, harness, workload, gpu)
    kept: list[tuple[TimedCase, CaseProfile]] = []
    faults: list[Fault] = []
    gaps = list(workload.not_covered)
    for index, profile in sorted(profiles.items()):
        item = workload.cases[index]
        if not (fault := _unusable(profile, gpu, workload)):
            kept.append((item, profile))
        elif item.case.added:
            gaps.append(not_covered(item.case.label, why_untimed(fault)))
        elif workload.guessed_sizes or fault.kind == "unsupported":
            faults.append(dataclasses.replace(fault, input=item.case.label))
        else:
            raise refusal(f"the original fails on {item.case.label}", fault)
    if not kept:
        raise refusal(f"the original fails on {faults[0].input}", faults[0])
    cases, baseline = zip(*kept, strict=True)
    random = [op.name for profile in baseline for op in profile.torch_ops if op.role == "random"]
    if random and workload.in_torch:
        raise UncheckableError(
            f"{Path(workload.file).name} draws random numbers in {random[0]}, so no Triton version can be compared "
            "with it. For dropout, use the module in eval() mode"
        )
    notes = (*workload.notes, *untimed_note(faults))
    if len(profiles) < len(workload.cases):
        notes += (
            f"only {len(profiles)} of {len(workload.cases)} calls are timed, as the original compiles too slowly for "
            "the time limit; a new run with a higher --max-minutes times more",
        )
    return dataclasses.replace(workload, cases=cases, notes=notes, not_covered=tuple(gaps)), list(baseline)


def _profiles_begun_by(last_start: Deadline, harness: Harness, workload: Workload, gpu: Gpu) -> dict[int, CaseProfile]:
    """By case, the largest and the smallest first. An autotuner compiles all its configs again for most cases."""
    by_size = sorted(range(len(workload.cases)), key=lambda index: total_elements(workload.cases[index].call))
    order, has_long_list = by_size[-1:] + by_size[:-1], _has_long_autotune_list(harness, workload)
    profiles: dict[int, CaseProfile] = {}

    def profile(index: int) -> None:
        is_needed = index in order[:2] or all(_unusable(each, gpu, workload) for each in list(profiles.values()))
        if is_needed or last_start.seconds_left() > 0:
            if has_long_list:
                harness.compile_configs(workload.cases[index].case, workload.mode)
            [profiles[index]] = profile_on(harness, None, [workload.cases[index].case], workload)

    with ThreadPoolExecutor(1 if has_long_list else harness.pool.width) as threads:
        list(threads.map(profile, order))
    return profiles


def _has_long_autotune_list(harness: Harness, workload: Workload) -> bool:
    """Then the cores share its configs. If each took a case, they might all compile the same ones."""
    if harness.pool.width == 1 or "autotun" not in workload.source + workload.host_source:
        return False
    [seen] = harness.observe(None, [Probe(Inputs(workload.cases[0].case), dry=True)])
    return seen.conduct.autotune_configs >= _LONG_AUTOTUNE_LIST


def _unusable(profile: CaseProfile, gpu: Gpu, workload: Workload) -> Fault | None:
    if profile.fault is None and not profile.launches and not workload.in_torch:
        return Fault("invalid_source", "it launches no Triton kernel")
    return memory_fault(profile.io_bytes, gpu) or profile.fault
