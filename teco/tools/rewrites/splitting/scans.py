"""Cuts a loop that carries a state from trip to trip, such as a cumulative sum or a linear recurrence, into segments.

Each update must have the form `state = decay * state + term`, so that a whole segment has that form too. The first
launch finds each segment's decay and term. In the second, a program applies those of the segments before its own, and
then runs the author's loop.
"""

import ast
from dataclasses import dataclass

from teco.tools.knobs.footprint import Shape, footprint, shapes_before
from teco.tools.knobs.module import LaunchSite
from teco.tools.knobs.syntax import (
    argument,
    assignments,
    called,
    calls,
    constant,
    find_all,
    is_variable,
    last_word,
    names,
    stored,
)
from teco.tools.rewrites.analysis.accesses import overwrites, shared_tensors, tensors_of
from teco.tools.rewrites.analysis.loops import Advance, advance_of, carried
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, bracketed, number, require
from teco.tools.rewrites.splitting.stages import (
    PART_DTYPES,
    PartBuffer,
    launch_in_stages,
    require_own_elements,
    share_first_axis,
    skipping,
    sole_grid,
    split_where_starved,
)

_NEW_NAMES = ("SPLITS", "STAGE", "split", "part", "earlier", "trips", "first_trip", "last_trip")


@dataclass(frozen=True)
class _State:
    name: str
    shape: Shape
    dtype: str  # as the host spells it
    decays: dict[ast.stmt, list[ast.expr]]  # the factors of each update that has any

    def variable(self, suffix: str) -> str:
        return f"{self.name.strip('_')}_{suffix}"

    @property
    def buffers(self) -> list[PartBuffer]:
        suffixes = ["parts", "decays"] if self.decays else ["parts"]
        return [PartBuffer(self.variable(suffix), self.dtype, self.shape) for suffix in suffixes]


def split_scans(draft: RewriteDraft) -> None:
    split_where_starved(draft, _split)


def _split(draft: RewriteDraft, kernel: ast.FunctionDef, splits: int) -> None:
    loops = [statement for statement in kernel.body if isinstance(statement, ast.For)]
    require(len(loops) == 1 and calls(loops[0], "store") and not calls(kernel, "num_programs"))
    loop, module = loops[0], draft.module
    require(len(find_all(loop, ast.For)) == len(find_all(kernel, ast.For)))
    bounds = _bounds(loop, footprint(kernel, module.kernels, {}).block_sizes)
    changing = carried(module, loop)
    advances = {name: each for name in changing if (each := advance_of(loop, name))}
    carrying = [name for name in changing if name not in advances]
    tainted = _dependents(loop, carrying)
    require_own_elements(draft, kernel, loop, [last_word(loop.target), *advances])
    require(any(tainted & names(store) for store in calls(loop, "store")))  # or else "split loops" applies
    conditions = [each.test for each in find_all(loop, ast.If)] + [each.iter for each in find_all(loop, ast.For)]
    require(not any(tainted & names(condition) for condition in conditions))
    _require_no_race(draft, kernel, loop)
    shapes, site = shapes_before(kernel, module.kernels, loop), draft.sites(kernel)[0]
    states = [
        _State(name, shapes.get(name, ()), _dtype(draft, site, loop, name), _decays(draft, loop, name, tainted))
        for name in carrying
    ]
    buffers = [buffer for state in states for buffer in state.buffers]
    variables = [state.variable(suffix) for state in states for suffix in ("at", "decay")]
    grid = sole_grid(draft, kernel, [*_NEW_NAMES, *variables, *(buffer.name for buffer in buffers)])
    launch_in_stages(draft, grid, 0, splits, buffers, stages=2)

    draft.add_parameters(kernel, [*(buffer.name for buffer in buffers), "SPLITS: tl.constexpr", "STAGE: tl.constexpr"])
    part = share_first_axis(draft, kernel, len(grid.axes))
    draft.prepend(kernel, "split = tl.program_id(0) % SPLITS  # takes one segment of the loop", f"part = {part}")
    for store in calls(kernel, "store"):
        outside = "STAGE == 1 and split == 0" if store.lineno < loop.lineno else "split == SPLITS - 1"
        draft.nest(module.statement(store), f"if {'STAGE == 1' if store in calls(loop, 'store') else outside}:")
    _take_segment(draft, kernel, loop, bounds, advances)
    _carry_states(draft, loop, states)


def _bounds(loop: ast.For, block_sizes: set[str]) -> tuple[ast.expr, ast.expr, ast.expr]:
    """The step must show its direction: a number or a block size, perhaps with a minus sign."""
    match loop:
        case ast.For(ast.Name(), ast.Call(args=[_, *_] as given) as steps, orelse=[]) if called(steps) == "range":
            require(not find_all(steps, ast.Starred) and not argument(steps, None, "step"))
            start, stop, step = [*[ast.Constant(0)] * (len(given) == 1), *given, ast.Constant(1)][:3]
            size = step.operand if isinstance(step, ast.UnaryOp) else step
            require((constant(size) or 0) > 0 or (isinstance(size, ast.Name) and size.id in block_sizes))
            return start, stop, step
    raise DeclinedError


def _dependents(loop: ast.For, states: list[str]) -> set[str]:
    """The states, and the variables that the loop computes from them."""
    updates = [each for each in ast.walk(loop) if isinstance(each, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    found = set(states)
    while more := {name for each in updates if found & names(each) for name in stored(each)} - found:
        found |= more
    return found


def _decays(draft: RewriteDraft, loop: ast.For, name: str, tainted: set[str]) -> dict[ast.stmt, list[ast.expr]]:
    def factors(node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Name() if node.id == name:
                return []
            case ast.BinOp(own, ast.Add() | ast.Sub() | ast.Mult() as op, other) if tainted.isdisjoint(names(other)):
                return factors(own) + [other] * isinstance(op, ast.Mult)
            case ast.BinOp(other, ast.Add() | ast.Mult() as op, own) if tainted.isdisjoint(names(other)):
                return factors(own) + [other] * isinstance(op, ast.Mult)
            case ast.Call(args=[a, b, c]) if called(node) == "fma":
                return factors(ast.BinOp(ast.BinOp(a, ast.Mult(), b), ast.Add(), c))
            case ast.Call(args=[a, b, *_]) if called(node) == "dot" and tainted.isdisjoint(names(a) | names(b)):
                return factors(argument(node, 2, "acc") or a)
        raise DeclinedError

    found: dict[ast.stmt, list[ast.expr]] = {}
    for target in (each for each in find_all(loop, ast.Name) if each.id == name and isinstance(each.ctx, ast.Store)):
        match update := draft.module.parents[target]:
            case ast.AugAssign(op=op, value=value):
                found[update] = factors(ast.BinOp(ast.Name(name, ast.Load()), op, value))
            case ast.Assign(targets=[_], value=value):
                found[update] = factors(value)
            case _:
                raise DeclinedError
        require(draft.editor.owns_its_lines(update))
    return {update: each for update, each in found.items() if each}


def _dtype(draft: RewriteDraft, site: LaunchSite, loop: ast.For, name: str) -> str:
    def dtype_of(value: ast.expr) -> str:
        word = {int: "int32", float: "float32"}.get(type(number(value)), "")
        if isinstance(value, ast.Call) and called(value) == "load":
            tensors = [*tensors_of(draft, site.kernel, address(value))]
            require(len(tensors) == 1 and tensors[0] in names(site.call))
            return f"{tensors[0]}.dtype"
        if isinstance(value, ast.Call) and (place := {"to": 0, "zeros": 1, "full": 2}.get(called(value))) is not None:
            word = last_word(argument(value, place, "dtype") or value)
        require(word in PART_DTYPES)
        return f"torch.{word}"

    earlier = [node for each in site.kernel.body[: site.kernel.body.index(loop)] for node in ast.walk(each)]
    dtypes = {dtype_of(value) for each in earlier for target, value in assignments(each) if is_variable(target, name)}
    require(len(dtypes) == 1)
    return dtypes.pop()


def _require_no_race(draft: RewriteDraft, kernel: ast.FunctionDef, loop: ast.For) -> None:
    """Programs may not meet in a tensor that is written, unless a trip updates its own elements."""
    inside = calls(loop, "load", "store")
    for statement in map(draft.module.parents.__getitem__, calls(kernel, "store")):
        require(isinstance(statement, ast.Expr) and draft.editor.owns_its_lines(statement))
    for store, other in shared_tensors(draft, kernel):
        require(store in inside and other in inside and overwrites(kernel, store, other))


def _take_segment(
    draft: RewriteDraft,
    kernel: ast.FunctionDef,
    loop: ast.For,
    bounds: tuple[ast.expr, ast.expr, ast.expr],
    advances: dict[str, Advance],
) -> None:
    def times(count: str, amount: ast.expr) -> str:
        return count if constant(amount) == 1 else f"{count} * {operand(amount)}"

    def operand(node: ast.expr) -> str:
        return str(constant(node)) if constant(node) in (0, 1) else draft.operand(node)

    start, stop, step = bounds
    downwards = isinstance(step, ast.UnaryOp) and isinstance(step.op, ast.USub)
    low, high, size = (stop, start, step.operand) if isinstance(step, ast.UnaryOp) and downwards else bounds
    length = operand(high) + f" - {operand(low)}" * (constant(low) != 0)
    lines = [
        f"trips = tl.maximum({length if constant(size) == 1 else f'tl.cdiv({length}, {operand(size)})'}, 0)",
        "first_trip = tl.minimum(split * tl.cdiv(trips, SPLITS), trips)",
        "last_trip = tl.minimum(first_trip + tl.cdiv(trips, SPLITS), trips)",
    ]
    lines += [skipping(draft, kernel, name, advance, "first_trip") for name, advance in advances.items()]
    draft.insert_before(loop, *lines)
    origin = f"{operand(start)} {'-' if downwards else '+'} " * (downwards or constant(start) != 0)
    steps = loop.iter
    assert isinstance(steps, ast.Call)
    given = [origin + times(trip, size) for trip in ("first_trip", "last_trip")]
    given += [draft.editor.text(each) for each in steps.args[2:]]
    given += [f"{each.arg}={draft.editor.text(each.value)}" for each in steps.keywords]
    draft.editor.replace(steps, f"{draft.editor.text(steps.func)}({', '.join(given)})")


def _carry_states(draft: RewriteDraft, loop: ast.For, states: list[_State]) -> None:
    step = draft.indent_step(loop)
    places, resets, loads, stores = [], [], [], []
    for state in states:
        name, at, decay = state.name, state.variable("at"), state.variable("decay")
        sizes = [bracketed(size, ast.unparse(size)) for size in state.shape]
        count = " * ".join(sizes)
        lanes = f"tl.reshape(tl.arange(0, {count}), {name}.shape)" if sizes[1:] else f"tl.arange(0, {count})"
        places += [f"{at} = {lanes}"] * bool(sizes)
        mine, theirs = (f"{which} * {count} + {at}" if sizes else which for which in ("part", "earlier"))
        resets.append(f"{name} = tl.zeros_like({name})")
        stores.append(f"tl.store({state.variable('parts')} + {mine}, {name})")
        if state.decays:
            places.append(f"{decay} = tl.zeros_like({name}) + 1")
            loads.append(f"{name} *= tl.load({state.variable('decays')} + {theirs})")
            stores.append(f"tl.store({state.variable('decays')} + {mine}, {decay})")
        loads.append(f"{name} += tl.load({state.variable('parts')} + {theirs})")
        for update, factors in state.decays.items():
            draft.insert_before(update, f"{decay} *= {' * '.join(map(draft.operand, factors))}")
    draft.insert_before(
        loop,
        *places,
        "if STAGE == 0:  # finds what this segment alone does to the state",
        *(step + line for line in resets),
        "else:",
        f"{step}for earlier in range(part - split, part):",
        *(2 * step + line for line in loads),
    )
    for line in ("if STAGE == 0:", *(step + line for line in (*stores, "return"))):
        draft.editor.insert_after(loop, line)
