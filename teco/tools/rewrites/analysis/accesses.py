"""Which of a kernel's loads and stores may touch the same memory."""

import ast
from collections.abc import Callable, Iterator

from teco.tools.knobs.syntax import called, calls, find_all, names
from teco.tools.rewrites.draft import RewriteDraft, address

_KEEP_APART = ("arange", "to", "cast", "multiple_of", "max_contiguous", "make_block_ptr", "advance")


def shared_tensors(draft: RewriteDraft, kernel: ast.FunctionDef) -> Iterator[tuple[ast.Call, ast.Call]]:
    """Each store, with each other access to its tensor."""
    tensors = {each: tensors_of(draft, kernel, address(each)) for each in calls(kernel, "load", "store")}
    for store in calls(kernel, "store"):
        yield from ((store, other) for other in tensors if other is not store and tensors[other] & tensors[store])


def overwrites(kernel: ast.FunctionDef, store: ast.Call, other: ast.Call) -> bool:
    """Whether the store comes after the other access, and each lane has the same address in both."""
    changed = stored_between(kernel, other.lineno, store.lineno)
    is_same = ast.dump(address(store)) == ast.dump(address(other)) and changed.isdisjoint(names(address(store)))
    return is_same and other.lineno <= store.lineno


def may_repeat(draft: RewriteDraft, kernel: ast.FunctionDef, store: ast.Call, moves: Callable[[ast.AST], bool]) -> bool:
    """Whether it may come to one address twice, because an index that `moves` is loaded, wrapped or clamped."""

    def folds(node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp | ast.AugAssign):
            return not isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.LShift)
        return isinstance(node, ast.Compare | ast.Call) and called(node) not in _KEEP_APART

    sources = [node for each in draft.module.sources_of(kernel, [address(store)]) for node in ast.walk(each)]
    return any(map(moves, filter(folds, sources)))


def stored_between(kernel: ast.AST, first_line: int, line_after: int) -> set[str]:
    variables = (each for each in find_all(kernel, ast.Name) if isinstance(each.ctx, ast.Store))
    return {each.id for each in variables if first_line <= each.lineno < line_after}


def tensors_of(draft: RewriteDraft, kernel: ast.FunctionDef, node: ast.AST) -> set[str]:
    """Those behind an address, as the host spells them: it may pass one tensor for two parameters."""
    given = draft.sites(kernel)[0].arguments
    return {ast.unparse(given[name]) if name in given else name for name in draft.tensors_behind(kernel, node)}
