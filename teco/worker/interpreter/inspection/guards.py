"""A kernel's guards: the comparisons and clamps that its branches, masks and selects come from."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from teco.records.kernel import GuardKind
from teco.worker.interpreter.dataflow import ACCESSES, ATOMICS, LOADS, Dataflow, mask_of, reachable, steering
from teco.worker.interpreter.inspection.state import LaunchInspection, Outcomes
from teco.worker.interpreter.number_formats import Array, Operation
from teco.worker.interpreter.ops.shapes import REARRANGEMENTS
from teco.worker.interpreter.parsing.nodes import Op, Value

_COMPARISONS = ("arith.cmpi", "arith.cmpf")
_CLAMPS = {"tt.clampf", *(f"arith.{end}{kind}" for end in ("min", "max") for kind in ("si", "ui", "numf", "imumf"))}
_KEEPS_VALUE = {*REARRANGEMENTS, "arith.extsi", "arith.extui", "arith.trunci", "arith.extf", "arith.truncf"}


@dataclass(frozen=True)
class GuardSite:
    """One comparison or clamp of a kernel, and what the IR says about its operands."""

    op: Op
    kind: GuardKind
    arguments: frozenset[int]  # the pointers whose contents reach it
    limit: int | None  # the position of the operand that depends on no data, if one does
    is_direct: bool  # it compares a value just as it was loaded
    has_moving_limit: bool = False  # the limit is an index, as in `key >= padding`, and no constant

    def values_to_try(self, seen: Outcomes, sizes: Collection[int]) -> tuple[float, ...]:
        """Values of the other operand that lie on both sides of the threshold. `sizes` are the call's."""
        threshold = seen.threshold
        if self.has_moving_limit:
            is_open = threshold is not None and seen.was_true != seen.was_false
            return self._among_the_indices(threshold or 0, sizes) if is_open else ()
        op, relation = self.op, self.op.keywords[0][-2:] if self.op.name in _COMPARISONS else ""
        if relation in ("no", "rd") or (op.name == "arith.cmpf" and op.operands[0] is op.operands[1]):
            return (math.nan,)
        if threshold is None:
            return ()
        if relation in ("eq", "ne") or math.isinf(threshold):
            return (threshold,)
        if op.operands[0].type.is_float:
            return (4 * threshold, -4 * threshold, threshold, threshold / 4) if threshold else (0.0, -1.0)
        if not relation:
            return threshold - 1, threshold + 1
        is_below = (relation in ("lt", "ge")) == (self.limit == 1)
        return threshold - 1 if is_below else threshold + 1, threshold

    def _among_the_indices(self, largest: float, sizes: Collection[int]) -> tuple[float, ...]:
        """The last and the middle one. Masked lanes count too, so the axis ends somewhere in the last block."""
        last_block = largest + 1 - max(self.op.result.type.shape, default=1)
        length = min((size for size in sizes if max(last_block, 1) < size <= largest + 1), default=last_block + 1)
        return tuple(dict.fromkeys(float(value) for value in (length - 1, length // 2) if value > 0))

    def watching(self, operation: Operation) -> Operation:
        op, limit, is_clamp = self.op, self.limit, self.kind == "clamp"

        def watched(inspection: LaunchInspection, *operands: Array) -> Array:
            result = operation(*operands)
            seen = inspection.outcomes.get(op) or inspection.outcomes.setdefault(op, Outcomes())
            if not (seen.was_true and seen.was_false):
                holds = result != operands[1 if limit == 0 else 0] if is_clamp else result
                seen.was_true |= bool(holds.any())
                seen.was_false |= not holds.all()
                if limit is not None and self.has_moving_limit:
                    seen.threshold = max(seen.threshold or 0.0, float(np.max(operands[limit])))
                elif limit is not None and np.size(operands[limit]) == 1:
                    seen.threshold = float(operands[limit].item())
            return result

        return watched


def find_guards(flow: Dataflow) -> Iterator[GuardSite]:
    """Those of Triton's own library, such as in `tl.sort`, are not the kernel's."""
    for op in flow.outer_ops():
        kind = _kind(op, flow) if op.location and not op.in_library else None
        if kind is None:
            continue
        loads = [loads_behind(operand, flow) for operand in op.operands]
        fixed = [position for position, operand in enumerate(op.operands) if _is_fixed(operand)]
        is_direct = op.name in _COMPARISONS and any(
            _origin(each).producer in loads[0] + loads[1] for each in op.operands
        )
        arguments, _ = flow.arguments_behind(load for found in loads for load in found)
        indices = [position for position, found in enumerate(loads) if not found]
        if not fixed and op.name == "arith.cmpi" and len(indices) == 1:
            yield GuardSite(op, kind, arguments, indices[0], is_direct, has_moving_limit=True)
        else:
            yield GuardSite(op, kind, arguments, fixed[-1] if fixed else None, is_direct)


def loads_behind(value: Value, flow: Dataflow) -> list[Op]:
    """The loads whose results the value is computed from."""

    def sources(value: Value) -> Sequence[Value]:
        return () if value.producer and value.producer.name in ACCESSES else flow.inputs(value)

    producers = (each.producer for each in reachable([value], sources))
    return [op for op in producers if op and (op.name in LOADS or op.name in ATOMICS)]


def _kind(op: Op, flow: Dataflow) -> GuardKind | None:
    """A comparison is named for what it decides. One that is only asserted or assumed is no guard."""
    if op.name not in _COMPARISONS:
        return "clamp" if op.name in _CLAMPS else None

    def conditions(value: Value) -> list[Value]:
        results = [result for user in flow.users[value] for result in user.results if not user.regions]
        return [result for result in results if result.type.element == "i1"] + flow.handed_to[value]

    users = [(value, user) for value in reachable([op.result], conditions) for user in flow.users[value]]
    if any(value in steering(user) for value, user in users):
        return "branch"
    if any(user.name in ACCESSES and mask_of(user) is value for value, user in users):
        return "mask"
    if any(user.name == "arith.select" for _, user in users):
        return "select"
    return None if any(user.name in ("tt.assert", "llvm.intr.assume") for _, user in users) else "comparison"


def _origin(value: Value) -> Value:
    while value.producer and value.producer.name in _KEEPS_VALUE:
        value = value.producer.operands[0]
    return value


def _is_fixed(value: Value) -> bool:
    """Whether it is a constant or a scalar argument, or plain arithmetic on those."""
    op = _origin(value).producer
    if op is None:
        return _origin(value).is_parameter
    return op.name.startswith("arith.") and all(map(_is_fixed, op.operands))
