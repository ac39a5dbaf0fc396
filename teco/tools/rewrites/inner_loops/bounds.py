"""Leaves out the first or the last trips of a loop, where a window, a causal mask or a length hides everything.

A trip may be dropped only if it does nothing when the comparison is false. That is shown by running the loop's body on
what is then known: zeros, ones, minus infinity, and the variables that still hold what the trip began with.
"""

import ast
import contextlib
import math
from collections.abc import Iterator, Set

from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.syntax import argument, assignments, called, calls, find_all, names, stored
from teco.tools.rewrites.analysis.loops import (
    Advance,
    CountedLoop,
    advance_of,
    carried,
    counted_loop,
    readers_after,
)
from teco.tools.rewrites.analysis.trips import Turn, counter_after, end_within, set_range, trips_before, turns
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, number, program_axis, require
from teco.tools.rewrites.inner_loops.finite_masks import NEW_NAMES, SEES_A_KEY, finite_masks
from teco.tools.rewrites.splitting.stages import skipping

_Known = float | str | None  # a number in every lane, the name of an unchanged variable, or nothing
_HIDDEN = -math.inf
_MOSTLY_VISIBLE = 0.7
_EXPONENTIALS = ("exp", "exp2")
_START, _END, _SKIPPED = "visible_start", "visible_end", "hidden_trips"


def bound_loops(draft: RewriteDraft) -> None:
    for kernel in draft.kernels:
        if "tl" not in names(kernel) or any(calls(each, "store", *ATOMICS) for each in draft.module.helpers(kernel)):
            continue
        for node in (statement for statement in kernel.body if isinstance(statement, ast.For)):
            with contextlib.suppress(DeclinedError):
                _bound(draft, kernel, counted_loop(node))


def _bound(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop) -> None:
    require({*names(kernel), *stored(kernel)}.isdisjoint((_START, _END, _SKIPPED, *NEW_NAMES)))
    finite = finite_masks(draft, kernel, loop)
    hiding = list(_hiding_turns(draft, kernel, loop, finite.fills))
    opening = next(((turn, advances) for turn, advances in hiding if not turn.holds_first), None)
    closing = [(turn.condition, turn.ends) for turn, _ in hiding if turn.holds_first]
    require(opening or closing)
    start, stop = draft.editor.text(loop.start) if loop.start else "0", draft.editor.text(loop.stop)
    draft.insert_before(loop.node, *finite.lines)
    if closing:
        whole = [f"{_END} = tl.where({SEES_A_KEY}, {_END}, {ast.unparse(loop.stop)})"] * bool(finite.fills)
        draft.insert_before(loop.node, *end_within(draft, loop, stop := _END, closing), *whole)
    if opening:
        turn, advances = opening
        trips = trips_before(draft, loop, _START)
        trips = f"tl.where({SEES_A_KEY}, {trips}, 0)" if finite.fills else trips
        draft.insert_before(
            loop.node,
            *end_within(draft, loop, _START, [(turn.condition, turn.begins)]),
            f"{_SKIPPED} = {trips}" + f" if {turn.condition} else 0" * bool(turn.options),
            *(skipping(draft, kernel, name, advance, _SKIPPED) for name, advance in advances.items()),
        )
        start = counter_after(draft, loop, _SKIPPED)
    set_range(draft, loop, start, stop)


def _hiding_turns(
    draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop, fills: Set[ast.expr]
) -> Iterator[tuple[Turn, dict[str, Advance]]]:
    """The comparisons whose trips do nothing while they are false, with the pointers that those trips move."""
    module, node = draft.module, loop.node
    state = carried(module, node)
    for turn in (each for each in turns(draft, kernel, loop) if each.varies):
        with contextlib.suppress(DeclinedError):
            require(not _is_followed(draft, kernel, turn, loop.stop if turn.holds_first else loop.start))
            trip = _MaskedTrip(turn, fills, {name: name for name in state}, set())
            trip.run(node.body)
            for peak in sorted(trip.taken_as_finite):
                first = _MaskedTrip(turn, fills, {name: name for name in state} | {peak: _HIDDEN}, set())
                first.run(node.body)
                require(
                    calls(node, *_EXPONENTIALS)
                    and (first.variables[peak] == _HIDDEN or _only_shifts(module, node, peak))
                )
            changed = [name for name in state if trip.variables[name] != name]
            require(not any(readers_after(module, node, name) for name in changed))
            advances = {name: advance for name in changed if (advance := advance_of(node, name))}
            if not turn.holds_first:
                require(all(name in advances and stored(node).count(name) == 1 for name in changed))
            yield turn, advances


def _is_followed(draft: RewriteDraft, kernel: ast.FunctionDef, turn: Turn, bound: ast.expr | None) -> bool:
    """Whether the author's bound leaves little hidden, or has the comparison's program ids and options already."""

    def behind(*nodes: ast.AST) -> set[int | str | None]:
        sources = draft.module.sources_of(kernel, nodes)
        tests = [each.test for each in find_all(kernel, ast.If) if any(part in sources for part in ast.walk(each))]
        return {program_axis(each) for source in sources for each in calls(source, "program_id")}.union(
            *(names(each) & options for each in (*sources, *tests))
        )

    options = {name for test, _ in turn.options for name in names(test)}
    if not (bound and draft.depends_on(kernel, bound, "program_id", "load")):
        return False
    is_tight = min((each.work.unmasked for each in draft.kernels[kernel]), default=0.0) > _MOSTLY_VISIBLE
    return is_tight or {*behind(turn.check), *options} <= behind(bound)


def _only_shifts(module: KernelModule, loop: ast.For, peak: str) -> bool:
    """Whether only the loops of a softmax read its maximum, for which any shift is as good as another."""
    return all(
        any(isinstance(each, ast.For) and calls(each, *_EXPONENTIALS) for each in module.ancestors(reader))
        for reader in readers_after(module, loop, peak)
    )


class _MaskedTrip:
    """Runs a loop's body with one comparison false. Raises DeclinedError if it may write memory.

    Where a rule such as `0 * x == 0` fails, the original's result is NaN. A running maximum is taken to be finite:
    a guard that puts 0 in place of -inf only shifts a softmax.
    """

    def __init__(
        self, turn: Turn, fills: Set[ast.expr], variables: dict[str, _Known], taken_as_finite: set[str]
    ) -> None:
        self.turn, self.fills, self.variables, self.taken_as_finite = turn, fills, variables, taken_as_finite

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.If(test=test, body=body, orelse=orelse):
                    if (outcome := self._outcome(test)) in (0, 1):
                        self.run(body if outcome else orelse)
                        continue
                    other = _MaskedTrip(self.turn, self.fills, dict(self.variables), self.taken_as_finite)
                    self.run(body)
                    other.run(orelse)
                    self.variables = {name: x for name, x in self.variables.items() if x == other.variables.get(name)}
                    self.variables |= dict.fromkeys(other.variables.keys() - self.variables.keys())
                case ast.AugAssign(target=ast.Name(id=name), op=op, value=value):
                    self.variables[name] = _arithmetic(op, self.variables.get(name), self.value(value))
                case ast.Assign() | ast.AnnAssign():
                    for target, known in [(target, self.value(value)) for target, value in assignments(statement)]:
                        self.variables |= dict.fromkeys(stored(target), known if isinstance(target, ast.Name) else None)
                case ast.Expr(value=ast.Call() as call) if called(call) == "store":
                    require(self.value(argument(call, 2, "mask")) == 0)
                case _:
                    raise DeclinedError
            require(not calls(statement, *ATOMICS))

    def _outcome(self, test: ast.expr) -> _Known:
        return {ast.dump(each): outcome for each, outcome in self.turn.options}.get(ast.dump(test), self.value(test))

    def value(self, node: ast.expr | None) -> _Known:
        match node:
            case _ if node in self.fills:
                return _HIDDEN
            case ast.IfExp(test, body, orelse) if (outcome := self._outcome(test)) in (0, 1):
                return self.value(body if outcome else orelse)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]) if self.value(left) == 0:
                return int(isinstance(op, ast.IsNot))
            case ast.Name(id=name):
                return self.variables.get(name)
            case ast.Compare(left, [ast.Eq() | ast.Gt() | ast.NotEq() as op], [limit]) if number(limit) == _HIDDEN:
                if isinstance(peak := self.value(left), str):
                    self.taken_as_finite.add(peak)
                if isinstance(peak, str) or peak == _HIDDEN:
                    return int((peak == _HIDDEN) == isinstance(op, ast.Eq))
            case ast.Compare():
                return 0 if node is self.turn.check else None
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(op, self.value(left), self.value(right))
            case ast.BoolOp(op=ast.And(), values=values):
                return 0 if 0 in map(self.value, values) else None
            case ast.Subscript(value=inner):
                return _as_number(self.value(inner))
            case ast.Call(func=ast.Attribute(value=owner, attr=word)):
                is_method = ast.unparse(owner) not in ("tl", "tl.math")  # as in `x.sum(0)`
                operands = [self.value(each) for each in [owner] * is_method + node.args] + [None] * 3
                return _as_number(self.value(owner)) if word == "to" else self._call(node, word, *operands[:3])
        return number(node)

    def _call(self, call: ast.Call, word: str, a: _Known, b: _Known, c: _Known) -> _Known:
        if word == "where" and (a == 0 or b == c):
            return c
        if word == "where" and a == 1:
            return b
        if word == "load" and self.value(argument(call, 1, "mask")) == 0:
            return self.value(argument(call, 2, "other"))
        if word == "maximum" and _HIDDEN in (a, b):
            return a if b == _HIDDEN else b
        if word in _EXPONENTIALS and a in (0, _HIDDEN):
            return 1 if a == 0 else 0
        if word == "dot" and 0 in (a, b):
            return self.value(total) if (total := argument(call, 2, "acc")) else 0
        if word == "zeros" or (word in ("sum", "abs") and a == 0):
            return 0
        return _as_number(a) if word in ("max", "trans") else None


def _as_number(known: _Known) -> _Known:
    """A variable is no longer the same after a cast or in another shape."""
    return None if isinstance(known, str) else known


def _arithmetic(op: ast.operator, a: _Known, b: _Known) -> _Known:
    match op:
        case ast.Add() if 0 in (a, b):
            return b if a == 0 else a
        case ast.Add() if _HIDDEN in (a, b):
            return _HIDDEN
        case ast.Sub() if b == 0 or (a == _HIDDEN and b != _HIDDEN):
            return a
        case ast.Sub() | ast.Div() if isinstance(a, str) and a == b:
            return 0 if isinstance(op, ast.Sub) else 1
        case ast.Mult() | ast.BitAnd() if 0 in (a, b):
            return None if _HIDDEN in (a, b) else 0
        case ast.Mult() if 1 in (a, b):
            return b if a == 1 else a
        case ast.Mult() if a == _HIDDEN and (b is None or (not isinstance(b, str) and b > 0)):
            return _HIDDEN
        case ast.Div() if b == 1 or (a == 0 and b != 0):
            return a
    return None
