"""Finds grids that are sized by the GPU's count of SMs. With short rows, one program on each leaves it mostly idle."""

import ast
import re
from collections.abc import Iterator, Sequence

from teco.records.profile import Launch
from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.knob import Knob, KnobUse
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.settings import Setting
from teco.tools.knobs.syntax import called, calls, constant, division, find_all, last_word, names

_NAME = "PROGRAMS_PER_SM"
_FACTORS = (1, 2, 4, 8, 16, 32)  # an SM holds no more programs than the last
_REDUCTIONS = ("sum", "mean", "amax", "amin", "norm", "logsumexp")
_SM_COUNT = re.compile(r"(multi_?processor_count|num_sms?|sm_count|compute_units)$", re.IGNORECASE)


def programs_per_sm(module: KernelModule, site: LaunchSite, launches: Sequence[Launch]) -> Knob | None:
    """A factor for the host's count of SMs, so that buffers of partial results follow the grid."""
    for axis, size in module.grid_axes(site):
        if counts := {ast.dump(each) for each in _counts_in(module, site.host, size, set())}:
            reads = [node for node in find_all(site.host, ast.expr) if ast.dump(node) in counts]
            factors = [_factor_of(module, read) for read in reads]
            given = {constant(factor) for factor in factors}
            if len(given) == 1 and _may_grow(module, site.host):
                unit = max((launch.grid[axis] for launch in launches), default=0) / (given.pop() or 1)
                settings = tuple(
                    Setting(factor, "replace") if factor else Setting(read, "scale", in_brackets=_binds(module, read))
                    for read, factor in zip(reads, factors, strict=True)
                )
                return Knob(_NAME, "tile", _FACTORS, (KnobUse(site, _NAME, sm_axis=axis, sm_programs=unit),), settings)
    return None


def _may_grow(module: KernelModule, host: ast.AST) -> bool:
    """Checks may be too small to reach the new grid, so no code may get the count that could assume a bound on it."""

    def is_counted(node: ast.AST | None) -> bool:
        return node is not None and _follows_the_count(module, host, node, set())

    def only_shares_a_loop(site: LaunchSite) -> bool:
        body = footprint(site.kernel, module.kernels, {})
        reads_parts = any(is_counted(site.arguments.get(each.pointer)) for each in body.accesses if not each.writes)
        return bool(body.loops) and is_counted(site.grid) and not reads_parts and not _may_wait(module, site.kernel)

    sites = (each for each in module.sites if each.host is host and is_counted(each.call))
    return not any(map(is_counted, _handed_on(module, host))) and all(map(only_shares_a_loop, sites))


def _handed_on(module: KernelModule, host: ast.AST) -> Iterator[ast.AST]:
    """The values that other functions get."""
    yield from (each for each in find_all(host, ast.Return) if module.scope(each) is host)
    for call in calls(host, "save_for_backward", *module.functions):
        yield from (*call.args, *call.keywords)
    yield from (each.value for each in find_all(host, ast.Assign) if isinstance(each.targets[0], ast.Attribute))


def _may_wait(module: KernelModule, kernel: ast.FunctionDef) -> bool:
    """For other programs, which must then be on the GPU too, or to be the last one and add up their parts."""
    nodes = [node for each in (kernel, *module.helpers(kernel)) for node in ast.walk(each)]
    atomics = [node for node in nodes if called(node).startswith("atomic_")]
    is_result_used = any(not isinstance(module.parents[each], ast.Expr) for each in atomics)
    return is_result_used or any(isinstance(node, ast.While) for node in nodes)


def _follows_the_count(module: KernelModule, host: ast.AST, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether it is the count, or a number or a buffer that is made from it and that torch has not yet reduced."""
    if node in seen or called(node) in _REDUCTIONS:
        return False
    seen.add(node)
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name):
        line = module.statement(node).lineno
        parts = [each for each in module.values_and_updates(host, node.id) if module.statement(each).lineno < line]
        parts = [each for each in parts if node.id in names(each) and calls(each, *_REDUCTIONS)] or parts
    return _reads_the_count(node) or any(_follows_the_count(module, host, part, seen) for part in parts)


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
