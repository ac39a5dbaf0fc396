"""The blocks of the tensor descriptors that the host passes to a kernel."""

import ast

from teco.tools.knobs.autotune import Autotuner
from teco.tools.knobs.dicts import lookup
from teco.tools.knobs.footprint import Shape
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.syntax import argument, assignments, called, last_word

_BLOCK_POSITIONS = {"from_tensor": 1, "TensorDescriptor": 3}


def descriptor_blocks(module: KernelModule, site: LaunchSite, tuner: Autotuner | None) -> dict[str, Shape]:
    """By parameter, as expressions over the kernel's parameters. A config's `pre_hook` has the last word."""
    passed = {value.id: name for name, value in site.arguments.items() if isinstance(value, ast.Name)}
    blocks: dict[str, Shape] = {}
    for name, value in site.arguments.items():
        made = module.resolved(value)
        if isinstance(made, ast.Call) and called(made) in _BLOCK_POSITIONS:
            block = argument(made, _BLOCK_POSITIONS[called(made)], "block_shape")
            if block and isinstance(sizes := module.resolved(block), ast.List | ast.Tuple):
                blocks[name] = tuple(_over_parameters(module, size, passed) for size in sizes.elts)
    hook = module.functions.get(tuner.pre_hook or "") if tuner else None
    for node in ast.walk(hook) if hook else ():
        for target, value in assignments(node):
            if last_word(target) == "block_shape" and isinstance(target, ast.Attribute):
                owner, sizes = lookup(module.resolved(target.value)), module.resolved(value)
                if owner and isinstance(sizes, ast.List | ast.Tuple):
                    blocks[owner[1]] = tuple(_over_parameters(module, size, {}) for size in sizes.elts)
    return blocks


def _over_parameters(module: KernelModule, size: ast.expr, passed: dict[str, str]) -> ast.expr:
    """`passed` maps the host's variables to the parameters that they are given for."""
    if isinstance(size, ast.Name) and size.id in passed:
        return ast.Name(passed[size.id], ast.Load())
    size = module.resolved(size)
    if found := lookup(size):
        return ast.Name(found[1], ast.Load())
    if isinstance(size, ast.BinOp):
        left, right = (_over_parameters(module, side, passed) for side in (size.left, size.right))
        return ast.BinOp(left, size.op, right)
    return size
