"""Small calls that differ from a checked one in one respect. Each stands for a condition that a guard might drop."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from teco.dispatch.conditions import CallProperties, argument_of, main_tensor
from teco.dispatch.nearby_calls import with_sizes
from teco.dispatch.plan import Freedom
from teco.records.calls import Argument, Call, Scalar, TensorMeta
from teco.records.jobs.probe import Inputs, Layout
from teco.records.workload import Case

COMMON_FLOATS = ("float16", "bfloat16", "float32")
_OTHER_FLOATS = (0.0, -0.75, 0.25, 30.0)
_MOST_FOR_EVERY_PART = 5  # equal sizes, which have 30 parts
_DTYPE_OPTIONS = tuple(f"torch.{name}" for name in COMMON_FLOATS)


@dataclass(frozen=True)
class OtherCall:
    inputs: Inputs
    freedom: Freedom
    subjects: tuple[str, ...] = ("",)


def changed_to(case: Case, before: Call, after: Call) -> Case:
    """The case whose call is `after`. An object that cannot be made from its repr stays as it is."""
    changes = [each for each in after.arguments if each not in before.arguments]
    can_be_made = (
        each for each in changes if each.kind in ("tensor", "scalar") or str(each.value).startswith("torch.")
    )
    return replace(case, changes=tuple(can_be_made))


def with_dtype(call: Call, dtype: str, only: str = "") -> Call:
    """With `only`, or else each tensor that has the main one's dtype, cast."""
    tensors = call.tensors()
    old = tensors[main].dtype if (main := main_tensor(CallProperties(call))) else None
    chosen = [only] if only else [path for path, meta in tensors.items() if meta.dtype == old]
    has_gradient = "float" in dtype
    cast = {
        p: replace(tensors[p], dtype=dtype, requires_grad=tensors[p].requires_grad and has_gradient) for p in chosen
    }
    return _with(call, *_tensors(cast))


@dataclass(frozen=True)
class OtherCalls:
    """Varies the call that `inputs` makes."""

    inputs: Inputs
    call: Call

    def like(self, call: Call) -> Inputs:
        return replace(self.inputs, case=changed_to(self.inputs.case, self.call, call))

    def with_other_dtype_options(self) -> list[Inputs]:
        """Arguments such as `out_dtype`."""
        given = [each for each in self.call.arguments if each.kind == "object" and each.value in _DTYPE_OPTIONS]
        others = (replace(each, value=dtype) for each in given if each.path.isidentifier() for dtype in _DTYPE_OPTIONS)
        return [self._with(each) for each in others if each not in given]

    def kinds_of_tensors(self) -> Iterator[OtherCall]:
        for path in filter(str.isidentifier, self.call.tensors()):
            yield from (self._value(path, value, "any kind") for value in (None, 1.0))

    def with_unread_tensors(self) -> Iterator[OtherCall]:
        """Each None as an empty tensor, so that any read of it is out of bounds."""
        for path, kind in CallProperties(self.call).kinds.items():
            if kind == "None" and path.isidentifier():
                yield OtherCall(
                    self._with(Argument(path, "tensor", TensorMeta((0,), (1,), "float32"))), "unread", (path,)
                )

    def ranks(self) -> Iterator[OtherCall]:
        """Tensors with the same first size get another leading axis together, and lose theirs together."""
        tensors = {path: meta for path, meta in self.call.tensors().items() if meta.shape}
        for first in dict.fromkeys(meta.shape[0] for meta in tensors.values()):
            group = {path: meta for path, meta in tensors.items() if meta.shape[0] == first}
            more = {path: _dense(meta, (2, *meta.shape)) for path, meta in group.items()}
            fewer = {path: _dense(meta, meta.shape[1:]) for path, meta in group.items()}
            yield OtherCall(self._with(*_tensors(more)), "leading axes", tuple(group))
            yield OtherCall(self._with(*_tensors(fewer)), "any rank", tuple(group))

    def for_a_rewrite(self) -> Iterator[OtherCall]:
        """What only different code could get wrong."""
        tensors = self.call.tensors()
        floats = {path: meta for path, meta in tensors.items() if "float" in meta.dtype}
        yield OtherCall(self.like(with_dtype(self.call, "int32")), "any dtype")
        for path, meta in tensors.items():
            other = {"float32": "float16", "int64": "int32"}.get(meta.dtype, "float32" if path in floats else "int64")
            yield OtherCall(self.like(with_dtype(self.call, other, path)), "any dtype")
        yield from self._layouts(tensors)

    def with_gradients(self) -> Inputs:
        tensors = self.call.tensors()
        wanting = {path: replace(meta, requires_grad=True) for path, meta in tensors.items() if "float" in meta.dtype}
        return self._with(*_tensors(wanting))

    def other_paths(self) -> Iterator[OtherCall]:
        """What may reach code that no check has run, where even other numbers could be wrong."""
        sizes = self.call.sizes()
        changes = [{key: 2 * sizes[key] for key in keys} for keys in _parts_of_equal_sizes(sizes)]
        for path, meta in self.call.tensors().items():
            for axis, factor in [(0, 2), (0, 0), (len(meta.shape) - 1, 0)] if meta.shape else []:
                changes.append({f"{path}.shape[{axis}]": meta.shape[axis] * factor or 1})  # a larger pool, a broadcast
        for call in dict.fromkeys(with_sizes(self.call, change) for change in changes):
            yield OtherCall(self.like(call), "unequal sizes")
        axes = {size for meta in self.call.tensors().values() for size in meta.shape if size > 1}
        for path in (each.path for each in self.call.arguments if sizes.get(each.path) in axes):  # a valid length
            yield from (OtherCall(inputs, "unequal sizes") for inputs in self.rough_integers(path))

    def option(self, path: str) -> Iterator[OtherCall]:
        """Other kinds, and values next to its own."""
        value = next(argument.value for argument in self.call.arguments if argument.path == path)
        if value is not None:
            yield self._value(path, None, "any kind")
        if isinstance(value, bool):
            yield self._value(path, not value, "any value")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield OtherCall(
                self._with(Argument(path, "tensor", TensorMeta((1,), (1,), "float32"))), "any kind", (path,)
            )
            yield self._value(path, float(value) if isinstance(value, int) else round(value) or 1, "int or float")
            others = (value + 1, value - 1, value * 2, value // 2) if isinstance(value, int) else _OTHER_FLOATS
            yield from (self._value(path, other, "any value") for other in dict.fromkeys(others) if other != value)

    def arbitrary_integers(self, path: str) -> list[Inputs]:
        """An option that must divide something, such as a group size, takes none of these but perhaps 0."""
        return [self._value(path, value, "any value").inputs for value in (37, 1001, 0)]

    def rough_integers(self, path: str) -> list[Inputs]:
        """No block size divides these."""
        value = self.call.sizes()[path]
        others = dict.fromkeys((value + 1, value // 2 | 1, 37))
        return [self._value(path, other, "any value").inputs for other in others if other != value]

    def _layouts(self, tensors: dict[str, TensorMeta]) -> Iterator[OtherCall]:
        layouts: list[tuple[Layout, str]] = [(each, "") for each in get_args(Layout) if each != "given"]
        for path, meta in tensors.items():
            own: list[Layout] = ["padded", "transposed"] if len(meta.shape) > 1 else ["sliced"]
            layouts += [(each, path) for each in own] + [("unaligned", path)] * ("float" not in meta.dtype)
        for layout, only in layouts:
            inputs = replace(
                self.inputs, layout=layout, only=only, values="repeated" if layout == "expanded" else "given"
            )
            yield OtherCall(inputs, "any layout")

    def _value(self, path: str, value: Scalar, freedom: Freedom) -> OtherCall:
        return OtherCall(self._with(Argument(path, "scalar", value=value)), freedom, (path,))

    def _with(self, *arguments: Argument) -> Inputs:
        return self.like(_with(self.call, *arguments))


def _parts_of_equal_sizes(sizes: Mapping[str, int]) -> Iterator[Collection[str]]:
    """Those that callers may change apart from the rest, as the length of keys and values from that of queries."""
    for value in dict.fromkeys(size for size in sizes.values() if size > 1):
        keys = [key for key, size in sizes.items() if size == value]
        every = (part for count in range(1, len(keys)) for part in itertools.combinations(keys, count))
        yield from every if len(keys) <= _MOST_FOR_EVERY_PART else _likely_parts(keys)


def _likely_parts(keys: Sequence[str]) -> Iterator[Collection[str]]:
    """Arguments that belong together stand side by side or take turns. A bias or a mask has an axis of each sort."""
    by_argument = [[*axes] for _, axes in itertools.groupby(keys, argument_of)]
    plain, squares = [axes[0] for axes in by_argument if not axes[1:]], [axes for axes in by_argument if axes[1:]]
    runs = [*([key] for key in plain), *itertools.pairwise(plain), plain[::2], plain[1::2], plain[1:], []]
    for run, end in itertools.product(runs, (0, -1)):
        if 0 < len(part := [*run, *(axes[end] for axes in squares)]) < len(keys):
            yield part


def _with(call: Call, *arguments: Argument) -> Call:
    new = {argument.path: argument for argument in arguments}
    return Call(tuple(new.get(argument.path, argument) for argument in call.arguments))


def _tensors(tensors: dict[str, TensorMeta]) -> list[Argument]:
    return [Argument(path, "tensor", meta) for path, meta in tensors.items()]


def _dense(meta: TensorMeta, shape: tuple[int, ...]) -> TensorMeta:
    return replace(meta, shape=shape, strides=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
