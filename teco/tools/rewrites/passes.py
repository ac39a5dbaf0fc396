"""Rewrites of kernels that loop over the same row more than once."""

import ast
import contextlib
import itertools
import math

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.module import KernelModule, LaunchSite, constexprs, decorator
from teco.tools.knobs.syntax import argument, called, calls, constant, find_all, last_word, names, reads, stored
from teco.tools.rewrites.analysis.loops import CountedLoop, accumulator, carried, counted_loop, readers_after
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, address, number, require

_LARGEST_BLOCK = 16384  # 32 elements for each thread of 16 warps
_FITS = "ROW_FITS_BLOCK"


def keep_row(draft: RewriteDraft) -> None:
    """Makes the block as long as the row, and tells the compiler when each loop therefore has one trip.

    It then removes the loops, and loads the row once. Longer rows still loop.
    """
    for kernel, launches in draft.kernels.items():
        with contextlib.suppress(DeclinedError):
            loops, length, block = _passes(kernel)
            require(draft.can_extend(kernel, _FITS) and draft.flags_can_read(kernel, length, block))
            shapes = footprint(kernel, draft.module.kernels, {}).shapes
            masked = any(length in names(check) for check in find_all(kernel, ast.Compare))
            resizable = masked and all([last_word(size) for size in shape] in ([], [""], [block]) for shape in shapes)
            sites = [site for site in draft.sites(kernel) if resizable and _has_own_block(draft.module, site, block)]
            sizes = [(each.non_pointers.get(length), each.constants.get(block)) for each in launches]
            fits = [n <= (_LARGEST_BLOCK if sites else b) for n, b in sizes if type(n) is int and type(b) is int]
            require(any(fits) or not launches)
            for loop in loops:
                draft.editor.replace(loop.stop, f"{block} if {_FITS} else {length}")
            _match_loads(draft, kernel)
            draft.add_flags(kernel, {_FITS: f'0 < args["{length}"] <= args["{block}"]'})
            for site in sites:
                _fit_block(draft, site, length, block)


def _passes(kernel: ast.FunctionDef) -> tuple[list[CountedLoop], str, str]:
    """Two or more loops over `range(0, length, BLOCK)`, where both are parameters."""
    loops = [counted_loop(node) for node in find_all(kernel, ast.For)]
    ranges = {(constant(loop.start), ast.unparse(loop.stop), loop.step and ast.unparse(loop.step)) for loop in loops}
    require(len(loops) > 1 and len(ranges) == 1 and not calls(kernel, "dot"))
    start, length, block = ranges.pop()
    require(start == 0 and block in constexprs(kernel) and length not in stored(kernel))
    return loops, length, str(block)


def _match_loads(draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
    """The compiler merges only equal loads. One without `other` may have any, so it gets that of its twin."""
    others: dict[tuple[str, str], str] = {}
    for load in calls(kernel, "load"):
        if mask := argument(load, 1, "mask"):
            place, other = (ast.dump(address(load)), ast.dump(mask)), argument(load, 2, "other")
            if other and number(other) is not None:
                others.setdefault(place, draft.editor.text(other))
            elif not other and place in others:
                draft.editor.add_keywords(load, {"other": others[place]})


def _has_own_block(module: KernelModule, site: LaunchSite, block: str) -> bool:
    """A fixed number that nothing else in the host relies on."""
    given = site.arguments.get(block)
    if not given or not constant(module.resolved(given)) or block in names(site.grid) or not site.spelt_out:
        return False
    users = [name for name in reads(site.host) if name.id in (block, last_word(given))]
    in_grid = any(block in names(node) for node in module.sources_of(site.host, [site.grid]))
    return all(name is given for name in users) and not in_grid


def _fit_block(draft: RewriteDraft, site: LaunchSite, length: str, block: str) -> None:
    editor, statement, given = draft.editor, draft.module.statement(site.call), site.arguments[block]
    size = f"min(triton.next_power_of_2(max({ast.unparse(site.arguments[length])}, 1)), {_LARGEST_BLOCK})"
    if isinstance(given, ast.Name):
        old = draft.module.statement(draft.module.resolved(given))
        if stored(old) == [given.id] and old in draft.module.block(statement) and editor.owns_its_lines(old):
            editor.remove_lines(old)
    draft.insert_before(statement, f"{block} = {size}")
    editor.replace(given, block)
    if "num_warps" not in site.arguments and not decorator(site.kernel, "autotune"):
        editor.add_keywords(site.call, {"num_warps": f"min(max({block} // 512, 1), 16)"})


def sum_online(draft: RewriteDraft) -> None:
    """Merges a softmax's loop for the maximum with its loop for the sum, which is rescaled as the maximum grows."""
    for kernel, launches in draft.kernels.items():
        loops = [statement for statement in kernel.body if isinstance(statement, ast.For)]
        for first, second in itertools.pairwise(loops):
            trips = [phase.trips for launch in launches for phase in launch.work.phases if phase.line]
            with contextlib.suppress(DeclinedError):
                require(max(trips, default=math.inf) > 1 and draft.can_extend(kernel, "old_peak", "shift"))
                _merge(draft, kernel, first, second)
                break


def _merge(draft: RewriteDraft, kernel: ast.FunctionDef, first: ast.For, second: ast.For) -> None:
    module, editor = draft.module, draft.editor
    require(len({ast.dump(loop.target) + ast.dump(loop.iter) for loop in (first, second)}) == 1)
    require(second.iter.end_lineno == second.lineno < second.body[0].lineno and editor.owns_its_lines(first.body[0]))
    require(not any(calls(loop, "store", *ATOMICS, *module.kernels) for loop in (first, second)))
    states = [carried(module, loop) for loop in (first, second)]
    require([len(state) for state in states] == [1, 1])
    peaks, sums = accumulator(module, first, states[0][0]), accumulator(module, second, states[1][0])
    require((peaks.kind, sums.kind, peaks.start.dtype, sums.start.dtype) == ("max", "sum", "float32", "float32"))
    require(peaks.update in first.body and sums.update in second.body and number(sums.start.fill) == 0)
    between = kernel.body[kernel.body.index(first) + 1 : kernel.body.index(second)]
    zeroing = [each for each in between if stored(each) == [sums.name]]
    reducing = [each for each in between if each not in zeroing]
    peak = peaks.name
    if peaks.start.shape:
        forms = (f"tl.max({peak}{axis})" for axis in ("", ", 0", ", axis=0"))
        require(len(peaks.start.shape) == len(reducing) == 1 and ast.unparse(reducing[0]).partition(" = ")[2] in forms)
        peak = stored(reducing[0])[0]
        require(peak != peaks.name and len(readers_after(module, first, peaks.name)) == 1)
    require(len(reducing) == len(peaks.start.shape) and all(map(editor.owns_its_lines, between)))
    value, shift = _exponent(module, sums.term)
    require([name for name in reads(second) if name.id == peak] == [shift])
    conditions = [argument(call, 0, "condition") or call for call in calls(second, "where")]
    require(not any(peak in draft.variables_behind(kernel, each) for each in conditions))
    shared = _common_start(first, second)
    block = module.resolved(peaks.term)
    if isinstance(block, ast.Call) and ast.unparse(block.func) == "tl.max" and block.args and not peaks.start.shape:
        block = block.args[0]
    require(_loaded_from(module, value, shared) == _loaded_from(module, block, shared))

    editor.remove_lines(second.iter)
    for statement in between + second.body[: len(shared)]:
        editor.remove_lines(statement)
    draft.insert_before(first, *map(editor.text, zeroing), *[f'{peak} = -float("inf")'] * bool(reducing))
    draft.insert_before(peaks.update, f"old_peak = {peak}")
    for line in (
        *map(editor.text, reducing),
        f'shift = tl.where({peak} == -float("inf"), 0.0, {peak})  # all that came so far may be masked',
        f"{sums.name} *= tl.exp(old_peak - shift)",
    ):
        editor.insert_after(first.body[-1], line)
    editor.replace(shift, "shift")


def _exponent(module: KernelModule, term: ast.expr) -> tuple[ast.expr, ast.expr]:
    """`a` and `b` of a term that is `exp(a - b)`, perhaps masked with zeros and summed."""
    term = module.resolved(term)
    match term:
        case ast.Call(args=[inner, *_]) if called(term) == "sum":
            return _exponent(module, inner)
        case ast.Call(args=[_, inner, masked]) if called(term) == "where" and number(masked) == 0:
            return _exponent(module, inner)
        case ast.Call(args=[inner]) if called(term) == "exp":
            match module.resolved(inner):
                case ast.BinOp(left, ast.Sub(), right):
                    return left, right
    raise DeclinedError


def _common_start(first: ast.For, second: ast.For) -> list[str]:
    """The variables of the statements that both bodies begin with, and that neither sets again."""
    shared = []
    for ours, theirs in zip(first.body, second.body, strict=False):
        once = all(stored(loop).count(name) == 1 for name in stored(ours) for loop in (first, second))
        if ast.dump(ours) != ast.dump(theirs) or not once or len(stored(ours)) != 1:
            break
        shared += stored(ours)
    return shared


def _loaded_from(module: KernelModule, value: ast.expr, shared: list[str]) -> tuple[str, str]:
    """The address and the mask of the load that gives the value, in terms that mean the same in both loops."""
    match value := module.resolved(value):
        case ast.Call(func=ast.Attribute(value=narrow, attr="to"), args=[ast.Attribute(attr="float32")]):
            return _loaded_from(module, narrow, shared)
    if not isinstance(value, ast.Call) or called(value) != "load":
        raise DeclinedError
    loop = next((node for node in module.ancestors(value) if isinstance(node, ast.For)), None)
    where, mask = address(value), argument(value, 1, "mask") or ast.Constant(None)
    require(loop and (names(where) | names(mask)) & set(stored(loop)) <= {*shared, last_word(loop.target)})
    return ast.dump(where), ast.dump(mask)
