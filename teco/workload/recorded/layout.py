"""Describes a tensor's strides as a view of a contiguous tensor, a form that stays valid when the sizes change."""

from collections.abc import Sequence
from dataclasses import dataclass

from teco.records.jobs.recording import RecordedTensor
from teco.workload.recorded.sizes import times


@dataclass(frozen=True)
class StrideLayout:
    order: tuple[int, ...]  # the axes as they lie in memory, outermost first
    factors: tuple[int, ...]  # by axis: the underlying tensor is so many times as long, or with 0 has one entry
    padding: tuple[int, ...]  # and then longer by this
    step: int = 1  # between neighbours on the innermost axis

    def underlying(self, sizes: Sequence[str]) -> list[str]:
        extents = []
        for axis in self.order:
            factor, padding = self.factors[axis], self.padding[axis]
            extent = "1" if factor == 0 else sizes[axis] if factor == 1 else times(factor, sizes[axis])
            extents.append(f"{extent} + {padding}" if padding else extent)
        return extents + [str(self.step)] * (self.step > 1)

    def view(self, sizes: Sequence[str]) -> str:
        """The code that turns the underlying tensor into this view, such as `[:, :n].permute(1, 0)`."""
        return self.unexpanded_view(sizes) + self.expansion(sizes)

    def unexpanded_view(self, sizes: Sequence[str]) -> str:
        slices = [f":{sizes[axis]}" if self.factors[axis] > 1 or self.padding[axis] else ":" for axis in self.order]
        slices += ["0"] * (self.step > 1)
        while slices and slices[-1] == ":":
            slices.pop()
        text = f"[{', '.join(slices)}]" if slices else ""
        if list(self.order) != sorted(self.order):
            text += f".permute({', '.join(str(self.order.index(axis)) for axis in sorted(self.order))})"
        return text

    def expansion(self, sizes: Sequence[str]) -> str:
        return f".expand({', '.join(sizes)})" if 0 in self.factors else ""


def contiguous(rank: int) -> StrideLayout:
    return StrideLayout(tuple(range(rank)), (1,) * rank, (0,) * rank)


def layout_of(tensor: RecordedTensor) -> StrideLayout | None:
    """The view that has the tensor's strides, or None if there is none, as with overlapping windows."""
    shape, strides = tensor.shape, tensor.strides
    if 0 in shape:
        return contiguous(len(shape))
    factors = [0 if size > 1 and stride == 0 else 1 for size, stride in zip(shape, strides, strict=True)]
    padding = [0] * len(shape)
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    nested = sorted(moving, key=lambda axis: -strides[axis])
    for outer, axis in zip(nested, nested[1:], strict=False):  # noqa: RUF007
        extent, rest = divmod(strides[outer], strides[axis])
        if rest or extent < shape[axis]:
            return None
        factors[axis], padding[axis] = (1, extent - shape[axis]) if extent % shape[axis] else (extent // shape[axis], 0)
    places = iter(nested)  # the other axes stay where they are
    order = tuple(next(places) if axis in moving else axis for axis in range(len(shape)))
    return StrideLayout(order, tuple(factors), tuple(padding), strides[nested[-1]] if nested else 1)
