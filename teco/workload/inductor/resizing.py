"""Finds a size that checks can shrink in a kernel whose shapes are all compiled in.

Any prefix of its outer axis is a valid computation by itself, and needs only a prefix of some of the tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from teco.workload.inductor.arithmetic import value_of
from teco.workload.inductor.dataflow import KernelBody
from teco.workload.inductor.kernel import InductorKernel
from teco.workload.inductor.wrapper import InductorBuffer

_SMALL_ENOUGH = 2**15


@dataclass(frozen=True)
class Rows:
    """A size that can shrink. `constant` is `count * unit`, and each tensor in `widths` has `count` rows that wide."""

    constant: str
    count: int
    unit: int
    widths: dict[str, int]


def shrinkable_rows(kernel: InductorKernel, flow: KernelBody) -> Rows | None:
    extents = {name: kernel.extent(name) or 0 for name in kernel.parameters if kernel.dtype_of(name)}

    def rank(rows: Rows) -> tuple[int, int]:
        """Prefers a choice that is small enough when shrunk, and then the one nearest to the tensors' own rows."""
        elements = sum(2 * rows.widths[name] if name in rows.widths else extent for name, extent in extents.items())
        return max(elements, _SMALL_ENOUGH), -rows.unit

    options = _matmul_rows(kernel) if kernel.is_matmul else _axis_rows(kernel, flow, extents)
    return min((rows for rows in options if rows.widths and rows.count > 2), key=rank, default=None)


def _axis_rows(kernel: InductorKernel, flow: KernelBody, extents: dict[str, int]) -> Iterator[Rows]:
    highest = {f"{axis}index": (kernel.number(f"{axis}numel") or 1) - 1 for axis in kernel.axes}
    for axis in kernel.axes:
        length, index = kernel.constant(f"{axis}numel"), f"{axis}index"
        if axis.startswith("r") or type(length) is not int:
            continue
        for unit in sorted(unit for unit in {1} | flow.divisors(index) if unit > 0 and length % unit == 0):
            count, widths = length // unit, {}
            for name, extent in extents.items():
                width = -(-extent // count)
                if extent <= (count - 1) * width:  # the tensor does not split into `count` rows
                    continue
                reaches = {n: flow.reach(name, highest | {index: n * unit - 1}) for n in (1, 2, 3, count // 2, count)}
                # Under a mask for padding, the index runs past the end at the full size too.
                overrun = min(max((reaches[count] or 0) + 1 - extent, 0), width - 1)
                if all(end is not None and end < n * width + overrun for n, end in reaches.items() if 0 < n <= count):
                    widths[name] = width
            yield Rows(f"{axis}numel", count, unit, widths)


def _matmul_rows(kernel: InductorKernel) -> Iterator[Rows]:
    tensors = {name: arg for name, arg in kernel.arguments.items() if isinstance(arg, InductorBuffer) and arg.strides}
    rows, columns, depth = map(kernel.constant, "MNK")
    if kernel.batch and (count := value_of(kernel.batch, {})):
        axis, widths = "batch", {name: value_of(buffer.strides[0], {}) or 0 for name, buffer in tensors.items()}
    elif all(type(size) is int for size in (rows, columns, depth)):
        row_major = [name for name, buffer in tensors.items() if value_of(buffer.strides[-1], {}) == 1]
        axis, count = "M", rows
        widths = {name: depth if name == "arg_A" else columns for name in row_major if name != "arg_B"}
    else:
        return
    yield Rows(axis, count, 1, {name: width for name, width in widths.items() if kernel.extent(name) == count * width})
