"""Shares the trips of a kernel's loops among several programs, for launches that leave most SMs idle.

Each loop that accumulates ends a stage.
"""

import ast
from dataclasses import dataclass

from teco.tools.knobs.module import decorator
from teco.tools.knobs.syntax import (
    argument,
    calls,
    constant,
    find_all,
    last_word,
    names,
    stored,
)
from teco.tools.rewrites.analysis.loops import (
    Accumulator,
    CountedLoop,
    accumulator,
    carried,
    counted_loop,
    readers_after,
)
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, number, require
from teco.tools.rewrites.stages import (
    PART_DTYPES,
    PartBuffer,
    launch_in_stages,
    moved_by,
    require_own_elements,
    sole_grid,
    split_where_starved,
    tensors_of,
)


@dataclass(frozen=True)
class _Part:
    """What one program adds to an accumulator."""

    total: Accumulator
    reduction: ast.Call | None  # the author's, after the loop, which is also applied to each part
    width: ast.expr | None  # None for a scalar

    @property
    def buffer(self) -> str:
        return f"{self.total.name.strip('_')}_parts"


@dataclass(frozen=True)
class _SharedLoop:
    loop: CountedLoop
    parts: tuple[_Part, ...]
    advances: tuple[ast.AugAssign, ...]  # of the pointers and offsets that move on by the same amount in each trip


def split_loops(draft: RewriteDraft) -> None:
    split_where_starved(draft, _split)


def _split(draft: RewriteDraft, kernel: ast.FunctionDef, splits: int) -> None:
    outermost = [statement for statement in kernel.body if isinstance(statement, ast.For)]
    nested = [inner for loop in outermost for inner in find_all(loop, ast.For)]
    require(outermost and len(nested) == len(find_all(kernel, ast.For)) and not calls(kernel, "dot"))
    loops = [_shared_loop(draft, kernel, counted_loop(node)) for node in outermost]
    _require_no_race(draft, kernel, loops)
    parts = [part for loop in loops for part in loop.parts]
    require(not (parts and decorator(kernel, "autotune")))
    grid = sole_grid(draft, kernel, ["SPLITS", "STAGE", "split", "first_part", *(part.buffer for part in parts)])
    axis = len(grid.axes)
    used = [constant(argument(call, 0, "axis")) for call in calls(kernel, "program_id", "num_programs")]
    while axis and constant(grid.axes[axis - 1]) == 1 and axis - 1 not in used:
        axis -= 1
    require(axis < 3 and all(each is not None and each < axis for each in used))
    buffers = [PartBuffer(p.buffer, f"torch.{p.total.dtype}", (p.width,) if p.width else ()) for p in parts]
    launch_in_stages(draft, grid, axis, splits, buffers, stages=sum(bool(shared.parts) for shared in loops) + 1)
    _edit_kernel(draft, kernel, axis, loops)


def _shared_loop(draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop) -> _SharedLoop:
    parts, advances, changing = [], [], set(stored(loop.node))
    require(draft.editor.owns_its_lines(loop.node.body[0]))
    for name in carried(draft.module, loop.node):
        later = readers_after(draft.module, loop.node, name)
        if later:
            parts.append(_part(draft, accumulator(draft.module, loop.node, name), later))
            continue
        updates = [
            each for each in loop.node.body if isinstance(each, ast.AugAssign) and last_word(each.target) == name
        ]
        require(len(updates) == stored(loop.node).count(name) == 1 and isinstance(updates[0].op, ast.Add | ast.Sub))
        require(changing.isdisjoint(names(updates[0].value)) and not calls(updates[0], "load"))
        advances += updates
    require_own_elements(draft, kernel, loop.node, [loop.counter, *(last_word(each.target) for each in advances)])
    return _SharedLoop(loop, tuple(parts), tuple(advances))


def _part(draft: RewriteDraft, total: Accumulator, later: list[ast.Name]) -> _Part:
    require(total.dtype in PART_DTYPES and (total.kind != "sum" or number(total.fill) == 0))
    shape, reduction = list(total.shape), draft.module.parents[later[0]]
    if len(later) == 1 and isinstance(reduction, ast.Call) and ast.unparse(reduction.func) == f"tl.{total.kind}":
        given = argument(reduction, 1, "axis")
        require(reduction.args[:1] == later and len(reduction.args + reduction.keywords) == 1 + bool(given))
        axis = constant(given) if given else 0 if len(shape) == 1 else None
        if axis is None or not -len(shape) <= axis < len(shape) <= 2:
            raise DeclinedError
        del shape[axis]
        return _Part(total, reduction, shape[0] if shape else None)
    require(len(shape) <= 1)
    return _Part(total, None, shape[0] if shape else None)


def _require_no_race(draft: RewriteDraft, kernel: ast.FunctionDef, loops: list[_SharedLoop]) -> None:
    """Programs of one launch may not meet in a tensor that is written, unless a trip updates its own elements."""
    accesses = calls(kernel, "load", "store")
    bases = {each: tensors_of(draft, kernel, address(each)) for each in accesses}
    place = {
        each: (sum(bool(before.parts) for before in loops[:index]), index)
        for index, shared in enumerate(loops)
        for each in calls(shared.loop.node, "load", "store")
    }
    for store in calls(kernel, "store"):
        statement = draft.module.parents[store]
        require(store in place or (isinstance(statement, ast.Expr) and draft.editor.owns_its_lines(statement)))
        for other in accesses:
            if other is not store and bases[store] & bases[other]:
                require(store in place and other in place)
                same = place[store] == place[other] and ast.dump(address(store)) == ast.dump(address(other))
                require(same or place[store][0] != place[other][0])


def _edit_kernel(draft: RewriteDraft, kernel: ast.FunctionDef, axis: int, loops: list[_SharedLoop]) -> None:
    stages = [shared for shared in loops if shared.parts]
    buffers = [part.buffer for shared in stages for part in shared.parts]
    draft.add_parameters(kernel, [*buffers, "SPLITS: tl.constexpr", *["STAGE: tl.constexpr"] * bool(stages)])
    lines = [f"split = tl.program_id({axis})  # takes every SPLITS-th trip of a loop"]
    if stages:
        program = "tl.program_id(0).to(tl.int64)"
        program = f"({program} * tl.num_programs(1) + tl.program_id(1))" if axis == 2 else program
        lines.append(f"first_part = {program} * SPLITS" if axis else "first_part = 0")
    draft.prepend(kernel, *lines)
    inside = [store for shared in loops for store in calls(shared.loop.node, "store")]
    for store in calls(kernel, "store"):
        if store not in inside:
            early = bool(stages) and store.lineno < stages[-1].loop.node.lineno
            draft.nest(draft.module.statement(store), f"if {f'STAGE == {len(stages)} and ' * early}split == 0:")
    for shared in loops:
        _share_trips(draft, kernel, shared)
        if shared.parts:
            stores, loads = zip(*(_exchange(draft, part) for part in shared.parts), strict=True)
            draft.nest(shared.loop.node, f"if STAGE == {stages.index(shared)}:", *stores, "return")
            for load in loads:
                draft.editor.insert_after(shared.loop.node, load)
        elif stages and shared.loop.node.lineno < stages[-1].loop.node.lineno:
            draft.nest(shared.loop.node, f"if STAGE == {sum(loops.index(s) < loops.index(shared) for s in stages)}:")


def _share_trips(draft: RewriteDraft, kernel: ast.FunctionDef, shared: _SharedLoop) -> None:
    loop, editor = shared.loop, draft.editor
    step = f" * {draft.operand(loop.step)}" if loop.step and constant(loop.step) != 1 else ""
    start = f"{draft.operand(loop.start)} + " if loop.start and constant(loop.start) != 0 else ""
    bounds = [f"{start}split{step}", editor.text(loop.stop), f"SPLITS{step}"]
    options = [f"{item.arg}={editor.text(item.value)}" for item in loop.steps.keywords]
    editor.replace(loop.steps, f"{editor.text(loop.steps.func)}({', '.join(bounds + options)})")
    for advance in shared.advances:
        sign = "+" if isinstance(advance.op, ast.Add) else "-"
        name = last_word(advance.target)
        draft.insert_before(loop.node, f"{name} {sign}= {moved_by(draft, kernel, name, 'split', advance.value)}")
        editor.replace(advance.value, moved_by(draft, kernel, name, "SPLITS", advance.value))


def _exchange(draft: RewriteDraft, part: _Part) -> tuple[str, str]:
    """The statement that stores a part, and the one that gives the next stage all of them."""
    name, every = part.total.name, "tl.arange(0, SPLITS)"
    mine, theirs = f"{part.buffer} + first_part + split", f"{part.buffer} + first_part + {every}"
    if part.width:
        width, lanes = draft.operand(part.width), f"tl.arange(0, {draft.editor.text(part.width)})"
        # The parts take the place of the dimension that the author's reduction removes.
        down, across = "[:, None]", "[None, :]"
        if part.reduction and part.width is part.total.shape[0]:
            down, across = across, down
        mine = f"{part.buffer} + (first_part + split) * {width} + {lanes}"
        theirs = f"{part.buffer} + (first_part + {every}{down}) * {width} + {lanes}{across}"
    if part.reduction:
        return f"tl.store({mine}, {ast.unparse(part.reduction)})", f"{name} = tl.load({theirs})"
    return f"tl.store({mine}, {name})", f"{name} = tl.{part.total.kind}(tl.load({theirs}), axis=0)"
