"""Jobs for the worker, and its replies. A job yields one reply per item, so a crash loses only the rest."""

from dataclasses import dataclass
from pathlib import Path

from teco.records.jobs.confinement import Accesses, Confinement
from teco.records.jobs.lookups import CallLookups, LaidFile
from teco.records.jobs.lowering import Lowering, VaryingSize
from teco.records.jobs.probe import Comparison, Observation, Pairing, Probe
from teco.records.packages import place_of, project_root
from teco.records.profile import CaseProfile
from teco.records.serves import Sweep
from teco.records.timing import Timing
from teco.records.verdict import Fault
from teco.records.work import DeviceProperties
from teco.records.workload import Case, Excluded, Mode, Target

REQUEST_FILE, REPLIES_FILE, LOG_FILE = "request.json", "replies.jsonl", "output.log"
TEMPORARY_FOLDER = "tmp"  # in a job's own


@dataclass(frozen=True)
class DeviceChoice:
    gpu: str
    real: bool = False
    properties: DeviceProperties | None = None  # of an installed GPU, which the table may not list
    with_allocator: bool = False  # the original makes tensor descriptors, and leaves Triton's allocator to its callers
    reuses_process: bool = False  # checks and profiles of one Subject may follow each other in a process
    cuda_graph: bool = False  # calls are timed as replays of a graph


@dataclass(frozen=True)
class Code:
    file: str  # the path that it runs under, for imports and messages
    source: str


@dataclass(frozen=True)
class InputSource:
    """The part of a spec that builds inputs."""

    kernel: Code | None = None  # just what the spec needs from the kernel file
    spec: Code | None = None
    target: str = ""  # for a spec whose `inputs` serves several
    has_reference: bool = False  # the kernel file may have a function of that name which is none


@dataclass(frozen=True)
class Subject:
    """The code that a job runs, with its inputs and its device."""

    code: Code
    target: Target
    inputs: InputSource
    device: DeviceChoice
    confinement: Confinement | None = None
    laid: tuple[LaidFile, ...] = ()
    in_torch: bool = False  # it is an original that launches no Triton, and its own reference in float64


@dataclass(frozen=True)
class EnvironmentJob:
    """Yields an Environment."""


@dataclass(frozen=True)
class ApiJob:
    """Yields a TritonApi."""


@dataclass(frozen=True)
class SpecJob:
    """Yields a Discovery."""

    kernel: Code
    spec: Code
    device: DeviceChoice
    target: str | None = None  # which of several; None takes the first
    confinement: Confinement | None = None


@dataclass(frozen=True)
class CaptureJob:
    """Records the calls of a file's own tests and benchmarks into a folder. It yields nothing."""

    kernel: Code
    script: Code
    entries: tuple[str, ...]  # the functions that may be the target
    folder: str
    device: DeviceChoice
    performance_script: Code | None = None  # TritonBench's
    in_torch: bool = False  # calls count though they launch no Triton


@dataclass(frozen=True)
class ObserveJob:
    """Yields an Observation per probe."""

    subject: Subject
    probes: tuple[Probe, ...]
    probe_seconds: float
    only_compiles: bool = False  # on the virtual GPU, into the cache that a real one reads


@dataclass(frozen=True)
class CompareJob:
    """Yields a Comparison per pairing. It never loads a candidate."""

    pairings: tuple[Pairing, ...]
    custom: InputSource | None = None  # holds the spec's `compare`
    confinement: Confinement | None = None


@dataclass(frozen=True)
class ProfileJob:
    """Yields a CaseProfile per case."""

    subject: Subject
    cases: tuple[Case, ...]
    mode: Mode
    reference: bool = False  # time the spec's torch reference instead of the target
    compiled: bool = False  # time the target under torch.compile, on a real GPU
    share: tuple[int, int] = (
        0,
        1,
    )  # of an autotuner's configs, which of how many; for jobs that compile them side by side


@dataclass(frozen=True)
class LookupJob:
    """Yields a CallLookups per case, on the virtual GPU."""

    subject: Subject
    cases: tuple[Case, ...]
    mode: Mode


@dataclass(frozen=True)
class LoweringJob:
    """Yields a Lowering of an original in PyTorch, tuned for this case's sizes."""

    subject: Subject
    case: Case
    varying: tuple[VaryingSize, ...]


@dataclass(frozen=True)
class PairedTimingJob:
    """Yields PairedTimes per case."""

    original: Subject
    candidate: Code
    cases: tuple[Case, ...]
    mode: Mode
    seed: int
    blocks: int
    confinement: Confinement = Confinement()  # noqa: RUF009 - it is frozen


@dataclass(frozen=True)
class SingleCallJob:
    """Makes one warmed call inside the CUDA profiler's range, for an outside tool. Yields a CaseProfile."""

    subject: Subject
    case: Case
    mode: Mode


@dataclass(frozen=True)
class InstalledGpu:
    id: str  # its UUID
    properties: DeviceProperties | None = None
    visible_as: str = ""  # the CUDA_VISIBLE_DEVICES that leaves only this one; empty if it is the only one
    node: str = ""  # of a cluster


@dataclass(frozen=True)
class Environment:
    python: str
    torch: str
    triton: str
    gpu: DeviceProperties | None = None
    gpu_id: str = ""
    cards: tuple[InstalledGpu, ...] = ()  # all that are visible; `gpu` is the first
    unconfined: str = ""  # what the machine cannot enforce of a job's confinement
    driver_error: str = ""  # why CUDA does not start, though the driver lists a GPU
    rocm: str = ""  # its version, if torch drives an AMD GPU


@dataclass(frozen=True)
class ApiEntry:
    name: str  # "tl.load", "triton.autotune"
    signature: str
    keywords: tuple[str, ...] | None  # None: it takes any
    doc: str


@dataclass(frozen=True)
class TritonApi:
    version: str
    names: dict[str, tuple[str, ...]]  # all that each listed module or class holds
    entries: tuple[ApiEntry, ...]


@dataclass(frozen=True)
class Discovery:
    """What the worker found in a spec."""

    target: Target
    cases: tuple[Case, ...] = ()
    checks: tuple[Case, ...] = ()
    weights: tuple[float, ...] = ()
    mode: Mode | None = None
    has_reference: bool = False
    has_compare: bool = False
    scratch: tuple[str, ...] = ()
    edit: tuple[str, ...] = ()
    tests: str | None = None
    notes: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()  # every entry point that has a workload, the target among them
    guessed_sizes: bool = False
    never: tuple[Excluded, ...] = ()
    added: tuple[Case, ...] = ()  # to time besides `cases`, across the spec's `serves`
    sweeps: tuple[Sweep, ...] = ()  # a denser sample of `serves`, which is not timed


@dataclass(frozen=True)
class PairedTimes:
    """The median ms of each block. The control is a second copy of the original."""

    timing: Timing
    original: tuple[float, ...]
    candidate: tuple[float, ...]
    control: tuple[float, ...]
    host_us: tuple[float, float] | None = None  # per call of the original and the candidate
    breaks_capture: str = ""  # why, if a CUDA graph can capture the original but not the candidate
    is_capturable: bool = True  # or else the original waits for the GPU, and its host time includes that


@dataclass(frozen=True)
class JobOrder:
    """Tells the worker's server to run the job in a folder."""

    directory: str
    item_seconds: float
    memory_bytes: int
    visible_devices: str = ""
    projects: tuple[str, ...] = ()  # of a confined job, for the server to search for secrets
    may_wait: bool = False  # afterwards, for another job whose folder has the same parent
    ends_waiting: str = ""  # a folder. There is no job: the processes that wait in it are ended
    ends_at: float | None = None  # of time.monotonic()


@dataclass(frozen=True)
class JobReceipt:
    directory: str
    fault: Fault | None = None  # why the process ended early
    reused: bool = False  # the process had run an earlier job
    ended_waiting: int = 0


Job = (
    EnvironmentJob
    | ApiJob
    | SpecJob
    | CaptureJob
    | ObserveJob
    | CompareJob
    | ProfileJob
    | LookupJob
    | LoweringJob
    | PairedTimingJob
    | SingleCallJob
)
# A Fault ends the job.
Reply = (
    Environment
    | TritonApi
    | Discovery
    | Observation
    | Comparison
    | CaseProfile
    | CallLookups
    | Lowering
    | PairedTimes
    | Accesses
    | Fault
)


def confinement_of(job: Job) -> Confinement | None:
    match job:
        case ObserveJob() | ProfileJob() | LookupJob() | LoweringJob() | SingleCallJob():
            return job.subject.confinement
        case SpecJob() | CompareJob() | PairedTimingJob():
            return job.confinement
    return None


def projects_of(job: Job) -> tuple[str, ...]:
    """The folders that a job with a confinement imports from and reads data in."""
    codes: tuple[Code | None, ...] = ()
    match job:
        case (
            ObserveJob(subject)
            | ProfileJob(subject)
            | LookupJob(subject)
            | LoweringJob(subject)
            | SingleCallJob(subject)
            | PairedTimingJob(subject)
        ):
            codes = subject.code, subject.inputs.spec
        case SpecJob(kernel, spec) | CompareJob(custom=InputSource(kernel, spec)):
            codes = kernel, spec
    files = {Path(code.file) for code in codes if code}
    # Not by the source, in which a relative import could reach any folder above.
    folders = {folder for file in files for folder in (place_of(file).root, project_root(file)) if folder}
    return tuple(sorted(map(str, folders)))
