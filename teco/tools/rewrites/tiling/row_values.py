"""Which of a kernel's values have an element for each lane of one block, and where they are reduced over it."""

import ast

from teco.tools.knobs.footprint import Shape, footprint
from teco.tools.knobs.syntax import (
    argument,
    assignments,
    called,
    calls,
    constant,
    find_all,
    is_variable,
    names,
    parameters,
    stored,
)
from teco.tools.rewrites.analysis.elementwise import is_elementwise
from teco.tools.rewrites.draft import RewriteDraft, address, require

_REDUCTIONS = ("sum", "max", "min")
_SIZES = ("shape", "numel", "type")
_GIVE_FLOATS = (
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "sqrt_rn",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
    "rand",
)
_KEEP_FLOATS = ("abs", "minimum", "maximum", "clamp", "fma", "floor", "ceil", "pow", *_REDUCTIONS)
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
        require(self.variables.isdisjoint(parameters(kernel)))
        require(not any(self.varies(each.test) or self.reductions_in(each.test) for each in find_all(kernel, ast.If)))
        require(all(sum(block in names(size) for size in shape) <= 1 for shape in self._shapes.values()))
        require(all(self.varies(node) for node in find_all(kernel, ast.expr) if self._spans_row(node)))
        require(not any(each.attr in _SIZES and self.varies(each) for each in find_all(kernel, ast.Attribute)))
        require(all(self._keeps_lanes_apart(call) for call in find_all(kernel, ast.Call) if self.varies(call)))
        require(not any(argument(call, None, "return_indices") or call.args[2:] for call in self.reductions))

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

    def is_float(self, node: ast.AST) -> bool:
        """Whether it is sure to be. With no launch to tell, a tensor is taken to hold floats."""
        match node:
            case ast.Name():
                values = self._values(node)
                return bool(values) and all(map(self.is_float, values))
            case ast.Constant(float()) | ast.BinOp(op=ast.Div()):
                return True
            case ast.BinOp(left, _, right):
                return self.is_float(left) or self.is_float(right)
            case ast.UnaryOp(_, inner) | ast.Subscript(inner):
                return self.is_float(inner)
            case ast.Call() if called(node) == "load":
                return self._holds_floats(address(node))
            case ast.Call(ast.Attribute(owner, "to" | "cast")):
                return self._is_float_type(argument(node, int(is_variable(owner, "tl")), "dtype"))
            case ast.Call() if called(node) in ("zeros", "full"):
                return self._is_float_type(argument(node, 1 + (called(node) == "full"), "dtype"))
            case ast.Call(args=[_, *arms]) if called(node) == "where":
                return any(map(self.is_float, arms))
            case ast.Call(ast.Attribute(owner), operands) if called(node) in _KEEP_FLOATS:
                return any(map(self.is_float, [owner, *operands]))
        return called(node) in _GIVE_FLOATS

    def _values(self, variable: ast.Name) -> list[ast.expr]:
        """Those that it may hold where it is read. An update such as `+=` leaves a float a float."""
        module, found = self._draft.module, []
        reader = module.statement(variable)
        around = [each for each in module.earlier(reader) if isinstance(each, list)]
        for statement in sorted(simple_statements(self._kernel), key=lambda each: -each.lineno):
            values = [value for target, value in assignments(statement) if variable.id in stored(target)]
            if values and statement.lineno < reader.lineno:
                found += values
                if any(statement in block for block in around):
                    return found
        return [] if variable.id in parameters(self._kernel) else found

    def _is_float_type(self, dtype: ast.expr | None) -> bool:
        match dtype and self._draft.module.resolved(dtype):
            case ast.Attribute(ast.Attribute(pointer), "element_ty"):
                return self._holds_floats(pointer)
            case ast.Attribute(value, "dtype"):
                return self.is_float(value)
            case ast.Attribute(_, name):
                return "float" in name
        return False

    def _holds_floats(self, pointer: ast.expr) -> bool:
        tensors, launches = self._draft.tensors_behind(self._kernel, pointer), self._draft.kernels[self._kernel]
        return all("float" in launch.pointers.get(name, "") for launch in launches for name in tensors)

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
        if called(call) in ("store", *_REDUCTIONS):  # a reduction that is left runs along another axis
            return self._spans_row(address(call) if called(call) == "store" else call)
        return called(call) == "load" or is_elementwise(self._draft, call)


def operand_of(reduction: ast.Call) -> ast.expr:
    match reduction.func:
        case ast.Attribute(owner) if not is_variable(owner, "tl"):
            return owner
    return argument(reduction, 0, "input") or reduction


def simple_statements(kernel: ast.FunctionDef) -> list[ast.stmt]:
    return [each for each in find_all(kernel, ast.stmt) if each is not kernel and not isinstance(each, ast.If)]
