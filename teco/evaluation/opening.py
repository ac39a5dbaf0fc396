"""From a file's path to an evaluator. Whatever is wrong with the input shows here, before any search."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.describing import describe_workload, refusal, require_editable
from teco.evaluation.evaluator import Evaluator, profile_on
from teco.evaluation.harness import Harness, replies_of
from teco.evaluation.recorded_specs import MOST_CASES, RecordedSpecs, untimed_note
from teco.evaluation.runner.gpus import GpuScheduler, cards_named
from teco.evaluation.runner.pool import JobOutcome, WorkerPool
from teco.evaluation.verification.verifier import Verifier
from teco.hardware.gpus import DEFAULT_GPU, Gpu, find_gpu, installed_gpu
from teco.records.calls import Call
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import CaptureJob, Code, DeviceChoice, Discovery, Environment, EnvironmentJob, SpecJob
from teco.records.jobs.recording import RecordingPlan
from teco.records.kernel import Location
from teco.records.profile import CaseProfile
from teco.records.text import one_line
from teco.records.verdict import Fault
from teco.records.workload import TimedCase, Workload, WorkloadOrigin
from teco.workload.discovery import KernelFile, capture_job, discover, read_called_file, read_kernel_file
from teco.workload.installed_modules import locate
from teco.workload.recorded.choosing import spread
from teco.workload.recorded.recording import Recording, nothing_recorded, read_recording, record
from teco.workload.recorded.spec import RecordedWorkload

# Gives the workload with a working copy as its source, from the frames and kernels of its launches.
Gather = Callable[[Workload, Sequence[Location]], Workload]


@dataclass(frozen=True)
class EvaluatorSetup:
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
    timed_calls: tuple[Call, ...] = ()  # of an earlier run that saved no spec, and is to go on with them


@contextlib.contextmanager
def open_evaluator(
    setup: EvaluatorSetup,
    on_status: Callable[[str], None] = lambda text: None,
    pool: WorkerPool | None = None,
    while_starting: Callable[[], None] = lambda: None,
    gather: Gather | None = None,
) -> Iterator[Evaluator]:
    """Starts its own pool unless it is lent one. `while_starting` runs as the worker imports torch."""
    path, has_command = locate(setup.file, setup.python), bool(setup.command and not setup.spec)
    file = read_called_file(path, setup.target) if has_command else read_kernel_file(path, setup.spec, setup.target)
    with contextlib.ExitStack() as stack:
        workers, recording = pool or stack.enter_context(WorkerPool(setup.python)), setup.recording
        if has_command and recording is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="teco-calls-", ignore_cleanup_errors=True))
            recording = _record_command(file, setup, Path(folder).resolve(), on_status)
            if not (pool or setup.python) and recording.other_python():  # where the kernel's packages are
                workers.close()
                workers = stack.enter_context(WorkerPool(recording.other_python()))
        on_status("starting the worker")
        while_starting()
        machine = Machine(workers, setup.gpu)
        if setup.needs_real_gpu and not machine.device.real:
            raise UncheckableError(f"this needs a real {setup.gpu or 'NVIDIA GPU'}, and torch finds none here")

        def verifier_for(harness: Harness, workload: Workload) -> Verifier:
            return Verifier(harness, workload, seed=setup.seed, allow_lower_precision=setup.allow_lower_precision)

        recorded, known = None, None
        if file.spec:
            harness = machine.harness(file)
            workload = describe_workload(file, harness)
        else:
            on_status("turning the recorded calls into a spec" if recording else "recording the file's own calls")
            specs = machine.recorded_specs(file, recording, "command" if has_command else None)
            opened, known = (
                (specs.with_calls(setup.timed_calls), None)
                if setup.timed_calls
                else specs.choose(machine.gpu, verifier_for)
            )
            harness, workload, recorded = opened.harness, opened.workload, RecordedWorkload(specs.whole, opened.written)
        on_status("compiling and timing the original")

        def evaluator_of(described: Workload) -> Evaluator:
            # The knobs are found by the lines of the profiles, but every check is against the real file.
            searched = dataclasses.replace(harness, original=Code(described.file, described.source))
            timed, baseline = _time_original(searched if described.borrowed else harness, described, machine.gpu)
            verifier = known if known and timed.cases == workload.cases else verifier_for(harness, timed)
            return Evaluator(harness, timed, machine.gpu, machine.environment, verifier, baseline, recorded)

        if gather and file.outline.foreign_names():
            yield _with_working_copy(workload, harness, gather, evaluator_of)
        else:
            yield evaluator_of(workload)


class Machine:
    """A pool of workers, with the GPU that was chosen for it."""

    def __init__(self, pool: WorkerPool, gpu_name: str | None) -> None:
        self.environment = read_environment(pool)
        self.gpu, self.device = choose_device(gpu_name, self.environment)
        self._pool, self._cards = pool, GpuScheduler(cards_named(gpu_name, self.environment))

    def harness(self, file: KernelFile) -> Harness:
        """For a file with a spec."""

        def read(job: SpecJob, failure: str) -> Discovery:
            outcome = self._run(job)
            if outcome.fault or not outcome.replies:
                raise refusal(f"{file.path.name} {failure}", outcome.fault or Fault("crash", "it exited"))
            return replies_of(outcome, Discovery)[0]

        found = discover(file, read, self.device)
        return Harness(self._pool, file.library, found, self.device, self.environment.gpu_id, self._cards)

    def recorded_specs(
        self, file: KernelFile, recording: Recording | None = None, origin: WorkloadOrigin | None = None
    ) -> RecordedSpecs:
        """Without a `recording`, the file's own calls are recorded."""
        job = capture_job(file, self.device, self._pool.new_folder())
        if recording is None:
            fault = self._run(job).fault
            recording = read_recording(Path(job.folder))
            if fault and not recording.calls:
                raise refusal(f"{file.path.name} cannot be run", fault)
            recording.failures.update([f"the file's own calls stopped early: {fault.message}"] if fault else [])
        origin = origin or ("tritonbench" if job.performance_script else "own_calls")
        return RecordedSpecs(file, recording, origin, self.harness, self._pool.new_folder)

    def _run(self, job: SpecJob | CaptureJob) -> JobOutcome:
        if job.device.real:
            return self._cards.use(self._pool, lambda _, on: on.run(job, patience=3))
        return self._pool.run(job, patience=3)


def _record_command(
    file: KernelFile, setup: EvaluatorSetup, folder: Path, on_status: Callable[[str], None]
) -> Recording:
    entries = (file.target,) if file.target else file.outline.entries()
    watch = RecordingPlan(
        "", file=str(file.path), entries=entries, virtual_gpu=setup.gpu or DEFAULT_GPU.name, skips_timing=True
    )
    on_status(f"recording the calls of `{one_line(' '.join(setup.command), 60)}`; Ctrl-C goes on with those so far")
    recording = record(watch, setup.command, folder, max_calls=None, quiet=True)
    if not recording.calls:
        raise nothing_recorded(watch, recording)
    return recording


def _with_working_copy(
    workload: Workload, harness: Harness, gather: Gather, evaluator_of: Callable[[Workload], Evaluator]
) -> Evaluator:
    """The copy has to pass as a candidate would. If it does not, only the file's own code is searched."""
    probes = [Probe(Inputs(item.case), dry=True) for item in spread(workload.cases, MOST_CASES)]
    sites = [site for seen in harness.observe(None, probes) for site in seen.conduct.sites]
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


def open_harness(file: KernelFile, gpu_name: str | None, pool: WorkerPool) -> tuple[Harness, Gpu, Environment]:
    machine = Machine(pool, gpu_name)
    harness = machine.harness(file) if file.spec else machine.recorded_specs(file).with_calls().harness
    return harness, machine.gpu, machine.environment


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
    """A recorded call that the original fails on is left out, while such a case of a spec is the user's to correct."""
    kept: list[tuple[TimedCase, CaseProfile]] = []
    faults: list[Fault] = []
    for item, profile in zip(workload.cases, _profile_in_parallel(harness, workload.cases, workload), strict=True):
        if not (fault := _unusable(profile, gpu)):
            kept.append((item, profile))
        elif workload.guessed_sizes or fault.kind == "unsupported":
            faults.append(dataclasses.replace(fault, input=item.case.label))
        else:
            raise refusal(f"the original fails on {item.case.label}", fault)
    if not kept:
        raise refusal(f"the original fails on {faults[0].input}", faults[0])
    cases, baseline = zip(*kept, strict=True)
    return dataclasses.replace(workload, cases=cases, notes=(*workload.notes, *untimed_note(faults))), list(baseline)


def _profile_in_parallel(harness: Harness, cases: Sequence[TimedCase], workload: Workload) -> list[CaseProfile]:
    with ThreadPoolExecutor(harness.pool.width) as threads:
        return list(threads.map(lambda item: profile_on(harness, None, [item.case], workload)[0], cases))


def _unusable(profile: CaseProfile, gpu: Gpu) -> Fault | None:
    if profile.fault is None and not profile.launches:
        return Fault("invalid_source", "it launches no Triton kernel")
    if profile.io_bytes > gpu.memory_bytes:
        return Fault("out_of_memory", f"its tensors take {profile.io_bytes / 2**30:.0f} GB, more than the GPU has")
    return profile.fault
