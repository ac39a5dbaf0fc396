"""Which calls work on each element of a block alone, and so on a block of any shape."""

import ast
import re

from teco.tools.knobs.syntax import called
from teco.tools.rewrites.draft import RewriteDraft

FLOAT_FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "sqrt_rn", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid")
_ELEMENTWISE = {
    *("to", "cast", "where", "minimum", "maximum", "clamp", "abs", "floor", "ceil", "cdiv", "fdiv", "div_rn", "fma"),
    *("pow", "zeros_like", "rand", "randn", "randint", "umulhi", "float", "int", "constexpr", "static_assert"),
    *("debug_barrier", *FLOAT_FUNCTIONS),
}


def is_elementwise(draft: RewriteDraft, call: ast.Call) -> bool:
    own = draft.module.kernels.get(ast.unparse(call.func))
    helpers = [own, *draft.module.helpers(own)] if own else []
    inside = [node for helper in helpers for statement in helper.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.If | ast.IfExp | ast.For | ast.While | ast.Subscript) for node in inside):
        return False
    known = {*_ELEMENTWISE, *(helper.name for helper in helpers)}
    every = [call, *(node for node in inside if isinstance(node, ast.Call))]
    return all(
        called(each) in known or re.search(r"\b(libdevice|math)\.\w+$", ast.unparse(each.func)) for each in every
    )
