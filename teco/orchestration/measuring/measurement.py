"""Turns a candidate's leaders into a Measurement, and finds its compiled code. Nothing is run or compiled."""

from collections import Counter
from collections.abc import Iterator, Sequence

from teco.evaluation.evaluator import profile_key
from teco.hardware.cost import estimate_launch
from teco.hardware.gpus import Gpu
from teco.orchestration import policy
from teco.orchestration.compiled_code import cached_ir
from teco.records.errors import InputError
from teco.records.profile import CaseProfile, Finding, Launch
from teco.records.run.journal import Leader, Tried
from teco.records.run.measurement import (
    CaseMeasurement,
    CompiledForm,
    LaunchMeasurement,
    Measurement,
    TrialMeasurement,
)
from teco.records.run.state import Node, RunState
from teco.records.text import one_line
from teco.records.timing import geometric_mean
from teco.tools.diagnosis import diagnose
from teco.workload.domain import read_domain

_PAGE_CHARACTERS = 12_000
_MOST_SHARES = 3
_SHARE_OF_A_LOSS = 0.1  # the original serves such a case, so a loss only breaks ties


def measurement_of(
    state: RunState,
    gpu: Gpu,
    node: Node | None,
    leaders: Sequence[Leader],
    trials: Sequence[Tried] = (),
    findings: Sequence[Finding] = (),
    previous: Measurement | None = None,
) -> Measurement:
    """Of one version of the node's code. Without a `previous` one, the change is that from the node's parent.

    No node means the original.
    """
    before = [each.speedup for each in previous.cases] if previous else state.parent_speedups(node)
    speedups = state.best_of([leader.times for leader in leaders])
    elsewhere = state.speedups(other for other in state.nodes.values() if other is not node)
    cases = []
    for case, (speedup, old) in enumerate(zip(speedups, before, strict=True)):
        leader, profile = fastest_on(state, leaders, case)
        best = max(elsewhere[case] or 1.0, 1.0)
        if not (speedup and (time := leader.times[case])):
            cases.append(CaseMeasurement(case, best_elsewhere=best, fault=_why_not_timed(state, leader, case)))
            continue
        share = min(1.0, policy.roofline_share(state, gpu, case) * speedup)
        launches = tuple(sorted(_launches(gpu, profile), key=lambda each: -each.count * each.estimated_ms))
        change = speedup / old if old else None
        cases.append(
            CaseMeasurement(case, time.ms, speedup, change, best, share, leader.config, launches, profile.torch_ops)
        )
    aimed = (node and node.proposed.expects) or range(len(cases))
    worth = [max(gain, 1 - _SHARE_OF_A_LOSS * (1 - gain)) for gain in (speedups[case] or 0.0 for case in aimed)]
    return Measurement(
        timing=state.started.timing,
        cases=tuple(cases),
        trials=tuple(
            TrialMeasurement(each.config, tuple(state.best_of([each.times])), each.fault, each.spill_bytes)
            for each in trials
        ),
        findings=tuple(findings),
        score=geometric_mean(worth, [state.weights[case] for case in aimed]),
        at_roofline=policy.is_at_roofline(state, min(cases[case].roofline_share for case in aimed)),
    )


def findings_of(state: RunState, gpu: Gpu, leaders: Sequence[Leader], cases: Sequence[int]) -> tuple[Finding, ...]:
    """From the compiled code of the config that is fastest on each of these cases, or on each of all."""
    profiles = [fastest_on(state, leaders, case)[1] for case in cases or range(len(state.baseline))]
    return diagnose(gpu, [profile for profile in profiles if profile.time])


def original_as_leader(state: RunState) -> Leader:
    return Leader(state.started.workload.source, {}, tuple(state.baseline))


def compiled_code(
    state: RunState, leaders: Sequence[Leader], kernel: str, form: CompiledForm, case: int | None, page: int
) -> str:
    """One page of a kernel's TTGIR or PTX, as the fastest config launched it on the case, or on the first that did."""
    cases = range(len(state.baseline))
    if case is not None and case not in cases:
        raise InputError(f"there is no case {case}; they count from 0")
    launches = [each for at in cases if case in (None, at) for each in fastest_on(state, leaders, at)[1].launches]
    if not (launch := next((each for each in launches if each.kernel.function == kernel), None)):
        names = ", ".join(dict.fromkeys(each.kernel.function for each in launches)) or "nothing"
        raise InputError(f"it does not launch {one_line(kernel, 60)!r} there, but {names}")
    try:
        text = cached_ir(launch)[form]
    except (OSError, ValueError, KeyError):
        raise InputError("Triton's cache does not hold that code on this machine") from None
    pages = range(0, len(text), _PAGE_CHARACTERS)
    if not 1 <= page <= len(pages):
        raise InputError(f"its pages are 1 to {len(pages)}")
    return f"// page {page} of {len(pages)}\n{text[pages[page - 1] :][:_PAGE_CHARACTERS]}"


def fastest_on(state: RunState, leaders: Sequence[Leader], case: int) -> tuple[Leader, CaseProfile]:
    leader = max(leaders, key=lambda each: state.best_of([each.times])[case] or 0.0)
    return leader, profiles_of(state, leader.source)[case]


def profiles_of(state: RunState, source: str) -> Sequence[CaseProfile]:
    """By case. One that was never timed is empty."""
    if source == state.started.workload.source:
        return state.started.baseline
    cases = (item.case for item in state.started.workload.cases)
    return [state.profiles.get(profile_key(source, case), CaseProfile(case.label)) for case in cases]


def _why_not_timed(state: RunState, leader: Leader, case: int) -> str:
    if not read_domain(leader.source).admits(state.started.workload.cases[case].call):
        return "it is outside the candidate's DOMAIN"
    return str(profiles_of(state, leader.source)[case].fault or "its tiles are too large for an SM at this size")


def _launches(gpu: Gpu, profile: CaseProfile) -> Iterator[LaunchMeasurement]:
    def kind(launch: Launch) -> tuple[object, ...]:
        return launch.binary, launch.grid

    counts = Counter(map(kind, profile.launches))
    for launch in {kind(each): each for each in profile.launches}.values():
        estimate = estimate_launch(gpu, launch.resources, launch.work)
        largest = sorted(estimate.limits.items(), key=lambda item: -item[1])[:_MOST_SHARES]
        yield LaunchMeasurement(
            kernel=launch.kernel.function,
            count=counts[kind(launch)],
            grid=launch.grid,
            constants=launch.constants,
            resources=launch.resources,
            occupancy=estimate.occupancy.fraction,
            occupancy_limit=estimate.occupancy.limiter,
            waves=estimate.waves,
            requested_bytes=launch.work.bytes_moved,
            estimated_ms=estimate.ms,
            estimated_dram_bytes=estimate.dram_bytes,
            estimated_limit=estimate.bound,
            estimated_shares={name: round(min(1.0, ms / estimate.ms), 2) for name, ms in largest if ms},
        )
