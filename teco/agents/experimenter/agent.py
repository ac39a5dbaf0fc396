import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from teco.agents.optimizer.strategist import Brief, Strategist
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.timing.confirmation import confirm_gains
from teco.evaluation.timing.statistics import SMALLEST_GAIN, Gain
from teco.hardware.cost import model_error
from teco.knowledge.claims import Hypothesis
from teco.knowledge.names import known_family, normal_tag
from teco.knowledge.schema import Mistake
from teco.records.jobs.protocol import Code
from teco.records.profile import CaseProfile
from teco.records.results.learning import ComparedCase
from teco.records.run.strategy import TUNING_FAMILIES, Config, Strategy
from teco.records.text import one_line
from teco.records.verdict import Fault, Verdict
from teco.tools.builtin_strategies import builtin_moves
from teco.tools.knobs import find_knobs
from teco.tools.rewrites.catalogue import REWRITES

Conclusion = Literal["supported", "refuted", "undecided"]


class NotTestableError(Exception):
    """The hypothesis cannot be tested on this kernel, which says nothing about its truth."""


@dataclass(frozen=True)
class ExperimentArm:
    source: str
    config: Config = field(default_factory=dict)


@dataclass(frozen=True)
class ExperimentDesign:
    """Two versions of a kernel, the control and the treatment, that differ in one factor."""

    strategy: Strategy
    factor: str
    control: ExperimentArm
    treatment: ExperimentArm
    mistakes: tuple[Mistake, ...] = ()  # that the model made while writing the treatment


@dataclass(frozen=True)
class ExperimentOutcome:
    conclusion: Conclusion
    reason: str
    cases: dict[int, ComparedCase] = field(default_factory=dict)  # by index
    faults: tuple[Fault, ...] = ()  # of the treatment


def needs_model(hypothesis: Hypothesis) -> bool:
    return hypothesis.treatment is None and _built_in(hypothesis) is None


class ExperimenterAgent:
    """Designs an experiment for a hypothesis, and runs it on one kernel."""

    def __init__(self, evaluator: Evaluator, brief: Brief, writer: Strategist | None) -> None:
        self._evaluator, self._brief, self._writer = evaluator, brief, writer

    def design(self, hypothesis: Hypothesis) -> ExperimentDesign:
        """Raises NotTestableError, or ModelError if the model was needed and could not be reached."""
        if hypothesis.treatment is not None:
            return self._knob_design(hypothesis, hypothesis.treatment)
        if strategy := _built_in(hypothesis):
            workload = self._evaluator.workload
            for move in builtin_moves(workload.source, workload, self._evaluator.baseline):
                if move.strategy == strategy:
                    control, treatment = ExperimentArm(workload.source), ExperimentArm(move.source)
                    return ExperimentDesign(strategy, strategy.name, control, treatment)
            raise NotTestableError(f"the rewrite '{strategy.name}' finds nothing to change")
        if self._writer is None:
            raise NotTestableError("only a model can write its treatment (--model)")
        return self._model_design(hypothesis, self._writer)

    def observe(self, design: ExperimentDesign, on_status: Callable[[str], None]) -> ExperimentOutcome:
        for name, arm in (("control", design.control), ("treatment", design.treatment)):
            on_status(f"checking the {name}")
            verdict = self._evaluator.verify(arm.source, "full")
            if verdict.status != "pass":
                why = one_line("; ".join(map(str, verdict.faults[:1] or verdict.not_checked)), 240)
                faults = verdict.faults if name == "treatment" else ()
                return ExperimentOutcome("undecided", f"the {name} did not pass its checks: {why}", faults=faults)
        on_status("timing both")
        control, treatment = self._evaluator.profile([design.control.source, design.treatment.source])
        timed = [index for index, pair in enumerate(zip(control, treatment, strict=True)) if all(p.time for p in pair)]
        if not timed:
            return ExperimentOutcome("undecided", "there is no case that both the control and the treatment can run")
        cases = dict(zip(timed, self._compare(design, timed), strict=True))
        return ExperimentOutcome(*conclude(list(cases.values()), self._margin()), cases)

    def _knob_design(self, hypothesis: Hypothesis, treatment: int) -> ExperimentDesign:
        workload, factor, control = self._evaluator.workload, hypothesis.factor, hypothesis.control
        if control is None or control == treatment:
            raise NotTestableError("it needs a `control` value that differs from its `treatment`")
        knobs = find_knobs(workload.source, self._evaluator.baseline, workload.target.name, workload.edit)
        named = [
            knob
            for knob in knobs.knobs
            if factor.casefold() in (knob.name.casefold(), knob.name.rpartition(".")[2].casefold())
        ]
        if not named:
            offered = ", ".join(knob.name for knob in knobs.knobs) or "none"
            raise NotTestableError(f"'{one_line(factor, 40)}' is not among the kernel's knobs ({offered})")
        for value in (control, treatment):
            if any(value not in knob.values for knob in named):
                raise NotTestableError(f"{named[0].name} cannot be {value}")
        configs = [{knob.name: value for knob in named} for value in (control, treatment)]
        change = f"{factor} from {control} to {treatment}"
        strategy = Strategy(change, named[0].family, hypothesis.text, hypothesis.confidence, origin="built_in")
        before, after = (ExperimentArm(knobs.apply(config), config) for config in configs)
        return ExperimentDesign(strategy, change, before, after)

    def _model_design(self, hypothesis: Hypothesis, writer: Strategist) -> ExperimentDesign:
        original, factor = self._evaluator.workload.source, one_line(hypothesis.factor or hypothesis.text, 120)
        family = known_family(hypothesis.family or "other")
        idea = (
            f"This is an experiment on the hypothesis: {one_line(hypothesis.text, 1000)}\n"
            f"Change one factor and nothing else: {factor}. Take no other gain along, and keep the block sizes, "
            "warps and stages unless they are that factor. Give up if it is already so, or cannot apply."
        )

        def check(source: str) -> Verdict:
            verdict = self._evaluator.verify(source, "quick")
            if verdict.status != "pass":
                return verdict
            changed = set(_changed_numbers(self._evaluator.baseline, self._evaluator.profile([source])[0]))
            if len(changed) > (family in TUNING_FAMILIES):
                message = f"it changes {', '.join(sorted(changed))}, and an experiment may change only its one factor"
                return Verdict("fail", (Fault("invalid_source", message),))
            return verdict

        strategy = Strategy(one_line(factor, 48), family, idea, hypothesis.confidence)
        draft = writer.write(self._brief, strategy, original, check)
        if draft.source is None or draft.verdict is None:
            raise NotTestableError("the model wrote no treatment")
        if confounded := [fault for fault in draft.verdict.faults if fault.kind == "invalid_source"]:
            raise NotTestableError(f"the model's treatment is unusable: {one_line(confounded[0].message)}")
        mistakes = tuple(Mistake(each.fault, each.repaired) for each in draft.setbacks)
        strategy = dataclasses.replace(strategy, idea=one_line(hypothesis.text, 1000))
        return ExperimentDesign(strategy, factor, ExperimentArm(original), ExperimentArm(draft.source), mistakes)

    def _compare(self, design: ExperimentDesign, indices: Sequence[int]) -> Iterator[ComparedCase]:
        """The paired timing that confirms a search's result, with the control in the original's place."""
        whole = self._evaluator
        cases = tuple(whole.workload.cases[index] for index in indices)
        paired = Evaluator(
            dataclasses.replace(whole.harness, original=Code(whole.workload.file, design.control.source)),
            dataclasses.replace(whole.workload, cases=cases),
            whole.gpu,
            whole.environment,
            whole.verifier,
            baseline=(),
        )
        for item, confirmation in zip(cases, confirm_gains(paired, design.treatment.source), strict=True):
            yield compare_case(item.case.label, confirmation.gain, self._margin())

    def _margin(self) -> float | None:
        return None if self._evaluator.timing == "measured" else model_error(self._evaluator.gpu).margin


def compare_case(label: str, gain: Gain, margin: float | None) -> ComparedCase:
    """`margin` is the cost model's, and None for a measurement."""
    case = ComparedCase(label, gain.original_ms, gain.candidate_ms, "unclear", None if margin else gain.interval)
    low, high = gain.interval
    loss = dataclasses.replace(gain, interval=(1 / high, 1 / low))
    if case.speedup > margin if margin else gain.claimed:
        return dataclasses.replace(case, effect="faster")
    if 1 / case.speedup > margin if margin else loss.claimed:
        return dataclasses.replace(case, effect="slower")
    ruled_out = margin is None and high < SMALLEST_GAIN and gain.control_spread <= SMALLEST_GAIN
    return dataclasses.replace(case, effect="no_gain") if ruled_out else case


def conclude(cases: Sequence[ComparedCase], margin: float | None) -> tuple[Conclusion, str]:
    effects = [case.effect for case in cases]
    faster, slower = effects.count("faster"), effects.count("slower")
    speedups = ", ".join(f"{case.speedup:.2f}x" for case in cases)
    timing = "estimated, not measured" if margin else "measured"
    summary = f"{timing}: faster on {faster} and slower on {slower} of {len(cases)} cases ({speedups})"
    if faster and slower:
        return "undecided", f"{summary}, so it depends on the shape"
    if faster or slower:
        return "supported" if faster else "refuted", summary
    if set(effects) == {"no_gain"}:
        return "refuted", f"{summary}, and a gain of {SMALLEST_GAIN - 1:.0%} is ruled out"
    uncertainty = f"the cost model's margin of {margin:.2f}x" if margin else "noise"
    return "undecided", f"{summary}, which is within {uncertainty}"


def _built_in(hypothesis: Hypothesis) -> Strategy | None:
    """The rewrite that its factor names. Another change of the same family would be another experiment."""
    wanted = normal_tag(hypothesis.factor or hypothesis.family or "")
    return next((each for each in REWRITES if wanted in (normal_tag(each.name), each.family)), None)


def _changed_numbers(control: Sequence[CaseProfile], treatment: Sequence[CaseProfile]) -> Iterator[str]:
    """The launch options and constants that differ, in kernels that both versions launch."""

    def numbers(profile: CaseProfile) -> dict[tuple[str, str], object]:
        found: dict[tuple[str, str], object] = {}
        for launch in profile.launches:
            if not launch.autotuned:
                options = {"num_warps": launch.resources.num_warps, "num_stages": launch.resources.num_stages}
                for name, value in {**launch.constants, **options}.items():
                    found[launch.kernel.function, name] = value
        return found

    for before, after in zip(map(numbers, control), map(numbers, treatment), strict=True):
        yield from (key[1] for key in before.keys() & after.keys() if before[key] != after[key])
