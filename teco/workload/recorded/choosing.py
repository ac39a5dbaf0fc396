"""Chooses which recorded calls are timed, and which are only checked."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from teco.records.jobs.recording import RecordedCall, RecordedValue
from teco.records.text import gist, one_line
from teco.workload.recorded.recording import QUIET_SECONDS, Recording

T = TypeVar("T")

_MOST_CHECKS = 16  # unless more are needed for one call with each set of options
_MOST_OPTION_SETS = 48
_CASES_PER_OPTION_SET = 3  # each set of dtypes and options is compiled apart, and needs a small and a large size


@dataclass(frozen=True)
class ChosenCalls:
    timed: dict[str, int]  # by key, with how often each was made
    checked: tuple[str, ...]
    from_benchmark: bool
    notes: tuple[str, ...]


def choose_calls(recording: Recording, most: int, excluded: Collection[str] = ()) -> ChosenCalls:
    """A benchmark's calls are timed if there is one, and else the most frequent. A test's other calls are checked."""
    groups = _taken_for_one(recording)
    counts = Counter({_typical(keys): keys.total() for keys in groups})
    benchmarked = [key for key in counts if recording.calls[key].point is not None]
    usable = Counter({key: counts[key] for key in benchmarked or counts if key not in excluded})
    timed = _across_options(usable, recording, most) if benchmarked else _most_frequent(usable, most)
    ends = [[*keys][end] for keys in groups if timed[0] in keys for end in (0, -1)]  # of a changing integer
    others = [key for key in dict.fromkeys([*counts, *ends]) if key not in (*timed, *excluded)]
    others.sort(key=lambda key: _elements(recording.calls[key]))
    checked, notes = _to_check(others, timed, recording)
    if len(timed) < len(usable) and benchmarked:
        notes.append(f"{len(timed)} of the benchmark's {len(usable)} distinct calls are timed, evenly spread")
    elif len(timed) < len(usable):
        share = sum(counts[key] for key in timed) / counts.total()
        notes.append(f"{len(timed)} of {len(usable)} distinct calls are timed, which make up {share:.0%} of all calls")
    if changing := dict.fromkeys(name for keys in groups for name in _differing(keys, recording)):
        notes.append(
            f"{one_line(', '.join(changing))} kept changing, so each shape has one typical value. If the work depends "
            "on it, as on a length, add cases to the spec"
        )
    if any(recording.calls[key].autocast for key in timed):
        notes.append("calls were made under autocast, and the spec's are not")
    notes += [
        f"{count:,} {'call was' if count == 1 else 'calls were'} left out: {gist(text)}"
        for text, count in recording.problems.most_common(3)
    ]
    failures = list(recording.failures)  # the later ones often follow from the first
    more = f" (and {len(failures) - 1} more)" if failures[1:] else ""
    notes += [f"the recording went on after this{more}: {gist(text, 300)}" for text in failures[:1]]
    if recording.fell_quiet:
        notes.append(f"the command was ended, as it had made no new kind of call for {QUIET_SECONDS} s")
    if recording.status and not recording.stopped:
        printed = f" ({recording.last_output})" if recording.last_output else ""
        notes.append(f"the command failed with status {recording.status}{printed}; the calls that it made are used")
    return ChosenCalls({key: counts[key] for key in timed}, checked, bool(benchmarked), tuple(notes))


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(step * (len(items) - 1) / max(count - 1, 1))] for step in range(count)]


def _taken_for_one(recording: Recording) -> list[Counter[str]]:
    """Groups of calls that differ only in an integer that keeps changing, smallest first, with their counts."""
    groups: dict[object, Counter[str]] = {}
    for key, count in recording.counts.items():
        call = recording.calls[key]
        groups.setdefault((call.family, call.point) if recording.crowded else key, Counter())[key] = count
    return [
        Counter({key: keys[key] for key in sorted(keys, key=lambda key: _integers(recording.calls[key].arguments))})
        for keys in groups.values()
    ]


def _typical(keys: Counter[str]) -> str:
    """The most frequent call, or the middle one of several."""
    tied = [key for key, count in keys.items() if count == max(keys.values())]
    return tied[len(tied) // 2]


def _integers(arguments: Iterable[RecordedValue]) -> tuple[int, ...]:
    return tuple(each.value for each in _values(arguments) if type(each.value) is int)


def _differing(keys: Iterable[str], recording: Recording) -> Iterator[str]:
    """The arguments whose integers differ between these calls of one family."""
    for versions in zip(*(recording.calls[key].arguments for key in keys), strict=True):
        if len({_integers([one]) for one in versions}) > 1:
            yield f"`{versions[0].key}`"


def _to_check(others: Sequence[str], timed: Sequence[str], recording: Recording) -> tuple[tuple[str, ...], list[str]]:
    """The smallest call with each set of options that is not timed, and then more of the tests' small calls."""
    covered = {_options(recording.calls[key], with_numbers=True) for key in timed}
    firsts: dict[object, str] = {}
    for key in others:
        firsts.setdefault(_options(recording.calls[key], with_numbers=True), key)
    needed = [key for options, key in firsts.items() if options not in covered]
    kept = list(itertools.islice(_round_robin(_by_options(needed, recording)), _MOST_OPTION_SETS))
    tested = [key for key in others if recording.calls[key].point is None and key not in kept]
    kept += itertools.islice(_round_robin(_by_options(tested, recording)), max(0, _MOST_CHECKS - len(kept)))
    missed = len(set(needed) - set(kept))
    note = f"{missed} sets of dtypes and options are neither timed nor checked, as the limit is {_MOST_OPTION_SETS}"
    return tuple(kept), [note] * bool(missed)


def _most_frequent(counts: Counter[str], most: int) -> list[str]:
    """The keys of the most frequent calls. Among ties, the choice is spread evenly over the recording."""
    ranked = counts.most_common()
    least = ranked[:most][-1][1]
    kept, tied = [key for key, count in ranked if count > least], [key for key, count in ranked if count == least]
    return kept + spread(tied, most - len(kept))


def _across_options(counts: Counter[str], recording: Recording, most: int) -> list[str]:
    groups = sorted(_by_options(counts, recording), key=lambda group: -sum(counts[key] for key in group))
    kept = groups[: max(1, most // _CASES_PER_OPTION_SET)]
    kept = kept if sum(map(len, kept)) >= most else groups
    picked = set(itertools.islice(_round_robin(kept), most))
    return [key for group in kept for key in spread(group, len(picked.intersection(group)))]


def _by_options(keys: Iterable[str], recording: Recording) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for key in keys:
        groups.setdefault(_options(recording.calls[key]), []).append(key)
    return list(groups.values())


def _options(call: RecordedCall, *, with_numbers: bool = False) -> object:
    """Its dtypes, ranks and flags. `with_numbers` adds the numbers that are no size or stride, and the layouts."""
    values = list(_values(call.arguments))
    tensors = [value.tensor for value in values if value.tensor]
    sizes = {size for each in tensors for size in (*each.shape, *each.strides, math.prod(each.shape)) if size > 1}
    return (
        tuple((each.dtype, each.requires_grad, len(each.shape)) for each in tensors),
        tuple(each.strides[-1:] == (1,) for each in tensors if with_numbers),
        tuple(
            (value.key, value.value)
            for value in values
            if type(value.value) not in (int, float) or (with_numbers and value.value not in sizes)
        ),
    )


def _round_robin(groups: Sequence[Sequence[str]]) -> Iterator[str]:
    return (key for row in itertools.zip_longest(*groups) for key in row if key)


def _elements(call: RecordedCall) -> int:
    return sum(math.prod(value.tensor.shape) for value in _values(call.arguments) if value.tensor)


def _values(items: Iterable[RecordedValue]) -> Iterator[RecordedValue]:
    for item in items:
        yield item
        yield from _values(item.items)
