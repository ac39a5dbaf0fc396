import dataclasses
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from teco.evaluation.evaluator import Evaluator
from teco.orchestration.budget import Budget
from teco.orchestration.context import OptimizationContext
from teco.orchestration.measuring.measurement import compiled_code, findings_of, measurement_of, original_as_leader
from teco.records.profile import CaseProfile
from teco.records.run.journal import Leader, Times, Tried
from teco.records.run.measurement import CompiledForm, Measurement
from teco.records.run.state import Node
from teco.records.run.strategy import Config
from teco.records.text import gist
from teco.records.verdict import Verdict
from teco.tools.knobs import Knobs, find_knobs
from teco.tools.tuner import tune
from teco.tools.tuner.search import Trial, Tuning, machine_code

_NEIGHBOURS = {"measured": 6, "estimated": 3}  # of a model's own numbers, or of the best of earlier trials
_MOST_CARRIED = 2  # of the previous version's configs


@dataclass
class NodeTuner:
    """Tunes the code of one node. It is the Workbench of the model that writes that code.

    A version's few trials are the first of its full tuning, so the one that is kept does not pay for them twice.
    """

    context: OptimizationContext
    evaluator: Evaluator
    budget: Budget
    node: Node
    _leaders: dict[str, tuple[Leader, ...]] = dataclasses.field(default_factory=dict)  # by the version's source

    def __call__(self, source: str) -> Verdict:
        self.context.observer.status(f"checking {self.node.id}")
        return self.evaluator.verify(source, "quick")

    @property
    def trials(self) -> int:
        return self.context.trials_of(self.node)

    def tune(self, source: str, trials: int, first: Sequence[Config], on_trial: Callable[[Tried], None]) -> Tuning:
        context, node = self.context, self.node
        earlier = [trial.config for each in context.tuned_before(node) for trial in each.trials]
        return tune(
            source,
            self.evaluator,
            self.evaluator.gpu,
            trials=trials,
            seed=context.settings.seed + zlib.crc32(node.proposed.name.encode()),
            families=None if node.step.knobs is None else frozenset(node.step.knobs),
            earlier=earlier,
            first=first,
            neighbours=_NEIGHBOURS[self.evaluator.timing] if node.proposed.origin == "model" or earlier else 0,
            hints=context.started.hints,
            correction=context.started.correction,
            most_recalled=trials // 2,
            cases=node.proposed.expects or None,
            should_stop=lambda: self.budget.stop_reason() is not None,
            on_trial=lambda trial: on_trial(_tried(node, trial)),
        )

    def measure_start(self) -> Measurement:
        return self._measurement(self._start(), (), None)

    def measure(self, source: str, previous: Measurement | None) -> Measurement:
        self.context.observer.status(f"measuring {self.node.id}")
        carried = {str(each.config): each.config for each in (previous.cases if previous else ()) if each.config}
        first, tried = tuple(carried.values())[:_MOST_CARRIED], list[Tried]()
        tuning = self.tune(
            source, min(self.trials, len(first) + _NEIGHBOURS[self.evaluator.timing]), first, tried.append
        )
        leaders = self._leaders[source] = leaders_of(tuning) or (Leader(source, {}, _times(tuning.start)),)
        as_written = [_tried(self.node, Trial({}, tuning.start))] * bool(tried)
        return dataclasses.replace(self._measurement(leaders, as_written + tried, previous), hints=first)

    def compiled(self, source: str | None, kernel: str, form: CompiledForm, case: int | None, page: int) -> str:
        leaders = self._start() if source is None else self._leaders[source]
        return compiled_code(self.context, leaders, kernel, form, case, page)

    def twin_among(self, others: Sequence[Node]) -> Node | None:
        """The first that tunes the same program, but for its numbers, on all of this node's knobs and cases."""
        context, step = self.context, self.node.step
        tuned = [other for other in others if other.passed and context.trials_of(other)]
        if step.trials is not None or context.tuned_before(self.node) or not tuned:  # asked for as it is
            return None
        knobs = self._knobs(self.node)
        program, cases = self._program(knobs), {*(self.node.proposed.expects or range(len(context.baseline)))}
        # A built-in rewrite may compile to the code it began with. A model's numbers are a new start for the tuner.
        wanted = {*(step.knobs or ([knob.family for knob in knobs.knobs] * (step.source is not None)))}

        def is_twin(other: Node) -> bool:
            covers_knobs = other.step.knobs is None or (bool(wanted) and wanted <= {*other.step.knobs})
            covers_cases = not other.proposed.expects or cases <= {*other.proposed.expects}
            return covers_knobs and covers_cases and bool(program & self._program(self._knobs(other)))

        return next(filter(is_twin, tuned), None)

    def _program(self, knobs: Knobs) -> set[object]:
        """Its machine code, which ignores names and comments, and its source with every knob at one value."""
        profiles = self.evaluator.profile([knobs.module.source])[0]
        code = machine_code(profiles), tuple(each.torch_ops for each in profiles), tuple(k.name for k in knobs.knobs)
        return {code, knobs.apply({knob.name: knob.values[0] for knob in knobs.knobs})}

    def _knobs(self, node: Node) -> Knobs:
        assert node.written is not None and node.written.source is not None
        source, workload = node.written.source, self.evaluator.workload
        return find_knobs(source, self.evaluator.profile([source])[0], workload.target.name, workload.edit)

    def _start(self) -> Sequence[Leader]:
        parent = self.context.nodes.get(self.node.step.parent or "")
        return (parent and parent.leaders) or [original_as_leader(self.context)]

    def _measurement(
        self, leaders: Sequence[Leader], tried: Sequence[Tried], previous: Measurement | None
    ) -> Measurement:
        findings = findings_of(self.context, self.evaluator.gpu, leaders, self.node.proposed.expects)
        return measurement_of(self.context, self.evaluator.gpu, self.node, leaders, tried, findings, previous)


def leaders_of(tuning: Tuning) -> tuple[Leader, ...]:
    return tuple(Leader(each.source, each.config, _times(each.profiles)) for each in tuning.leaders)


def _times(profiles: Sequence[CaseProfile]) -> Times:
    return tuple(profile.time for profile in profiles)


def _tried(node: Node, trial: Trial) -> Tried:
    launches = (launch for each in trial.profiles for launch in each.launches)
    spills = (each.resources.spill_bytes - each.work.local_array_bytes for each in launches)
    return Tried(node.id, trial.config, _times(trial.profiles), _fault(trial), max(spills, default=0))


def _fault(trial: Trial) -> str:
    faults = (each.fault for each in trial.profiles if each.fault and each.fault.kind != "outside_domain")
    return next((f"{fault.kind}: {gist(fault.message)}" for fault in faults), "")
