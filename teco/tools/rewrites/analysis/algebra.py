"""Integer expressions of a kernel or its host as polynomials, so that two spellings of one value compare equal."""

import ast
from collections import Counter

from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.syntax import (
    called,
    constant,
    division,
    find_all,
    last_word,
    mentioned,
    parameters,
    reads,
    stored,
)

# A sum of products: {("BLOCK", "pid"): 1, ("n",): -1} is BLOCK * pid - n.
Polynomial = dict[tuple[str, ...], int]
_MAX_TERMS = 16


class Algebra:
    """Expands integer expressions through the variables that they use."""

    def __init__(self, module: KernelModule) -> None:
        self.module = module
        self.atoms: dict[str, ast.AST] = {}
        self._expanded: dict[ast.expr, Polynomial] = {}

    def counts_blocks(self, count: ast.expr, length: Polynomial, sizes: list[Polynomial]) -> bool:
        """Whether `count` is `length / size` whenever that is a whole number."""
        parts = division(self.module.resolved(count))
        if not parts or self.of(parts[1]) not in sizes:
            return False
        rounded_up = _sum(length, self.of(parts[1]), {(): -1})
        floors = isinstance(self.module.resolved(count), ast.BinOp)
        return self.of(parts[0]) == length or (floors and self.of(parts[0]) == rounded_up)

    def of(self, node: ast.expr) -> Polynomial:
        if node not in self._expanded:
            self._expanded[node] = self._expand(node)
        return self._expanded[node]

    def _expand(self, node: ast.expr) -> Polynomial:
        match node:
            case ast.Constant(value=int(number)):
                return _sum({(): number})
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
                return (_sum if isinstance(op, ast.Add) else difference)(self.of(left), self.of(right))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                a, b = self.of(left), self.of(right)
                if len(a) * len(b) <= _MAX_TERMS:
                    return _sum(*({tuple(sorted(x + y)): a[x] * b[y]} for x in a for y in b))
            case ast.Subscript(value=inner, slice=ast.Tuple(elts=parts)) if any(
                isinstance(part, ast.Slice) for part in parts
            ):
                return self.of(inner)
            case ast.Subscript() if mentioned(node):
                return alone(f"[{mentioned(node)}]")
            case ast.Call(func=ast.Attribute(value=inner, attr="to"), args=[dtype]) if last_word(dtype) == "int64":
                return self.of(inner)
            case ast.Call(args=[low, size]) if called(node) == "arange" and constant(low) == 0:
                return alone(f"arange {last_word(length := self.module.resolved(size)) or ast.unparse(length)}")
            case ast.Call(args=[ast.Name(id=name), _]) if called(node) == "multiple_of":
                # `start = tl.multiple_of(start, BLOCK)` leaves a loop's counter as it was.
                loop = self.module.parents[self.module.statement(node)]
                if isinstance(loop, ast.For) and last_word(loop.target) == name and stored(loop).count(name) == 2:
                    return self._counter(name, loop)
            case ast.Name():
                return self._variable(node)
        scope = self.module.scope(node)
        if not isinstance(scope, ast.FunctionDef) or scope not in self.module.kernels.values():
            return self._atom(ast.unparse(node), node)
        settings = Counter([*parameters(scope), *stored(scope)])
        changing = [self._since_last_set(each) for each in reads(node) if settings[each.id] > 1]
        return self._atom(", ".join([ast.unparse(node), *changing]), node)

    def _variable(self, name: ast.Name) -> Polynomial:
        definition = self.module.definition(name)
        if isinstance(definition, ast.FunctionDef):
            return self._atom(name.id, name)
        if isinstance(definition, ast.For):
            return self._counter(name.id, definition)
        # In a kernel, a name that is set on several paths has no one value. A host's sizes are unpacked once.
        in_kernel = self.module.scope(name) in self.module.kernels.values()
        if definition is None:
            return self._atom(self._since_last_set(name) if in_kernel else name.id, name)
        return self.of(definition)

    def _since_last_set(self, name: ast.Name) -> str:
        """The same for two mentions with no assignment between them."""
        statement = self.module.statement(name)
        setters = [each for each in find_all(self.module.scope(name), ast.Name) if stored(each) == [name.id]]
        places = [(each.lineno, each.col_offset) for each in map(self.module.statement, setters)]
        last = max((each for each in places if each < (statement.lineno, statement.col_offset)), default=(0, 0))
        around = [each for each in self.module.ancestors(name) if isinstance(each, ast.For | ast.While)]
        loops = [(loop.lineno, loop is statement) for loop in around if name.id in stored(loop)]
        return f"{name.id} after {last} in {loops}"

    def _counter(self, name: str, loop: ast.For) -> Polynomial:
        return self._atom(f"{name} of line {loop.lineno}", loop)

    def _atom(self, text: str, node: ast.AST) -> Polynomial:
        self.atoms[text] = node
        return alone(text)


def alone(atom: str) -> Polynomial:
    return {(atom,): 1}


def difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum(a, {term: -factor for term, factor in b.items()})


def _sum(*polynomials: Polynomial) -> Polynomial:
    total: Counter[tuple[str, ...]] = Counter()
    for polynomial in polynomials:
        total.update(polynomial)
    return {term: factor for term, factor in total.items() if factor}
