"""The workload of a file without a spec: its recorded calls become a spec that the original accepts."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from teco.evaluation.describing import describe_workload, memory_fault, refusal
from teco.evaluation.harness import Harness
from teco.evaluation.spec_choice import SpecTrial, best_version, trial_of
from teco.evaluation.verification.checks import LARGEST
from teco.evaluation.verification.sizing import total_elements
from teco.evaluation.verification.verifier import Verifier
from teco.hardware.gpus import DEFAULT_GPU, Gpu
from teco.records.calls import Call
from teco.records.errors import InputError, NoWorkloadError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import Code
from teco.records.jobs.recording import RecordingPlan
from teco.records.text import gist, one_line
from teco.records.verdict import Fault
from teco.records.workload import Workload, WorkloadOrigin
from teco.workload.discovery import KernelFile, spec_beside
from teco.workload.recorded.recording import Recording, nothing_recorded, record
from teco.workload.recorded.sizes import Freedom
from teco.workload.recorded.spec import SIDE_SUFFIX, WrittenSpec, save_spec, write_spec
from teco.workload.unfilled import unfilled_lines

MOST_CASES = 6
_MOST_CALLS = 64
_MOST_REPLACEMENTS = 8  # rounds in which calls that the original fails on are replaced by similar ones
_HOW_TO = (
    "Add `-- COMMAND` with a test or benchmark that calls it, or define `target`, `cases` and `inputs` in it or in a "
    "file given with --spec"
)


@dataclass(frozen=True)
class OpenedSpec:
    written: WrittenSpec
    harness: Harness
    workload: Workload


class RecordedSpecs:
    """Writes the specs of one entry point's calls, and opens them."""

    def __init__(
        self,
        file: KernelFile,
        recording: Recording,
        origin: WorkloadOrigin,
        open_spec: Callable[[KernelFile], Harness],
        new_folder: Callable[[], Path],
    ) -> None:
        self._file, self._origin, self._open_spec, self._new_folder = file, origin, open_spec, new_folder
        self._entries = _entries(file, recording, origin)
        self.whole = recording
        self._recording = recording.of(file.target or self._entries[0])
        self._faults: dict[str, Fault] = {}  # by the key of the call

    def choose(self, gpu: Gpu, verifier_for: Callable[[Harness, Workload], Verifier]) -> tuple[OpenedSpec, Verifier]:
        free = self._runnable(gpu)
        tied, fixed = self._write("tied"), self._write("fixed")
        tried = {free.written.code: (free, verifier_for(free.harness, free.workload))}

        def attempt(written: WrittenSpec) -> SpecTrial:
            try:
                if written.code not in tried:
                    opened = self._open(written)
                    tried[written.code] = opened, verifier_for(opened.harness, opened.workload)
            except InputError as error:
                return SpecTrial("fail", (str(error),))
            return trial_of(tried[written.code][1], tried[written.code][0].workload)

        is_checkable_whole = all(total_elements(item.call) <= LARGEST for item in free.workload.cases)
        versions = [free.written, tied] if tied.code != free.written.code else [free.written]
        # Checking calls that stay large takes minutes, and tied sizes may let them shrink.
        if any(model.elements(model.minimal()) > LARGEST for model in tried[free.written.code][1].size_models):
            versions.reverse()
        best = best_version(versions, attempt, fixed if is_checkable_whole else None)[0]
        return tried.get(best.code, tried[free.written.code])

    def with_calls(self, calls: Sequence[Call] = ()) -> OpenedSpec:
        """Times these calls, as an earlier run did, or else all."""
        opened = self._open(self._write("free", _MOST_CALLS))
        return dataclasses.replace(opened, workload=opened.workload.with_calls(calls))

    def _runnable(self, gpu: Gpu) -> OpenedSpec:
        for _ in range(_MOST_REPLACEMENTS):
            opened = self._open(self._write("free"))
            faults = dict(_faults_of(opened, gpu))
            if not faults:
                return opened
            self._faults |= faults
            calls = self._recording.calls
            benchmarked = {key for key, call in calls.items() if call.point is not None}
            if self._faults.keys() >= (benchmarked or calls.keys()):
                first = next(iter(self._faults.values()))
                raise refusal(f"the original fails on {first.input}", first)
        return self._open(self._write("free"))

    def _write(self, freedom: Freedom, most: int = MOST_CASES) -> WrittenSpec:
        side_name = spec_beside(self._file.path).with_suffix(SIDE_SUFFIX).name
        return write_spec(self._recording, most, freedom, side_name, self._faults)

    def _open(self, written: WrittenSpec) -> OpenedSpec:
        if unfilled_lines(written.source):
            cause = written.unrecordable[0]
            raise InputError(f"{self._file.path.name}: {cause}. Write a spec, or let `teco capture` start one")
        path = save_spec(written, self._new_folder() / spec_beside(self._file.path).name)
        file = dataclasses.replace(self._file, spec=Code(str(path), written.source), target=None)
        harness = self._open_spec(file)
        notes = [*written.notes, *untimed_note(list(self._faults.values()))]
        workload = dataclasses.replace(
            describe_workload(file, harness), origin=self._origin, notes=tuple(notes), entries=self._entries
        )
        return OpenedSpec(written, harness, workload)


def record_command(
    file: KernelFile,
    command: tuple[str, ...],
    gpu_name: str | None,
    folder: Path,
    on_status: Callable[[str], None],
    seconds: float = math.inf,
) -> Recording:
    """After `seconds` it stops the command, and uses the calls so far."""
    gpu = gpu_name or DEFAULT_GPU.name
    plan = RecordingPlan("", "", str(file.path), file.entries, gpu, skips_timing=True, in_torch=file.in_torch)
    on_status(f"recording the calls of `{one_line(' '.join(command), 60)}`; Ctrl-C stops and uses the calls so far")
    recording = record(plan, command, folder, max_calls=None, quiet=True, seconds=seconds)
    if (as_torch := torch_instead(file, recording)) and recording.definition:
        (again := folder / "torch").mkdir()
        return record_command(as_torch, command, gpu_name, again, on_status, seconds)
    if not recording.calls:
        raise nothing_recorded(plan, recording)
    return recording


def torch_instead(file: KernelFile, recording: Recording) -> KernelFile | None:
    """The file as PyTorch code, if it has no kernel and what it imports has launched none."""
    is_wanted = not (recording.calls or recording.problems or file.in_torch) and file.outline.may_be_torch()
    return dataclasses.replace(file, in_torch=True) if is_wanted else None


def untimed_note(faults: Sequence[Fault]) -> list[str]:
    return [f"{len(faults)} of the calls cannot be timed, such as {f.input}: {gist(f.of_original)}" for f in faults[:1]]


def _entries(file: KernelFile, recording: Recording, origin: WorkloadOrigin) -> tuple[str, ...]:
    entries = tuple(recording.functions())
    is_timed = any(call.point is not None for call in recording.calls.values())
    if not entries or (origin == "tritonbench" and not is_timed):
        if causes := recording.problems or recording.failures:
            running = "its performance script" if origin == "tritonbench" else "its own calls"
            raise InputError(f"{file.path.name} fails under {running}: {causes.most_common(1)[0][0]}")
        lack = "passes a tensor to one of its functions" if file.in_torch else "launches a Triton kernel"
        raise NoWorkloadError(f"{file.path.name} gives no workload, as no call in it {lack}. {_HOW_TO}")
    if file.target not in (None, *entries):
        raise InputError(f"--target {file.target}: no call of it was recorded, only of {', '.join(entries)}")
    return entries


def _faults_of(opened: OpenedSpec, gpu: Gpu) -> Iterator[tuple[str, Fault]]:
    """By a run without values, which is quick. What only the virtual GPU cannot do may still be timed on a real one."""
    cases = opened.workload.cases
    observations = opened.harness.observe(None, [Probe(Inputs(item.case), dry=True) for item in cases])
    for key, item, seen in zip(opened.written.keys, cases, observations, strict=True):
        results = [each.tensor for each in seen.effects if each.tensor and each.role == "result" and not each.aliases]
        size = sum(tensor.bytes for tensor in [*item.call.tensors().values(), *results])
        if seen.fault and not (seen.fault.kind == "unsupported" and opened.harness.device.real):
            yield key, dataclasses.replace(seen.fault, input=item.case.label)
        elif fault := memory_fault(size, gpu):
            yield key, dataclasses.replace(fault, input=item.case.label)
        elif not seen.fault and not seen.conduct.does_work:
            yield key, Fault("invalid_source", "it launches no Triton kernel", item.case.label)
