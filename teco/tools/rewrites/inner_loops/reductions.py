"""Moves a reduction out of a loop. In each trip it costs shuffles and a barrier, which hold back the next loads."""

import ast
import contextlib

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.module import constexprs
from teco.tools.knobs.syntax import argument, constant, find_all, names, reads, stored
from teco.tools.rewrites.analysis.loops import accumulator, carried
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, require, unused_name


def reduce_late(draft: RewriteDraft) -> None:
    for kernel in draft.kernels:
        if draft.most_trips(kernel) <= 1 or "tl" not in names(kernel):
            continue
        added: list[str] = []
        for loop in find_all(kernel, ast.For):
            for name in carried(draft.module, loop):
                with contextlib.suppress(DeclinedError):
                    added.append(unused_name(f"{name.strip('_')}_lanes", kernel, added))
                    _keep_lanes(draft, kernel, loop, name, added[-1])


def _keep_lanes(draft: RewriteDraft, kernel: ast.FunctionDef, loop: ast.For, name: str, lanes: str) -> None:
    module, editor = draft.module, draft.editor
    total = accumulator(module, loop, name)
    require(total.start.dtype in ("float32", "int32") and editor.owns_its_lines(loop.body[0]))
    # Either `peak = tl.max(tl.maximum(values, peak))`, or the term is the reduction.
    is_outside = total.update.value not in (total.term, module.parents[total.term])
    reduction = total.update.value if is_outside else module.resolved(total.term)
    if not (isinstance(reduction, ast.Call) and ast.unparse(reduction.func) == f"tl.{total.kind}" and reduction.args):
        raise DeclinedError
    axis = argument(reduction, 1, "axis")
    require(len(reduction.args + reduction.keywords) == 1 + bool(axis) and (not axis or constant(axis) is not None))
    operand = total.term if is_outside else reduction.args[0]
    shape = footprint(kernel, module.kernels, {}).shape_of.get(operand, ())
    require(shape and all(names(size) <= set(constexprs(kernel)) for size in shape))
    require(total.kind == "sum" or len(total.start.shape) == (len(shape) - 1 if axis else 0))
    term = editor.text(operand)
    if not is_outside and reduction is not total.term:  # a variable holds it, and now holds the block
        variable = ast.unparse(total.term)
        require(reduction in ast.walk(loop) and module.definition(reads(total.term)[0]) is reduction)
        require(stored(kernel).count(variable) == [each.id for each in reads(kernel)].count(variable) == 1)
        editor.replace(reduction, f"({term})" if "\n" in term else term)
        term = variable
    sizes, dtype = ", ".join(map(ast.unparse, shape)), f"tl.{total.start.dtype}"
    if total.kind == "sum":
        draft.insert_before(loop, f"{lanes} = tl.zeros([{sizes}], {dtype})")
        editor.replace(total.update, f"{lanes} += ({term})" if "\n" in term else f"{lanes} += {term}")
    else:
        draft.insert_before(loop, f"{lanes} = tl.full([{sizes}], {ast.unparse(total.start.fill)}, {dtype})")
        editor.replace(total.update, f"{lanes} = tl.{total.kind}imum({lanes}, {term})")
    options = f", axis={ast.unparse(axis)}" if axis else ""
    editor.insert_after(loop, f"{name} {'+=' if total.kind == 'sum' else '='} tl.{total.kind}({lanes}{options})")
