"""Runs a loop twice: without its masks while they hide nothing, and with them for the last trips.

A `tl.static_range` makes the two copies, so the body stands in the file only once.
"""

import ast
import contextlib

from teco.tools.knobs.syntax import calls, constant, find_all, names, stored
from teco.tools.rewrites.analysis.loops import CountedLoop, counted_loop
from teco.tools.rewrites.analysis.trips import counter_after, end_within, set_range, trips_before, turns
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, require

_END, _MASKED = "unmasked_end", "MASKED"
_FEWEST_TRIPS = 4


def peel_masked_trips(draft: RewriteDraft) -> None:
    for kernel in draft.kernels:
        if draft.most_trips(kernel) >= _FEWEST_TRIPS and draft.can_extend(kernel, _END, _MASKED):
            for node in find_all(kernel, ast.For):
                with contextlib.suppress(DeclinedError):
                    _peel(draft, kernel, counted_loop(node))


def _peel(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop) -> None:
    editor, node = draft.editor, loop.node
    require(len(find_all(node, ast.For)) == 1 and not find_all(node, ast.While) and editor.owns_its_lines(node.body[0]))
    # The bounds are worked out again after the first trips.
    require(not calls(loop.steps, "load") and names(loop.steps).isdisjoint(stored(node)))
    masks = [each for each in turns(draft, kernel, loop) if each.holds_first]
    require(masks)
    lines = end_within(draft, loop, _END, ((each.condition, each.begins) for each in masks))
    if loop.step and constant(loop.step) != 1:
        lines.append(f"{_END} = {counter_after(draft, loop, trips_before(draft, loop, _END))}")
    draft.insert_before(node, *lines)
    draft.nest(node, f"for {_MASKED} in tl.static_range(2):  # first the trips in which the masks hide nothing")
    start, stop = (draft.operand(each) if each else "0" for each in (loop.start, loop.stop))
    set_range(draft, loop, f"{_END} if {_MASKED} else {start}", f"{stop} if {_MASKED} else {_END}")
    for mask in masks:
        editor.change(mask.check, lambda text: f"({text}) | (not {_MASKED})")
