"""Turns conditions into Python source for guards, and into English for reports."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from teco.dispatch import conditions as cond
from teco.dispatch.conditions import Condition, Question, Size, Term

_SCALAR_TYPES = ("bool", "int", "float", "str")
BUILTINS = {"isinstance", "hasattr", "len", "repr", "sorted", "type", "tuple", "list", "dict", *_SCALAR_TYPES}
_CLASSES = {
    "tensor": ["torch.Tensor"],
    "object": ["torch.Tensor"],
    "record": ["torch.Tensor"],
    "module": ["torch.nn.Module"],
    "number": ["int", "float"],
    "device": ["torch.device"],
    "sequence": ["tuple", "list"],
    "dict": ["dict"],
    "empty": ["tuple", "list", "dict"],
}
_SIGNS = {(-1,): "{} < 0", (0,): "{} == 0", (1,): "{} > 0", (-1, 0): "{} <= 0", (0, 1): "{} >= 0"}
_LONG_TABLE = 80  # characters
_NO_TRANSFORM = """not (
    torch.is_autocast_enabled()
    or torch._C._are_functorch_transforms_active()
    or torch.autograd.forward_ad._current_level >= 0
)"""
_CHAIN = 4  # dtypes compared on one line


@dataclass
class ConditionWriter:
    """Writes conditions as Python expressions."""

    layout: str = "layout"  # this and `aligned` are the names of helper functions in the emitted module
    aligned: str = "aligned"
    shadowed: Collection[str] = ()  # builtins that the user's names hide
    shapes: Mapping[str, str] = field(default_factory=dict)  # tensor -> the local that holds its shape
    flattened: Mapping[str, int] = field(default_factory=dict)  # tensor -> the rank to which leading axes are merged
    shape_reads: Counter[str] = field(default_factory=Counter)

    def __call__(self, condition: Condition) -> str:
        """An expression that can be joined to others with `and`. A long table takes several lines."""
        match condition:
            case cond.IsA():
                return self._is_a(condition)
            case cond.OneOf():
                return self._one_of(condition)
            case cond.Same(term, other):
                return f"{self._term(term)} == {self._term(other)}"
            case cond.Sign(path, signs):
                return _SIGNS.get(signs, "({0} < 0 or {0} > 0)").format(path)
            case cond.NoGradient(paths):
                flags = [f"{path}.requires_grad" for path in paths]
                if len(flags) == 1:
                    return f"not ({flags[0]} and torch.is_grad_enabled())"
                wanted = " or ".join(flags)
                if len(wanted) > _LONG_TABLE:
                    wanted = "".join(["\n        ", "\n        or ".join(flags), "\n    "])
                return f"not (\n    ({wanted})\n    and torch.is_grad_enabled()\n)"
            case cond.NoTransform():
                return _NO_TRANSFORM
            case cond.Aligned(paths, declared):
                tracing, test = "torch.compiler.is_dynamo_compiling()", f"{self.aligned}({', '.join(paths)})"
                return f"not {tracing} and {test}" if declared else f"({tracing} or {test})"
            case cond.Within(size, low, high):
                return _range(self._size(size), low, high)
            case cond.MultipleOf(key, divisor):
                return f"{self._size((key,))} % {divisor} == 0"
            case cond.PowerOfTwo(key):
                return f"{self._size((key,))} & ({self._size((key,))} - 1) == 0"
            case cond.Equal(key, other_key, factor):
                return f"{self._size((key,))} == {f'{factor} * ' * (factor != 1)}{self._size((other_key,))}"
            case cond.Declared(test):
                return test.code
            case cond.AnyOf(options):
                return f"({' or '.join(map(self, options))})" if len(options) > 1 else self(options[0])

    def all(self, conditions: Sequence[Condition]) -> list[str]:
        """An expression for each condition. Adjacent tests for the same dtype become one `a == b == dtype`."""
        tests: list[str] = []
        for dtype, group in itertools.groupby(conditions, _required_dtype):
            if dtype:
                terms = [self._term(term) for item in group if isinstance(item, cond.OneOf) for term in item.terms]
                chains = (terms[start : start + _CHAIN] for start in range(0, len(terms), _CHAIN))
                tests += [" == ".join([*chain, dtype]) for chain in chains]
            else:
                tests += map(self, group)
        return list(dict.fromkeys(tests))

    def negation(self, question: Question) -> str:
        match question:
            case cond.Within(size, _, high):
                return f"{self._size(size)} > {high}"
            case cond.MultipleOf(key, divisor):
                return f"{self._size((key,))} % {divisor} != 0"
            case cond.OneOf((term,), ((value,),)):
                return self._equals(term, value, negated=True)
        return f"not {self(question)}"

    def _builtin(self, name: str) -> str:
        return f"builtins.{name}" if name in self.shadowed else name

    def _is_a(self, condition: cond.IsA) -> str:
        path, kind = condition.path, condition.kind
        owner, _, attribute = path.rpartition(".")
        is_attribute = owner and attribute.isidentifier()
        exists = f'{self._builtin("hasattr")}({owner}, "{attribute}") and ' if is_attribute else ""
        if kind == "None":
            return f"{exists}{path} is None"
        if kind in _SCALAR_TYPES:
            return f"{exists}{self._builtin('type')}({path}) is {self._builtin(kind)}"
        classes = _tuple([self._builtin(name) for name in _CLASSES[kind]])
        test = f"{self._builtin('isinstance')}({path}, {classes})"
        if kind in ("object", "record"):  # only known not to be a tensor, whose repr would read GPU memory
            return f"{exists}not {test}"
        return f"{exists}{test} and not {path}" if kind == "empty" else exists + test

    def _one_of(self, condition: cond.OneOf) -> str:
        terms, rows = condition.terms, condition.rows
        if len(terms) == len(rows) == 1:
            return self._equals(terms[0], rows[0][0])
        left = _tuple([self._term(term) for term in terms])
        table = [_tuple(row) for row in rows]
        if len(line := f"{left} in ({', '.join(table)}{',' * (len(rows) == 1)})") <= _LONG_TABLE:
            return line
        return "\n".join([f"{left} in (", *(f"    {row}," for row in table), ")"])

    def _equals(self, term: Term, value: str, *, negated: bool = False) -> str:
        if term.aspect == "layout" and value == '"contiguous"':
            test = f"{term.path}.is_contiguous()"
        elif term.aspect == "rank" and term.path in self.flattened and not negated:
            return f"{self._term(term)} >= {value}"
        elif term.aspect == "given" and value == "False":
            test = f"{term.path} is None"
        elif value in ("True", "False"):
            test, negated = self._term(term), negated if value == "True" else not negated
        else:
            return f"{self._term(term)} {'!=' if negated else '=='} {value}"
        return f"not {test}" if negated else test

    def _term(self, term: Term) -> str:
        path = term.path
        if term.aspect == "shape":
            self.shape_reads[path] += 1
            return self.shapes.get(path, f"{path}.shape")
        return {
            "given": f"{path} is not None",
            "rank": f"{path}.ndim",
            "length": f"{self._builtin('len')}({path})",
            "keys": f"{self._builtin('sorted')}({path})",
            "dtype": f"{path}.dtype",
            "layout": f"{self.layout}({path})",
            "value": path,
            "class": f"{path}.__class__.__name__",
            "repr": f"{self._builtin('repr')}({path})",
        }[term.aspect]

    def _size(self, size: Size) -> str:
        factors = []
        for factor in size:
            tensor, is_axis, axis = factor.rpartition(".shape[")
            if not is_axis:
                factors.append(factor)
                continue
            self.shape_reads[tensor] += 1
            shape, index = self.shapes.get(tensor, f"{tensor}.shape"), int(axis[:-1])
            if (rank := self.flattened.get(tensor)) is None:
                factors.append(f"{shape}[{index}]")
            elif index:
                factors.append(f"{shape}[{index - rank}]")
            else:
                factors.append(f"{shape}[:{1 - rank}].numel()" if rank > 1 else f"{tensor}.numel()")
        return " * ".join(factors)


def in_words(answers: Sequence[tuple[Question, bool]]) -> str:
    """Describes a path through the tree in English, with one range for each size."""
    ranges: dict[Size, tuple[int | None, int | None]] = {}
    phrases = []
    for question, yes in answers:
        if isinstance(question, cond.Within):
            low, high = ranges.get(question.size, (None, None))
            ranges[question.size] = (low, question.max) if yes else (question.max, high)
        elif isinstance(question, cond.MultipleOf):
            phrases.append(f"{question.size} is {'' if yes else 'not '}a multiple of {question.divisor}")
        else:
            term, value = question.terms[0], question.rows[0][0].removeprefix("torch.").strip('"')
            if term.aspect == "given":
                term, value, yes = Term(term.path, "value"), "None", yes == (value == "False")
            subject = term.path if term.aspect in ("value", "repr") else f"the {term.aspect} of {term.path}"
            phrases.append(f"{subject} is {'' if yes else 'not '}{value}")
    for size, (low, high) in ranges.items():
        limits = [f"{word} {n}" for word, n in (("above", low), ("at most", high)) if n is not None]
        phrases.append(f"{' * '.join(size)} is {' and '.join(limits)}")
    return ", and ".join(phrases) or "the whole workload"


def _required_dtype(condition: Condition) -> str | None:
    match condition:
        case cond.OneOf(terms=(Term(aspect="dtype"),), rows=((dtype,),)):
            return dtype
    return None


def _range(size: str, low: int | None, high: int | None) -> str:
    if low == high:
        return f"{size} == {low}"
    if low is None:
        return f"{size} <= {high}"
    if low > 2 and low % 8 == 1:  # the other side of a round threshold
        return f"{size} > {low - 1}" if high is None else f"{low - 1} < {size} <= {high}"
    return f"{size} >= {low}" if high is None else f"{low} <= {size} <= {high}"


def _tuple(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"({', '.join(items)})"
