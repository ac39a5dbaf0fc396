"""Which values of a kernel without loops are sure to be floats."""

import ast
import functools

from teco.tools.knobs.syntax import argument, assignments, called, calls, find_all, is_variable, parameters, stored
from teco.tools.rewrites.analysis.elementwise import FLOAT_FUNCTIONS
from teco.tools.rewrites.draft import RewriteDraft, address

_KEEP_FLOATS = ("abs", "minimum", "maximum", "clamp", "fma", "floor", "ceil", "pow", "sum", "max", "min", "zeros_like")


class FloatValues:
    """Follows values back to their loads and casts. With no launch to tell, a tensor is taken to hold floats."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
        self._draft, self._kernel = draft, kernel
        self.is_float = functools.cache(self._is_float)  # each line of a hash reads the one before twice

    def _is_float(self, node: ast.expr) -> bool:
        match node:
            case ast.Name():
                values = self._values(node)
                return bool(values) and all(map(self.is_float, values))
            case ast.Constant(float()) | ast.BinOp(op=ast.Div()):
                return True
            case ast.BinOp(left, _, right):
                return self.is_float(left) or self.is_float(right)
            case ast.IfExp(_, one, other):
                return self.is_float(one) and self.is_float(other)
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
        return called(node) in FLOAT_FUNCTIONS

    def _values(self, variable: ast.Name) -> list[ast.expr]:
        """Those that it may hold where it is read. An update such as `+=` leaves a float a float."""
        module, found = self._draft.module, []
        reader = module.statement(variable)
        around = [each for each in module.earlier(reader) if isinstance(each, list)]
        for statement in sorted(find_all(self._kernel, ast.stmt), key=lambda each: -each.lineno):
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
        if any(calls(each, "pointer_type") for each in self._draft.module.sources_of(self._kernel, [pointer])):
            return False  # the tensor's dtype no longer tells
        tensors, launches = self._draft.tensors_behind(self._kernel, pointer), self._draft.kernels[self._kernel]
        return all("float" in launch.pointers.get(name, "") for launch in launches for name in tensors)
