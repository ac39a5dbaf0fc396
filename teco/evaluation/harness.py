import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from teco.evaluation.runner.confinement import ConfinementPolicy
from teco.evaluation.runner.gpus import GpuScheduler
from teco.evaluation.runner.pool import JobOutcome, WorkerPool
from teco.evaluation.timing.normalisation import TimeNormaliser
from teco.records.errors import TecoError
from teco.records.jobs.lookups import CallLookups, LaidFile
from teco.records.jobs.probe import Comparison, Observation, Pairing, Probe
from teco.records.jobs.protocol import (
    Code,
    CompareJob,
    DeviceChoice,
    InstalledGpu,
    Job,
    LookupJob,
    ObserveJob,
    ProfileJob,
    Subject,
)
from teco.records.profile import CaseProfile
from teco.records.verdict import Fault
from teco.records.workload import Case, Mode
from teco.workload.discovery import DiscoveredWorkload

T = TypeVar("T")
R = TypeVar("R")

_ORIGINAL_TIME_FACTOR = 10.0  # the original may autotune over hundreds of configurations
_NO_REPLY = Fault("crash", "the process ended without a reply")
_FEWEST_PROBES_IN_A_PART, _MOST_PARTS = 4, 8  # each part compiles the commonest kernels again
_ELEMENTS_PER_COMPARE_JOB = 2**23  # about a second's work


@dataclass
class Harness:
    """Runs, times and compares the sources of one workload, as jobs on a worker pool."""

    pool: WorkerPool
    original: Code
    found: DiscoveredWorkload
    device: DeviceChoice
    gpu_id: str = ""
    cards: GpuScheduler = field(default_factory=lambda: GpuScheduler(()))  # if there are none, the one with `gpu_id`
    yardstick: TimeNormaliser = field(default_factory=TimeNormaliser)  # normalises times from several GPUs
    policy: ConfinementPolicy = field(default_factory=ConfinementPolicy)
    laid: tuple[LaidFile, ...] = ()  # for candidates, while the original reads what is on disk
    in_torch: bool = False  # the original launches no Triton
    own_constructor: bool = False  # candidates are a benchmark's answers, which build their modules themselves

    def __post_init__(self) -> None:
        self.cards = self.cards or GpuScheduler([InstalledGpu(self.gpu_id)])

    def subject(self, source: str | None, *, real: bool) -> Subject:
        """None stands for the original."""
        code = self.original if source is None else Code(self.original.file, source)
        inputs = self.found.trusted_inputs if source is None else self.found.inputs
        confinement = self.policy.for_original() if source is None else self.policy.for_candidate()
        with_allocator = (
            "make_tensor_descriptor" in self.original.source and "set_allocator" not in self.original.source
        )
        laid = () if source is None else self.laid
        reuses = real and not laid  # the hooks that lay files stay in a process
        device = dataclasses.replace(self.device, real=real, with_allocator=with_allocator, reuses_process=reuses)
        target = self.found.discovery.target
        if self.own_constructor and source is not None:
            target = dataclasses.replace(target, own_constructor=True)
        return Subject(code, target, inputs, device, confinement, laid, self.in_torch and source is None)

    @contextlib.contextmanager
    def laying(self, files: Iterable[LaidFile]) -> Iterator[None]:
        """Nothing that caches answers by source may be asked meanwhile."""
        self.laid = tuple(files)
        try:
            yield
        finally:
            self.laid = ()

    def look_up(self, source: str | None, cases: Sequence[Case], mode: Mode) -> list[CallLookups]:
        job = LookupJob(self.subject(source, real=False), tuple(cases), mode)
        replies = replies_of(self.pool.run(job), CallLookups)[: len(cases)] if cases else []
        return replies + [CallLookups()] * (len(cases) - len(replies))

    def observe(self, source: str | None, probes: Sequence[Probe], *, real: bool = False) -> list[Observation]:
        """One observation per probe. After a crash the original goes on, while a candidate has failed."""
        if real:
            self._compile_for(source, probes)
        return _in_parts(lambda part: self._observe(source, part, real), probes, 1 if real else self._parts(probes))

    def profile(
        self,
        source: str | None,
        cases: Sequence[Case],
        mode: Mode,
        *,
        real: bool,
        reference: bool = False,
        compiled: bool = False,
    ) -> list[CaseProfile]:
        """Measured times can be compared with the baseline, whichever GPU they come from."""
        if not (real and cases):
            return self._profile(self.pool, source, cases, mode, real=False, reference=reference)

        def measure(gpu: InstalledGpu, pool: WorkerPool) -> list[CaseProfile]:
            is_original = source is None and not (reference or compiled)
            unknown = [case for case in cases if gpu.id not in self.yardstick.cards_with(case)]
            needed = cases if is_original else unknown if len(self.cards) > 1 else []
            profiles = self._profile(pool, None, needed, mode, real=True)
            for case, original in zip(needed, profiles, strict=True):
                self.yardstick.record(gpu.id, case, original)
            if not is_original:
                profiles = self._profile(pool, source, cases, mode, real=True, reference=reference, compiled=compiled)
            return [self.yardstick.comparable(gpu.id, *pair) for pair in zip(cases, profiles, strict=True)]

        return self.cards.use(self.pool, measure, prefer=self.yardstick.cards_with(cases[0]))

    def compile_configs(self, case: Case, mode: Mode) -> None:
        """Fills Triton's cache with the original's autotune list on all cores, where its autotuner would use one."""
        subject, shares = self.subject(None, real=False), self.pool.width
        jobs = [ProfileJob(subject, (case,), mode, share=(index, shares)) for index in range(shares)]
        with ThreadPoolExecutor(shares) as threads:
            list(threads.map(lambda job: self.pool.run(job, patience=_ORIGINAL_TIME_FACTOR), jobs))

    def _profile(
        self,
        pool: WorkerPool,
        source: str | None,
        cases: Sequence[Case],
        mode: Mode,
        *,
        real: bool,
        reference: bool = False,
        compiled: bool = False,
    ) -> list[CaseProfile]:
        profiles: list[CaseProfile] = []
        while rest := tuple(cases[len(profiles) :]):
            subject = self.subject(source, real=real)
            if compiled:  # it leaves threads and patches behind
                subject = dataclasses.replace(subject, device=dataclasses.replace(subject.device, reuses_process=False))
            job = ProfileJob(subject, rest, mode, reference, compiled)
            outcome = pool.run(job, patience=_ORIGINAL_TIME_FACTOR if source is None else 1.0)
            self.policy.learn(outcome.replies if source is None and not (reference or compiled) else ())
            replies = replies_of(outcome, CaseProfile)[: len(rest)]
            profiles += replies
            # After a sticky CUDA error a job ends normally, and the next one takes the other cases.
            if outcome.fault or not replies:
                # What hangs or cannot load on one case would do so on all, and cost as much each time.
                fault = outcome.fault or _NO_REPLY
                lost = cases[len(profiles) :] if source is not None else cases[len(profiles) :][:1]
                profiles += [CaseProfile(case.label, fault=fault) for case in lost]
        return profiles

    def compare(self, pairings: Sequence[Pairing]) -> list[Comparison]:
        elements = sum(math.prod(pairing.expected.stored_shape) for pairing in pairings)
        parts = min(self.pool.width, len(pairings), 1 + elements // _ELEMENTS_PER_COMPARE_JOB)
        return _in_parts(self._compare, pairings, parts) if pairings else []

    def _compare(self, pairings: Sequence[Pairing]) -> list[Comparison]:
        custom = self.found.trusted_inputs if self.found.discovery.has_compare else None
        outcome = self.pool.run(CompareJob(tuple(pairings), custom, self.policy.for_spec() if custom else None))
        if outcome.fault:
            raise TecoError(f"comparing results failed: {outcome.fault.message}")
        return replies_of(outcome, Comparison)

    def discard(self, seen: Iterable[Observation]) -> None:
        """Deletes the tensors that these left on disk."""
        for path in {Path(effect.file).resolve() for item in seen for effect in item.effects if effect.file}:
            if path.is_relative_to(self.pool.scratch):
                path.unlink(missing_ok=True)

    def run(self, job: Job, *, real: bool, patience: float = 1.0) -> JobOutcome:
        return self.with_device(lambda pool: pool.run(job, patience=patience), real=real)

    def with_device(self, work: Callable[[WorkerPool], T], *, real: bool = True) -> T:
        """If `real`, `work` gets the pool with a GPU to itself."""
        return self.cards.use(self.pool, lambda gpu, pool: work(pool)) if real else work(self.pool)

    def _parts(self, probes: Sequence[Probe]) -> int:
        return max(1, min(self.pool.width, _MOST_PARTS, len(probes) // _FEWEST_PROBES_IN_A_PART))

    def _compile_for(self, source: str | None, probes: Sequence[Probe]) -> None:
        """Fills Triton's cache before the GPU is taken. What fails here is left for the real GPU to compile."""
        dry = [dataclasses.replace(probe, dry=True) for probe in probes if probe.launch and not probe.reference]
        subject, seconds, parts = self.subject(source, real=False), self.pool.limits.item_seconds, self._parts(dry)
        jobs = [ObserveJob(subject, tuple(dry[start::parts]), seconds, only_compiles=True) for start in range(parts)]
        with ThreadPoolExecutor(parts) as threads:
            list(threads.map(self.pool.run, jobs if dry else ()))

    def _observe(self, source: str | None, probes: Sequence[Probe], real: bool) -> list[Observation]:
        # The original gets less time, so that a probe which it passes is well within a candidate's limit.
        seconds = self.pool.limits.item_seconds / (6 if source is None else 2)
        seen: list[Observation] = []
        while rest := tuple(probes[len(seen) :]):
            outcome = self.run(ObserveJob(self.subject(source, real=real), rest, seconds), real=real)
            self.policy.learn(outcome.replies if source is None else ())
            replies = replies_of(outcome, Observation)[: len(rest)]
            seen += replies
            if outcome.fault or not replies:
                seen += [Observation(fault=outcome.fault or _NO_REPLY)][: len(probes) - len(seen)]
            if source is not None:
                seen += [dataclasses.replace(seen[-1], reached=False)] * (len(probes) - len(seen))
        return seen


def _in_parts(work: Callable[[Sequence[T]], list[R]], items: Sequence[T], parts: int) -> list[R]:
    """One result for each item, in their order, from `parts` calls of `work` side by side."""
    with ThreadPoolExecutor(parts) as threads:
        done = list(threads.map(work, (items[start::parts] for start in range(parts))))
    return [done[index % parts][index // parts] for index in range(len(items))]


def replies_of(outcome: JobOutcome, kind: type[T]) -> list[T]:
    return [reply for reply in outcome.replies if isinstance(reply, kind)]
