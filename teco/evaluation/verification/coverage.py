"""Which ways the original's guards went, over many calls."""

from collections.abc import Iterable
from pathlib import Path

from teco.records.kernel import Guard
from teco.records.text import one_line
from teco.records.verdict import GuardCoverage

GuardKey = tuple[str, int, int, bool]
Way = tuple[GuardKey, bool]

_MISSING = {
    "clamp": {(True, True): "never ran", (True, False): "never changed a value", (False, True): "changed every value"},
    "other": {(True, True): "never ran", (True, False): "was never true", (False, True): "was never false"},
}


def key_of(guard: Guard) -> GuardKey:
    """The same in every specialisation of its kernel."""
    return guard.place.file, guard.place.line, guard.column, guard.kind == "clamp"


def ways_taken(guards: Iterable[Guard]) -> set[Way]:
    return {
        (key_of(guard), way)
        for guard in guards
        for way, taken in ((True, guard.was_true), (False, guard.was_false))
        if taken
    }


def summarise_coverage(guards: Iterable[Guard]) -> GuardCoverage:
    seen = list(guards)
    taken, distinct = ways_taken(seen), {key_of(guard): guard for guard in seen}
    unreached = []
    for key, guard in sorted(distinct.items()):
        if any(missing := ((key, True) not in taken, (key, False) not in taken)):
            what = _MISSING["clamp" if guard.kind == "clamp" else "other"][missing]
            place = f"{Path(guard.place.file).name}:{guard.place.line}"
            unreached.append(f"{place}: a {guard.kind} {what}, in `{one_line(guard.code, 100)}`")
    return GuardCoverage(len(distinct), len(distinct) - len(unreached), tuple(dict.fromkeys(unreached)))
