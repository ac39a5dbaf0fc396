"""A candidate's domain: the calls that it claims to handle. It is checked only there, and its guard enforces that."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType

from teco.records.calls import Call, Scalar

DOMAIN_NAME = "DOMAIN"  # the module-level literal in which a candidate declares it
TESTS_KEY = "if"  # no parameter can have this name
_VALUE = re.compile(r"'\w*'|(?<![\w.])[^\W\d]\w*(\[(\d+|'\w+')\]|\.[^\W\d]\w*)*(\(\d+\))?")


@dataclass(frozen=True)
class SizeRule:
    size: str  # a key of Call.sizes()
    multiple_of: int = 1
    min: int = 1
    max: int | None = None

    def admits(self, value: int) -> bool:
        return value % self.multiple_of == 0 and self.min <= value and (self.max is None or value <= self.max)


@dataclass(frozen=True)
class DomainTest:
    """Arithmetic and comparisons on a call's sizes, strides and options. `read_domain` admits no other code."""

    code: str
    reads: tuple[str, ...]  # keys of Call.readable()

    def passes(self, values: Mapping[str, Scalar]) -> bool:
        try:
            return bool(eval(self._compiled, {"__builtins__": {"min": min, "max": max}, "values": values}))
        except (KeyError, TypeError):  # the call has other kinds of arguments
            return False

    @functools.cached_property
    def _compiled(self) -> CodeType:
        def looked_up(found: re.Match[str]) -> str:
            word = found[0]
            return f"values[{word!r}]" if word in self.reads else repr(word) if word.startswith("torch.") else word

        return compile(_VALUE.sub(looked_up, self.code), DOMAIN_NAME, "eval")


@dataclass(frozen=True)
class Domain:
    """Limits on a call's sizes, options, contiguity and alignment. The default admits every call."""

    sizes: tuple[SizeRule, ...] = ()
    contiguous: tuple[str, ...] = ()  # paths of tensor arguments
    aligned: tuple[str, ...] = ()
    tests: tuple[DomainTest, ...] = ()
    gradients: bool = True  # no candidate declares this: the evaluator narrows it for a second look

    def admits(self, call: Call) -> bool:
        sizes, tensors = call.sizes(), call.tensors()
        return (
            all(rule.size in sizes and rule.admits(sizes[rule.size]) for rule in self.sizes)
            and all(path in tensors and tensors[path].contiguous for path in self.contiguous)
            and all(path in tensors and tensors[path].aligned for path in self.aligned)
            and all(test.passes(call.readable()) for test in self.tests)
            and (self.gradients or not any(tensor.requires_grad for tensor in tensors.values()))
        )
