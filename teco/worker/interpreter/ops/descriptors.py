"""Tensor descriptors (TMA), which address a block by its offsets and mask what lies beyond the tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from teco.worker.interpreter.errors import InvalidLaunch
from teco.worker.interpreter.number_formats import Array, Operation
from teco.worker.interpreter.parsing.nodes import Op
from teco.worker.interpreter.pointers import Address, item_size

_ALIGNMENT = 16


@dataclass(frozen=True)
class Descriptor:
    base: Address
    shape: Sequence[Array]
    strides: Sequence[Array]
    block: tuple[int, ...]
    pads_with_nan: bool = False

    def lanes(self, corner: Sequence[Array], shape: tuple[int, ...]) -> tuple[Address, Array]:
        """The addresses and mask of one block, as a tensor of `shape`, which may drop leading ones."""
        rank = len(self.block)

        def per_program(value: Array) -> Array:
            return value.reshape((-1,) + (1,) * rank)

        index = per_program(self.base.index)
        mask: Array = np.True_
        for axis, (start, size, stride) in enumerate(zip(corner, self.shape, self.strides, strict=True)):
            if start.ndim == 2:  # a gather or scatter lists its rows
                positions = start.astype(np.int64)[:, :, None]
            else:
                steps = np.arange(self.block[axis]).reshape((-1,) + (1,) * (rank - axis - 1))
                positions = per_program(start) + steps
            index = index + positions * per_program(stride)
            mask = mask & (positions >= 0) & (positions < per_program(size))
        kept = (slice(None),) + (0,) * (rank - len(shape))
        origin = per_program(self.base.origin)[kept] if self.base.origin.ndim else self.base.origin
        return Address(origin, index[kept]), mask[kept]


def build(op: Op) -> Operation:
    block = op.result.type.shape
    pads_with_nan = op.attributes.get("padding") in ("2", "nan")
    size = item_size(op.operands[0].type)

    def describe(base: Address, *sizes: Array) -> Descriptor:
        shape, strides = sizes[: len(block)], sizes[len(block) :]
        for what, value in [("start", base.index), *(("stride", stride) for stride in strides[:-1])]:
            require_aligned(op, what, value * size)
        return Descriptor(base, shape, strides, block, pads_with_nan)

    return describe


def require_aligned(op: Op, what: str, byte_counts: Array) -> None:
    if (wrong := np.extract(byte_counts % _ALIGNMENT, byte_counts)).size:
        rule = f"a tensor descriptor's {what} must be a multiple of {_ALIGNMENT} bytes"
        raise InvalidLaunch(f"line {op.line}: {rule}, and is {wrong[0]}. Declare the sizes and alignment in DOMAIN")
