from teco.records.kernel import Hazard
from teco.worker.interpreter.dataflow import ACCESSES, LOADS, STORES
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.pointers import PointerOrigin

ProgramId = tuple[int, int, int]

_MAX_PER_KIND = 3
_VERBS = dict.fromkeys(LOADS, "reads") | dict.fromkeys(STORES, "writes")


class HazardLog:
    """The hazards of one launch: the first of each kind on each line, up to a few of each kind."""

    def __init__(self, kernel_name: str) -> None:
        self._kernel_name = kernel_name
        self._found: dict[tuple[str, int], Hazard] = {}
        self.stray_programs: list[ProgramId] = []  # those that made an out-of-bounds access

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return tuple(self._found.values())

    def wants(self, kind: str, op: Op) -> bool:
        return (kind, op.line) not in self._found and sum(k == kind for k, _ in self._found) < _MAX_PER_KIND

    def out_of_bounds(self, op: Op, program: ProgramId, origin: PointerOrigin, index: int, size: int) -> None:
        if not self.wants("out_of_bounds", op):
            return
        start, length = origin.offset_bytes // size, origin.buffer.nbytes // size
        extent = f"holds only elements {-start} to {length - start - 1}" if length else "is empty"
        if origin.buffer.address == 0 and not origin.buffer.name:
            text = f"{self._subject(op, program)} address {index * size:#x}, which lies in no tensor."
        else:
            text = (
                f"{self._access(op, program, origin, index, size)}, whose storage {extent}. "
                "Mask the access or correct the offset."
            )
        self._found["out_of_bounds", op.line] = Hazard("out_of_bounds", text, op.line)
        self.stray_programs.append(program)

    def overflow(self, op: Op, program: ProgramId, origin: PointerOrigin, index: int, meant: int, size: int) -> None:
        if self.wants("int32_overflow", op):
            text = (
                f"{self._access(op, program, origin, index, size)} instead of element "
                f"{meant - origin.offset_bytes // size}, because a 32-bit offset wrapped. "
                "Convert the program id or index with .to(tl.int64) before multiplying or adding."
            )
            self._found["int32_overflow", op.line] = Hazard("int32_overflow", text, op.line)

    def wrong_decision(self, op: Op, program: ProgramId) -> None:
        if self.wants("int32_overflow", op):
            what = "mask" if op.name in ACCESSES else "loop bound" if op.name == "scf.for" else "condition"
            text = (
                f"{self._kernel_name}, line {op.line}: program {program} has a wrong {what}, because a 32-bit integer "
                "wrapped. Convert the size or index with .to(tl.int64) before multiplying or adding."
            )
            self._found["int32_overflow", op.line] = Hazard("int32_overflow", text, op.line)

    def race(
        self,
        op: Op,
        program: ProgramId,
        origin: PointerOrigin,
        index: int,
        size: int,
        other: ProgramId | None,
        action: str,
    ) -> None:
        if self.wants("race", op):
            who = "another program" if other in (None, program) else f"program {other}"
            both_write = action == "writes" and op.name in STORES
            text = (
                f"{self._access(op, program, origin, index, size)}, which {who} {action}"
                f"{' with a different value' if both_write else ''}. Programs run in any order: "
                "give each its own elements, use only atomics there, or split the work into two launches."
            )
            self._found["race", op.line] = Hazard("race", text, op.line)

    def _subject(self, op: Op, program: ProgramId) -> str:
        verb = _VERBS.get(op.name, "atomically updates")
        return f"{self._kernel_name}, line {op.line}: program {program} {verb}"

    def _access(self, op: Op, program: ProgramId, origin: PointerOrigin, index: int, size: int) -> str:
        return f"{self._subject(op, program)} element {index - origin.offset_bytes // size} of {origin.name}"
