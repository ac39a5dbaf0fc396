"""Compiles and launches the corners of a variant's guard, on the virtual GPU, where tensors may have any size.

The checks stop at the IR and at small sizes, so they see neither shared memory nor the limits of a grid. With a real
GPU the virtual one has that card's limits, and fills the same cache.
"""

import dataclasses
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from teco.dispatch.conditions import CallProperties
from teco.dispatch.corners import Corners
from teco.dispatch.guards import structure_of
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.widening.other_calls import changed_to
from teco.hardware.occupancy import MAX_GRID_YZ
from teco.records import codec
from teco.records.calls import Call
from teco.records.profile import CaseProfile, Launch
from teco.records.text import gist, one_line
from teco.records.verdict import Fault
from teco.records.workload import Case, Workload

MOST_CORNERS = 96  # of each of the three sorts, for one variant
_CORNERS_PER_JOB = 8  # a failure changes the guard, so the corners after it are better not compiled yet
# Each further sort of corner costs compiles, so it is launched only where a limit is within reach.
_NEAR_GRID_LIMIT = MAX_GRID_YZ // 256  # two sizes that are 16 at an aligned corner may be 1
_ENDS_THE_JOB = ("crash", "timeout")
_REFUSALS = ("out_of_resources", "compile_error", "invalid_launch", "invalid_source")
_CANNOT_LAUNCH = (*_ENDS_THE_JOB, *_REFUSALS, "exception", "out_of_memory")
_PLACE = re.compile(r" \([^()]+:\d+: .*", re.DOTALL)


@dataclass(frozen=True)
class FailedCorner:
    """A call that a guard admits, and on which the variant does not launch."""

    call: Call
    plainest: Call  # as near to a timed case as it can be and still fail, which shows the sizes to blame
    fault: Fault


@dataclass(frozen=True)
class CornerReport:
    failed: FailedCorner | None = None
    not_checked: tuple[str, ...] = ()


class CornerLauncher:
    """Launches each source on each call at most once."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._known: dict[tuple[str | None, str], CaseProfile] = {}

    def profiles(self, source: str | None, cases: Sequence[Case], width: int = 1) -> list[CaseProfile]:
        """Compiles, launches and estimates, with any backward pass. None stands for the original."""
        keys = [(source, codec.dumps(dataclasses.replace(case, label=""))) for case in cases]
        new = list({key: case for key, case in zip(keys, cases, strict=True) if key not in self._known}.items())
        with ThreadPoolExecutor(width) as threads:
            list(threads.map(lambda start: self._run(source, new[start::width]), range(width)))
        return [self._known[key] for key in keys]

    def side_by_side(self, source: str, cases: Sequence[Case]) -> list[list[CaseProfile]]:
        """The source's profiles, and the original's."""
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda each: self.profiles(each, cases), (source, None)))

    def fills_shared_memory(self, source: str, case: Case) -> bool:
        """Whether float64 might take it over the limit."""
        limit = self._evaluator.gpu.max_shared_per_block
        return any(8 * each.resources.shared_bytes > limit for each in self.profiles(source, [case])[0].launches)

    def check(self, variants: Sequence[tuple[str, Corners]]) -> list[CornerReport]:
        """For each source with its corners. They compile side by side."""
        width = max(1, self._evaluator.harness.pool.width // len(variants))
        with ThreadPoolExecutor(len(variants)) as threads:
            return list(threads.map(lambda pair: self._check(pair[0], pair[1], width), variants))

    def _check(self, source: str, corners: Corners, width: int) -> CornerReport:
        calls = corners.for_the_compiler()
        first = calls[:MOST_CORNERS]
        if failed := self._first_failure(source, corners, first, width):
            return CornerReport(failed)
        timed = zip(self._evaluator.workload.cases, self._evaluator.profile([source])[0], strict=True)
        seen = [*zip(first, self._launch(source, first, width), strict=True)]
        seen += [(item.call, profile) for item, profile in timed if corners.reached_by(item.call)]
        launches = [(call, launch) for call, profile in seen for launch in profile.launches]

        near_the_limit = any(max(launch.grid[1:]) > _NEAR_GRID_LIMIT for _, launch in launches)
        launches.sort(key=lambda pair: _most_shared_bytes(pair[1]))
        limit = self._evaluator.gpu.max_shared_per_block
        fullest = {launch.kernel: call for call, launch in launches if _most_shared_bytes(launch) > limit}.values()
        sorts = [
            calls,
            corners.for_the_grid() if near_the_limit else [],
            [other for call in fullest for other in corners.in_other_layouts(call)],
        ]
        every = list(dict.fromkeys(call for sort in sorts for call in sort[:MOST_CORNERS]))
        if failed := self._first_failure(source, corners, every, width):
            return CornerReport(failed)

        left_out = len({call for sort in sorts for call in sort}) - len(every)
        notes = [f"whether a variant launches at {left_out} further corners of its guard"] * (left_out > 0)
        faults = [profile.fault for profile in self._launch(source, every, width) if profile.fault]
        notes += [
            f"whether a variant launches at {len(faults)} of the corners of its guard, which the virtual GPU cannot "
            f"run or the original refuses too: {gist(fault.message)}"
            for fault in faults[:1]
        ]
        return CornerReport(None, tuple(notes))

    def _first_failure(self, source: str, corners: Corners, calls: Sequence[Call], width: int) -> FailedCorner | None:
        batch = _CORNERS_PER_JOB * width
        for position, call in enumerate(calls):
            if position % batch == 0:
                self._launch(source, calls[position : position + batch], width)
            for suspect in (call, *self._hidden_by(source, corners, call)):
                if fault := self._own_fault(source, suspect):
                    plainest = self._plainest_failure(source, corners, suspect)
                    return FailedCorner(suspect, plainest, dataclasses.replace(fault, input=call_in_words(suspect)))
        return None

    def _plainest_failure(self, source: str, corners: Corners, call: Call) -> Call:
        """Moves one size after another back to a timed case, while the call still fails."""
        tried = [call]
        while nearer := next(
            (c for c in corners.nearer_to_a_case(tried[-1]) if c not in tried and self._own_fault(source, c)), None
        ):
            tried.append(nearer)
        return tried[-1]

    def _hidden_by(self, source: str, corners: Corners, call: Call) -> list[Call]:
        """Where the compiler refuses both for one reason but in different code, different sizes may be to blame."""
        fault = self._launch(source, [call])[0].fault
        if not fault or fault.kind != "compile_error" or not (theirs := self._launch(None, [call])[0].fault):
            return []
        is_same_code = _PLACE.sub("", theirs.message) == _PLACE.sub("", fault.message)
        return [] if is_same_code else [each for each in corners.nearer_to_a_case(call) if corners.reached_by(each)]

    def _own_fault(self, source: str, call: Call) -> Fault | None:
        """Another fault than the original's counts too: the variant may meet a limit at smaller sizes than it does."""
        fault = self._launch(source, [call])[0].fault
        if fault is None or fault.kind not in _CANNOT_LAUNCH:
            return None
        theirs = self._launch(None, [call])[0].fault
        return None if theirs and _complaint(theirs) == _complaint(fault) else fault

    def _launch(self, source: str | None, calls: Sequence[Call], width: int = 1) -> list[CaseProfile]:
        return self.profiles(source, [case_for(self._evaluator.workload, call) for call in calls], width)

    def _run(self, source: str | None, cases: Sequence[tuple[tuple[str | None, str], Case]]) -> None:
        while rest := {key: case for key, case in cases if key not in self._known}:
            profiles = self._evaluator.harness.profile(source, [*rest.values()], "forward_backward", real=False)
            for key, profile in zip(rest, profiles, strict=True):
                self._known[key] = profile
                if profile.fault and profile.fault.kind in _ENDS_THE_JOB:  # the later ones never ran
                    break


def _complaint(fault: Fault) -> str:
    """Without the place. The compiler first quotes the kernel, which a rewrite has changed."""
    text = _PLACE.sub("", fault.message).strip()
    return text.rpartition("\n")[2] if fault.kind == "compile_error" else text


def case_for(workload: Workload, call: Call) -> Case:
    """For a call with the structure of a timed case. A guard admits sizes and dtypes that `inputs` cannot make."""
    structure = structure_of(workload.target, CallProperties(call))
    alike = [item for item in workload.cases if structure_of(workload.target, CallProperties(item.call)) == structure]
    nearest = max(alike, key=lambda item: len(set(item.call.arguments) & set(call.arguments)))
    return dataclasses.replace(changed_to(nearest.case, nearest.call, call), label=call_in_words(call))


def _most_shared_bytes(launch: Launch) -> int:
    """What it might take in another layout. One that allows pipelining multiplies the buffers."""
    is_pipelined = any(phase.prefetch for phase in launch.work.phases)
    return launch.resources.shared_bytes * (2 if is_pipelined else 16)


def call_in_words(call: Call) -> str:
    shapes: dict[str, str] = {}
    for path, meta in call.tensors().items():
        strides = f" with strides {list(meta.strides)}" * (not meta.contiguous)
        extras = " unaligned" * (not meta.aligned) + " with a gradient" * meta.requires_grad
        shapes.setdefault(f"{meta.dtype} {list(meta.shape)}{strides}{extras}", path)
    return one_line(", ".join(f"{path} {shape}" for shape, path in shapes.items()))
