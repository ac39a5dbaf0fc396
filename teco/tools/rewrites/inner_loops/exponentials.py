"""Computes a softmax in base 2. The GPU has only `exp2`, so each `tl.exp` first multiplies by log2(e).

That factor moves into the scalar that scales the scores. Values from there to the exponentials are then *scaled*:
log2(e) times the author's. One that is used in any other way is converted back first.
"""

import ast
import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.syntax import called, calls, find_all, names, stored
from teco.tools.rewrites.analysis.loops import carried, readers_after, start_value
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, bracketed, number, require

_FACTOR = "LOG2_E"
_UNCHANGED = (0, math.inf, -math.inf)  # by the factor
_LARGEST = 1e38  # the factor would overflow float32
_HELPER = "_to_base_2"
_HELPER_BODY = (
    "x = tl.cast(x, tl.float32)",
    f"return tl.where(x > -{_LARGEST}, x * {math.log2(math.e)}, x)  # a mask of finfo.min must stay finite",
)


def use_base_two(draft: RewriteDraft) -> None:
    for kernel in sorted((each for each in draft.kernels if draft.can_extend(each, _FACTOR)), key=lambda k: k.lineno):
        loops = [
            loop for loop in kernel.body if isinstance(loop, ast.For) and calls(loop, "exp") and calls(loop, "dot")
        ]
        trips = [trip for loop in loops if (trip := _scaled_trip(draft, kernel, loop))]
        if not trips or kernel not in draft.module.tree.body:
            continue
        draft.prepend(kernel, f"{_FACTOR}: tl.constexpr = {math.log2(math.e)}  # tl.exp2 needs no multiplication")
        if any(trip.calls_helper for trip in trips):
            draft.add_helper(kernel, _HELPER, _HELPER_BODY)
        for edit in [edit for trip in trips for edit in trip.edits][::-1]:  # the editor makes the earlier edit last
            edit()


def _scaled_trip(draft: RewriteDraft, kernel: ast.FunctionDef, loop: ast.For) -> "_ScaledTrip | None":
    """With the first scalar factor of a block that leads to all of the loop's exponentials."""
    shapes = footprint(kernel, draft.module.kernels, {}).shape_of
    products = [(each.left, each.right) for each in find_all(loop, ast.BinOp) if isinstance(each.op, ast.Mult)]
    products += [(each.target, each.value) for each in find_all(loop, ast.AugAssign) if isinstance(each.op, ast.Mult)]
    for block, scalar in (pair for a, b in products for pair in ((a, b), (b, a))):
        with contextlib.suppress(DeclinedError):
            require(shapes.get(block) and not shapes.get(scalar) and draft.module.statement(scalar) in _trip(loop))
            return _with_scaled_state(draft, loop, scalar)
    return None


def _trip(loop: ast.For) -> list[ast.stmt]:
    """A loop that holds nothing but another, as for unmasked trips, only repeats it."""
    return _trip(loop.body[0]) if len(loop.body) == 1 and isinstance(loop.body[0], ast.For) else loop.body


def _with_scaled_state(draft: RewriteDraft, loop: ast.For, scalar: ast.expr) -> "_ScaledTrip":
    state = set(carried(draft.module, loop))
    (first := _ScaledTrip(draft, scalar, set())).run(_trip(loop))
    peaks = first.scaled & state
    (trip := _ScaledTrip(draft, scalar, set(peaks))).run(_trip(loop))
    require(trip.scaled & state == peaks and len(trip.exponentials) == len(calls(loop, "exp")))
    require(draft.editor.owns_its_lines(loop.body[0]))
    for peak in sorted(peaks):
        if not _starts_unchanged(draft, loop, peak):
            trip.calls_helper = trip.may_mask_finitely = True
            trip.edits.append(partial(draft.insert_before, loop, f"{peak} = {_HELPER}({peak})"))
        if readers_after(draft.module, loop, peak):
            # In a row that is all masked it may be the mask's value, which would not come back as it was.
            require(not trip.may_mask_finitely)
            trip.edits.append(partial(draft.editor.insert_after, loop, f"{peak} *= 1 / {_FACTOR}"))
    return trip


def _starts_unchanged(draft: RewriteDraft, loop: ast.For, peak: str) -> bool:
    try:
        return number(start_value(draft.module, loop, peak).fill) in _UNCHANGED
    except DeclinedError:
        return False


class _ScaledTrip:
    """Follows one trip from the scalar that takes the factor, and notes the edits."""

    def __init__(self, draft: RewriteDraft, scalar: ast.expr, scaled: set[str]) -> None:
        self._draft, self._scalar, self.scaled = draft, scalar, scaled
        self.edits: list[Callable[[], None]] = []
        self.exponentials: list[ast.Call] = []
        self.calls_helper = self.may_mask_finitely = False

    def run(self, statements: Sequence[ast.stmt], in_branch: bool = False) -> None:
        for statement in statements:
            match statement:
                case ast.If(test, body, orelse):
                    self._plain(test)
                    self.run(body + orelse, in_branch=True)
                case ast.Assign([ast.Name(name)], value):
                    is_scaled = self._is_scaled(value)
                    if in_branch and name in self.scaled and not is_scaled:  # it must be the same on both paths
                        self._scale(value)
                    else:
                        self._set(name, is_scaled, in_branch)
                case ast.AugAssign(ast.Name(name) as target, op, value):
                    self._set(name, self._arithmetic(target, op, value), in_branch)
                case _:
                    require(
                        self.scaled.isdisjoint(stored(statement)) and not isinstance(statement, ast.For | ast.While)
                    )
                    self._plain_parts(statement)

    def _set(self, name: str, is_scaled: bool, in_branch: bool) -> None:
        require(not in_branch or is_scaled == (name in self.scaled))
        self.scaled = self.scaled | {name} if is_scaled else self.scaled - {name}

    def _is_scaled(self, node: ast.expr) -> bool:
        match node:
            case _ if node is self._scalar:
                require(self.scaled.isdisjoint(names(node)))
                self._multiply(node, _FACTOR)
                return True
            case ast.Name(name):
                return name in self.scaled
            case ast.Subscript(inner) | ast.UnaryOp(ast.USub(), inner):
                return self._is_scaled(inner)
            case ast.BinOp(left, op, right):
                return self._arithmetic(left, op, right)
            case ast.Compare(left, [_], [right]) if number(right) in _UNCHANGED:
                self._is_scaled(left)
            case ast.Call(ast.Attribute(owner, "exp") as function, [power], []):
                if self._is_scaled(power):
                    self.exponentials.append(node)
                    self.edits.append(partial(self._draft.editor.replace, function, f"{ast.unparse(owner)}.exp2"))
            case ast.Call(args=[condition, *arms], keywords=[]) if called(node) == "where":
                self._plain(condition)
                return self._alike(arms)
            case ast.Call(args=[_, _] as arms, keywords=[]) if called(node) in ("maximum", "minimum"):
                return self._alike(arms)
            case ast.Call(args=[block, *_]) if (
                ast.unparse(node.func) == "tl.max" and len(node.args + node.keywords) < 3
            ):
                return self._is_scaled(block)
            case _:
                self._plain_parts(node)
        return False

    def _arithmetic(self, left: ast.expr, op: ast.operator, right: ast.expr) -> bool:
        if isinstance(op, ast.Add | ast.Sub):
            return self._alike([left, right])
        if isinstance(op, ast.Mult):
            sides = [self._is_scaled(left), self._is_scaled(right)]
            require(not all(sides))
            return any(sides)
        self._plain(left)
        self._plain(right)
        return False

    def _alike(self, nodes: Sequence[ast.expr]) -> bool:
        """If one of them is scaled, all must be."""
        found = list(map(self._is_scaled, nodes))
        for node, is_scaled in zip(nodes, found, strict=True):
            if any(found) and not is_scaled:
                self._scale(node)
        return any(found)

    def _scale(self, node: ast.expr) -> None:
        value = self._draft.module.resolved(node)
        if called(value) == "zeros" or number(value) in _UNCHANGED:
            return
        require(not isinstance(getattr(node, "ctx", None), ast.Store))
        self.may_mask_finitely = True
        if abs(number(value) or math.inf) < _LARGEST:
            self._multiply(node, _FACTOR)
        else:
            self.calls_helper = True
            self.edits.append(partial(self._draft.editor.change, node, lambda text: f"{_HELPER}({text})"))

    def _plain(self, node: ast.expr) -> None:
        if self._is_scaled(node):
            self._multiply(node, f"(1 / {_FACTOR})")

    def _plain_parts(self, node: ast.AST) -> None:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self._plain(part)
            else:
                self._plain_parts(part)

    def _multiply(self, node: ast.expr, factor: str) -> None:
        require(not isinstance(getattr(node, "ctx", None), ast.Store))
        is_operand = isinstance(
            self._draft.module.parents[node], ast.BinOp | ast.Attribute | ast.Subscript | ast.UnaryOp
        )
        form = f"({{}} * {factor})" if is_operand else f"{{}} * {factor}"
        self.edits.append(partial(self._draft.editor.change, node, lambda text: form.format(bracketed(node, text))))
