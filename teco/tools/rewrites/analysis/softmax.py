"""Recognises an online softmax: a running maximum, and sums of exponentials that are rescaled whenever it grows.

One trip is followed with a role for each value that depends on the carried state. Any other use of such a value
declines, so every sum is known to end as `sum(exp(x - peak) * anything)`, in whatever order the trips run.
"""

import ast
import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from teco.tools.knobs.syntax import argument, assignments, called, is_variable, names, stored
from teco.tools.rewrites.draft import DeclinedError, number, require

Role = Literal[
    "free",  # of the carried state
    "old peak",
    "new peak",  # maximum(old peak, free)
    "shift",  # the new peak, or 0 while that is -inf
    "lowered",  # free - new peak
    "growth",  # old peak - new peak
    "weighted",  # exp(lowered), or anything linear in it
    "rescale",  # exp(growth)
    "sum",  # as the last trip left it
    "rescaled sum",
    "new sum",  # rescaled sum + weighted
]


@dataclass(frozen=True)
class OnlineSoftmax:
    peak: str
    exp: str  # as the kernel spells it, since the base may be e or 2
    sums: dict[str, str]  # each with the subscript, if any, that lines the peak up with it
    # Where the new peak is set, and the places that subtract it although it may still be -inf.
    raising: ast.stmt
    unguarded: tuple[ast.Name, ...]


@dataclass(frozen=True)
class _Traced:
    role: Role = "free"
    of: str = ""  # the sum
    index: str = ""


def online_softmax(loop: ast.For, states: Sequence[str]) -> OnlineSoftmax:
    """Raises DeclinedError unless the states are one peak and its sums."""
    for peak in states:
        with contextlib.suppress(DeclinedError):
            return _TripReader(peak, states).read(_update(loop.body, set(states)))
    raise DeclinedError


def _update(body: list[ast.stmt], states: set[str]) -> list[ast.stmt]:
    """A trip may skip the whole update, as block-sparse attention does."""
    match [each for each in body if states & {*names(each), *stored(each)}]:
        case [ast.If(test, inner, []) as branch] if states.isdisjoint(names(test)):
            require(all(names(each).isdisjoint(stored(branch)) for each in body[body.index(branch) + 1 :]))
            return _update(inner, states)
    return body


class _TripReader:
    """Follows one trip, on the assumption that one state is the peak."""

    def __init__(self, peak: str, states: Collection[str]) -> None:
        self.peak, self.sums = peak, [name for name in states if name != peak]
        self.variables = {name: _Traced("sum", name) for name in self.sums} | {peak: _Traced("old peak")}
        self.exps: dict[str, str] = {}
        self.maxima: list[ast.Call] = []
        self.unguarded: list[ast.Name] = []

    def read(self, body: list[ast.stmt]) -> OnlineSoftmax:
        raising = None
        for statement in body:
            self._run(statement)
            if self.maxima and not raising:
                raising = statement
                require(isinstance(statement, ast.Assign) and statement.value is self.maxima[0])
        ends = [self.variables[name] for name in self.sums]
        require(self.variables[self.peak] == _Traced("new peak") and len(self.maxima) == len(self.exps) == 1)
        if not (raising and ends and [(end.role, end.of) for end in ends] == [("new sum", each) for each in self.sums]):
            raise DeclinedError
        sums = {end.of: end.index for end in ends}
        return OnlineSoftmax(self.peak, self.exps.popitem()[1], sums, raising, tuple(self.unguarded))

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.AugAssign(ast.Name(name) as own, op, value):
                self.variables[name] = self._trace(ast.BinOp(own, op, value))
            case ast.Assign() | ast.AnnAssign():
                for target, traced in [(target, self._trace(value)) for target, value in assignments(statement)]:
                    require(isinstance(target, ast.Name) or traced.role == "free")
                    self.variables |= dict.fromkeys(stored(target), traced)
            case _:
                require(self._are_free({*names(statement), *stored(statement)}))

    def _are_free(self, variables: set[str]) -> bool:
        return all(self.variables.get(name, _Traced()).role == "free" for name in variables)

    def _trace(self, node: ast.expr) -> _Traced:
        match node:
            case ast.Name(name):
                return self.variables.get(name, _Traced())
            case _ if self._are_free(names(node)):
                return _Traced()
            case ast.Subscript(inner, ast.Tuple(parts)) if {*map(ast.unparse, parts)} <= {":", "None"}:
                traced = self._trace(inner)
                require(not (traced.index or traced.of))
                return (
                    traced if traced.role == "weighted" else replace(traced, index=", ".join(map(ast.unparse, parts)))
                )
            case ast.BinOp(left, op, right):
                return self._arithmetic(left, op, right)
            case ast.Call():
                return self._call(node)
        raise DeclinedError

    def _arithmetic(self, left: ast.expr, op: ast.operator, right: ast.expr) -> _Traced:
        a, b = self._trace(left), self._trace(right)
        if isinstance(op, ast.Add | ast.Mult) and b.of:
            a, b = b, a
        match a.role, op, b.role:
            case (("free" | "old peak"), ast.Sub(), ("new peak" | "shift")):
                if b.role == "new peak":
                    subtracted = right.value if isinstance(right, ast.Subscript) else right
                    if not isinstance(subtracted, ast.Name) or self._trace(subtracted).index:
                        raise DeclinedError
                    self.unguarded.append(subtracted)
                require(a.role == "free" or a.index == b.index)
                return _Traced("lowered") if a.role == "free" else _Traced("growth", index=a.index)
            case ("weighted", ast.Mult() | ast.Div(), "free") | ("free", ast.Mult(), "weighted"):
                return _Traced("weighted")
            case ("sum", ast.Mult(), "rescale"):
                return _Traced("rescaled sum", a.of, b.index)
            case (("rescaled sum" | "new sum"), ast.Add(), "weighted"):
                return replace(a, role="new sum")
        raise DeclinedError

    def _call(self, call: ast.Call) -> _Traced:
        word, owner = called(call), call.func.value if isinstance(call.func, ast.Attribute) else None
        if word == "to" and owner:
            require(self._trace(owner).role == "weighted" and not argument(call, None, "bitcast"))
            return _Traced("weighted")
        if word == "where" and len(call.args) == 3 and self._is_guard(*call.args):
            return _Traced("shift")
        operands = [*call.args, *filter(None, [argument(call, None, "acc")])]
        rest = [call.func, *(item.value for item in call.keywords if item.arg != "acc")]
        require(all(self._are_free(names(each)) for each in rest))
        traced = list(map(self._trace, operands))
        match word, [each.role for each in traced]:
            case "maximum", ["old peak", "free"] | ["free", "old peak"] if not any(each.index for each in traced):
                self.maxima.append(call)
                return _Traced("new peak")
            case "exp" | "exp2", ["lowered" | "growth" as role]:
                self.exps[word] = ast.unparse(call.func)
                return _Traced("weighted") if role == "lowered" else replace(traced[0], role="rescale")
            case ("sum", ["weighted"] | ["weighted", "free"]) | ("dot", ["weighted", "free"] | ["free", "weighted"]):
                return _Traced("weighted")
            case "where", ["free", "weighted", "free"] if number(call.args[2]) == 0:
                return _Traced("weighted")
            case "dot", ["weighted", "free", "rescaled sum"] | ["free", "weighted", "rescaled sum"]:
                return replace(traced[2], role="new sum")
        raise DeclinedError

    def _is_guard(self, test: ast.expr, yes: ast.expr, no: ast.expr) -> bool:
        """Whether `tl.where` with these gives the new peak, but 0 in place of -inf."""
        match test:
            case ast.Compare(ast.Name(name) as peak, [ast.Eq() | ast.Gt() | ast.NotEq() as op], [limit]):
                kept, other = (no, yes) if isinstance(op, ast.Eq) else (yes, no)
                is_new = self._trace(peak) == _Traced("new peak") and is_variable(kept, name)
                return is_new and number(limit) == -math.inf and number(other) == 0
        return False
