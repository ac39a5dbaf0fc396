from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal

from teco.records.profile import CaseProfile
from teco.records.run import journal
from teco.records.run.journal import Event, Leader, Step, Times
from teco.records.run.model_calls import Exchange, Usage
from teco.records.run.strategy import TUNING_FAMILIES, Config, Strategy
from teco.records.timing import Duration, geometric_mean
from teco.records.verdict import Fault, Verdict

Status = Literal["writing", "tuning", "failed", "pruned", "open"]
# A trial on the virtual GPU is all compile time, and its result only a shortlist.
_DEFAULT_TRIALS = {"measured": 20, "estimated": 8}


@dataclass
class Node:
    """One strategy in the search tree."""

    step: Step
    iteration: int
    written: journal.Written | None = None
    trials: list[journal.Tried] = field(default_factory=list)
    tuned: journal.Tuned | None = None
    rejections: list[journal.Rejected] = field(default_factory=list)
    pruned: bool = False
    lost_its_gain: bool = False  # on some case, when it was timed again
    write_again: bool = False  # its writing was cut short, and the run has been resumed
    outdated: list[Config] = field(default_factory=list)  # of the leaders whose times are from another cost model

    def __post_init__(self) -> None:
        self.proposed = self.step.strategy  # the step's own is named anew once its code is written

    def write(self, event: journal.Written) -> None:
        if self.written and self.written.source != event.source:
            self.trials, self.tuned, self.rejections = [], None, []
        self.written, self.write_again = event, False
        self.step = replace(self.step, strategy=event.strategy or self.proposed)

    @property
    def id(self) -> str:
        return self.step.id

    @property
    def passed(self) -> bool:
        return bool(self.written and self.written.verdict and self.written.verdict.status == "pass")

    @property
    def leaders(self) -> list[Leader]:
        rejected = [rejection.config for rejection in self.rejections]
        return [leader for leader in self.tuned.leaders if leader.config not in rejected] if self.tuned else []

    def retime(self, event: journal.Retimed) -> None:
        assert self.tuned is not None
        leaders = [replace(old, times=event.times) if old.config == event.config else old for old in self.tuned.leaders]
        self.tuned = replace(self.tuned, leaders=tuple(leaders))
        self.outdated = [config for config in self.outdated if config != event.config]

    @property
    def fault(self) -> Fault | None:
        faults = [fault for rejection in self.rejections for fault in rejection.faults]
        faults += self.written.verdict.faults if self.written and self.written.verdict else ()
        return faults[0] if faults else None

    @property
    def unwritten(self) -> bool:
        return self.written is None or self.write_again

    @property
    def unfinished(self) -> bool:
        return self.unwritten or (self.passed and not (self.tuned and self.tuned.complete))

    @property
    def status(self) -> Status:
        if self.written is None or (self.passed and self.tuned is None):
            return "tuning" if self.written else "writing"
        return "failed" if not self.leaders else "pruned" if self.pruned else "open"


class RunState:
    """A run's search tree, cached results and model usage, built by applying its journal's events in order."""

    def __init__(self, events: Iterable[Event]) -> None:
        started, *rest = events
        assert isinstance(started, journal.Started)
        self.started = started
        self.settings = started.settings
        self.basis = started.basis
        self.advice = started.advice
        self.is_advice_chosen = False  # by the model
        self.nodes: dict[str, Node] = {}
        self.iterations: set[int] = set()
        self.missed_iterations: set[int] = set()  # which the model has not planned
        self.passed_over: list[journal.PassedOver] = []
        self.exchanges: dict[str, Exchange] = {}
        self.usage = Usage()
        self.profiles: dict[str, CaseProfile] = {}
        self.outdated_profiles: set[str] = set()  # from another basis: they may guide the tuner, but no final check
        self.verdicts: dict[str, Verdict] = {}  # on the present basis
        self.notes: list[str] = []
        self._notes_until_resumed: set[str] = set()
        self.finished: journal.Finished | None = None
        for event in rest:
            self.apply(event)

    def apply(self, event: Event) -> None:
        match event:
            case journal.Resumed():
                self._resume(event)
            case journal.Advised():
                self.advice, self.is_advice_chosen = event.advice, True
            case journal.Planned():
                if event.steps or not event.iteration:
                    self.iterations.add(event.iteration)
                if event.model_planned:
                    self.missed_iterations.discard(event.iteration)
                elif event.model_planned is not None:
                    self.missed_iterations.add(event.iteration)
                # A new dict, since other threads may be walking the old one.
                self.nodes = self.nodes | {step.id: Node(step, event.iteration) for step in event.steps}
                recalled = [step for step in event.steps if step.strategy.provenance]
                self.notes += [f"{step.id} is a stored winner, from {step.strategy.provenance}" for step in recalled]
                for name in event.pruned:
                    self.nodes[name].pruned = True
            case journal.Written():
                self.nodes[event.node].write(event)
            case journal.PassedOver() if event not in self.passed_over:
                self.passed_over.append(event)
            case journal.Tried() if all(old.config != event.config for old in self.nodes[event.node].trials):
                self.nodes[event.node].trials.append(event)
            case journal.Tuned():
                self.nodes[event.node].tuned = event
            case journal.Rejected():
                self.nodes[event.node].rejections.append(event)
            case journal.Retimed():
                node = self.nodes[event.node]
                before = self.speedups([node])
                node.retime(event)
                pairs = zip(before, self.speedups([node]), strict=True)
                node.lost_its_gain |= any((new or 0.0) <= self.started.margin < (old or 0.0) for old, new in pairs)
            case journal.Profiled():
                self.profiles[event.key] = event.profile
                self.outdated_profiles.discard(event.key)
            case journal.Verified():
                self.verdicts[event.key] = event.verdict
            case Exchange():
                self.exchanges[event.key] = event
                self.usage += event.usage
            case journal.Noted() if event.text not in self.notes:
                self.notes.append(event.text)
                if event.until_resumed:
                    self._notes_until_resumed.add(event.text)
            case journal.Finished():
                self.finished = event

    def _resume(self, event: journal.Resumed) -> None:
        if event.afresh or event.basis != self.basis:
            self.verdicts, self.outdated_profiles = {}, set(self.profiles)
        if event.baseline:
            self.started, self.profiles = replace(self.started, baseline=event.baseline), {}
            for node in self.nodes.values():
                node.trials, node.outdated = [], [leader.config for leader in node.leaders]
        self.settings, self.basis = event.settings, event.basis
        self.notes = [text for text in self.notes if text not in self._notes_until_resumed]
        for node in self.nodes.values():
            node.write_again = self.is_cut_short(node)

    def is_cut_short(self, node: Node) -> bool:
        """Whether the model has yet to finish its code. Code that another node builds on stays as it is."""
        steps = (other.step for other in self.nodes.values())
        in_use = node.passed and any(node.id in (step.parent, step.donor, step.repairs) for step in steps)
        return bool(node.written and node.written.cut_short and not in_use)

    @property
    def baseline(self) -> list[Duration]:
        return [profile.time for profile in self.started.baseline if profile.time]

    @property
    def least_speedup(self) -> float:
        """What a case gets with no candidate. For PyTorch code, any Triton version ranks above having none."""
        return 1e-3 if self.started.workload.in_torch else 1.0

    @property
    def weights(self) -> list[float]:
        return [case.weight for case in self.started.workload.cases]

    def leaders(self) -> list[tuple[Node, Leader]]:
        return [(node, leader) for node in self.nodes.values() for leader in node.leaders]

    def lineage(self, node: Node) -> Iterator[Node]:
        """The node, and its ancestors up to the one that started from the original."""
        yield node
        if node.step.parent:
            yield from self.lineage(self.nodes[node.step.parent])

    def last_rewrite(self, node: Node) -> Node | None:
        """The latest step in its lineage that changed code, and not only numbers."""
        for each in self.lineage(node):
            if each.step.strategy.origin == "model" or each.step.strategy.family not in TUNING_FAMILIES:
                return each
        return None

    def described(self, node: Node) -> Strategy:
        """What its code does. A model names its code as a whole, but a built-in rewrite names only its own change."""
        rewrites = [each.step.strategy for each in self.lineage(node) if self.last_rewrite(each) is each]
        whole = next((at for at, each in enumerate(rewrites) if each.origin != "built_in"), len(rewrites))
        first_tuned = next(iter(self.tuned_before(node)), node)
        parts = rewrites[: whole + 1][::-1] or [first_tuned.step.strategy]
        name, idea = " + ".join(each.name for each in parts), "; ".join(each.idea for each in parts)
        return replace(parts[-1], name=name, idea=idea)

    def speedups(self, nodes: Iterable[Node]) -> list[float | None]:
        """The speedup on each case of the best leader among the nodes."""
        return self.best_of([leader.times for node in nodes for leader in node.leaders])

    def best_of(self, rows: list[Times]) -> list[float | None]:
        return [
            max((original / time for row in rows if (time := row[case])), default=None)
            for case, original in enumerate(self.baseline)
        ]

    def score(self, nodes: Iterable[Node]) -> float:
        """The speedup of a dispatcher over the nodes' leaders and the original."""
        return geometric_mean([max(each or 0.0, self.least_speedup) for each in self.speedups(nodes)], self.weights)

    def trials_of(self, node: Node) -> int:
        """How many it is given. A stored winner gets none."""
        return 0 if not node.iteration else self.trials_per_step if node.step.trials is None else node.step.trials

    @property
    def trials_per_step(self) -> int:
        return _DEFAULT_TRIALS[self.started.timing] if self.settings.trials is None else self.settings.trials

    def tuned_before(self, node: Node) -> list[Node]:
        """The nodes whose tuning it goes on with, in order. A step does so if it has its parent's code."""
        earlier = takewhile(lambda each: each is not node, self.nodes.values())
        same = [each for each in earlier if each.passed and each.written and each.written.source == node.step.source]
        return same if any(each.id == node.step.parent for each in same) else []

    def parent_speedups(self, node: Node | None) -> list[float | None]:
        parent = node and node.step.parent
        return self.speedups([self.nodes[parent]]) if parent else [1.0] * len(self.baseline)

    def won(self, node: Node) -> bool:
        """Whether it beats the original and its own parent on some case, by more than noise."""
        pairs = zip(self.speedups([node]), self.parent_speedups(node), strict=True)
        return any((new or 0.0) > max(old or 1.0, self.least_speedup) * self.started.margin for new, old in pairs)
