"""Finds grids that are sized by the GPU's count of SMs. With short rows, one program on each leaves it mostly idle."""

import ast
import re
from collections.abc import Iterator, Sequence

from teco.records.profile import Launch
from teco.tools.knobs.knob import Knob, KnobUse
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.settings import Setting
from teco.tools.knobs.syntax import called, constant, division, find_all, last_word

_NAME = "PROGRAMS_PER_SM"
_FACTORS = (1, 2, 4, 8, 16, 32)  # an SM holds no more programs than the last
_SM_COUNT = re.compile(r"(multi_?processor_count|num_sms?|sm_count|compute_units)$", re.IGNORECASE)


def programs_per_sm(module: KernelModule, site: LaunchSite, launches: Sequence[Launch]) -> Knob | None:
    """A factor for the host's count of SMs, so that buffers of partial results follow the grid."""
    for axis, size in module.grid_axes(site):
        if counts := {ast.dump(each) for each in _counts_in(module, site.host, size, set())}:
            reads = [node for node in find_all(site.host, ast.expr) if ast.dump(node) in counts]
            factors = [_factor_of(module, read) for read in reads]
            given = {constant(factor) for factor in factors}
            if len(given) == 1:
                unit = max((launch.grid[axis] for launch in launches), default=0) / (given.pop() or 1)
                settings = tuple(
                    Setting(factor, "replace") if factor else Setting(read, "scale", in_brackets=_binds(module, read))
                    for read, factor in zip(reads, factors, strict=True)
                )
                return Knob(_NAME, "tile", _FACTORS, (KnobUse(site, _NAME, sm_axis=axis, sm_programs=unit),), settings)
    return None


def _counts_in(module: KernelModule, host: ast.AST, size: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
    """The reads of the count with which `size` grows."""
    parts: Sequence[ast.AST] = ()
    if _reads_the_count(size):
        yield size
    elif isinstance(size, ast.Name) and size.id not in seen:
        seen.add(size.id)
        parts = module.values_of(host, size.id)
    elif divided := division(size):
        parts = divided[:1]
    elif isinstance(size, ast.Call) and called(size) in ("min", "max", "int", "ceil"):
        parts = size.args
    elif isinstance(size, ast.BinOp) and isinstance(size.op, ast.Mult | ast.Add | ast.Sub):
        parts = [size.left] if isinstance(size.op, ast.Sub) else [size.left, size.right]
    elif isinstance(size, ast.IfExp):
        parts = [size.body, size.orelse]
    for part in parts:
        yield from _counts_in(module, host, part, seen)


def _reads_the_count(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(slice=ast.Constant(str(word))) | ast.Attribute(attr=word):
            return bool(_SM_COUNT.search(word))
        case ast.Call(function):
            return bool(_SM_COUNT.search(last_word(function)))
    return False


def _factor_of(module: KernelModule, read: ast.expr) -> ast.expr | None:
    """The number that the source already multiplies it by."""
    product = module.parents[read]
    is_product = isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult)
    numbers = [each for each in ast.iter_child_nodes(product) if isinstance(each, ast.Constant) and constant(each)]
    return numbers[0] if is_product and numbers else None


def _binds(module: KernelModule, read: ast.expr) -> bool:
    return isinstance(module.parents[read], ast.BinOp | ast.UnaryOp | ast.Attribute)
