"""The blocks, loops, accesses and dots of a kernel, as expressions over its parameters.

This is read from the source, so it is known for configs that have not been compiled. It is approximate:
both arms of a condition count unless a launch's flags decide it, and whatever is not understood is taken for a scalar.
"""

import ast
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from teco.tools.knobs.syntax import (
    argument,
    assignments,
    bind,
    called,
    constant,
    divisions,
    evaluate,
    mentioned,
    names,
    parameters,
)

Shape = tuple[ast.expr, ...]

PROGRAM_ID = "<program id>"
PROGRAM_IDS = (PROGRAM_ID, "<program id 1>", "<program id 2>")  # by axis
PROGRAM_COUNTS = ("<programs 0>", "<programs 1>", "<programs 2>")
_UNKNOWN = ast.Name("<unknown>", ast.Load())
_ONE = ast.Constant(1)
_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "xor_sum"}
_MAX_CALL_DEPTH = 6
_MAX_EXPRESSION_NODES = 120  # substitution can double an expression with each line


@dataclass(frozen=True)
class Loop:
    start: ast.expr
    stop: ast.expr
    step: ast.expr


@dataclass(frozen=True)
class BlockAccess:
    pointer: str  # the parameter that it goes through; empty when that is not clear
    shape: Shape
    loops: tuple[Loop, ...]
    writes: bool


@dataclass(frozen=True)
class Dot:
    m: ast.expr
    k: ast.expr
    n: ast.expr
    loops: tuple[Loop, ...]
    operands: tuple[BlockAccess, ...]  # the loads that feed it unchanged, which the compiler can pipeline
    widened: bool  # an operand is cast to float32 first


@dataclass(frozen=True)
class BlockReduction:
    shape: Shape  # of its input
    loops: tuple[Loop, ...]


@dataclass
class Footprint:
    """What one program of a kernel computes and accesses, as its source shows it."""

    shapes: list[Shape] = field(default_factory=list)  # of every block that it computes
    loops: list[Loop] = field(default_factory=list)
    accesses: list[BlockAccess] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    spans: dict[str, ast.expr] = field(default_factory=dict)  # block size -> the length that it tiles
    reductions: list[BlockReduction] = field(default_factory=list)
    axes: dict[str, int] = field(default_factory=dict)  # block size -> the axis whose program id it multiplies
    idle_axes: set[int] = field(default_factory=set)  # along which all programs but the first return
    shape_of: dict[ast.expr, Shape] = field(default_factory=dict)
    hidden_blocks: bool = False  # it uses a descriptor whose block the file does not show
    descriptors: Mapping[str, Shape] = field(default_factory=dict)  # this and `flags` are what it was read with
    flags: Mapping[str, float] = field(default_factory=dict)

    @property
    def block_sizes(self) -> set[str]:
        return {name for size in {size for shape in self.shapes for size in shape} for name in names(size)}

    @property
    def loop_steps(self) -> set[str]:
        """The parameters that shorten a loop as they grow."""
        bounds = [bound for loop in self.loops for bound in (loop.start, loop.stop)]
        divisors = {name for bound in bounds for _, by in divisions(bound) for name in names(by)}
        # A step may be capped by the length itself.
        return divisors.union(*(names(loop.step) - {mentioned(loop.stop)} for loop in self.loops))


@dataclass(frozen=True)
class _Value:
    scalar: ast.expr = _UNKNOWN
    shape: Shape = ()
    base: str = ""  # the parameter that an address starts from
    loaded: BlockAccess | None = None
    widened: bool = False
    items: tuple["_Value", ...] = ()
    block: Shape = ()  # of a tensor descriptor


def footprint(
    kernel: ast.FunctionDef,
    kernels: Mapping[str, ast.FunctionDef],
    descriptors: Mapping[str, Shape],
    flags: Mapping[str, float] | None = None,
) -> Footprint:
    """`descriptors` holds the blocks of the parameters that are tensor descriptors, and `flags` the known values."""
    reader = _reader(kernel, kernels, Footprint(descriptors=descriptors, flags=flags or {}))
    try:
        reader.run(kernel.body)
    except RecursionError:  # generated code can nest too deep to follow
        return Footprint()
    return reader.found


def shapes_before(
    kernel: ast.FunctionDef, kernels: Mapping[str, ast.FunctionDef], statement: ast.stmt
) -> dict[str, Shape]:
    """Of the variables, just before a statement of the kernel's own body."""
    (reader := _reader(kernel, kernels, Footprint())).run(kernel.body[: kernel.body.index(statement)])
    return {name: value.shape for name, value in reader.variables.items()}


def _reader(kernel: ast.FunctionDef, kernels: Mapping[str, ast.FunctionDef], found: Footprint) -> "_FootprintReader":
    variables = {
        name: _Value(ast.Name(name, ast.Load()), base=name, block=found.descriptors.get(name, ()))
        for name in parameters(kernel)
    }
    return _FootprintReader(found, kernels, variables, (), 0)


@dataclass
class _FootprintReader:
    """Runs a kernel's statements symbolically, and notes their blocks, loops, accesses and dots in `found`."""

    found: Footprint
    kernels: Mapping[str, ast.FunctionDef]
    variables: dict[str, _Value]
    loops: tuple[Loop, ...]
    depth: int
    returned: _Value = _Value()

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.For(target=target, iter=ast.Call() as steps):
                    self._assign(target, _Value())
                    self._loop(statement.body, [self.value(bound).scalar for bound in steps.args[:3]])
                case ast.While(test=test, body=body):
                    strides = [
                        item.value
                        for item in body
                        if isinstance(item, ast.AugAssign) and names(test) & {ast.unparse(item.target)}
                    ]
                    self._loop(body, [_UNKNOWN, _UNKNOWN, *(self.value(by).scalar for by in strides[:1])])
                case ast.If(ast.Compare(left, [ast.Gt()], [ast.Constant(0)]), [ast.Return(None)], []):
                    if (index := mentioned(self.value(left).scalar)) in PROGRAM_IDS:
                        self.found.idle_axes.add(PROGRAM_IDS.index(index))
                case ast.If(test=test, body=body, orelse=orelse):
                    outcome = self._outcome(test) if self.found.flags else None
                    self.run(arms := body + orelse if outcome is None else body if outcome else orelse)
                    if outcome is not None and any(isinstance(each, ast.Return) for each in arms):
                        return
                case ast.AugAssign(target=target, value=value):
                    self._assign(target, self._combine([self.value(target), self.value(value)]))
                case ast.Return(value=ast.expr() as value):
                    self.returned = self.value(value)
                case ast.Expr(value=value):
                    self.value(value)
                case _:
                    for target, result in [(target, self.value(value)) for target, value in assignments(statement)]:
                        self._assign(target, result)

    def _outcome(self, test: ast.expr) -> bool | None:
        """None unless the flags decide it."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (inner := self._outcome(operand)) is None else not inner
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                differs = ast.BinOp(left, ast.Sub(), right)
                return self._outcome(differs if isinstance(op, ast.NotEq) else ast.UnaryOp(ast.Not(), differs))
        number = evaluate(self._evaluated(test).scalar, self.found.flags)
        return None if math.isnan(number) else bool(number)

    def _loop(self, body: list[ast.stmt], bounds: list[ast.expr]) -> None:
        if len(bounds) < 2:
            bounds = [ast.Constant(0), *(bounds or [_UNKNOWN])]
        loop = Loop(*[*bounds, _ONE][:3])
        self.found.loops.append(loop)
        self._note_span(loop.step, loop.stop)
        self.loops += (loop,)
        self.run(body)
        self.loops = self.loops[:-1]

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple):
            for part, item in zip(target.elts, itertools.chain(value.items, itertools.repeat(value)), strict=False):
                self._assign(part, item)

    def value(self, node: ast.expr | None) -> _Value:
        result = self._evaluated(node)
        if node:
            self.found.shape_of[node] = result.shape
        return result

    def _evaluated(self, node: ast.expr | None) -> _Value:
        match node:
            case ast.Name(id=name):
                return self.variables.get(name, _Value(ast.Name(name, ast.Load())))
            case ast.Constant():
                return _Value(node)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return _Value(items=tuple(map(self.value, items)))
            case ast.BinOp(left=left, op=op, right=right):
                a, b = self.value(left), self.value(right)
                for index, size in ((a.scalar, b.scalar), (b.scalar, a.scalar)) if isinstance(op, ast.Mult) else ():
                    if mentioned(index) in PROGRAM_IDS:
                        self.found.axes.setdefault(mentioned(size), PROGRAM_IDS.index(mentioned(index)))
                return self._combine([a, b], ast.BinOp(a.scalar, op, b.scalar))
            case ast.UnaryOp(op=op, operand=operand):
                a = self.value(operand)
                return self._combine([a], ast.UnaryOp(op, a.scalar))
            case ast.Compare(left=left, ops=[ast.Lt()], comparators=[right]):
                a, b = self.value(left), self.value(right)
                sizes = [size for size in a.shape if size is not _ONE]
                if len(sizes) == 1 and not b.shape:
                    self._note_span(sizes[0], b.scalar)
                return self._combine([a, b])
            case ast.Subscript(value=inner, slice=index):
                return _index(self.value(inner), index)
            case ast.Attribute(value=inner, attr="T"):
                return _transpose(self.value(inner))
            case ast.Call():
                return self._call(node)
            case ast.IfExp() if limit := _as_limit(node):
                return self.value(limit)
            case ast.IfExp(test, body, orelse):  # either arm may divide by a block size
                choice = list(map(self.value, (test, body, orelse)))
                return self._combine(choice, ast.IfExp(*(each.scalar for each in choice)))
            case ast.Compare() | ast.BoolOp():
                parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
                return self._combine(list(map(self.value, parts)))
        return _Value()

    def _call(self, call: ast.Call) -> _Value:
        word = called(call)
        if isinstance(call.func, ast.Name) and word in self.kernels and self.depth < _MAX_CALL_DEPTH:
            passed = {name: self.value(value) for name, value in bind(self.kernels[word], call).items()}
            callee = _FootprintReader(self.found, self.kernels, passed, self.loops, self.depth + 1)
            callee.run(self.kernels[word].body)
            return callee.returned
        if word == "make_block_ptr":
            return self._block_pointer(call)
        if word == "make_tensor_descriptor":
            block = tuple(size.scalar for size in self.value(argument(call, 3, "block_shape")).items)
            return _Value(base=self.value(argument(call, 0, "base")).base, block=block)
        values = [self.value(item) for item in [*call.args, *(keyword.value for keyword in call.keywords)]]
        if isinstance(call.func, ast.Attribute):
            owner = self.value(call.func.value)
            if word in ("load", "store") and values and values[0].items and owner.base:
                return self._through_descriptor(owner, len(values[0].items), writes=word == "store")
            if owner.shape or word == "to":
                values.insert(0, owner)
        first = values[0] if values else _Value()
        if by_axis := {"program_id": PROGRAM_IDS, "num_programs": PROGRAM_COUNTS}.get(word):
            return _Value(ast.Name(by_axis[(constant(argument(call, 0, "axis")) or 0) % 3], ast.Load()))
        if word == "arange" and len(values) == 2:
            low, high = first.scalar, values[1].scalar
            return self._block((high if constant(low) == 0 else ast.BinOp(high, ast.Sub(), low),))
        if word in ("zeros", "full"):
            return self._block(tuple(item.scalar for item in first.items))
        if word in ("reshape", "view", "broadcast_to") and len(values) > 1:
            return self._block(tuple(item.scalar for item in values[1].items or values[1:]))
        if word in ("load", "store") or word.startswith("atomic_"):
            access = BlockAccess(first.base, self._combine(values).shape, self.loops, writes=word != "load")
            self.found.accesses.append(access)
            return _Value(shape=access.shape, loaded=access)
        if word == "dot" and len(values) > 1 and len(first.shape) > 1 and len(values[1].shape) > 1:
            return self._dot(first, values[1])
        if word in _REDUCTIONS and first.shape:
            self.found.reductions.append(BlockReduction(first.shape, self.loops))
            return _reduce(first, call)
        if word == "trans":
            return _transpose(first)
        if word in ("to", "cast"):
            return replace(first, widened=bool(first.shape) and ast.unparse(call).endswith("float32)"))
        if word in ("advance", "multiple_of", "max_contiguous", "constexpr"):
            return first
        if word == "cdiv" and len(values) == 2:
            self._note_span(values[1].scalar, first.scalar)
        return self._combine(values, ast.Call(ast.Name(word, ast.Load()), [item.scalar for item in values], []))

    def _block_pointer(self, call: ast.Call) -> _Value:
        lengths, sizes = (self.value(argument(call, *place)).items for place in ((1, "shape"), (4, "block_shape")))
        for size, length in zip(sizes, lengths, strict=False):
            self._note_span(size.scalar, length.scalar)
        block = self._block(tuple(size.scalar for size in sizes))
        return replace(block, base=self.value(argument(call, 0, "base")).base)

    def _through_descriptor(self, descriptor: _Value, rank: int, *, writes: bool) -> _Value:
        self.found.hidden_blocks |= not descriptor.block
        shape = self._block(descriptor.block or (_UNKNOWN,) * rank).shape
        self.found.accesses.append(access := BlockAccess(descriptor.base, shape, self.loops, writes))
        return _Value(shape=shape, loaded=access)

    def _dot(self, a: _Value, b: _Value) -> _Value:
        operands = tuple(value.loaded for value in (a, b) if value.loaded and not value.widened)
        dot = Dot(a.shape[-2], a.shape[-1], b.shape[-1], self.loops, operands, a.widened or b.widened)
        self.found.dots.append(dot)
        return self._block((dot.m, dot.n))

    def _combine(self, values: list[_Value], scalar: ast.expr = _UNKNOWN) -> _Value:
        """Broadcasts them."""
        columns = itertools.zip_longest(*(reversed(value.shape) for value in values), fillvalue=_ONE)
        shape = tuple(next((size for size in column if size is not _ONE), _ONE) for column in columns)[::-1]
        base = values[0].base if values else ""
        if shape:
            return replace(self._block(shape), base=base)
        small = sum(1 for _ in itertools.islice(ast.walk(scalar), _MAX_EXPRESSION_NODES)) < _MAX_EXPRESSION_NODES
        return _Value(scalar if small else _UNKNOWN, base=base)

    def _block(self, shape: Shape) -> _Value:
        if shape not in self.found.shapes:
            self.found.shapes.append(shape)
        return _Value(shape=shape)

    def _note_span(self, size: ast.expr, length: ast.expr) -> None:
        if isinstance(size, ast.Name) and not names(length) & {_UNKNOWN.id, *PROGRAM_IDS, *PROGRAM_COUNTS, size.id}:
            self.found.spans.setdefault(size.id, length)


def _as_limit(choice: ast.IfExp) -> ast.Call | None:
    """`a if a < b else b` as `min(a, b)`. Kernels spell it so, as older Tritons make a tensor of the call."""
    match choice.test:
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], [right]):
            sides, arms = [ast.dump(left), ast.dump(right)], [ast.dump(choice.body), ast.dump(choice.orelse)]
            if sorted(sides) == sorted(arms):
                is_smaller = (sides == arms) == isinstance(op, ast.Lt | ast.LtE)
                return ast.Call(ast.Name("min" if is_smaller else "max", ast.Load()), [left, right], [])
    return None


def _index(value: _Value, index: ast.expr) -> _Value:
    sizes = iter(value.shape)
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    shape = tuple(next(sizes, _ONE) if isinstance(part, ast.Slice) else _ONE for part in parts)
    return _Value(shape=shape + tuple(sizes), base=value.base) if value.shape else _Value()


def _transpose(value: _Value) -> _Value:
    return replace(value, shape=value.shape[::-1])


def _reduce(value: _Value, call: ast.Call) -> _Value:
    given = [constant(item) for item in (argument(call, None, "axis"), *call.args)]
    axis = next((number for number in given if number is not None), None)
    if axis is None:
        return _Value()
    kept = (_ONE,) if constant(argument(call, None, "keep_dims")) else ()
    axis %= len(value.shape)
    return _Value(shape=value.shape[:axis] + kept + value.shape[axis + 1 :])
