"""Which of a kernel's values have an element for each lane of one block, and where they are reduced over it."""

import ast
import re
from collections.abc import Callable

from teco.tools.knobs.footprint import Shape, footprint
from teco.tools.knobs.syntax import argument, called, calls, constant, find_all, is_variable, names, stored
from teco.tools.rewrites.analysis.elementwise import is_elementwise
from teco.tools.rewrites.draft import RewriteDraft, address, require

_REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")
_SIZES = ("shape", "numel", "type")
MAKERS = ("arange", "zeros", "full")  # of a block, from its size


class RowValues:
    """The values along the axis that `block` sizes. It declines unless their lanes meet only in reductions."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef, block: str) -> None:
        self._draft, self._kernel, self.block = draft, kernel, block
        self._shapes = footprint(kernel, draft.module.kernels, {}).shape_of
        self.reductions = [call for call in calls(kernel, *_REDUCTIONS) if self._reduces_row(call)]
        self.variables: set[str] = set()
        statements = simple_statements(kernel)
        while new := {name for each in statements if self.varies(each) for name in stored(each)} - self.variables:
            self.variables |= new
        require(not any(self.varies(each.iter) for each in find_all(kernel, ast.For)))
        require(not any(self.varies(each.test) or self.reductions_in(each.test) for each in find_all(kernel, ast.If)))
        require(all(sum(block in names(size) for size in shape) <= 1 for shape in self._shapes.values()))
        require(all(self.varies(node) for node in find_all(kernel, ast.expr) if self._spans_row(node)))
        require(not any(each.attr in _SIZES and self.varies(each) for each in find_all(kernel, ast.Attribute)))
        require(all(self._keeps_lanes_apart(call) for call in find_all(kernel, ast.Call) if self.varies(call)))

    def varies(self, node: ast.AST) -> bool:
        """Whether it has to be worked out for each lane."""
        if node in self.reductions:
            return False
        if isinstance(node, ast.Name):
            return node.id in self.variables
        if isinstance(node, ast.Call) and called(node) in MAKERS and self._spans_row(node):
            return True
        return any(map(self.varies, ast.iter_child_nodes(node)))

    def is_in_loop(self, node: ast.expr) -> bool:
        """Whether it is part of a statement that varies, or of what a reduction takes."""
        module = self._draft.module
        return self.varies(module.statement(node)) or any(outer in self.reductions for outer in module.ancestors(node))

    def reductions_in(self, node: ast.AST) -> list[ast.Call]:
        return [call for call in calls(node, *_REDUCTIONS) if call in self.reductions]

    def shape(self, node: ast.expr) -> Shape:
        return self._shapes.get(node, ())

    def _spans_row(self, node: ast.expr) -> bool:
        return any(self.block in names(size) for size in self.shape(node))

    def _reduces_row(self, call: ast.Call) -> bool:
        return isinstance(call.func, ast.Attribute) and self._spans_row(operand_of(call)) and not self._spans_row(call)

    def _keeps_lanes_apart(self, call: ast.Call) -> bool:
        if called(call) == "arange":
            return len(call.args) == 2 and constant(call.args[0]) == 0 and is_variable(call.args[1], self.block)
        if called(call) in MAKERS:
            sizes = getattr(argument(call, 0, "shape"), "elts", ())
            return any(is_variable(size, self.block) for size in sizes)
        if called(call) in ("store", "dot", *_REDUCTIONS):  # any that is left sums along another axis
            return self._spans_row(address(call) if called(call) == "store" else call)
        return called(call) in ("load", "trans") or is_elementwise(self._draft, call)


def operand_of(reduction: ast.Call) -> ast.expr:
    match reduction.func:
        case ast.Attribute(owner) if not is_variable(owner, "tl"):
            return owner
    return argument(reduction, 0, "input") or reduction


def simple_statements(kernel: ast.FunctionDef) -> list[ast.stmt]:
    return [
        each for each in find_all(kernel, ast.stmt) if not isinstance(each, ast.If | ast.For) and each is not kernel
    ]


def tile_of(
    draft: RewriteDraft, maker: ast.Call, spell: Callable[[ast.expr], str], block: str, tile: str, start: str
) -> str:
    """The text of one of the MAKERS, for the `tile` lanes of its `block` that begin at `start`."""
    sizes = spell(argument(maker, 0, "shape") or maker) if called(maker) == "full" else spell(maker)  # not the value
    text = spell(maker).replace(sizes, re.sub(rf"\b{block}\b", tile, sizes), 1)
    if called(maker) != "arange":
        return text
    return f"{start} + {text}" if isinstance(draft.module.parents[maker], ast.Assign) else f"({start} + {text})"
