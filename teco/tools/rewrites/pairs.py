"""Loads and stores interleaved pairs in one access, as in rotary embeddings and complex numbers.

An access to every second element is not coalesced. So the even access is spelt for twice the lanes, and the values
are split or interleaved in registers.
"""

import ast
import contextlib
from typing import TypeGuard

from teco.tools.knobs.syntax import argument, called, calls, find_all, names, stored
from teco.tools.rewrites.analysis.accesses import stored_between, tensors_of
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, address, require, unused_name
from teco.tools.rewrites.pair_lanes import PairLanes

_HELPER = "_even_and_odd"
_HELPER_BODY = ("return tl.split(tl.reshape(x, x.shape[:-1] + [x.shape[-1] // 2, 2]))",)


def join_pairs(draft: RewriteDraft) -> None:
    kernels = [each for each in draft.kernels if draft.can_extend(each, _HELPER) and each in draft.module.tree.body]
    for kernel in sorted(kernels, key=lambda each: each.lineno):
        lanes, accesses = PairLanes(draft, kernel), calls(kernel, "load", "store")
        joined, halves = set[ast.Call](), list[str]()
        for even in filter(lanes.takes_every_second, accesses):
            for odd in accesses:
                with contextlib.suppress(DeclinedError):
                    require(odd is not even and called(odd) == called(even) and joined.isdisjoint({even, odd}))
                    if called(even) == "load":
                        _join_loads(lanes, even, odd, halves)
                        draft.add_helper(kernel, _HELPER, _HELPER_BODY)
                    else:
                        _join_stores(lanes, even, odd)
                    joined |= {even, odd}


def _join_loads(lanes: PairLanes, even: ast.Call, odd: ast.Call, halves: list[str]) -> None:
    """The later one moves up. `halves` holds the variables that have been added to the kernel."""
    draft, kernel, editor = lanes.draft, lanes.kernel, lanes.draft.editor
    first, last = _statements(draft, kernel, even, odd)
    require(all(isinstance(each, ast.Assign | ast.AugAssign | ast.Expr) for each in (first, last)))
    require(not any(isinstance(outer, ast.IfExp) for each in (even, odd) for outer in draft.module.ancestors(each)))
    own = [draft.module.statement(each) for each in (even, odd)]
    require(own[0] is first or names(even).isdisjoint(stored_between(kernel, first.lineno, last.lineno)))
    loading = f"{_HELPER}(tl.load({', '.join(lanes.arguments(even, odd))}))"
    targets = [
        ast.unparse(each.targets[0])
        for each in own
        if isinstance(each, ast.Assign) and each.value in (even, odd) and len(each.targets) == 1
    ]
    between = {each.id for each in find_all(kernel, ast.Name) if first.lineno <= each.lineno < last.lineno}
    if len(targets) == 2 and between.isdisjoint(stored(last)):
        editor.replace(first, f"{', '.join(targets)} = {loading}")
        _remove(draft, last, first)
        return
    for access, word in ((even, "even"), (odd, "odd")):
        halves.append(unused_name(word, kernel, halves))
        editor.replace(access, halves[-1])
    editor.insert_above(first.lineno, f"{editor.indent(first)}{', '.join(halves[-2:])} = {loading}\n")


def _join_stores(lanes: PairLanes, even: ast.Call, odd: ast.Call) -> None:
    """The earlier one moves down."""
    draft, kernel = lanes.draft, lanes.kernel
    first, last = _statements(draft, kernel, even, odd)
    require(all(isinstance(draft.module.parents[each], ast.Expr) for each in (even, odd)))
    require(not calls(first, "load") and not calls(last, "load"))  # it may be one of a pair itself
    require(names(first).isdisjoint(stored_between(kernel, first.lineno, last.lineno)))
    values = [argument(each, 1, "value") or each for each in (even, odd)]
    require(all(lanes.has_lanes(each, of=even) for each in values))
    casts = [ast.dump(each.args[0]) for each in map(draft.module.resolved, values) if _is_cast(each)]
    require(len(casts) != 1 and len(set(casts)) <= 1)  # tl.interleave takes one dtype
    pointers, *options = lanes.arguments(even, odd)
    both = f"tl.interleave({', '.join(map(draft.editor.text, values))})"
    draft.editor.replace(last, f"tl.store({', '.join([pointers, both, *options])})")
    _remove(draft, first, last)


def _is_cast(node: ast.expr) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and called(node) == "to" and bool(node.args)


def _statements(
    draft: RewriteDraft, kernel: ast.FunctionDef, even: ast.Call, odd: ast.Call
) -> tuple[ast.stmt, ast.stmt]:
    """In their order. Nothing between them may depend on when the tensor is read or written."""
    first, last = sorted(map(draft.module.statement, (even, odd)), key=lambda each: each.lineno)
    block = draft.module.block(first)
    require(last in block and draft.editor.owns_its_lines(first) and draft.editor.owns_its_lines(last))
    span = ast.Module(block[block.index(first) : block.index(last) + 1], [])
    require(not (find_all(span, ast.Return) or calls(span, "debug_barrier", *ATOMICS)))
    require(not any(calls(each, "load", "store", *ATOMICS) for each in draft.module.helpers(span)))
    tensors = tensors_of(draft, kernel, address(even))
    for other in calls(span, "store", *["load"] * (called(even) == "store")):
        require(other in (even, odd) or tensors.isdisjoint(tensors_of(draft, kernel, address(other))))
    return first, last


def _remove(draft: RewriteDraft, statement: ast.stmt, heir: ast.stmt) -> None:
    """Its comments go above the statement that does its work."""
    editor = draft.editor
    above = editor.comments_above(statement.lineno)
    trailing = editor.lines[(statement.end_lineno or 0) - 1].encode()[statement.end_col_offset :].decode().strip()
    editor.remove_lines(ast.Pass(lineno=statement.lineno - len(above), end_lineno=statement.end_lineno))
    editor.insert_above(heir.lineno, "".join(f"{editor.indent(heir)}{each}\n" for each in (*above, trailing) if each))
