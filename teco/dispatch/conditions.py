"""Conditions on a call's metadata. Each `holds` must agree with the code that `condition_code` writes for it."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from teco.records.calls import Argument, Call, TensorMeta
from teco.records.domain import DomainTest

Kind = Literal[
    "tensor", "module", "sequence", "dict", "record", "empty", "None", "bool", "int", "float", "str", "device",
    "object", "number",
]  # fmt: skip
Aspect = Literal["given", "rank", "shape", "length", "keys", "dtype", "layout", "value", "repr", "class"]
Size = tuple[str, ...]  # a product of keys of Call.sizes(), or of "x.numel()"

_PATH = re.compile(r"[^\W\d]\w*(\[(\d+|'\w+')\]|\.[^\W\d]\w*)*")
_ITEM = re.compile(r"(.+)(?:\[(\d+|'\w+')\]|(\.\w+))")
_SIZE = re.compile(r"\.(shape\[\d+\]|numel\(\)|stride\(\d+\))$")
_TORCH_CONSTANT = re.compile(r"torch(\.\w+)+")
_SCALARS: dict[type, Kind] = {bool: "bool", int: "int", float: "float", str: "str"}


def is_path(text: str) -> bool:
    """Whether it has the form "x", "xs[0]" or "config.eps". No other text from a worker may enter a guard."""
    return _PATH.fullmatch(text) is not None


def parent_of(path: str) -> str | None:
    """The container that holds an item: "shape" for "shape[0]", and "config" for "config.eps"."""
    item = _ITEM.fullmatch(path)
    return item[1] if item else None


def argument_of(size: str) -> str:
    """The path of the argument that a size is read from."""
    return _SIZE.sub("", size)


def layout_of(tensor: TensorMeta) -> str:
    if tensor.contiguous:
        return "contiguous"
    if 0 in tensor.strides:
        return "expanded"
    if tensor.strides[-1] == 1:
        # Code that takes all leading axes for one long list of rows is right only where these are evenly spaced.
        shape, strides = tensor.shape, tensor.strides
        even = all(strides[axis] == strides[axis + 1] * shape[axis + 1] for axis in range(len(shape) - 2))
        return "padded" if even else "uneven"
    return "transposed" if 1 in tensor.strides else "strided"


def _kind(argument: Argument) -> Kind:
    if argument.kind == "scalar":
        return _SCALARS.get(type(argument.value), "None")
    if argument.kind == "sequence" and argument.value == 0:
        return "empty"  # a Call does not tell an empty dict from an empty list
    if argument.kind == "object" and str(argument.value).startswith("device(type="):
        return "device"  # which one differs between the checks and the timing
    return argument.kind


class CallProperties:
    """The tensors, sizes, values and argument kinds of one call, indexed by path."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tensors = call.tensors()
        self.sizes = call.sizes() | {f"{path}.numel()": meta.numel for path, meta in self.tensors.items()}
        self.values = {argument.path: argument.value for argument in call.arguments}
        self.kinds: dict[str, Kind] = {}  # containers come before their items
        self.items: dict[str, list[str]] = {}
        for argument in call.arguments:
            if item := _ITEM.fullmatch(argument.path):
                parent, key, field = item.groups()
                if self.kinds.get(parent) != "module":
                    self.kinds[parent] = "record" if field else "sequence" if key.isdigit() else "dict"
                self.items.setdefault(parent, []).append(key or field)
            self.kinds[argument.path] = _kind(argument)

    def size(self, size: Size) -> int | None:
        if all(factor in self.sizes for factor in size):
            return math.prod(self.sizes[factor] for factor in size)
        return None


@dataclass(frozen=True)
class Term:
    """One property of one argument."""

    path: str
    aspect: Aspect

    def read(self, facts: CallProperties) -> str | None:
        """The property as Python source, or None if the call has no such property."""
        kind, value = facts.kinds.get(self.path), facts.values.get(self.path)
        items, tensor = facts.items.get(self.path, []), facts.tensors.get(self.path)
        match self.aspect:
            case "given":
                return repr(kind != "None")
            case "length":
                return repr(value if kind == "sequence" and value is not None else len(items))
            case "keys":
                return f"[{', '.join(sorted(items))}]"
            case "value" if kind == "object":
                return str(value)
            case "value" if isinstance(value, float) and not math.isfinite(value):
                return f"float('{value}')"
            case "value" if isinstance(value, float) and value.is_integer() and abs(value) < 2**31:
                return repr(int(value))  # the two are equal in the emitted code
            case "value":
                return repr(value) if kind else None
            case "repr":
                return repr(value) if kind == "object" else None
            case "class":
                return repr(value) if kind == "module" else None
            case "rank" if tensor:
                return repr(len(tensor.shape))
            case "shape" if tensor:
                return repr(tensor.shape)
            case "dtype" if tensor:
                return f"torch.{tensor.dtype}"
            case "layout" if tensor:
                return f'"{layout_of(tensor)}"'
        return None


@dataclass(frozen=True)
class IsA:
    path: str
    kind: Kind

    def holds(self, facts: CallProperties) -> bool:
        return facts.kinds.get(self.path) in (("int", "float") if self.kind == "number" else (self.kind,))


@dataclass(frozen=True)
class OneOf:
    """The tuple of the terms' values is one of `rows`."""

    terms: tuple[Term, ...]
    rows: tuple[tuple[str, ...], ...]

    @property
    def path(self) -> str:
        return self.terms[0].path

    def holds(self, facts: CallProperties) -> bool:
        return tuple(term.read(facts) for term in self.terms) in self.rows


@dataclass(frozen=True)
class Same:
    term: Term
    other: Term

    def holds(self, facts: CallProperties) -> bool:
        return self.term.read(facts) == self.other.read(facts)


@dataclass(frozen=True)
class Sign:
    path: str
    signs: tuple[int, ...]  # one or two of -1, 0 and 1, in that order

    def holds(self, facts: CallProperties) -> bool:
        value = facts.values.get(self.path)
        return isinstance(value, int | float) and not math.isnan(value) and (value > 0) - (value < 0) in self.signs


@dataclass(frozen=True)
class NoGradient:
    """None of these tensors needs a gradient. A Call does not record grad mode, so `holds` assumes that it is on."""

    paths: tuple[str, ...]

    def holds(self, facts: CallProperties) -> bool:
        return not any(meta.requires_grad for path, meta in facts.tensors.items() if path in self.paths)


@dataclass(frozen=True)
class NoTransform:
    """Autocast, `torch.func` and forward-mode gradients change what torch's operators do, but not what a kernel does.

    No call is checked under them.
    """

    def holds(self, facts: CallProperties) -> bool:
        return True


@dataclass(frozen=True)
class Aligned:
    """These tensors start on a 16-byte boundary. torch.compile cannot test that, so under it a variant that
    `declared` the need is skipped. Any other relies on Triton, which compiles separately for unaligned pointers."""

    paths: tuple[str, ...]
    declared: bool

    def holds(self, facts: CallProperties) -> bool:
        return all(meta.aligned for path, meta in facts.tensors.items() if path in self.paths)


@dataclass(frozen=True)
class Within:
    size: Size
    min: int | None = None
    max: int | None = None

    def holds(self, facts: CallProperties) -> bool:
        value = facts.size(self.size)
        if value is None:
            return False
        return (self.min is None or self.min <= value) and (self.max is None or value <= self.max)


@dataclass(frozen=True)
class MultipleOf:
    size: str
    divisor: int

    def holds(self, facts: CallProperties) -> bool:
        return self.size in facts.sizes and facts.sizes[self.size] % self.divisor == 0


@dataclass(frozen=True)
class PowerOfTwo:
    size: str

    def holds(self, facts: CallProperties) -> bool:
        value = facts.sizes.get(self.size)
        return value is not None and value & (value - 1) == 0


@dataclass(frozen=True)
class Equal:
    """size == factor * other"""

    size: str
    other: str
    factor: int = 1

    def holds(self, facts: CallProperties) -> bool:
        other = facts.sizes.get(self.other)
        return other is not None and facts.sizes.get(self.size) == self.factor * other


@dataclass(frozen=True)
class Declared:
    """A test from the variant's DOMAIN."""

    test: DomainTest

    def holds(self, facts: CallProperties) -> bool:
        return self.test.passes(facts.call.readable() | facts.sizes)


@dataclass(frozen=True)
class AnyOf:
    options: tuple[Within | OneOf | NoGradient | Aligned, ...]

    def holds(self, facts: CallProperties) -> bool:
        return any(option.holds(facts) for option in self.options)


Condition = (
    IsA | OneOf | Same | Sign | NoGradient | NoTransform | Aligned | Within | MultipleOf | PowerOfTwo | Equal | Declared
    | AnyOf
)  # fmt: skip
Structure = tuple[IsA | OneOf, ...]  # on argument kinds, classes, ranks and lengths
Question = Within | OneOf | MultipleOf  # the conditions that a decision tree may split on


def sizes_in(condition: Condition) -> list[str]:
    """The keys of `CallProperties.sizes` that a condition reads, other than options."""
    match condition:
        case Within(size):
            return list(size)
        case MultipleOf(key) | PowerOfTwo(key):
            return [key]
        case Equal(key, other):
            return [key, other]
        case Declared(test):
            return [key for key in test.reads if argument_of(key) != key]
        case AnyOf(options):
            return [size for option in options for size in sizes_in(option)]
    return []


def paths_in(condition: Condition) -> list[str]:
    """The arguments that must be of the right kind before a condition can be evaluated."""
    match condition:
        case OneOf(terms):
            return [term.path for term in terms if term.aspect != "given" or parent_of(term.path)]
        case Same(term, other):
            return [term.path, other.path]
        case IsA(path) | Sign(path):
            return [path]
        case NoGradient(paths) | Aligned(paths):
            return list(paths)
        case Declared(test):
            return [argument_of(key) for key in test.reads]  # "x.dtype" leads to "x", as any member does
        case AnyOf(options):
            return [path for option in options for path in paths_in(option)]
    return [argument_of(size) for size in sizes_in(condition)]


def equals(term: Term, facts: CallProperties) -> OneOf:
    return OneOf((term,), ((str(term.read(facts)),),))


def option_terms(facts: CallProperties) -> list[Term]:
    """The dtypes and options of a call."""
    terms = []
    for path, kind in facts.kinds.items():
        if kind == "tensor":
            terms.append(Term(path, "dtype"))
        elif kind in ("bool", "str"):
            terms.append(Term(path, "value"))
        elif kind == "object":
            terms.append(Term(path, "value" if _TORCH_CONSTANT.fullmatch(str(facts.values[path])) else "repr"))
    return terms


def main_tensor(call: CallProperties) -> str | None:
    """The first with the dtype of the largest, among floats if there are any."""
    tensors = {path: meta for path, meta in call.tensors.items() if "float" in meta.dtype} or call.tensors
    dtype = max(tensors.values(), key=lambda meta: meta.numel).dtype if tensors else None
    return next((path for path, meta in tensors.items() if meta.dtype == dtype), None)
