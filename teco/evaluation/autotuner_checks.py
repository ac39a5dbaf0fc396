"""Further checks for a candidate with an autotuner, chosen among those on which it tuned.

The original's answer depends neither on the configuration nor on earlier calls, so its expectations serve for all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from teco.evaluation.verification.baseline import Expectation
from teco.evaluation.verification.checks import MEDIUM, Check
from teco.evaluation.verification.judging import CheckOutcome
from teco.evaluation.verification.sizing import total_elements

MOST_CONFIGS = 32
_MOST_LONG_CALLS = 2
_JUDGED_APART = ("input_range", "special_values", "layout_assumed")  # these set the tolerance, or free the strides


def each_config(tuned: Sequence[CheckOutcome]) -> Iterator[Expectation]:
    """On a ragged call, and on one of the workload's own."""
    plain = [outcome.expectation for outcome in tuned if outcome.seen.conduct.autotune_configs > 1]
    bases = {item.check.probe.inputs.case.label for item in plain if item.check.means == "unwritten_output"}
    ragged = [
        item for item in plain if item.check.means == "size_dependent" and item.check.probe.inputs.case.label in bases
    ]
    own = [item for item in plain if item.check.own and _is_small(item)]
    for config in _configs(tuned)[1:]:
        yield from (_forced(item, config) for item in [*ragged[:1], *own[:1]] or plain[:1])


def first_and_long_calls(tuned: Sequence[CheckOutcome]) -> Iterator[Expectation]:
    """Trial runs may add to a result, a reset may clear what it should not, and a small block may miss a row's end."""
    fresh = [o for o in tuned if not (o.expectation.check.probe.history or o.expectation.check.probe.autotuning)]
    yield from (_forced(o.expectation, 0, is_first=True) for o in fresh if o.seen.conduct.autotune_resets)
    plain = [o for o in fresh if o.expectation.check.own or o.expectation.check.means == "size_dependent"]
    by_path: dict[object, list[Expectation]] = {}
    for outcome in plain or fresh:
        by_path.setdefault(frozenset(outcome.seen.conduct.sites), []).append(outcome.expectation)
    for items in by_path.values():
        longest = _longest([item for item in items if _is_small(item)])
        for config in _configs(tuned):
            yield _forced(items[0], config, is_first=True)
            yield from (_forced(item, config) for item in longest if config)


def _longest(items: Sequence[Expectation]) -> list[Expectation]:
    """Those on which one of the sizes is at its largest. Last axes go first, as blocks mostly lie along them."""
    sizes = [item.seen.call.sizes() if item.seen.call else {} for item in items]
    names = sorted(sorted(set().union(*sizes)), key=lambda name: name.rpartition("[")[2], reverse=True)
    best = (max(range(len(items)), key=lambda index: sizes[index].get(name, 0)) for name in names)
    return [items[index] for index in dict.fromkeys(best)][:_MOST_LONG_CALLS]


def _configs(tuned: Sequence[CheckOutcome]) -> range:
    return range(min(MOST_CONFIGS, max(outcome.seen.conduct.autotune_configs for outcome in tuned)))


def _is_small(item: Expectation) -> bool:
    return item.seen.call is not None and total_elements(item.seen.call) <= MEDIUM


def _forced(item: Expectation, config: int, *, is_first: bool = False) -> Expectation:
    probe = replace(item.check.probe, config=config, autotuning=is_first)
    words = f"the autotuner's configuration {config}, counted from 0" + ", on the call that tunes" * is_first
    means = item.check.means if item.check.means in _JUDGED_APART else "autotune_unsafe"
    return replace(item, check=Check(probe, means, "; ".join(filter(None, [item.check.variation, words]))))
