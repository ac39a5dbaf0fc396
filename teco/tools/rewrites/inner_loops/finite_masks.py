"""A softmax that hides scores with a finite number, such as -1e8.

That acts as minus infinity only in a row that sees some key. Any other row averages all the values that the loop
visits, so a program may leave out trips only if one of its trips hides nothing.
"""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.syntax import argument, called, calls
from teco.tools.rewrites.analysis.loops import CountedLoop
from teco.tools.rewrites.analysis.trips import Turn, end_within, turns
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, number, require

NEW_NAMES = _START, _END, SEES_A_KEY = "unmasked_start", "unmasked_end", "rows_see_a_key"
_AS_GOOD_AS_HIDDEN = -1e6


@dataclass(frozen=True)
class FiniteMasks:
    fills: frozenset[ast.expr] = frozenset()
    lines: tuple[str, ...] = ()  # before the loop, to set SEES_A_KEY


def finite_masks(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop) -> FiniteMasks:
    """There are none unless only comparisons with the counter can hide a score."""
    try:
        scores = list(_behind_scores(draft, kernel, loop))
        shapes = footprint(kernel, draft.module.kernels, {}).shape_of
        require(not any(called(each) == "load" and shapes.get(each) for each in scores))  # a bias may be a mask too
        known = {turn.check: turn for turn in turns(draft, kernel, loop, also_unused=True)}
        fills, masks = set(), []
        for call in (each for each in scores if isinstance(each, ast.Call) and called(each) == "where"):
            require(len(call.args) == 3 and _fill(draft, call.args[1]) is None)
            if (fill := _fill(draft, call.args[2])) is not None:
                masks += [known.get(check) for check in _conjuncts(draft, kernel, call.args[0], set())]
                fills |= {call.args[2]} if fill > -math.inf else set()
        require(fills and all(masks))
        return FiniteMasks(frozenset(fills), _seeing_a_key(draft, loop, list(filter(None, masks))))
    except DeclinedError:
        return FiniteMasks()


def _seeing_a_key(draft: RewriteDraft, loop: CountedLoop, masks: list[Turn]) -> tuple[str, ...]:
    opening = [*dict.fromkeys(each for each in masks if not each.holds_first)]
    require(len(opening) <= 1)
    lines = end_within(draft, loop, _END, [(each.condition, each.begins) for each in masks if each.holds_first])
    first = start = draft.operand(loop.start) if loop.start else "0"
    for turn in opening:
        lines += end_within(draft, loop, first := _START, [(turn.condition, turn.ends)])
        first = f"({_START} if {turn.condition} else {start})" if turn.options else first
    step = draft.operand(loop.step) if loop.step else "1"
    return (*lines, f"{SEES_A_KEY} = {_END} - {first} >= {step}  # or else the hidden trips count")


def _fill(draft: RewriteDraft, node: ast.expr) -> float | None:
    value = number(draft.module.resolved(node))
    return value if value is not None and value <= _AS_GOOD_AS_HIDDEN else None


def _behind_scores(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop) -> Iterator[ast.expr]:
    """What goes into the loop's exponentials, but for the operands of dots."""
    pending: list[ast.AST] = [*calls(loop.node, "exp", "exp2")]
    for node in pending:
        if isinstance(node, ast.Name):
            inputs = draft.module.values_and_updates(kernel, node.id)
        elif isinstance(node, ast.Call) and called(node) in ("dot", "load"):
            inputs = [total] if called(node) == "dot" and (total := argument(node, 2, "acc")) else []
        else:
            require(not (called(node) and any(calls(each, "where", "load") for each in draft.module.helpers(node))))
            inputs = list(ast.iter_child_nodes(node))
        pending += [each for each in inputs if each not in pending]
        if isinstance(node, ast.expr):
            yield node


def _conjuncts(draft: RewriteDraft, kernel: ast.FunctionDef, mask: ast.AST, seen: set[str]) -> Iterator[ast.Compare]:
    """The comparisons that make a mask true if they all hold. A part that is None is left out of the mask."""
    match mask:
        case ast.Compare():
            yield mask
            return
        case ast.Name(name) if name in seen:
            return
        case ast.Name(name) if draft.module.values_of(kernel, name):
            parts, seen = draft.module.values_and_updates(kernel, name), seen | {name}
        case ast.BinOp(a, ast.BitAnd(), b) | ast.IfExp(_, a, b):
            parts = [a, b]
        case ast.BoolOp(ast.And(), operands):
            parts = [*operands]
        case ast.AugAssign(_, ast.BitAnd(), inner) | ast.Subscript(inner):
            parts = [inner]
        case ast.Constant(None):
            return
        case _:
            raise DeclinedError
    for part in parts:
        yield from _conjuncts(draft, kernel, part, seen)
