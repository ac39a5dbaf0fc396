import keyword
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from teco.records.jobs.recording import RecordedCall, RecordedTensor, RecordedValue
from teco.workload.recorded import tensors
from teco.workload.recorded.layout import contiguous, layout_of
from teco.workload.recorded.sizes import Column, Freedom, Sizes, identifier
from teco.workload.recorded.tensors import Integers, as_tuple
from teco.workload.unfilled import FILL_IN

# Names that the generated code uses itself.
_TAKEN = (*keyword.kwlist, "torch", "math", "min", "max", "int", "float", "dict", "recorded", "distinct", "offsets")
_TAKEN += ("call", "fixed", "form", "entry", "types", "contents", "addresses", "sprinkled", "instance", "with_state")
_NO_SIZE = re.compile(r"axis|axes|seed|warps|stages|ignore", re.IGNORECASE)
_HIGHEST_AXIS = 4
_FEWEST_CHANGES = 8  # an integer with fewer values on one shape may be an option, such as a block size

Alike = Sequence[RecordedValue]  # one argument, in each of the calls


@dataclass(frozen=True)
class NumberedCall:
    number: int  # its place among the spec's cases, from 1
    call: RecordedCall


def form_of(call: RecordedCall, freedom: Freedom) -> tuple[object, ...]:
    """A key that is equal for calls that one function can build."""

    def form(value: RecordedValue, is_fixed: bool = freedom == "fixed") -> object:
        if seen := value.tensor:
            shape = seen.shape if is_fixed or 0 in seen.shape else None
            return (
                value.key,
                seen.dtype,
                seen.requires_grad,
                seen.on_cpu,
                layout_of(seen),
                len(seen.shape),
                shape,
                bool(seen.contents),
                tuple(form(item, True) for item in value.items),
            )
        constant = type(value.value) if value.kind == "scalar" else value.value
        return value.key, value.kind, constant, tuple(map(form, value.items))

    return call.by_keyword, *map(form, call.arguments)


def changing_integers(calls: Iterable[RecordedCall]) -> set[str]:
    """The paths of the integers that took many values while the tensors' shapes stayed the same."""
    seen: dict[tuple[str, str], set[object]] = {}
    for call in calls:
        for path, [value] in (leaf for each in call.arguments for leaf in _leaves(str(each.key), [each])):
            if _possible_size(path, [value]) or value.value in (0, 1):
                seen.setdefault((call.family, path), set()).add(value.value)
    return {path for (_, path), values in seen.items() if len(values) >= _FEWEST_CHANGES}


class InputsWriter:
    """Writes one function that builds a group of calls, which differ only in sizes, scalars and contents."""

    def __init__(
        self,
        group: Sequence[NumberedCall],
        freedom: Freedom,
        module: str,
        read: Callable[[str], Integers],
        changing: Collection[str] = (),
    ) -> None:
        """`module` is the name that the kernel file had in the program. `changing` is from `changing_integers`."""
        self._changing = changing
        self.contents: dict[str, Integers] = {}
        self.imports: set[str] = set()
        self.notes: list[str] = []
        self.unrecordable: list[str] = []  # those of the notes that explain a FILL_IN
        self._group, self._module, self._read = group, module, read
        self._fixed: dict[str, Column] = {}
        self._lines: list[str] = []
        self._derived: dict[Column, str] = {}  # other expressions that an integer argument may equal, such as a stride
        arguments = list(zip(*(item.call.arguments for item in group), strict=True))
        leaves = [leaf for alike in arguments for leaf in _leaves(str(alike[0].key), alike)]
        self._tensors = {path: seen for path, alike in leaves if (seen := [v.tensor for v in alike if v.tensor])}
        # Tensors that hold the addresses of others, and those others.
        self._tables = {path: _items(path, alike) for path, alike in leaves if alike[0].tensor and alike[0].items}
        self._pointees = [path for items in self._tables.values() for path, alike in items if alike[0].tensor]
        self._in_order_seen = [path for path in self._tensors if path not in self._pointees] + self._pointees
        self._names: dict[str, str] = {}
        for path in self._tensors:
            self._names[path] = identifier(path, [*_TAKEN, *self._names.values()])
        factors = {column[0] for leaf in leaves if (column := _possible_size(*leaf)) and len(set(column)) == 1}
        dimensions = {False: set[Column](), True: set[Column]()}
        for seen in self._tensors.values():
            dimensions[tensors.is_integer(seen[0])].update(zip(*(item.shape for item in seen), strict=True))
        table_lengths, taken = dimensions[True] - dimensions[False], [*_TAKEN, *self._names.values()]
        self._sizes = Sizes(list(self._named_sizes(leaves)), freedom, taken, factors, table_lengths)
        # Each parameter of `inputs`, with the code for its value in each case.
        self.keywords = {name: list(map(str, column)) for name, column in self._sizes.parameters.items()}
        for path in sorted(self._tensors, key=lambda path: path in self._tables):
            self._add_tensor(path, self._tensors[path])
        values = [self._argument_code(str(alike[0].key), alike) for alike in arguments]
        names = [repr(alike[0].key) for alike in arguments]
        as_dict = "{" + ", ".join(f"{name}: {value}" for name, value in zip(names, values, strict=True)) + "}"
        self._lines.append(f"return {as_dict if group[0].call.by_keyword else as_tuple(values)}")
        if self._fixed:  # checks leave the integers of a dict as they are
            rows = zip(*([f"{name}={n}" for n in column] for name, column in self._fixed.items()), strict=True)
            self.keywords["fixed"] = [f"dict({', '.join(row)})" for row in rows]

    def function(self, name: str) -> str:
        return f"def {name}({', '.join(self.keywords)}):\n" + "".join(f"    {line}\n" for line in self._lines)

    def _named_sizes(self, leaves: Sequence[tuple[str, Alike]]) -> Iterator[tuple[str, Column]]:
        dimensions = [
            (f"{path}_len" if len(seen[0].shape) == 1 else f"{path}_dim{axis}", column)
            for path, seen in self._tensors.items()
            if path not in self._tables and path not in self._pointees
            for axis, column in enumerate(zip(*(item.shape for item in seen), strict=True))
        ]
        # An argument's own name, such as n_cols, says more than one made up.
        given = {column: path for path, alike in reversed(leaves) if (column := _possible_size(path, alike))}
        return ((given.get(column, name), column) for name, column in dimensions)

    def _add_tensor(self, path: str, seen: Sequence[RecordedTensor]) -> None:
        first, name = seen[0], self._names[path]
        shape = [self._sizes.spell(column) for column in zip(*(item.shape for item in seen), strict=True)]
        if path in self._tables:
            pointees = ", ".join(self._argument_code(*item) for item in self._tables[path])
            self._lines.append(f"{name} = addresses([{pointees}], {first.shape}, torch.{first.dtype})")
            return
        shape = list(map(str, first.shape)) if path in self._pointees else shape
        layout, plain = layout_of(first), contiguous(len(shape))
        if layout is None:
            self.notes.append(f"{path} had the strides {first.strides}, and is contiguous in the spec")
        if not all(item.aligned for item in seen):
            self.notes.append(f"{path} did not start on a 16-byte boundary, and does in the spec")
        layout = layout or plain
        if tensors.is_integer(first):
            text = self._integers(name, seen, shape)
            if layout != plain:  # the view is filled before it is expanded
                empty = f"torch.zeros({as_tuple(layout.underlying(shape))}, dtype=torch.{first.dtype})"
                view, expansion = layout.unexpanded_view(shape), layout.expansion(shape)
                once = ", ".join(":" if factor else ":1" for factor in layout.factors)
                text = f"{empty}{view}.copy_({text}{f'[{once}]' * bool(expansion)}){expansion}"
        else:
            text = tensors.floats(seen, layout.underlying(shape))
            text = tensors.grouped(text) + layout.view(shape) if layout != plain else text
        if first.on_cpu and not all(others[0].on_cpu for others in self._tensors.values()):
            text = f"{tensors.grouped(text)}.cpu()"
        self._lines.append(f"{name} = {f'{tensors.grouped(text)}.requires_grad_()' if first.requires_grad else text}")
        for axis, column in enumerate(zip(*(item.strides for item in seen), strict=True)):
            self._derived.setdefault(column, f"{name}.stride({axis})")
        self._derived[tuple(math.prod(item.shape) for item in seen)] = f"{name}.numel()"

    def _integers(self, name: str, seen: Sequence[RecordedTensor], shape: Sequence[str]) -> str:
        if not seen[0].contents:
            if 0 not in seen[0].shape:
                self.notes.append(f"{name} could not be read while a CUDA graph was captured, and is 0 in the spec")
            return f"torch.zeros({as_tuple(shape)}, dtype=torch.{seen[0].dtype})"
        contents = [self._read(item.contents) for item in seen]
        if not all(item.computed for item in seen):
            self.notes.append(f"{name} is too large to record without a GPU, so its integers are made up")
        elif any(len(values) < math.prod(item.shape) for values, item in zip(contents, seen, strict=True)):
            self.notes.append(f"{name} is too large to keep whole, so the spec repeats its first values")
        self.contents |= {f"{name}_{item.number}": values for item, values in zip(self._group, contents, strict=True)}
        key = f'"{name}_{self._group[0].number}"'
        if len(self._group) > 1:
            self.keywords["call"] = [f'"{item.number}"' for item in self._group]
            key = f'"{name}_" + call'
        if tensors.offsets_end(seen, contents, self._sizes):
            self._derived[tuple(int(np.diff(values).max()) for values in contents)] = f"int({name}.diff().max())"
        return tensors.integers(seen, contents, key, shape, self._sizes)

    def _argument_code(self, path: str, alike: Alike) -> str:
        first = alike[0]
        items = [self._argument_code(*item) for item in _items(path, alike)]
        pairs = list(zip((item.key for item in first.items), items, strict=True))
        match first.kind:
            case "tensor":
                return self._names[path]
            case "same":
                return self._names[self._in_order_seen[int(str(first.value))]]
            case "scalar":
                return self._scalar(path, alike)
            case "torch":
                return str(first.value)
            case "tuple":
                return as_tuple(items)
            case "list":
                return f"[{', '.join(items)}]"
            case "dict":
                return "{" + ", ".join(f"{key!r}: {item}" for key, item in pairs) + "}"
        module, _, name = str(first.value).partition(":")
        keywords = ", ".join(f"{key}={item}" for key, item in pairs)
        is_named = all(map(str.isidentifier, name.split(".")))
        if first.kind == "object":
            is_own = module == self._module and is_named
            return f"instance({name}, {keywords})" if is_own else f"types.SimpleNamespace({keywords})"
        reachable = module == self._module or module not in ("__main__", "__mp_main__")
        if first.kind == "opaque" or not reachable or not is_named:
            self.unrecordable.append(f"{path} is a {name}, which cannot be recorded")
            self.notes.append(self.unrecordable[-1])
            return FILL_IN
        if module != self._module:
            self.imports.add(f"from {module} import {name.partition('.')[0]}")
        if first.kind == "module":
            arguments, training, state = items
            return f"with_state({name}(**{arguments}).train({training}), {state})"
        return name if first.kind == "member" else f"{name}({keywords})"

    def _scalar(self, path: str, alike: Alike) -> str:
        if (column := _possible_size(path, alike)) and (size := self._sizes.find(column) or self._derived.get(column)):
            return size
        code = self._given_scalar(path, alike)
        return self._sizes.clamped(code, column) if column and path in self._changing else code

    def _given_scalar(self, path: str, alike: Alike) -> str:
        literals = [_literal(item.value) for item in alike]
        if len(set(literals)) == 1:
            return literals[0]
        name = identifier(path, [*_TAKEN, *self._names.values(), *self.keywords])
        if type(alike[0].value) is int:
            self._fixed[name] = tuple(map(int, literals))
            return f'fixed["{name}"]'
        self.keywords[name] = literals
        return name


def _items(path: str, alike: Alike) -> list[tuple[str, Alike]]:
    return [(f"{path}[{items[0].key!r}]", items) for items in zip(*(value.items for value in alike), strict=True)]


def _leaves(path: str, alike: Alike) -> Iterator[tuple[str, Alike]]:
    yield path, alike
    for item in _items(path, alike):
        yield from _leaves(*item)


def _possible_size(path: str, alike: Alike) -> Column | None:
    column = tuple(item.value for item in alike if item.kind == "scalar" and type(item.value) is int)
    is_axis = bool(re.match(r"dims?\b", path)) and max(column, default=0) <= _HIGHEST_AXIS
    return column if column and max(column) > 1 and not is_axis and not _NO_SIZE.search(path) else None


def _literal(value: object) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
