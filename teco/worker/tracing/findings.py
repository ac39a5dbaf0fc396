"""Adds up what the interpreter finds inside each of a call's launches: guard coverage, false hints and reads."""

import dataclasses
import linecache
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from teco.records.kernel import FalseHint, Guard, Location
from teco.worker.interpreter import IrKernel, LaunchInspection, Pointer
from teco.worker.interpreter.inspection.guards import GuardSite
from teco.worker.interpreter.inspection.state import Outcomes
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.loading import shown_file


@dataclass
class Findings:
    """Storages go by their addresses here."""

    covers_guards: bool = False
    nudge: int = 0
    tracks_reads: bool = False
    has_infinite_dot: bool = False
    false_hints: dict[str, FalseHint] = field(default_factory=dict)
    reads: dict[int, np.ndarray[Any, Any]] = field(default_factory=dict)  # a flag for each byte
    _guards: dict[GuardSite, tuple[Location, Outcomes, set[int]]] = field(default_factory=dict)

    def new_inspection(self) -> LaunchInspection:
        return LaunchInspection(self.covers_guards, self.nudge, self.tracks_reads)

    def add(self, kernel: IrKernel, file: str, arguments: Sequence[Any], inspection: LaunchInspection) -> None:
        """`file` holds the kernel now. The IR may come from Triton's cache, and name a copy that is gone."""

        def place_of(op: Op) -> Location:
            place = op.location or Location(file, 0)
            is_own = kernel.location is not None and place.file == kernel.location.file
            return Location(file if is_own else place.file, place.line, kernel.name)

        self.has_infinite_dot |= inspection.has_infinite_dot
        for op, problem in inspection.false_hints.items():
            code = _code_at(place_of(op))
            self.false_hints[code] = FalseHint(code, f"{kernel.name}, line {op.line}: {problem}")
        for buffer, flags in inspection.reads.items():
            earlier = self.reads.get(buffer.address, flags)
            self.reads[buffer.address] = flags | earlier if len(earlier) == len(flags) else flags
        for site in kernel.guards if self.covers_guards else ():
            _, total, storages = self._guards.setdefault(site, (place_of(site.op), Outcomes(), set()))
            seen = inspection.outcomes.get(site.op, Outcomes())
            total.was_true |= seen.was_true
            total.was_false |= seen.was_false
            total.threshold = total.threshold if seen.threshold is None else seen.threshold
            storages.update(arguments[at].buffer.address for at in site.arguments if isinstance(arguments[at], Pointer))

    def guards(self, addresses: Mapping[str, int], sizes: Collection[int]) -> tuple[Guard, ...]:
        """`addresses` gives the storage of each of the call's tensors."""
        found = []
        for site, (place, seen, storages) in self._guards.items():
            op = site.op
            found.append(
                Guard(
                    site.kind,
                    dataclasses.replace(place, file=shown_file(place.file)),
                    op.column,
                    _code_at(place),
                    seen.was_true,
                    seen.was_false,
                    on_data=bool(site.arguments),
                    tensors=tuple(path for path, address in addresses.items() if address in storages),
                    on_floats=op.operands[0].type.is_float,
                    is_direct=site.is_direct,
                    values=site.values_to_try(seen, sizes),
                )
            )
        return tuple(found)


def _code_at(place: Location) -> str:
    return linecache.getline(place.file, place.line).strip()
