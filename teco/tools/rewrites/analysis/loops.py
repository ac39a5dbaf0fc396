"""What a kernel's loop counts, and what it hands from one trip to the next."""

import ast
from dataclasses import dataclass

from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.syntax import (
    argument,
    assignments,
    called,
    calls,
    find_all,
    is_variable,
    last_word,
    names,
    reads,
    stored,
)
from teco.tools.rewrites.analysis.paths import is_static
from teco.tools.rewrites.draft import DeclinedError, number, require


@dataclass(frozen=True)
class CountedLoop:
    """A `for` over a range that counts upwards."""

    node: ast.For
    counter: str
    steps: ast.Call
    start: ast.expr | None
    stop: ast.expr
    step: ast.expr | None


@dataclass(frozen=True)
class Advance:
    """The amount by which a pointer or an offset moves in every trip. A block pointer has one for each axis."""

    sign: str
    amount: ast.expr


@dataclass(frozen=True)
class StartValue:
    """What a variable holds before a loop."""

    fill: ast.expr
    shape: tuple[ast.expr, ...]
    dtype: str  # the last word of it, or the parameter that holds it


@dataclass(frozen=True)
class Accumulator:
    """A variable that a loop only adds to, or only takes a maximum or a minimum with."""

    name: str
    kind: str  # "sum", "max" or "min"
    update: ast.Assign | ast.AugAssign
    term: ast.expr  # what one trip contributes
    start: StartValue


def accumulator(module: KernelModule, loop: ast.For, name: str, since: ast.For | None = None) -> Accumulator:
    """Raises DeclinedError if the variable is anything else. `since` is an earlier loop that has begun with it."""
    mentions = [node for node in ast.walk(loop) if is_variable(node, name)]
    update = module.statement(mentions[0])
    require(all(module.statement(node) is update for node in mentions))
    match update:
        case ast.AugAssign(op=ast.Add(), value=term) if len(mentions) == 1 and update.target in mentions:
            return Accumulator(name, "sum", update, term, start_value(module, since or loop, name))
        case ast.Assign(targets=[target], value=value) if len(mentions) == 2 and target in mentions:
            first = start_value(module, since or loop, name)
            outer = called(value) if ast.unparse(value).startswith(("tl.max(", "tl.min(")) and not first.shape else ""
            if outer and isinstance(value, ast.Call) and value.args:  # peak = tl.max(tl.maximum(values, peak))
                value = value.args[0]
            match value:
                case ast.Call() if called(value) == "dot" and argument(value, 2, "acc") in mentions and not outer:
                    return Accumulator(name, "sum", update, value, first)
                case ast.BinOp(a, ast.Add(), b) | ast.Call(args=[a, b], keywords=[]) if a in mentions or b in mentions:
                    kind = {"": "sum", "maximum": "max", "minimum": "min", "max": "max", "min": "min"}.get(
                        called(value)
                    )
                    if kind and outer in ("", kind):
                        return Accumulator(name, kind, update, b if a in mentions else a, first)
    raise DeclinedError


def start_value(module: KernelModule, loop: ast.For, name: str) -> StartValue:
    """Raises DeclinedError unless it is a number, or a block that is filled with one."""
    block = module.block(loop)
    setters = [statement for statement in block[: block.index(loop)] if name in stored(statement)]
    values = [value for each in setters[-1:] for target, value in assignments(each) if is_variable(target, name)]
    require(values)
    value, fill = values[0], None
    if type(number(value)) in (int, float):
        return StartValue(value, (), "int32" if isinstance(number(value), int) else "float32")
    match value:
        case ast.BinOp(zeros, ast.Add() | ast.Sub() as op, offset) if called(zeros) == "zeros":
            value, fill = zeros, offset if isinstance(op, ast.Add) else ast.UnaryOp(ast.USub(), offset)
    if isinstance(value, ast.Call) and called(value) in ("zeros", "full"):
        is_full = called(value) == "full"
        fill = argument(value, 1, "value") if is_full else fill or ast.Constant(0)
        shape, dtype = argument(value, 0, "shape"), argument(value, 1 + is_full, "dtype")
        if isinstance(shape, ast.Tuple | ast.List) and dtype and fill and number(fill) is not None:
            return StartValue(fill, tuple(shape.elts), last_word(module.resolved(dtype)))
    raise DeclinedError


def advance_of(loop: ast.For, name: str) -> Advance | None:
    match [each for each in loop.body if name in stored(each)]:
        case [ast.AugAssign(op=ast.Add() | ast.Sub() as op, value=amount)]:
            sign = "+" if isinstance(op, ast.Add) else "-"
        case [ast.Assign([ast.Name()], ast.BinOp(first, ast.Add(), amount))] if is_variable(first, name):
            sign = "+"
        case [ast.Assign([ast.Name()], ast.Call(ast.Attribute(owner, "advance")) as call)]:
            is_method = is_variable(owner, name)
            first = owner if is_method else argument(call, 0, "base") or call
            sign, amount = "+", argument(call, 0 if is_method else 1, "offsets") or call
            require(is_variable(first, name) and isinstance(amount, ast.Tuple | ast.List))
        case _:
            return None
    return Advance(sign, amount) if names(amount).isdisjoint(stored(loop)) and not calls(amount, "load") else None


def counted_loop(node: ast.For) -> CountedLoop:
    """Raises DeclinedError for any other loop."""
    match node:
        case ast.For(ast.Name(counter), ast.Call(args=[_, *_] as bounds) as steps, orelse=[]) if (
            called(steps) == "range"
        ):
            start, stop, step = (None, bounds[0], None) if len(bounds) == 1 else [*bounds, None][:3]
            downwards = step and find_all(step, ast.USub)
            if stop and not downwards and not find_all(steps, ast.Starred) and not argument(steps, None, "step"):
                return CountedLoop(node, counter, steps, start, stop, step)
    raise DeclinedError


def carried(module: KernelModule, loop: ast.For) -> list[str]:
    """The variables whose value at the end of a trip is read by the next trip, or after the loop."""
    kernel = module.scope(loop)
    earlier = [name for name in find_all(kernel, ast.Name) if name.lineno < loop.lineno]
    defined = {name.id for name in earlier} | {parameter.arg for parameter in find_all(kernel, ast.arg)}
    assigned = dict.fromkeys(name for statement in loop.body for name in stored(statement) if name in defined)
    changed = [name for name in assigned if not is_variable(loop.target, name)]
    return [
        name
        for name in changed
        if _readers(_where_it_changes(kernel, loop, name), name) or readers_after(module, loop, name)
    ]


def _where_it_changes(kernel: ast.AST, loop: ast.For, variable: str) -> list[ast.stmt]:
    """The loop's body. If only one arm of a compile-time branch sets the variable, all trips take that arm or none."""
    match [each for each in loop.body if variable in stored(each)]:
        case [ast.If(test, arm, []) as branch] if isinstance(kernel, ast.FunctionDef) and is_static(kernel, test):
            place = loop.body.index(branch)
            return loop.body[:place] + arm + loop.body[place + 1 :]
    return loop.body


def readers_after(module: KernelModule, loop: ast.For, variable: str) -> list[ast.Name]:
    """Where the value that the loop leaves in the variable may be read. The loop must not be inside another."""
    enclosing = [node for node in (loop, *module.ancestors(loop)) if isinstance(node, ast.For | ast.If)]
    blocks = [(module.block(statement), statement) for statement in enclosing]
    return _readers([later for block, each in blocks for later in block[block.index(each) + 1 :]], variable)


def _readers(statements: list[ast.stmt], variable: str) -> list[ast.Name]:
    """Those that may see the value which the variable has before the statements."""
    found = []
    for statement in statements:
        if isinstance(statement, ast.For):
            found += [name for name in reads(statement.iter) if name.id == variable]
            found += [] if is_variable(statement.target, variable) else _readers(statement.body, variable)
            continue
        if isinstance(statement, ast.If):
            found += [name for name in reads(statement.test) if name.id == variable]
            found += _readers(statement.body, variable) + _readers(statement.orelse, variable)
            if all(_always_sets(arm, variable) for arm in (statement.body, statement.orelse)):
                break
            continue
        updated = [node.target for node in find_all(statement, ast.AugAssign) if isinstance(node.target, ast.Name)]
        found += [name for name in reads(statement) + updated if name.id == variable]
        if _always_sets([statement], variable):
            break
    return found


def _always_sets(statements: list[ast.stmt], variable: str) -> bool:
    return any(variable in stored(target) for each in statements for target, _ in assignments(each))
