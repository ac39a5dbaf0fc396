"""Takes from candidates the cases on which their time on the host costs more than they save on the GPU."""

from collections.abc import Sequence

from teco.dispatch.plan import ORIGINAL
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.timing.confirmation import Confirmation, confirm_gain, host_steps, may_be_taken_back
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.contenders import Contenders
from teco.orchestration.finishing.no_gain import Cause
from teco.records.profile import CaseProfile

_ADVICE = "if you replay this call in a CUDA graph, run again with --cuda-graph"


class HostTimeJudge:
    """The methods that take or give cases say whether they did, since the plan must then be made again."""

    def __init__(self, context: OptimizationContext, evaluator: Evaluator, contenders: Contenders) -> None:
        self._context, self._evaluator, self._contenders = context, evaluator, contenders
        self._noted: set[int] = set()

    def takes_early(self, name: str, cases: Sequence[int]) -> bool:
        """Asked before a guard's checks, which take minutes. The module is judged again, with its dispatcher's time."""
        contender = self._contenders[name]
        new = [case for case in cases if case not in contender.host_timed]
        if self._evaluator.harness.device.cuda_graph or not new:
            return False
        contender.host_timed += tuple(new)
        profiles = self._evaluator.profile([contender.leader.source], new)[0]
        return sum(self._takes(name, case, profile) for case, profile in zip(new, profiles, strict=True)) > 0

    def takes_from_module(self, served: Sequence[str], confirmations: Sequence[Confirmation | None]) -> bool:
        pairs = enumerate(zip(served, confirmations, strict=True))
        lost = [(case, name, each) for case, (name, each) in pairs if name != ORIGINAL and each and each.is_taken_back]
        for case, name, each in lost:
            self._take_back(name, case, each)
        return bool(lost)

    def gives_back(self, served: Sequence[str]) -> bool:
        """Cases that were left to another candidate, if what would now serve them is no faster in eager use."""
        mistaken = [
            (each, case)
            for each in self._contenders.values()
            for case, timing in each.slower_in_eager_use.items()
            if not timing.is_slower_in_eager_use_than(self._ms(served[case], case))
        ]
        for each, case in mistaken:
            del each.slower_in_eager_use[case]
        return bool(mistaken)

    def note_slower_candidates(self, served: Sequence[str]) -> None:
        for case, winner in enumerate(served):
            timings = {
                name: each.slower_in_eager_use[case]
                for name, each in self._contenders.items()
                if case in each.slower_in_eager_use
            }
            if name := min(timings, key=lambda name: timings[name].gain.candidate_ms, default=None):
                saved_ms = self._ms(winner, case) - timings[name].gain.candidate_ms
                self._context.note(
                    f"{self._explained(name, case, timings[name], saved_ms, f' over {winner}')}; {_ADVICE}"
                )

    def _ms(self, name: str, case: int) -> float:
        time = self._contenders[name].leader.times[case] if name != ORIGINAL else None
        return (time or self._context.baseline[case]).ms

    def _takes(self, name: str, case: int, profile: CaseProfile) -> bool:
        evaluator, contender = self._evaluator, self._contenders[name]
        if host_steps(profile) <= host_steps(evaluator.baseline[case]):
            return False
        if not may_be_taken_back(rival := self._fastest_without_more_launches(case), profile):
            return False
        self._context.observer.status(f"timing the launches that {contender.node.id} adds")
        outcome = confirm_gain(evaluator, contender.leader.source, evaluator.workload.cases[case].case)
        if not isinstance(outcome, Confirmation):
            return False
        if outcome.is_taken_back:
            self._take_back(name, case, outcome)
        elif rival.time and outcome.is_slower_in_eager_use_than(rival.time.ms):
            contender.slower_in_eager_use[case] = outcome
        return outcome.is_taken_back or case in contender.slower_in_eager_use

    def _fastest_without_more_launches(self, case: int) -> CaseProfile:
        """The original's, unless such a candidate has a gain that could be claimed."""
        original, margin = self._evaluator.baseline[case], self._context.started.margin
        gains = {name: self._context.best_of([each.times])[case] or 0.0 for name, each in self._contenders.items()}
        for name in sorted((name for name in gains if gains[name] > margin), key=gains.__getitem__, reverse=True):
            [[profile]] = self._evaluator.profile([self._contenders[name].leader.source], [case])
            if profile.time and host_steps(profile) <= host_steps(original):
                return profile
        return original

    def _take_back(self, name: str, case: int, confirmation: Confirmation) -> None:
        text = self._explained(name, case, confirmation, confirmation.gain.original_ms - confirmation.gain.candidate_ms)
        if case not in self._noted:  # slower forms of the same rewrite usually follow
            self._noted.add(case)
            self._context.note(text)
            self._contenders.obstacles.append(Cause(text, _ADVICE))
        self._contenders.take_away(name, case)

    def _explained(self, name: str, case: int, confirmation: Confirmation, saved_ms: float, over: str = "") -> str:
        (old, new), label = confirmation.host_us or (0, 0), self._evaluator.workload.cases[case].case.label
        if saved_ms <= 0:
            return (
                f"on {label}, {name} saves nothing{over} on the GPU, and raises the host time from {old:.0f} us to "
                f"{new:.0f} us ({self._evaluator.timing})"
            )
        return (
            f"on {label}, {name} saves {saved_ms * 1e3:.1f} us{over} on the GPU, but its host time of {new:.0f} us, "
            f"up from {old:.0f} us, takes that back in eager use ({self._evaluator.timing})"
        )
