"""The candidates that may still go into the module, by the names that they would have there."""

import dataclasses
import itertools
from collections import UserDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from teco.dispatch.plan import ORIGINAL, Widening
from teco.evaluation.timing.confirmation import Confirmation
from teco.evaluation.timing.statistics import WORTH_MORE_CODE
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.no_gain import Cause
from teco.orchestration.finishing.plainest_code import Numbers
from teco.records.calls import Call
from teco.records.run.journal import Leader, Rejected, Retimed, Times
from teco.records.run.state import Node
from teco.records.text import one_line
from teco.records.timing import geometric_mean
from teco.records.verdict import Tier, Verdict
from teco.records.workload import Workload


@dataclass
class Contender:
    node: Node
    leader: Leader
    tier: Tier = "quick"  # the checks that it has passed
    unlaunchable: tuple[Call, ...] = ()  # two calls for each narrowing of its guard
    host_timed: tuple[int, ...] = ()  # the cases on which its host time has been judged
    numbers: Numbers | None = None  # this and `widening` are worked out only for those that a plan uses
    widening: Widening | None = None
    # Cases that it leaves to a candidate with fewer launches. That one may yet fail, so they are not journalled.
    slower_in_eager_use: dict[int, Confirmation] = field(default_factory=dict)

    @property
    def times(self) -> Times:
        """On the cases that it competes for."""
        return tuple(None if case in self.slower_in_eager_use else time for case, time in enumerate(self.leader.times))


class Contenders(UserDict[str, Contender]):
    def __init__(self, context: OptimizationContext, workload: Workload, *, replaces_original: bool = False) -> None:
        super().__init__()
        self._least = context.least_speedup if replaces_original else 1.0  # the speedup of a case without a contender
        self._context, self._workload = context, workload
        self.obstacles: list[Cause] = []  # what has kept faster ones out
        self.enter(list(context.nodes.values()))

    def enter(self, nodes: Sequence[Node]) -> None:
        workload = self._workload
        for node, leader in [(each, leader) for each in nodes for leader in each.leaders]:
            # An earlier run's numbers may lose to the code's own on a new case.
            if leader.source not in (
                workload.patched or workload.source,
                *(c.leader.source for c in self.values()),
            ):
                self._name(Contender(node, leader))

    def _name(self, contender: Contender) -> str:
        name = one_line(self._context.described(contender.node).name, 48)
        options = (name if number == 1 else f"{name} {number}" for number in itertools.count(1))
        free = next(option for option in options if option not in (ORIGINAL, *self))
        self[free] = contender
        return free

    def named_first(self, names: Sequence[str]) -> list[str]:
        """The module's names should not count the candidates that lost."""
        others = dict(self)
        self.clear()
        renamed = [self._name(others.pop(name)) for name in names]
        for contender in others.values():
            self._name(contender)
        return renamed

    def depth(self, contender: Contender) -> int:
        """How many rewrites its code holds."""
        context, base = self._context, contender.numbers and contender.numbers.base
        sources = [
            n.written and n.written.source for n in context.lineage(contender.node) if context.last_rewrite(n) is n
        ]
        if base == self._workload.source:
            return 0
        return len(sources) - sources.index(base) if base in sources else max(len(sources), bool(base))

    def worth_their_code(self) -> list[str]:
        """A rewrite that only ties with plainer code would give a reviewer more to read."""
        context, margin = self._context, self._least * self._context.started.margin
        depths = {name: self.depth(each) for name, each in self.items()}

        worthy = [name for name, depth in depths.items() if not depth]

        def adds_something(name: str) -> bool:
            plainer = context.best_of([self[each].times for each in worthy if depths[each] < depths[name]])
            gains = zip(context.best_of([self[name].times]), plainer, strict=True)
            return any(
                (gain or 0.0)
                > (least * WORTH_MORE_CODE[context.started.timing] if least and least > margin else margin)
                for gain, least in gains
            )

        # Against the code that stays, so that two rewrites may be worth together what neither is alone.
        for name in sorted(depths, key=depths.__getitem__):
            if depths[name] and adds_something(name):
                worthy.append(name)
        return [name for name in depths if name in worthy]

    def best_of(self, names: Sequence[str]) -> list[str]:
        """The one that would gain most beside the original alone."""

        def gain(name: str) -> float:
            speedups = self._context.best_of([self[name].times])
            return geometric_mean([max(each or 0.0, self._least) for each in speedups], self._context.weights)

        return sorted(names, key=gain, reverse=True)[:1]

    def leave_out(self, name: str, reason: str) -> None:
        text = f"{name} is left out, as {reason}"
        self._context.note(text)
        advice = f"read its diff in `teco report {self._context.started.run_id}`"
        self.obstacles.append(Cause(f"the faster candidate {one_line(text, 400)}", advice))
        del self[name]

    def take_away(self, name: str, case: int) -> None:
        times = self[name].leader.times if name in self else ()
        if times and times[case] is None:
            self.leave_out(name, f"no guard keeps {self._workload.cases[case].case.label} from it")
        elif times:
            self.retime(name, tuple(None if index == case else time for index, time in enumerate(times)))

    def retime(self, name: str, times: Times) -> None:
        contender = self[name]
        if times != contender.leader.times:
            contender.leader = dataclasses.replace(contender.leader, times=times)
            for node, leader in self._with_twins(contender):
                self._context.record(Retimed(node.id, leader.config, times))

    def reject(self, name: str, verdict: Verdict) -> None:
        for node, leader in self._with_twins(self.pop(name)):
            self._context.record(Rejected.for_verdict(node.id, leader.config, verdict))

    def _with_twins(self, contender: Contender) -> list[tuple[Node, Leader]]:
        """Other nodes that led to the same code did not enter, and share its fate."""
        tuned = [each.source for each in contender.node.leaders if each.config == contender.leader.config]
        twins = [pair for pair in self._context.leaders() if pair[0] is not contender.node and pair[1].source in tuned]
        return [(contender.node, contender.leader), *twins]
