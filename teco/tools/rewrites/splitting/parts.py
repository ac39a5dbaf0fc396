"""What each program of a split adds to an accumulator, and the code that hands it to the next launch."""

import ast
import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from teco.tools.knobs.syntax import argument, called, constant
from teco.tools.rewrites.analysis.loops import StartValue, readers_after, start_value
from teco.tools.rewrites.analysis.softmax import OnlineSoftmax
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, bracketed, number, require
from teco.tools.rewrites.tiling.accumulators import argmax_results


@dataclass(frozen=True)
class Part:
    """What one program adds to an accumulator."""

    name: str
    kind: str  # "sum", "max" or "min"
    dtype: str
    shape: tuple[ast.expr, ...]
    # The author's, after the loop. It is also applied to each part, and the parts take the place of its axis.
    reduction: str = ""
    reduced_axis: int = 0
    keeps_start: bool = False  # a softmax's sum that starts above 0, which counts only where there is no trip

    @property
    def buffer(self) -> str:
        return f"{self.name.strip('_')}_parts"


def part_of(draft: RewriteDraft, name: str, kind: str, start: StartValue, later: Sequence[ast.Name] = ()) -> Part:
    """`later` holds its readers after the loop."""
    require(kind != "sum" or number(start.fill) == 0)
    shape, reduction = list(start.shape), draft.module.parents[later[0]] if len(later) == 1 else None
    if isinstance(reduction, ast.Call) and ast.unparse(reduction.func) == f"tl.{kind}":
        del shape[axis := _reduced_axis(reduction, later[0], len(shape))]
        return Part(name, kind, start.dtype, tuple(shape), ast.unparse(reduction), axis)
    require(len(shape) <= (2 if kind == "sum" else 1))
    return Part(name, kind, start.dtype, tuple(shape))


def _reduced_axis(reduction: ast.Call, block: ast.AST, rank: int) -> int:
    given = argument(reduction, 1, "axis")
    require(reduction.args[:1] == [block] and len(reduction.args + reduction.keywords) == 1 + bool(given))
    axis = constant(given) if given else 0 if rank == 1 else None
    if axis is None or not -rank <= axis < rank <= 2:
        raise DeclinedError
    return axis % rank


def softmax_parts(draft: RewriteDraft, loop: ast.For, since: ast.For, softmax: OnlineSoftmax) -> list[Part]:
    """The peak, and then its sums, which start with the loop `since`."""
    peak = start_value(draft.module, since, softmax.peak)
    parts = [Part(softmax.peak, "max", peak.dtype, peak.shape)]
    for name in softmax.sums:
        start = start_value(draft.module, since, name)
        if keeps_start := number(start.fill) != 0:  # the first trip rescales it to 0
            require(number(peak.fill) == -math.inf and softmax.unguarded and len(start.shape) == len(peak.shape))
        parts.append(
            replace(part_of(draft, name, "sum", replace(start, fill=ast.Constant(0))), keeps_start=keeps_start)
        )
    require(all(part.dtype == "float32" for part in parts))
    with contextlib.suppress(DeclinedError):
        require(not any(part.keeps_start or len(part.shape) != len(peak.shape) for part in parts))
        return _merged_lanes(draft, loop, softmax, peak)
    require(len(peak.shape) <= 1)
    return parts


def _merged_lanes(draft: RewriteDraft, loop: ast.For, softmax: OnlineSoftmax, start: StartValue) -> list[Part]:
    """Where each lane has a peak of its own, and the code after the loop only merges the lanes, or now the parts."""
    module, peak = draft.module, softmax.peak
    readers = readers_after(module, loop, peak)
    require(maxima := [each for each in readers if called(module.parents[each]) == "max"])
    merged, highest = part_of(draft, peak, "max", start, maxima[:1]), module.parents[maxima[0]]
    require(merged.reduction and not any(softmax.sums.values()))
    totals = [_merging_sum(draft, loop, softmax, name, highest) for name in softmax.sums]
    require(all(_reduced_axis(each, each.args[0], len(start.shape)) == merged.reduced_axis for each in totals))
    require({*readers} <= {node for each in (highest, *totals) for node in ast.walk(each)})
    weight = f"{softmax.exp}({peak} - tl.max({peak}, {merged.reduced_axis}, keep_dims=True))"
    terms = {name: f'tl.where({peak} == -float("inf"), 0.0, {name} * {weight})' for name in softmax.sums}
    sums = {name: f"tl.sum({term}, {merged.reduced_axis})" for name, term in terms.items()}
    return [merged, *(replace(merged, name=name, kind="sum", reduction=text) for name, text in sums.items())]


def _merging_sum(draft: RewriteDraft, loop: ast.For, softmax: OnlineSoftmax, name: str, highest: ast.AST) -> ast.Call:
    """The sum's only reader after the loop: `tl.sum(name * exp(peak - highest))`."""
    module = draft.module
    require(len(own := readers_after(module, loop, name)) == 1)
    product = module.parents[own[0]]
    match module.parents[product], product:
        case ast.Call(args=[first, *_]) as total, ast.BinOp(left, ast.Mult(), right) if first is product:
            match right if left is own[0] else left:
                case ast.Call(exp, [ast.BinOp(ast.Name(softmax.peak), ast.Sub(), shift)], []):
                    shift = module.resolved(shift.value if isinstance(shift, ast.Subscript) else shift)
                    require(ast.dump(shift) == ast.dump(highest))
                    require((ast.unparse(total.func), ast.unparse(exp)) == ("tl.sum", softmax.exp))
                    return total
    raise DeclinedError


def argmax_parts(loop: ast.For, states: Sequence[str]) -> dict[str, Part]:
    """Of the loops that a row in one block was turned into. The parts take the place of the lanes."""
    parts = {}
    for pair in itertools.permutations(states, 2):
        if results := argmax_results(loop, *pair):
            for name, dtype, result in zip(pair, ("float32", "int32"), results, strict=True):
                parts[name] = Part(name, "max", dtype, (), result)
    return parts


def peaks_name(softmax: OnlineSoftmax) -> str:
    return f"{softmax.peak.strip('_')}_of_parts"


def shift_name(softmax: OnlineSoftmax) -> str:
    return f"{softmax.peak.strip('_')}_shift"


def shift_line(softmax: OnlineSoftmax, peak: str) -> str:
    return f'{shift_name(softmax)} = tl.where({peak} == -float("inf"), 0.0, {peak})  # a split may be all masked'


def storing(part: Part) -> str:
    return f"tl.store({_address(part, 'first_part + split')}, {part.reduction or part.name})"


def combining(parts: Sequence[Part], softmax: OnlineSoftmax | None, step: str) -> list[str]:
    """The statements that give each accumulator its whole value. A softmax's peak is the first part."""
    lines = []
    for part in parts:
        weight = _weight(parts[0], part, softmax) if softmax and part.name in softmax.sums else ""
        if len(part.shape) == 2:  # all parts at once would not fit the registers
            lines.append("for part in range(SPLITS):")
            lines.append(f"{step}{part.name} += tl.load({_address(part, 'first_part + part')}){weight}")
        elif part.reduction:
            lines.append(f"{part.name} = {_all_of(part)}")
        elif softmax and part is parts[0]:
            peaks = peaks_name(softmax)
            lines += [f"{peaks} = {_all_of(part)}", f"{part.name} = tl.max({peaks}, axis=0)"]
            lines.append(shift_line(softmax, part.name))
        else:
            whole = f"tl.{part.kind}({_all_of(part)}{weight}, axis=0)"
            if part.keeps_start:
                whole = f'tl.where({parts[0].name} == -float("inf"), {part.name}, {whole})'
            lines.append(f"{part.name} = {whole}")
    return lines


def _weight(peak: Part, total: Part, softmax: OnlineSoftmax) -> str:
    """Each part was summed under its own peak."""
    index = softmax.sums[total.name]
    if len(total.shape) == 2:
        peaks = f"tl.load({_address(peak, 'first_part + part')})"
    else:
        peaks, index = peaks_name(softmax), ":, None" * (len(total.shape) > len(peak.shape))
    return f" * {softmax.exp}({peaks} - {shift_name(softmax)})" + f"[{index}]" * bool(index)


def _all_of(part: Part) -> str:
    down, across = ("[:, None]", "[None, :]")[:: -1 if part.reduced_axis else 1] if part.shape else ("", "")
    return f"tl.load({_address(part, f'first_part + tl.arange(0, SPLITS){down}', across)})"


def _address(part: Part, which: str, index: str = "") -> str:
    address = which
    for size, spread in zip(part.shape, ("[:, None]", "[None, :]") if part.shape[1:] else (index,), strict=False):
        text = ast.unparse(size)
        address = f"({address}) * {bracketed(size, text)} + tl.arange(0, {text}){spread}"
    return f"{part.buffer} + {address}"
