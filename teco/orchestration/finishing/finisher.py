from collections.abc import Sequence
from dataclasses import dataclass

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.corners import Corners
from teco.dispatch.plan import ORIGINAL, BoundarySample, DispatchPlan, Finalist
from teco.dispatch.regimes import plan_dispatch
from teco.dispatch.widening import without_losses
from teco.evaluation.corner_launches import CornerLauncher
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.timing.between_cases import call_between, cases_around
from teco.evaluation.timing.confirmation import Confirmation, confirm_gain
from teco.evaluation.timing.statistics import SMALLEST_GAIN, run_off
from teco.evaluation.verification.sizing import needs_gradients
from teco.evaluation.widening.trials import widening_of
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.contenders import Contender, Contenders
from teco.orchestration.finishing.file_change import ModuleCheck, check_module
from teco.orchestration.finishing.host_time import HostTimeJudge
from teco.orchestration.finishing.no_gain import Cause
from teco.orchestration.finishing.plainest_code import PlainestCode
from teco.orchestration.finishing.replacement import Replacement
from teco.orchestration.finishing.smallest_change import SmallestChange
from teco.records.calls import Call
from teco.records.run.journal import Chosen
from teco.records.text import gist
from teco.records.timing import Duration
from teco.records.verdict import Fault
from teco.workload.domain import read_domain

_MOST_NARROWINGS = 12  # of one guard. Each needs new compiles


@dataclass(frozen=True)
class EmittedModule:
    module: str
    plan: DispatchPlan
    chosen: tuple[Chosen, ...] = ()
    confirmations: tuple[Confirmation | None, ...] = ()  # by case, None if its timing failed; empty when nothing won
    not_checked: tuple[str, ...] = ()
    obstacles: tuple[Cause, ...] = ()  # what kept faster candidates out, when nothing won
    baseline: tuple[Duration, ...] = ()  # of the file as it is, with any earlier run's table or dispatcher


class Finisher:
    """Chooses the winners of a search, and checks and times the module that holds them.

    Each round that fails takes away a candidate, one of its cases or a corner of its guard, so the worst outcome is
    the original. If `hurried`, it takes only the best candidate, and guards it by the calls that have run.

    For PyTorch code that nothing beats, and for a benchmark problem, the module runs Triton even where that is slower.
    """

    def __init__(self, context: OptimizationContext, evaluator: Evaluator, *, hurried: bool = False) -> None:
        self._hurried = hurried
        self._context = context
        self._evaluator = evaluator
        workload, gains = evaluator.workload, context.speedups(context.nodes.values())
        is_beaten = any((gain or 0.0) > context.started.margin for gain in gains)
        self._replaces = workload.in_torch and (workload.problem is not None or not is_beaten)
        self._contenders = Contenders(context, workload, replaces_original=self._replaces)
        self._widens = not hurried and workload.problem is None  # a problem has no calls but its own
        self._corners = CornerLauncher(evaluator)
        self._host = HostTimeJudge(context, evaluator, self._contenders)
        self._plainest = PlainestCode(context, evaluator)
        self._baseline = tuple(context.baseline)
        if patched := evaluator.workload.patched:
            pairs = zip(evaluator.profile([patched])[0], context.baseline, strict=True)
            self._baseline = tuple(profile.time or plain for profile, plain in pairs)
        self._replacement = Replacement(evaluator, self._corners, self._baseline)

    def finish(self) -> EmittedModule:
        if self._evaluator.timing == "measured" and not self._hurried:
            self._run_off()
        while (plan := self._verified_plan()).variants:
            if emitted := self._confirmed(plan):
                return emitted
        advice = "add a small call that is like the timed ones in this respect to the spec's `checks`"
        refusals = [Cause(f"a faster candidate's guard does not admit the call: {text}", advice) for text in plan.notes]
        obstacles = (*self._contenders.obstacles, *refusals)
        if self._evaluator.workload.patched and self._baseline != tuple(self._context.baseline):
            obstacles += (Cause("the file was already tuned for this GPU, and nothing that was found is faster still"),)
        return self.unchanged(obstacles, plan.notes)

    def unchanged(self, obstacles: Sequence[Cause], notes: tuple[str, ...] = ()) -> EmittedModule:
        return EmittedModule(
            self._emit(DispatchPlan()),
            DispatchPlan(notes=notes),
            not_checked=self._evaluator.verifier.soundness("quick").not_checked,
            obstacles=tuple(obstacles),
            baseline=self._baseline,
        )

    def _run_off(self) -> None:
        harness, workload = self._evaluator.harness, self._evaluator.workload

        def retime(name: str, cases: list[int]) -> list[float | None]:
            self._context.observer.status("timing the fastest candidates again")
            chosen = [workload.cases[case].case for case in cases]
            profiles = harness.profile(self._contenders[name].leader.source, chosen, workload.mode, real=True)
            return [profile.time.ms if profile.time else None for profile in profiles]

        first = {
            name: [time.ms if time else None for time in each.leader.times] for name, each in self._contenders.items()
        }
        for name, means in run_off(first, retime).items():
            self._contenders.retime(name, tuple(Duration(ms, "measured") if ms else None for ms in means))

    def _verified_plan(self) -> DispatchPlan:
        """Each step may change which variants the plan uses, so it is made again after each."""
        while True:
            names = self._contenders.worth_their_code()
            plan = self._plan(self._contenders.best_of(names) if self._hurried else names, place_boundaries=False)
            used = {variant.name: self._contenders[variant.name] for variant in plan.variants}
            if name := next((name for name, each in used.items() if each.numbers is None), None):
                self._restate(used[name], self._cases_of(plan, name))
            elif not self._replaces and any(self._host.takes_early(name, self._cases_of(plan, name)) for name in used):
                continue
            elif name := next((name for name, each in used.items() if each.tier == "quick"), None):
                self._check_in_full(name)
            elif self._widens and (name := next((n for n, each in used.items() if each.widening is None), None)):
                self._widen(used[name], self._cases_of(plan, name))
            elif not self._host.gives_back(self._served_by(plan)):
                names = self._contenders.named_first(list(used)) if used else []
                return self._plan(names, place_boundaries=not self._hurried) if used else plan

    def _restate(self, contender: Contender, cases: Sequence[int]) -> None:
        bases = [
            each.numbers.base for each in self._contenders.values() if each.numbers and self._contenders.depth(each)
        ]
        contender.numbers, contender.leader, rivals = self._plainest.restated(
            contender.node, contender.leader, cases, bases
        )
        self._contenders.enter(rivals)

    def _check_in_full(self, name: str) -> None:
        contender = self._contenders[name]
        self._context.observer.status(f"checking {contender.node.id} in full")
        verdict = self._evaluator.verify(contender.leader.source, "full")
        if verdict.status == "pass":
            contender.tier = "full"
            for warning in verdict.warnings:
                self._context.note(f"a warning on {name}: {warning}")
            knobs = self._plainest.knobs_of(self._evaluator.workload.source)
            for argument in knobs.arguments_ignored_by(contender.leader.source):
                self._context.note(f"{name} ignores the caller's {argument}. You may prefer to pass its value instead")
            for fault in verdict.too_large:
                self._context.note(f"{name} does not get the dtypes of {fault.input}: {gist(fault.message)}")
            for fault in verdict.near_int32_limit:
                self._context.note(f"{name} gets no larger calls than have run: {gist(str(fault))}")
            for fault in verdict.in_backward[:1]:
                self._context.note(f"{name} does not get calls that need a gradient: {gist(str(fault))}")
        else:
            self._contenders.reject(name, verdict)

    def _widen(self, contender: Contender, cases: Sequence[int]) -> None:
        self._context.observer.status(f"trying {contender.node.id} on other dtypes, layouts, options and sizes")
        served = [self._evaluator.workload.cases[case] for case in cases]
        source, same_code = contender.leader.source, not self._contenders.depth(contender)
        contender.widening = widening_of(self._evaluator, self._corners, source, served, same_code=same_code)

    def _cases_of(self, plan: DispatchPlan, name: str) -> list[int]:
        return [case for case, chosen in enumerate(self._served_by(plan)) if chosen == name]

    def _served_by(self, plan: DispatchPlan) -> list[str]:
        return [plan.choose(item.call) for item in self._evaluator.workload.cases]

    def _plan(self, names: Sequence[str], *, place_boundaries: bool) -> DispatchPlan:
        finalists = []
        for name in names:
            each = self._contenders[name]
            source, idea = each.leader.source, self._context.described(each.node).idea
            domain, verified = read_domain(source), self._verified(name)
            finalists.append(
                Finalist(name, source, domain, each.times, verified, idea, each.unlaunchable, each.widening)
            )
        margin, probe = self._context.started.margin, self._sample if place_boundaries else None
        workload = self._evaluator.workload
        plan = plan_dispatch(
            workload,
            self._baseline,
            finalists,
            margin=margin,
            probe=probe,
            tie=SMALLEST_GAIN,
            replaces_original=self._replaces,
        )
        return plan if self._replaces else without_losses(plan, [item.call for item in workload.cases])

    def _smallest_change(self, bounded: DispatchPlan) -> DispatchPlan:
        used = {variant.name: self._contenders[variant.name] for variant in bounded.variants}
        numbers = {name: each.numbers for name, each in used.items() if each.numbers}
        change = SmallestChange(self._evaluator, self._plainest, self._replacement, numbers, self._context.note)
        return change.of(bounded)

    def _sample(self, low: int, high: int, fraction: float, names: Sequence[str]) -> BoundarySample | None:
        self._context.observer.status("finding the sizes at which the winner changes")
        between = call_between(self._evaluator, low, high, fraction)
        if between is None:
            return None
        sources = {name: contender.leader.source for name, contender in self._contenders.items()}
        sources[ORIGINAL] = self._evaluator.workload.patched or self._evaluator.workload.source
        return BoundarySample(
            between[1], {name: self._evaluator.profile_calls(sources[name], [between])[0].time for name in names}
        )

    def _launchable(self, plan: DispatchPlan) -> tuple[str, ...] | None:
        """What the corners of its guards leave unchecked. None if one fails, which the next plan then keeps out."""
        self._context.observer.status("launching the corners of the guards")
        timed = [item.call for item in self._evaluator.workload.cases]
        matched = {
            v.name: (*self._verified(v.name), *(v.widening.matched if v.widening else ())) for v in plan.variants
        }
        corners = [(v.source, Corners(plan, v, timed, matched[v.name])) for v in plan.variants]
        reports = self._corners.check(corners)
        for variant, report in zip(plan.variants, reports, strict=True):
            if failed := report.failed:
                contender, fault = self._contenders[variant.name], failed.fault
                where = f"does not launch on {fault.input}: {gist(fault.message)}"
                if failed.call in contender.unlaunchable or len(contender.unlaunchable) >= 2 * _MOST_NARROWINGS:
                    self._contenders.leave_out(
                        variant.name, f"no guard was found that admits only calls that launch. It {where}"
                    )
                else:
                    contender.unlaunchable += (failed.plainest, failed.call)
                    self._context.note(f"the guard of {variant.name} is narrowed, as it {where}")
        if any(report.failed for report in reports):
            return None
        return tuple(dict.fromkeys(text for report in reports for text in report.not_checked))

    def _checked(self, bounded: DispatchPlan, plan: DispatchPlan) -> ModuleCheck | None:
        """None if the module fails, and then the variant at fault is left out."""
        evaluator = self._evaluator
        self._context.observer.status("checking the emitted module")
        sides = [
            case for edge in plan.boundaries() for case in cases_around(evaluator, edge.low, edge.size, edge.threshold)
        ]
        check = check_module([(evaluator, plan)], sides)
        if not check.problem:
            return check
        # Adding one at a time also finds a variant that fails only beside another, and keeps the more used of the two.
        served = self._served_by(plan)
        names = sorted((variant.name for variant in plan.variants), key=served.count, reverse=True)
        for count, name in enumerate(names, start=1):
            part = (
                check
                if name == names[-1]
                else check_module([(evaluator, self._smallest_change(bounded.with_only(names[:count])))], sides)
            )
            if part.problem:
                self._contenders.leave_out(name, f"the module that held it did not pass: {part.problem}")
                break
        return None

    def _confirmed(self, bounded: DispatchPlan) -> EmittedModule | None:
        evaluator, context, workload = self._evaluator, self._context, self._evaluator.workload
        if (at_corners := self._launchable(bounded)) is None:
            return None
        if (check := self._checked(bounded, plan := self._smallest_change(bounded))) is None:
            return None
        served = self._served_by(plan)
        context.observer.status("timing the emitted module beside the original")
        outcomes = [confirm_gain(evaluator, check.module, item.case) for item in workload.cases]
        confirmations = [None if isinstance(each, Fault) else each for each in outcomes]
        faults = {case: each for case, each in enumerate(outcomes) if isinstance(each, Fault)}
        for case, fault in faults.items():
            text = f"the emitted module could not be timed on {workload.cases[case].case.label}: {gist(str(fault))}"
            context.note(f"{text}. The original serves that case")
            if served[case] != ORIGINAL:
                advice = None if fault.kind == "host_sync" else "run it again on an idle GPU"
                self._contenders.obstacles.append(Cause(text, advice))
                self._contenders.take_away(served[case], case)
        if any(served[case] != ORIGINAL for case in faults):
            return None
        gains = {case: each.gain for case, each in enumerate(confirmations) if each}
        claimed = {case for case, gain in gains.items() if gain.clears(context.started.margin)}
        earning = {served[case] for case in claimed} | {ORIGINAL}
        # A variant may also serve a case on which it is neither faster nor slower.
        doubtful = [
            case
            for case, name in enumerate(served)
            if not self._replaces
            and (name not in earning or (name != ORIGINAL and gains[case].interval[1] * SMALLEST_GAIN < 1))
        ]
        for case in doubtful:
            name = served[case]
            context.note(f"the gain of {name} on {workload.cases[case].case.label} did not hold when timed again")
            self._contenders.take_away(name, case)
        if doubtful or (not self._replaces and self._host.takes_from_module(served, confirmations)):
            return None
        self._host.note_slower_candidates(served)
        chosen = [
            Chosen(
                self._contenders[name].node.id,
                self._contenders[name].leader,
                tuple(c for c, n in enumerate(served) if n == name),
            )
            for name in (variant.name for variant in plan.variants)
        ]
        return EmittedModule(
            check.module,
            plan,
            tuple(chosen),
            tuple(confirmations),
            check.not_checked + at_corners,
            baseline=self._baseline,
        )

    def _verified(self, name: str) -> tuple[Call, ...]:
        contender = self._contenders[name]
        verified = self._evaluator.verify(contender.leader.source, contender.tier).verified
        if self._hurried and not any(needs_gradients(item.call) for item in self._evaluator.workload.cases):
            return tuple(call for call in verified if not needs_gradients(call))  # a corner would compile its backward
        return verified

    def _emit(self, plan: DispatchPlan) -> str:
        gpu = self._evaluator.gpu
        return emit_module(
            self._evaluator.workload, plan, gpu=gpu.name, capability=gpu.capability, timing=self._evaluator.timing
        )
