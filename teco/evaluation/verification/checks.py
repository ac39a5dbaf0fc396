import dataclasses
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from teco.evaluation.verification.sizing import SizeModel, Sizes, needs_gradients
from teco.hardware.occupancy import MAX_GRID_YZ
from teco.records.domain import Domain
from teco.records.jobs.probe import COTANGENT, POISON_NAN, CallHistory, Inputs, Layout, Probe, Values
from teco.records.verdict import FaultKind, Tier
from teco.records.workload import Case

# Budgets, in elements of all arguments together.
SMALL, MEDIUM, LARGEST = 2**16, 2**18, 2**22

_RAGGED = (139, 75, 83, 45)
_EDGES = (1, 16, 33, 63, 64, 65, 96, 128, 129, 192, 256, 1025)
_RANGES: dict[Values, str] = {
    "large": "values scaled by 64",
    "tiny": "values scaled by 1/1024",
    "offset": "values shifted by 512",
    "negative": "all values below -128",
    "signed": "values with random signs",
    "near_one": "values just below 1",
}
_LAYOUTS: dict[Layout, str] = {
    "transposed": "a transposed view",
    "swapped": "a view with two leading axes swapped",
    "sliced": "a view of every second element",
    "padded": "a view with padded rows",
    "expanded": "an expanded view, with stride 0",
    "unaligned": "a view that starts one element into its storage",
}
_MOST_ARGUMENTS = 6  # that are varied one at a time


@dataclass(frozen=True)
class Check:
    """One call to make on both the original and the candidate."""

    probe: Probe
    means: FaultKind = "wrong_values"  # if this check fails and the plainer ones pass
    variation: str = ""
    own: bool = False  # one of the workload's own calls, shrunk at most
    shrunk_from: Case | None = None  # the recorded call that it stands for. How its sizes relate is a guess
    refitted: bool = False  # its integer tensors were regenerated for the new sizes, also by a guess
    optional: bool = False  # many originals do not take such an input, so skipping it is no gap to report


class CheckPlanner:
    """Plans the checks of one group of cases, inside a candidate's domain."""

    def __init__(self, model: SizeModel, domain: Domain, seed: int) -> None:
        self._model = model
        self._domain = domain
        self._seed = seed

    def own_calls(self, tier: Tier) -> list[Check]:
        members = list(zip(self._model.members, self._model.origins, strict=True))
        chosen = members if tier == "full" else members[:: max(1, len(members) - 1)]
        return [self._own_call(sizes, origin, tier) for sizes, origin in chosen]

    def bases(self) -> list[Check]:
        """Small calls to vary, best first: the original may not take ragged sizes."""
        model = self._model
        odd = dict(zip(filter(model.is_free, model.wide()), _RAGGED, strict=False))
        options = [model.minimal() | odd, model.members[-1], model.members[0]]
        return [self._plain(model.shrunk(sizes, SMALL), "size_dependent") for sizes in options]

    def sizes(self, tier: Tier, secret: int) -> Iterator[Check]:
        model, shuffler = self._model, random.Random(secret)
        plans = [model.minimal(), model.minimal() | {name: 1 for name in model.floors if model.is_free(name)}]
        plans.append(model.shrunk(model.minimal() | dict.fromkeys(model.wide(), 128), MEDIUM))
        plans += [model.stretched(name, model.largest(name), MEDIUM // 4) for name in model.wide()]
        for name in model.floors if tier == "full" else ():
            largest, step = model.largest(name), 1 if model.is_free(name) else model.floors[name]
            unseen = shuffler.randint(1, max(1, min(largest, 700) // step)) * step
            edges = _EDGES if name in model.wide() else (1, 5, largest)
            values = [value for value in (*edges, unseen) if value % step == 0 and value <= max(2 * largest, 5)]
            plans += [model.stretched(name, value, MEDIUM) for value in values]
            longest = model.stretched(name, largest, MEDIUM, is_longest=True)
            plans.append(longest | {name: longest[name] + step})
        for rule in self._domain.sizes:
            limits = [limit for limit in (rule.min, rule.max) if limit]
            plans += [model.with_value(model.minimal(), rule.size, limit) for limit in limits]
        for sizes in plans:
            if model.elements(model.inside(sizes, self._domain, MEDIUM)) <= LARGEST:
                yield self._plain(sizes, "size_dependent")

    def variations(self, base: Check, tier: Tier, secret: int) -> Iterator[Check]:
        """The base call with other values, layouts and earlier calls. `secret` is a seed that no model has seen."""
        inputs = base.probe.inputs
        other = dataclasses.replace(inputs, seed=inputs.seed + 1)
        yield repeated(base)
        yield Check(Probe(inputs, masked_fill="nan"), "masked_lanes", "NaN in masked lanes that have no `other`")
        yield _after(inputs, CallHistory("same_address", other), "stale_result", "new values in the same tensors")
        yield self._ranged(inputs, "large")
        if tier == "quick":
            return
        yield Check(Probe(dataclasses.replace(inputs, seed=secret)), variation="values that no model has seen")
        yield Check(Probe(inputs, masked_fill="large"), "masked_lanes", "garbage in masked lanes that have no `other`")
        yield Check(Probe(inputs, autotuning=True), "autotune_unsafe", "a first call, on which the autotuner runs")
        yield _after(inputs, CallHistory("later_call", other), "reused_buffer", "the result read after a later call")
        yield _after(inputs, CallHistory("many_calls", other), "wrong_after_warmup", "after many earlier calls")
        smaller = dataclasses.replace(other, case=self._case(self._model.minimal()))
        yield _after(inputs, CallHistory("earlier_call", smaller), "stale_result", "after a call with other sizes")
        yield from (self._ranged(inputs, values) for values in _RANGES)
        yield from self._slow_decay(inputs)
        yield from self._one_argument_at_a_time(inputs, other)
        rank = max((len(meta.shape) for meta in self._model.base.call.tensors().values()), default=0)
        yield from (_laid_out(inputs, layout) for layout in _LAYOUTS if layout != "swapped" or rank > 2)

    def huge(self, *, under: bool = False) -> Iterator[Check]:
        """Dry runs in which a tensor has just over 2**31 elements, or as many in which it has just under.

        Each kind shows what the other hides: a size from 2**31 on is passed as int64, and many originals stop there.
        """
        model = self._model
        sizes = max(model.members, key=model.elements)
        factors = sorted(first << shift for first in (1, 3) for shift in range(32))

        def largest_tensor(plan: Sizes) -> float:
            return max(model.tensor_elements(plan), default=0)

        for name in [*dict.fromkeys([*model.wide(), *model.floors])][:3]:
            grown = [sizes | {name: sizes[name] * factor} for factor in factors]
            if found := next((plan for plan in grown if largest_tensor(plan) > 1.01 * 2**31), None):
                smaller = [plan for plan in grown if under and largest_tensor(plan) < 0.99 * 2**31]
                case = self._case(smaller[-1] if smaller else found, 2**40)
                yield Check(Probe(Inputs(case), dry=True), "int32_overflow", optional=under)

    def long_calls(self) -> list[Check]:
        """In each, one size spans many blocks. That of a last axis comes first, as most reductions run along it."""
        model, leading = self._model, self._leading_sizes()
        names = sorted(model.wide(), key=leading.__contains__)[:2]
        return [
            self._plain(model.stretched(name, model.largest(name), MEDIUM // 4), "size_dependent") for name in names
        ]

    def empty(self) -> Iterator[tuple[str, Check]]:
        """Each leading size at 0, as on an idle rank or in an expert without tokens."""
        for name in self._leading_sizes():
            case = self._model.case(self._case(self._model.minimal()).sizes | {name: 0})
            yield name, Check(Probe(Inputs(case, self._seed)), "size_dependent", optional=True)

    def large_grids(self) -> Iterator[Check]:
        """Dry runs with all sizes at their largest, and with each leading one beyond a grid's limit in y and z."""
        model = self._model
        plans = [{name: model.largest(name) for name in model.floors}]
        plans += [model.minimal() | {name: MAX_GRID_YZ + 1 + model.floors[name]} for name in self._leading_sizes()]
        for sizes in plans:
            yield Check(Probe(Inputs(self._case(sizes, 2**40)), dry=True), "size_dependent", optional=True)

    def with_each_size(self, value: int) -> Iterator[Check]:
        model = self._model
        for name in model.floors:
            if model.elements(sizes := model.minimal() | {name: value}) <= MEDIUM:
                check = self._plain(sizes, "size_dependent")
                yield dataclasses.replace(check, variation=f"{name}={value}, which the kernel tests for", optional=True)

    def length_sweep(self) -> list[list[Check]]:
        """Per size, dry runs at lengths that need no new binary: all are odd, and in one power of two."""
        model = self._model
        return [
            [
                Check(Probe(Inputs(self._case(model.minimal() | {name: length})), dry=True), "recompiles")
                for length in range(67, 77, 2)
            ]
            for name in model.wide()
            if model.is_free(name)
        ]

    def _leading_sizes(self) -> list[str]:
        """Those that count rows, batches or heads. A last axis may be unrolled, and so must stay small."""
        tensors = self._model.base.call.tensors()
        axes = [f"{path}.shape[{axis}]" for path, meta in tensors.items() for axis in range(len(meta.shape) - 1)]
        tables = [path for path, meta in tensors.items() if "float" not in meta.dtype or not axes]
        axes += [f"{path}.shape[0]" for path in tables]
        return [name for name, keys in self._model.followers.items() if not set(keys).isdisjoint(axes)][:3]

    def _own_call(self, sizes: Sizes, origin: Case, tier: Tier) -> Check:
        """Regenerated indices and offsets may break what the kernel assumes, so such calls get a larger budget."""
        model = self._model
        budget, whole_up_to = (MEDIUM, LARGEST) if tier == "full" else (SMALL, MEDIUM)
        refits = model.refits_indices()
        small = sizes if refits and model.fits(sizes, whole_up_to) else model.shrunk(sizes, budget)
        check = self._plain(small, own=True)
        if not model.guessed:
            return check
        case = check.probe.inputs.case
        if case.sizes == sizes:
            return Check(Probe(Inputs(origin, self._seed)), own=True)
        variation = "shrunk, with its integer tensors regenerated by a guess" if refits else "shrunk"
        probe = Probe(Inputs(model.resized(origin, case.sizes), self._seed))
        return Check(probe, variation=variation, own=True, shrunk_from=origin, refitted=refits)

    def _slow_decay(self, inputs: Inputs) -> Iterator[Check]:
        """With gates near their neutral value, state that is carried between blocks decides the result."""
        for name in self._model.wide()[:2]:
            long = self._case(self._model.stretched(name, min(self._model.largest(name), 4096), SMALL))
            for values in ("tiny", "near_one"):
                yield self._ranged(dataclasses.replace(inputs, case=long), values)

    def _one_argument_at_a_time(self, inputs: Inputs, other: Inputs) -> Iterator[Check]:
        call = self._model.base.call
        floats = [path for path, meta in call.tensors().items() if "float" in meta.dtype][:_MOST_ARGUMENTS]
        for path in floats if len(floats) > 1 else ():
            yield _after(
                inputs, CallHistory("same_address", other, path), "stale_result", f"new values in {path} alone"
            )
            yield _laid_out(inputs, "transposed" if len(call.tensors()[path].shape) > 1 else "sliced", path)
        if needs_gradients(call):
            yield from (_laid_out(inputs, layout, COTANGENT) for layout in ("transposed", "expanded"))
        for name in call.options()[:_MOST_ARGUMENTS]:
            changed = dataclasses.replace(inputs, option=name)
            yield Check(Probe(changed), "ignored_option", f"another value of {name}")
            yield _after(
                inputs, CallHistory("same_address", changed), "stale_result", f"after a call with another {name}"
            )

    def _ranged(self, inputs: Inputs, values: Values) -> Check:
        return Check(Probe(dataclasses.replace(inputs, values=values)), "input_range", _RANGES[values])

    def _plain(self, sizes: Sizes, means: FaultKind = "wrong_values", *, own: bool = False) -> Check:
        return Check(Probe(Inputs(self._case(sizes), self._seed)), means, own=own)

    def _case(self, sizes: Sizes, budget: int = MEDIUM) -> Case:
        return self._model.case(self._model.inside(sizes, self._domain, budget))


def as_given(cases: Sequence[Case], *, dry: bool = False) -> list[Check]:
    return [Check(Probe(Inputs(case), dry=dry), own=True) for case in cases]


def repeated(check: Check) -> Check:
    return Check(Probe(check.probe.inputs, poison=POISON_NAN), "unwritten_output", "fresh allocations full of NaN")


def _after(inputs: Inputs, history: CallHistory, means: FaultKind, variation: str) -> Check:
    return Check(Probe(inputs, history), means, variation)


def _laid_out(inputs: Inputs, layout: Layout, only: str = "") -> Check:
    values: Values = "repeated" if layout == "expanded" else "given"
    changed = dataclasses.replace(inputs, layout=layout, only=only, values=values)
    return Check(Probe(changed), "layout_assumed", f"{only or 'each float tensor'} as {_LAYOUTS[layout]}")
