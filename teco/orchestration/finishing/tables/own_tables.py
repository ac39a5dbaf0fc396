"""Writes the tuned numbers into the tables that a kernel reads, and shows that this does what the new code would."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from teco.dispatch.plan import Variant
from teco.evaluation.evaluator import profile_on
from teco.orchestration.finishing.tables.entry import FinishedEntry, NoTableError
from teco.orchestration.finishing.tables.lookup import TableUse, find_keys, find_table, key_of
from teco.orchestration.finishing.tables.rows import RowChooser, SizeSample
from teco.records.domain import Domain
from teco.records.errors import StaleRunError
from teco.records.jobs.lookups import CallLookups, LaidFile
from teco.records.profile import CaseProfile
from teco.records.workload import Case, TimedCase

_MOST_KEYS = 3  # sizes that are equal on the winning case, and are tried in turn
_BothWays = tuple[TimedCase, CallLookups, CallLookups]  # with the original, and with the case's winner


@dataclass(frozen=True)
class TableChange:
    path: str
    before: str | None  # None adds the file
    after: str


def own_tables(entries: Sequence[FinishedEntry], root: Path) -> tuple[TableChange, ...]:
    """Nothing if the kernel looks for no JSON file. Entry points without a gain must launch what they did."""
    winners = [entry for entry in entries if entry.plan.variants]
    if not any(seen.files for entry in winners for seen in entry.look_up(_won(entry))):
        return ()
    if any(entry.evaluator.workload.patched for entry in entries):
        raise NoTableError("the file holds an earlier run's code, which would override it")
    changes = tuple(dict.fromkeys(change for entry in winners for change in _changes(entry, root)))
    if len({change.path for change in changes}) < len(changes):
        raise NoTableError("the entry points need different rows in it")
    for entry in entries:
        _prove(entry, [LaidFile(change.path, change.after) for change in changes])
    return changes


def _won(entry: FinishedEntry) -> list[Case]:
    return [item.case for item, won in zip(entry.evaluator.workload.cases, entry.winners(), strict=True) if won]


def _changes(entry: FinishedEntry, root: Path) -> Iterator[TableChange]:
    calls = [_both_ways(entry, *pair) for pair in zip(entry.evaluator.workload.cases, entry.winners(), strict=True)]
    _require_same_baseline(entry, [original for _, original, _ in calls])
    waiting = [(item, original, wanted) for item, original, wanted in calls if original.launches != wanted.launches]
    if not waiting:
        raise NoTableError("the gain does not come from a row of a table")
    while waiting:
        use = find_table(entry, *waiting[0], root)
        readers = [call for call in calls if any(Path(file.path) == use.path for file in call[1].files)]
        yield _change(entry, use, waiting[0], readers)
        waiting = [call for call in waiting if call not in readers]


def _both_ways(entry: FinishedEntry, item: TimedCase, variant: Variant | None) -> _BothWays:
    """Each call has a job to itself, since loaders are cached."""
    original = entry.look_up([item.case])[0]
    return item, original, entry.look_up([item.case], variant.source)[0] if variant else original


def _change(entry: FinishedEntry, use: TableUse, winner: _BothWays, readers: Sequence[_BothWays]) -> TableChange:
    errors = []
    for size in itertools.islice(find_keys(entry, use, *winner), _MOST_KEYS):
        timed = [
            SizeSample(item.case, key_of(size, item.call), old, new, is_timed=True)
            for item, old, new in readers
            if use.launches(old)
        ]
        try:
            table = RowChooser(entry, use, size, winner[0], timed).table()
            return TableChange(str(use.path), use.saved.text, table.text or "")
        except NoTableError as error:
            errors.append(error)
    raise errors[0] if errors else NoTableError(f"the keys of {use.path.name} stand for no size of the call")


def _require_same_baseline(entry: FinishedEntry, seen: Sequence[CallLookups]) -> None:
    """A table that was edited or applied since the run began would make its speedups untrue."""
    for now, then in zip(seen, entry.evaluator.baseline, strict=True):
        for launch, timed in zip(now.launches, then.launches, strict=False):
            before = {name: value for name, value in (timed.constants | timed.options).items() if type(value) is int}
            if now.files and not timed.autotuned and any(launch.values.get(k, v) != v for k, v in before.items()):
                raise StaleRunError(f"{now.files[-1].path} has changed since that run began; start a new one")


def _prove(entry: FinishedEntry, tables: Sequence[LaidFile]) -> None:
    evaluator, workload = entry.evaluator, entry.evaluator.workload
    sources = [variant.source if variant else workload.source for variant in entry.winners()]
    expected = [evaluator.profile([source], [case])[0][0] for case, source in enumerate(sources)]
    harness, original = evaluator.harness, evaluator.harness.original.source
    with harness.laying(tables):
        profiles = profile_on(harness, original, [item.case for item in workload.cases], workload)
        for wanted, found in zip(expected, profiles, strict=True):
            if found.fault or _launched(found) != _launched(wanted):
                raise NoTableError(f"with the new rows, {found.case} does not launch what was timed")
        # Not the evaluator's verdict, which is cached.
        verdict = evaluator.verifier.verify(original, Domain(), "quick").for_every_call()
    if verdict.status != "pass":
        raise NoTableError(f"with the new rows, the original does not pass: {next(iter(verdict.faults), 'unchecked')}")


def _launched(profile: CaseProfile) -> list[object]:
    return [(each.binary, each.grid, repr(each.non_pointers), each.options) for each in profile.launches]
