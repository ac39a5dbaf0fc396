"""Inputs that random values never reach: the usual special values, and those that the original's guards test for."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from teco.evaluation.verification.baseline import Baseline
from teco.evaluation.verification.checks import Check, CheckPlanner
from teco.evaluation.verification.coverage import Way, key_of, ways_taken
from teco.evaluation.verification.option_values import other_values
from teco.evaluation.verification.sizing import SizeModel, runs_cleanly
from teco.records.calls import Call
from teco.records.jobs.probe import Observation, Pattern, Plant, Probe
from teco.records.kernel import Guard
from teco.records.verdict import Tier
from teco.records.workload import NEVER_WORDS, Excluded

_MOST_TENSORS = 4  # that get a value one at a time
_MOST_TRIES = 32  # in one round
_MOST_KEPT = 12
_ROUNDS = 2  # a guard inside a branch shows only once that branch is taken
# It rounds all that shares its scale to zero, which shows where a quantisation's groups end. On random values, another
# group size differs by no more than the original's own rounding.
_OUTLIER = -(2.0**15)
_WORDS: dict[Pattern, str] = {
    "one": "{value} in one element of {tensors}",
    "some": "{value} in a third of {tensors}",
    "rows": "{value} in whole rows of {tensors}",
    "blocks": "{value} in whole blocks of {tensors}, as in masked logits",
    "ties": "every value twice in each row of {tensors}",
    "neighbour": "the first two elements of {tensors} equal",
    "moved": "{value} more in a third of {tensors}, and as much less in another third",
    "unread": "NaN or garbage in the part of {tensors} that the original never reads",
}


class SpecialValues:
    """Plans checks from what the original does on the virtual GPU. Each counts only where its result is defined."""

    def __init__(self, original: Baseline, never: Sequence[Excluded]) -> None:
        self._original = original
        self._never = never

    def standard(self, base: Check, long: Sequence[Check], call: Call, tier: Tier) -> Iterator[Check]:
        observed = self._original.observe([check.probe for check in long])
        long = [check for check, seen in zip(long, observed, strict=True) if runs_cleanly(seen)] or [base]
        floats = [path for path, meta in call.tensors().items() if "float" in meta.dtype and meta.numel > 1]
        infinite = [path for path in floats if "float8" not in call.tensors()[path].dtype][:_MOST_TENSORS]
        for start, path in itertools.product(long if tier == "full" else long[:1], infinite):
            yield from self._planted(start, Plant((path,), "blocks", -math.inf))
        yield from self._planted(base, Plant(tuple(floats), "rows", 0.0))
        if tier == "full":
            yield from self._planted(long[0], Plant(tuple(floats), "ties"))
            for path in infinite:
                yield from self._planted(base, Plant((path,), "rows", -math.inf))
            if any(seen.conduct.rounds_floats for seen in observed):
                for start in (base, *long):  # a group may span any axis
                    yield from self._planted(start, Plant(tuple(infinite), "one", _OUTLIER))

    def unread(self, base: Check) -> Iterator[Check]:
        [seen] = self._original.observe([dataclasses.replace(base.probe, finds_unread=True)])
        for check in self._planted(base, *seen.unread):
            yield dataclasses.replace(check, means="unread_memory")

    def uneven(self, base: Check) -> Iterator[Check]:
        """Coverage cannot show these: masked lanes send a guard both ways, and a loop's bounds are no guard."""
        [seen] = self._original.observe([base.probe])
        for plant in seen.uneven[:_MOST_TENSORS]:
            yield from self._planted(base, plant)

    def from_guards(self, base: Check, planner: CheckPlanner) -> list[Check]:
        """Keeps an input if it sends a guard a new way, or holds the very value that an integer is compared with."""
        [first] = self._original.observe([base.probe])
        taken, kept, asked, starts = ways_taken(first.guards), list[Check](), set(), [(base, first)]
        for _ in range(_ROUNDS):
            tries: dict[str, tuple[Check, bool]] = {}
            for start, seen in starts:
                for guard in seen.guards:
                    if (guard.was_true or guard.was_false) and key_of(guard) not in asked and seen.call:
                        asked.add(key_of(guard))
                        for check, is_wanted in self._tries(start, guard, taken, seen.call, planner):
                            tries.setdefault(check.variation, (check, is_wanted))
            chosen = sorted(tries.values(), key=lambda item: not item[1])[:_MOST_TRIES]
            starts = []
            observed = self._original.observe([check.probe for check, _ in chosen])
            for (check, is_wanted), seen in zip(chosen, observed, strict=True):
                new = ways_taken(seen.guards) - taken
                if (new or is_wanted) and _is_as_sound(seen, first) and len(kept) < _MOST_KEPT:
                    kept.append(check)
                    starts.append((check, seen))
                    taken |= new
        return kept

    def from_options(self, base: Check, model: SizeModel, sources: Sequence[str]) -> Iterator[Check]:
        """Each number argument at the values that one of the sources tests for."""
        call, inputs = self._original.observe([base.probe])[0].call, base.probe.inputs
        sizes = model.varying()
        for item in dict.fromkeys(each for source in sources if call for each in other_values(source, call, sizes)):
            if isinstance(item.value, int | float) and not self.excludes(item.path, item.value):
                case = dataclasses.replace(inputs.case, changes=(*inputs.case.changes, item))
                words = f"{item.path}={item.value}, which the code tests for"
                yield Check(Probe(dataclasses.replace(inputs, case=case)), "ignored_option", words, optional=True)

    def excludes(self, name: str, value: float | str) -> bool:
        listed = [item.value for item in self._never if item.name == name]
        numbers = [float(text) for text in listed if text not in NEVER_WORDS and not isinstance(value, str)]
        return (
            "special" in listed
            or str(value) in listed
            or any(math.isclose(n, float(value), rel_tol=1e-6) for n in numbers)
        )

    def _tries(
        self, start: Check, guard: Guard, taken: set[Way], call: Call, planner: CheckPlanner
    ) -> Iterator[tuple[Check, bool]]:
        """Each with whether it is wanted whatever it covers: masked lanes can send a guard the other way too."""
        is_covered = {(key_of(guard), True), (key_of(guard), False)} <= taken
        if not guard.on_data:
            sizes = [int(value) for value in guard.values if 1 < value < math.inf and not is_covered]
            yield from ((check, False) for size in sizes for check in planner.with_each_size(size))
            return
        alike = [path for path, meta in call.tensors().items() if ("float" in meta.dtype) == guard.on_floats]
        paths = ([path for path in guard.tensors if path in alike] or alike)[:_MOST_TENSORS]
        is_sentinel = guard.is_direct and bool(guard.tensors) and (not guard.on_floats or len(guard.values) == 1)
        if is_covered and not is_sentinel:
            return
        is_equality = len(guard.values) == 1 and math.isfinite(guard.values[0])
        values = (*guard.values, guard.values[0] + 1) if is_equality and not is_covered else guard.values
        patterns: tuple[Pattern, ...] = ("some", "rows") if guard.on_floats else ("some", "one")
        for path in paths:
            for number, value in enumerate(values):
                for pattern in patterns:
                    # The last value of an ordering is the boundary, a plain index that several programs cannot share.
                    is_wanted = is_sentinel and value in guard.values and pattern == ("some" if number == 0 else "one")
                    yield from ((check, is_wanted) for check in self._planted(start, Plant((path,), pattern, value)))
        if is_sentinel and is_equality:
            yield from ((check, True) for check in self._with_other_sentinel(start, paths[0], guard.values[0], call))
        if not is_covered and not guard.on_floats:  # an empty segment, or two tensors that agree
            plants = [*(Plant((path,), "neighbour") for path in paths), Plant(tuple(paths), "some", 0.0)]
            yield from ((check, False) for plant in plants for check in self._planted(start, plant))

    def _with_other_sentinel(self, start: Check, path: str, sentinel: float, call: Call) -> Iterator[Check]:
        """An integer argument that holds the sentinel, such as `ignore_index`, is an option."""
        names = [item.path for item in call.arguments if type(item.value) is int and item.value == sentinel]
        for name, value in itertools.product(filter(str.isidentifier, names[:2]), (sentinel, sentinel + 1)):
            for check in self._planted(start, Plant((path,), "some", value)):
                probe = Probe(dataclasses.replace(check.probe.inputs, option=name))
                yield dataclasses.replace(check, probe=probe, variation=f"{check.variation}, and another {name}")

    def _planted(self, start: Check, *plants: Plant) -> Iterator[Check]:
        """The check, without what the spec excludes. Nothing if that leaves no plant."""
        allowed = []
        for plant in plants:
            value = {"ties": "ties", "neighbour": "ties", "unread": "nan"}.get(plant.pattern, plant.value)
            if tensors := tuple(path for path in plant.tensors if not self.excludes(path, value)):
                allowed.append(dataclasses.replace(plant, tensors=tensors))
        if allowed:
            inputs = dataclasses.replace(start.probe.inputs, plants=(*start.probe.inputs.plants, *allowed))
            yield Check(Probe(inputs), "special_values", _in_words(inputs.plants), optional=True)


def _is_as_sound(seen: Observation, plain: Observation) -> bool:
    new_hazards = {(item.kind, item.line) for item in seen.hazards} - {(item.kind, item.line) for item in plain.hazards}
    return seen.fault is None and not new_hazards


def _in_words(plants: Sequence[Plant]) -> str:
    places: dict[tuple[Pattern, str], list[str]] = {}
    for plant in plants:
        places.setdefault((plant.pattern, f"{plant.value:.10g}"), []).extend(plant.tensors)
    return " and ".join(
        _WORDS[how].format(value=value, tensors=", ".join(paths)) for (how, value), paths in places.items()
    )
