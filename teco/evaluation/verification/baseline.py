import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from teco.evaluation.harness import Harness
from teco.evaluation.verification.checks import Check
from teco.evaluation.verification.tolerance import Tolerance, epsilon, working_precision
from teco.records import codec
from teco.records.calls import Call
from teco.records.jobs.probe import (
    POISON_LARGE,
    POISON_NAN,
    Comparison,
    Corruption,
    Effect,
    Inputs,
    Observation,
    Pairing,
    Probe,
)
from teco.records.verdict import Fault, FaultKind

NO_DEFINED_VALUE = "the original gives no finite, defined value"
_FAR_FROM_REFERENCE = 0.03  # beyond rounding in any format, once sensitivity is allowed for


@dataclass(frozen=True)
class Expectation:
    """The original's results on one check, which a candidate has to match."""

    check: Check
    seen: Observation
    pairings: dict[str, Pairing] = dataclasses.field(default_factory=dict)  # by effect; `actual` is a placeholder
    comparisons: dict[str, Comparison] = dataclasses.field(default_factory=dict)  # of the original with itself
    dropped: Fault | None = None  # why the check is skipped
    unsound: tuple[Fault, ...] = ()  # the original's own faults, where it is still compared
    blind: tuple[str, ...] = ()  # the effects on which a wrong result would pass, each with the reason
    doubted: bool = False  # its faults may come from how a recorded call was shrunk
    real: bool = False  # seen on a real GPU

    @property
    def is_blind(self) -> bool:
        """Whether a wrong result would pass on every effect."""
        return bool(self.blind) and len(self.blind) == len(self.comparisons)

    @property
    def has_other_option(self) -> bool:
        return self.check.means == "ignored_option"

    def tolerance(self, effect: Effect, lowered_to: float = 0.0) -> Tolerance:
        """`lowered_to` is the candidate's working precision, where the user allows a lower one."""
        assert effect.tensor is not None and self.seen.call is not None
        own = working_precision(self.seen.conduct.lossy_steps)
        working = max(own, lowered_to)
        perturbation = max([own, *(epsilon(meta.dtype) for meta in self.seen.call.tensors().values())])
        # 16-bit inputs cannot move by as little as a float32 computation rounds. Extreme values are not
        # scaled down, as the response to them is not linear.
        least = 1.0 if self.check.means in ("input_range", "special_values") else min(1.0, 8 * working / perturbation)
        return Tolerance(
            effect.tensor.dtype,
            working,
            max(least, working / perturbation),
            self.real and self.seen.conduct.rounds_floats,
        )


class Baseline:
    """The original's results on one device. It runs each check once, and remembers it."""

    def __init__(self, harness: Harness, *, real: bool, scratch: Sequence[str]) -> None:
        self.real = real
        self._harness = harness
        self._scratch = {f"argument {name}" for name in scratch}
        self._seen: dict[str, Observation] = {}
        self._expectations: dict[str, Expectation] = {}
        self._lock = threading.RLock()

    def observe(self, probes: Sequence[Probe]) -> list[Observation]:
        with self._lock:
            keys = [codec.dumps(probe) for probe in probes]
            new = {key: probe for key, probe in zip(keys, probes, strict=True) if key not in self._seen}
            sent = [dataclasses.replace(probe, covers_guards=_shows_coverage(probe)) for probe in new.values()]
            self._seen.update(zip(new, self._harness.observe(None, sent, real=self.real), strict=True))
            return [self._seen[key] for key in keys]

    def expect(self, checks: Sequence[Check]) -> list[Expectation]:
        """One expectation for each distinct probe."""
        distinct: dict[str, Check] = {}
        for check in checks:
            distinct.setdefault(codec.dumps(check.probe), check)
        with self._lock:
            new = [check for check in distinct.values() if codec.dumps(check) not in self._expectations]
            tolerated = self.habits()
            screened = [
                dataclasses.replace(
                    _screened(check, seen, tolerated), doubted=self._is_doubtful(check, seen), real=self.real
                )
                for check, seen in zip(new, self.observe([check.probe for check in new]), strict=True)
            ]
            self._expectations |= {codec.dumps(item.check): item for item in self._validated(screened, tolerated)}
            return [self._expectations[codec.dumps(check)] for check in distinct.values()]

    def habits(self, *, certain: bool = False) -> set[FaultKind]:
        """The kinds of fault that the original has on its own calls. Skipping checks for these would leave none."""
        with self._lock:
            own = [item for item in self._expectations.values() if item.check.own and not item.check.probe.dry]
        return {fault.kind for item in own if not (certain and item.doubted) for fault in item.unsound}

    def matters(self, effect: Effect) -> bool:
        return effect.name not in self._scratch

    def _is_doubtful(self, check: Check, seen: Observation) -> bool:
        out_of_bounds = any(hazard.kind == "out_of_bounds" for hazard in seen.hazards)
        if check.shrunk_from is None or not (check.refitted or out_of_bounds):
            return False
        return not self.observe([Probe(Inputs(check.shrunk_from), dry=True)])[0].hazards

    def _validated(self, expectations: list[Expectation], tolerated: set[FaultKind]) -> Iterator[Expectation]:
        live = [item for item in expectations if not item.dropped and not item.check.probe.dry]
        yield from (item for item in expectations if item.dropped or item.check.probe.dry)
        self.observe([probe for item in live for probe in self._control_runs(item).values()])
        paired = [self._paired(item) for item in live]
        requests = [[*item.pairings.values(), *self._corrupted(item)] for item in paired]
        comparisons = iter(self._harness.compare([pairing for request in requests for pairing in request]))
        for item, request in zip(paired, requests, strict=True):
            yield _assessed(item, [(pairing, next(comparisons)) for pairing in request], tolerated)

    def _control_runs(self, item: Expectation) -> dict[str, Probe]:
        """The runs that show which of the original's values are defined, and how sensitive they are."""
        probe, inputs = item.check.probe, item.check.probe.inputs
        plain = dataclasses.replace(inputs, layout="given", only=inputs.only if inputs.values == "repeated" else "")
        step = working_precision(item.seen.conduct.lossy_steps)
        runs = {
            "control": Probe(
                plain,
                poison=POISON_NAN if probe.poison == POISON_LARGE else POISON_LARGE,
                masked_fill="nan" if item.seen.hazards else "zero",  # shows what out-of-bounds loads reach
            ),
            "perturbed": Probe(dataclasses.replace(plain, perturbation=step)),
        }
        if item.seen.conduct.rounds_floats and not self.real:
            runs |= {"rounded up": Probe(plain, nudge=1), "rounded down": Probe(plain, nudge=-1)}
        # A reference seldom knows the sentinels of its kernel. PyTorch code in float64 does.
        if not inputs.plants if self._harness.found.discovery.has_reference else self._harness.in_torch:
            runs["reference"] = Probe(plain, reference=True)
        if item.check.own and item.seen.conduct.does_work:
            runs["other seed"] = Probe(dataclasses.replace(plain, seed=plain.seed + 1))
        return runs

    def _run_of(self, item: Expectation, name: str) -> Callable[[Effect], Effect | None]:
        probe = self._control_runs(item).get(name)
        effects = {effect.name: effect for effect in self.observe([probe])[0].effects} if probe else {}

        def counterpart(effect: Effect) -> Effect | None:
            other = effects.get(effect.name)
            return other if other and other.file and other.stored_shape == effect.stored_shape else None

        return counterpart

    def _paired(self, item: Expectation) -> Expectation:
        control, perturbed, reference = (self._run_of(item, name) for name in ("control", "perturbed", "reference"))
        nudged = [self._run_of(item, name) for name in ("rounded up", "rounded down")]
        plants = item.check.probe.inputs.plants
        # In a kernel that was not written for it, the order of the arithmetic decides whether Inf becomes NaN.
        ignores_inf = any(math.isinf(each.value) for each in plants) and not item.seen.conduct.uses_infinity
        pairings = {
            effect.name: Pairing(
                effect,
                effect,
                control(effect),
                perturbed(effect),
                reference(effect),
                nudged=tuple(other for run in nudged if (other := run(effect))),
                is_planted=bool(plants),
                ignores_inf=ignores_inf,
            )
            for effect in item.seen.effects
            if effect.file and effect.role != "cotangent" and self.matters(effect)
        }
        return dataclasses.replace(item, pairings=pairings)

    def _corrupted(self, item: Expectation) -> Iterator[Pairing]:
        if not (item.check.own and item.seen.conduct.does_work):
            return
        other_seed = self._run_of(item, "other seed")
        for pairing in item.pairings.values():
            for corruption in get_args(Corruption):
                actual = other_seed(pairing.expected) if corruption == "another seed's answer" else pairing.expected
                if actual:
                    yield dataclasses.replace(pairing, actual=actual, corruption=corruption)


def describe_input(check: Check, call: Call | None) -> str:
    parts = [check.probe.inputs.case.label]
    if call:
        parts = [
            f"{item.path}: {item.tensor.dtype}{list(item.tensor.shape)}"
            if item.tensor
            else f"{item.path}={item.value!r}"
            for item in call.telling_first()
            if item.tensor or item.kind == "scalar"
        ]
    return ", ".join(parts[:12]) + (f"; {check.variation}" if check.variation else "")


def _shows_coverage(probe: Probe) -> bool:
    return probe == Probe(probe.inputs) and not probe.inputs.perturbation


def _screened(check: Check, seen: Observation, tolerated: set[FaultKind]) -> Expectation:
    """Skips the check if the original's run shows, before any values are compared, that it is of no use."""
    where = describe_input(check, seen.call)
    hazards = tuple(Fault(hazard.kind, hazard.message, where) for hazard in seen.hazards)
    dropped = None
    if seen.fault:
        dropped = dataclasses.replace(seen.fault, input=where)
    elif 0 in check.probe.inputs.case.sizes.values() and seen.conduct.does_work:
        dropped = Fault("unsupported", "the size of 0 leaves it work to do, whose result is seldom defined", where)
    elif not (seen.conduct.does_work or _is_empty(seen.call) or check.means == "ignored_option"):
        dropped = Fault("unsupported", "it launches no Triton kernel", where)
    elif _multiplies_infinity(check, seen):
        dropped = Fault("special_values", "a dot multiplies the infinity, so other signs or a 0 would give NaN", where)
    elif not check.own:
        dropped = next((hazard for hazard in hazards if hazard.kind not in tolerated), None)
    return Expectation(check, seen, dropped=dropped, unsound=hazards)


def _multiplies_infinity(check: Check, seen: Observation) -> bool:
    """One that was planted, and that the original does not test for."""
    is_planted = any(math.isinf(each.value) for each in check.probe.inputs.plants)
    is_expected = any(-math.inf in guard.values for guard in seen.guards)
    return seen.conduct.has_infinite_dot and is_planted and not is_expected


def _is_empty(call: Call | None) -> bool:
    return call is not None and any(not meta.numel for meta in call.tensors().values())


def _assessed(item: Expectation, results: list[tuple[Pairing, Comparison]], tolerated: set[FaultKind]) -> Expectation:
    where = describe_input(item.check, item.seen.call)
    plain = {pairing.expected.name: found for pairing, found in results if not pairing.corruption}
    faults = [fault for name, found in plain.items() for fault in _own_faults(item, name, found, where)]
    blind = {name: NO_DEFINED_VALUE for name, found in plain.items() if found.elements and not found.compared}
    for pairing, found in results:
        # All zeros mostly mean that the inputs miss the work, unless there is no input to miss.
        changes = not found.identical or (pairing.corruption == "zeros" and not item.seen.conduct.reads_nothing)
        if pairing.corruption and changes and item.tolerance(pairing.expected).violation(found) is None:
            blind.setdefault(pairing.expected.name, f"a deliberately corrupted result ({pairing.corruption}) passes")
    dropped = None
    plants_nan = any(each.pattern == "unread" or math.isnan(each.value) for each in item.check.probe.inputs.plants)
    if not item.seen.conduct.does_work:
        pass  # a call without a launch has only to return what the original does
    elif not plain:
        dropped = Fault("unsupported", "it returns no tensor and changes no argument", where)
    elif len(blind) == len(plain):
        dropped = Fault("unsupported", next(iter(blind.values())), where)
    elif not item.check.own:
        dropped = next((fault for fault in faults if fault.kind not in tolerated), None)
        if item.check.means == "input_range" and any(found.non_finite for found in plain.values()):
            dropped = Fault("input_range", "it overflows", where)
        if item.check.means == "special_values" and not plants_nan and any(found.nans for found in plain.values()):
            dropped = Fault("special_values", "it gives NaN", where)
        if any(found.custom is False for found in plain.values()):
            dropped = Fault("unsupported", "the spec's `compare` refuses the original's own result", where)
    off_reference = any(fault.kind == "wrong_values" for fault in faults)
    return dataclasses.replace(
        item,
        pairings={
            name: dataclasses.replace(p, reference=None) if off_reference else p for name, p in item.pairings.items()
        },
        comparisons=plain,
        dropped=dropped,
        unsound=(*item.unsound, *faults),
        blind=tuple(f"{name}: {reason}" for name, reason in blind.items()),
    )


def _own_faults(item: Expectation, name: str, found: Comparison, where: str) -> Iterator[Fault]:
    effect = item.pairings[name].expected
    if found.undefined:
        message = f"{found.undefined} of {found.elements} elements of {name} differ between two runs"
        plain = item.check.means in (
            "wrong_values",
            "size_dependent",
            "input_range",
            "ignored_option",
            "special_values",
        )
        # An output argument may be filled in part on purpose, as a cache is.
        if plain and effect.role != "argument":
            hint = ". An autotuner resets a tensor only on the call that tunes" * item.seen.conduct.autotune_resets
            yield Fault("unwritten_output", f"{message}: they are never written, or read garbage{hint}", where)
        elif not plain:
            yield Fault(item.check.means, message, where)
    limit = _FAR_FROM_REFERENCE + 10 * found.sensitivity.tensor + 2 * item.tolerance(effect).working
    if found.own_error and found.own_error.tensor > limit:
        reference = "its float64 reference" if item.seen.conduct.torch_steps else "the spec's reference"
        yield Fault("wrong_values", f"{name} is {found.own_error.tensor:.0%} off {reference}", where)
