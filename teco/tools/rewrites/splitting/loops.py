"""Shares the trips of a kernel's loops among several programs.

Each loop that accumulates ends a stage, unless the next one goes on with the same accumulators.
"""

import ast
import contextlib
import math
from collections import Counter
from dataclasses import dataclass, replace

from teco.tools.knobs.module import LaunchSite, constexprs, decorator
from teco.tools.knobs.syntax import called, calls, constant, find_all, names, stored
from teco.tools.rewrites.analysis.accesses import shared_tensors, stored_between
from teco.tools.rewrites.analysis.algebra import Algebra
from teco.tools.rewrites.analysis.loops import (
    Advance,
    CountedLoop,
    accumulator,
    advance_of,
    carried,
    counted_loop,
    readers_after,
)
from teco.tools.rewrites.analysis.softmax import OnlineSoftmax, online_softmax
from teco.tools.rewrites.analysis.trips import counter_after, set_range
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, require
from teco.tools.rewrites.splitting.branches import compile_one_arm, lift_loops, returns_early
from teco.tools.rewrites.splitting.parts import (
    Part,
    argmax_parts,
    combining,
    part_of,
    peaks_name,
    shift_line,
    shift_name,
    softmax_parts,
    storing,
)
from teco.tools.rewrites.splitting.stages import (
    GRID_AXES,
    PART_DTYPES,
    PartBuffer,
    free_axis,
    launch_in_stages,
    moved_by,
    require_own_elements,
    share_first_axis,
    skipping,
    sole_grid,
    split_where_starved,
)
from teco.tools.rewrites.tiling.rows import loop_over_row


@dataclass(frozen=True)
class _SharedLoop:
    loop: CountedLoop
    since: ast.For  # the loop with which its accumulators start
    parts: tuple[Part, ...]
    advances: dict[str, Advance]
    softmax: OnlineSoftmax | None = None


def split_loops(draft: RewriteDraft) -> None:
    split_where_starved(draft, _split_under_branches)


def _split_under_branches(draft: RewriteDraft, kernel: ast.FunctionDef, splits: int) -> None:
    _split(draft, lifted := lift_loops(draft, kernel), splits)
    if lifted is not kernel:
        compile_one_arm(draft, lifted)


def split_rows(draft: RewriteDraft) -> None:
    """For a kernel that has no loop, because it holds a whole row in one block."""
    split_where_starved(draft, lambda draft, kernel, splits: _split(draft, loop_over_row(draft, kernel), splits))


def _split(draft: RewriteDraft, kernel: ast.FunctionDef, splits: int) -> None:
    outermost = [statement for statement in kernel.body if isinstance(statement, ast.For)]
    nested = [inner for loop in outermost for inner in find_all(loop, ast.For)]
    require(outermost and len(nested) == len(find_all(kernel, ast.For)))
    loops: list[_SharedLoop] = []
    for node in outermost:
        before = loops[-1] if loops and _goes_on(draft, loops[-1], node) else None
        loops.append(shared := _shared_loop(draft, kernel, counted_loop(node), before.since if before else node))
        if before:
            require(_accumulations(before) == _accumulations(shared))
            loops[-2] = replace(before, parts=())
    _require_no_race(draft, kernel, loops)
    parts = [part for loop in loops for part in loop.parts]
    require(not (parts and decorator(kernel, "autotune")))
    added = [part.buffer for part in parts] + ["part"] * any(part.shape[1:] for part in parts)
    added += [name(each.softmax) for each in loops if each.softmax and each.parts for name in (peaks_name, shift_name)]
    grid = sole_grid(draft, kernel, ["SPLITS", "STAGE", "split", "first_part", *added])
    axis = free_axis(kernel, grid)
    if axis == GRID_AXES:  # the first axis is then numbered anew, which an expression that is copied would miss
        copied = [node for each in loops for node in (each.loop.steps, *(a.amount for a in each.advances.values()))]
        require(not calls(kernel, "num_programs") and not any(calls(node, "program_id") for node in copied))
    buffers = [PartBuffer(part.buffer, _host_dtype(draft, grid.site, part.dtype), part.shape) for part in parts]
    stages = sum(bool(shared.parts) for shared in loops) + 1
    launch_in_stages(draft, grid, axis % GRID_AXES, splits, buffers, stages)
    _edit_kernel(draft, kernel, axis, loops)


def _host_dtype(draft: RewriteDraft, site: LaunchSite, dtype: str) -> str:
    """A quantised matmul is often told whether to accumulate in int32 or float32."""
    if dtype in PART_DTYPES:
        return f"torch.{dtype}"
    require(dtype in constexprs(site.kernel) and dtype in site.arguments)
    given = site.arguments[dtype]
    choices = draft.module.resolved(given)
    arms = [choices.body, choices.orelse] if isinstance(choices, ast.IfExp) else [choices]
    require({ast.unparse(arm) for arm in arms} <= {"tl.int32", "tl.float32"})
    return f"torch.int32 if {draft.operand(given)} == tl.int32 else torch.float32"


def _shared_loop(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop, since: ast.For) -> _SharedLoop:
    module, node = draft.module, loop.node
    require(draft.editor.owns_its_lines(node.body[0]))
    later = {name: readers_after(module, node, name) for name in carried(module, node)}
    advances = {name: advance for name in later if not later[name] and (advance := advance_of(node, name))}
    require(all(stored(node).count(name) == 1 for name in advances))
    require_own_elements(draft, kernel, node, [loop.counter, *advances])
    states = [name for name in later if name not in advances]
    plain = argmax_parts(node, states)
    for name in states:
        with contextlib.suppress(DeclinedError):
            total = accumulator(module, node, name, since)
            plain[name] = part_of(draft, name, total.kind, total.start, later[name])
    if len(plain) == len(states):
        return _SharedLoop(loop, since, tuple(plain.values()), advances)
    softmax = online_softmax(node, [name for name in states if name not in plain])
    require(draft.editor.owns_its_lines(softmax.raising))
    return _SharedLoop(loop, since, (*softmax_parts(draft, node, since, softmax), *plain.values()), advances, softmax)


def _goes_on(draft: RewriteDraft, before: _SharedLoop, loop: ast.For) -> bool:
    """Whether it takes over the accumulators untouched, as a loop over the remainder does."""
    states, block = {part.name for part in before.parts}, draft.module.block(loop)
    between = [loop.iter, *block[block.index(before.loop.node) + 1 : block.index(loop)]]
    is_untouched = all(states.isdisjoint([*names(each), *stored(each)]) for each in between)
    return is_untouched and not states.isdisjoint(stored(loop))


def _accumulations(shared: _SharedLoop) -> set[tuple[str, str, str]]:
    base, sums = (shared.softmax.exp, shared.softmax.sums) if shared.softmax else ("", {})
    return {(part.name, part.kind, base * (part.name in sums)) for part in shared.parts}


def _require_no_race(draft: RewriteDraft, kernel: ast.FunctionDef, loops: list[_SharedLoop]) -> None:
    """Programs of one launch may not meet in a tensor that is written, unless a trip updates its own elements."""
    accesses = calls(kernel, "load", "store")
    place = {
        each: (sum(bool(before.parts) for before in loops[:index]), index)
        for index, shared in enumerate(loops)
        for each in calls(shared.loop.node, "load", "store")
    }
    # One program makes all the stores outside the loops, in their order, and may run the kernel's end alone.
    end = (loops[-1].loop.node.end_lineno or 0) if loops[-1].parts else math.inf
    alone = {each for each in accesses if each not in place and (called(each) == "store" or each.lineno > end)}
    for store in calls(kernel, "store"):
        statement = draft.module.parents[store]
        require(store in place or (isinstance(statement, ast.Expr) and draft.editor.owns_its_lines(statement)))
    # All splits of a program take the same way, so an arm that returns early does not meet the loops.
    early = [each for each in kernel.body[: kernel.body.index(loops[0].loop.node)] if returns_early(each)]
    leaving = {access for branch in early for each in branch.body for access in calls(each, "load", "store")}
    for store, other in shared_tensors(draft, kernel):
        if not ({store, other} <= alone or (len({store, other} & leaving) == 1 == len({store, other} & place.keys()))):
            require(store in place and other in place)
            (stage, index), (other_stage, other_index) = place[store], place[other]
            same = ast.dump(address(store)) == ast.dump(address(other))
            first, second = (loops[each].loop for each in sorted((index, other_index)))
            require(stage != other_stage or (same and (first is second or _share_a_range(draft, first, second, store))))


def _share_a_range(draft: RewriteDraft, first: CountedLoop, second: CountedLoop, store: ast.Call) -> bool:
    """Whether the second loop starts where the first stops, and makes the store's address in the same way."""
    sources = [draft.module.sources_of(each.node, [address(store)]) for each in (first, second)]
    ways = [[ast.dump(node) for node in each if node not in (first.steps, second.steps)] for each in sources]
    own = {first.counter, *stored(first.node)}
    given = {name for node in (*sources[0], first.steps) for name in names(node)} - own
    between = stored_between(draft.module.scope(first.node), first.node.lineno, (second.node.end_lineno or 0) + 1)
    ends = [
        [ast.dump(node) if node else "" for node in each]
        for each in ((first.stop, first.step), (second.start, second.step))
    ]
    moving = {name for each in (first, second) for name in carried(draft.module, each.node)}
    is_fixed = given.isdisjoint(between) and moving.isdisjoint(name for node in sources[0] for name in names(node))
    is_alike = first.counter == second.counter and ends[0] == ends[1] and ways[0] == ways[1]
    return is_alike and is_fixed and _has_whole_steps(draft, first)


def _has_whole_steps(draft: RewriteDraft, loop: CountedLoop) -> bool:
    """Or else its last block reaches past its stop."""
    algebra = Algebra(draft.module)
    step = algebra.of(loop.step) if loop.step else {(): 1}
    match draft.module.resolved(loop.stop):
        case ast.BinOp(total, ast.Sub(), ast.BinOp(same, ast.Mod(), size)) if ast.dump(total) == ast.dump(same):
            bounds = [algebra.of(size)]
        case _:
            bounds = [algebra.of(loop.stop)]
    bounds += [algebra.of(loop.start)] if loop.start else []
    terms = [pair for bound in bounds for pair in bound.items()]
    return len(step) == 1 and all(
        Counter(unit) <= Counter(term) and factor % size == 0 for unit, size in step.items() for term, factor in terms
    )


def _edit_kernel(draft: RewriteDraft, kernel: ast.FunctionDef, axis: int, loops: list[_SharedLoop]) -> None:
    stages = [shared for shared in loops if shared.parts]
    buffers = [part.buffer for shared in stages for part in shared.parts]
    draft.add_parameters(kernel, [*buffers, "SPLITS: tl.constexpr", *["STAGE: tl.constexpr"] * bool(stages)])
    split, first_part = _numbering(draft, kernel, axis)
    lines = [f"split = {split}  # takes every SPLITS-th trip of a loop", f"first_part = {first_part}"]
    draft.prepend(kernel, *lines[: 1 + bool(stages)])
    # After the last shared loop one program is enough, and the others need not read the parts.
    ends_alone = bool(loops[-1].parts)
    inside = [store for shared in loops for store in calls(shared.loop.node, "store")]
    for store in (each for each in calls(kernel, "store") if each not in inside):
        early = bool(stages) and store.lineno < stages[-1].loop.node.lineno
        if early or not ends_alone:
            draft.nest(draft.module.statement(store), f"if {f'STAGE == {len(stages)} and ' * early}split == 0:")
    for shared in loops:
        node, step = shared.loop.node, draft.indent_step(shared.loop.node)
        _share_trips(draft, kernel, shared)
        if shared.softmax:
            _guard_peak(draft, shared.softmax)
        if shared.parts:
            draft.nest(node, f"if STAGE == {stages.index(shared)}:", *map(storing, shared.parts), "return")
            leaving = ["if split > 0:", f"{step}return"] * (ends_alone and shared is loops[-1])
            for line in leaving + combining(shared.parts, shared.softmax, step):
                draft.editor.insert_after(node, line)
        elif stages and node.lineno < stages[-1].loop.node.lineno:
            draft.nest(node, f"if STAGE == {sum(loops.index(s) < loops.index(shared) for s in stages)}:")


def _numbering(draft: RewriteDraft, kernel: ast.FunctionDef, axis: int) -> tuple[str, str]:
    """Which split a program is, and where its parts begin. `axis` is the first that the author left free."""
    if axis == GRID_AXES:
        return "tl.program_id(0) % SPLITS", f"{share_first_axis(draft, kernel, axis)} - split"
    program = "tl.program_id(0).to(tl.int64)"
    program = f"({program} * tl.num_programs(1) + tl.program_id(1))" if axis == 2 else program
    return f"tl.program_id({axis})", f"{program} * SPLITS" if axis else "0"


def _guard_peak(draft: RewriteDraft, softmax: OnlineSoftmax) -> None:
    """The author may rely on a first block that is not all masked, and a split starts further on."""
    if softmax.unguarded:
        line = shift_line(softmax, stored(softmax.raising)[0])
        indent = draft.editor.indent(softmax.raising)
        draft.editor.change_lines(softmax.raising, lambda text: f"{text}\n{indent}{line}")
    for name in softmax.unguarded:
        draft.editor.replace(name, shift_name(softmax))


def _share_trips(draft: RewriteDraft, kernel: ast.FunctionDef, shared: _SharedLoop) -> None:
    loop, editor = shared.loop, draft.editor
    step = f" * {draft.operand(loop.step)}" if loop.step and constant(loop.step) != 1 else ""
    set_range(draft, loop, counter_after(draft, loop, "split"), editor.text(loop.stop), f"SPLITS{step}")
    for name, advance in shared.advances.items():
        draft.insert_before(loop.node, skipping(draft, kernel, name, advance, "split"))
        editor.replace(advance.amount, moved_by(draft, kernel, name, "SPLITS", advance.amount))
