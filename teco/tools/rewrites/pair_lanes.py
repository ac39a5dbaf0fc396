"""Spells an access to the even elements anew, for all elements. The lanes are the last axis of its block."""

import ast
import contextlib
from collections.abc import Callable

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.module import constexprs
from teco.tools.knobs.syntax import called, calls, constant, find_all, last_word, names, parameters, stored
from teco.tools.rewrites.analysis.accesses import stored_between
from teco.tools.rewrites.analysis.algebra import Algebra, Polynomial, difference
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, address, bracketed, require, unused_name

_Spelling = Callable[[ast.expr], str]


class PairLanes:
    """Those of one kernel. A variable of the even lanes gets a twin for all lanes, just above it."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
        self.draft, self.kernel, self._module = draft, kernel, draft.module
        self._algebra = Algebra(draft.module)
        self._shapes = footprint(kernel, draft.module.kernels, {}).shape_of
        self._written: dict[tuple[ast.stmt, str], str] = {}  # the twins' values
        self._needed: dict[tuple[ast.stmt, str], str] = {}  # by the access at hand
        self._even: ast.Call  # the access at hand

    def takes_every_second(self, access: ast.Call) -> bool:
        self._even = access
        try:
            return all(factor % 2 == 0 for factor in self._step(address(access)).values())
        except DeclinedError:
            return False

    def has_lanes(self, node: ast.expr, of: ast.Call | None = None) -> bool:
        return any(width in self._shape(node) for width in self._shape(address(of or self._even))[-1:])

    def arguments(self, even: ast.Call, odd: ast.Call) -> list[str]:
        """The pointers and keywords of the joint access. It writes their twins, unless it raises DeclinedError."""
        self._even, self._needed = even, {}
        require(self._shape(address(even)) == self._shape(address(odd)))
        found = [self._pointers(address(even), address(odd)), *self._keywords(even, odd)]
        require(all(self._written.get(twin, value) == value for twin, value in self._needed.items()))
        editor = self.draft.editor
        for (statement, name), value in self._needed.items():
            if (statement, name) not in self._written:
                editor.insert_above(statement.lineno, f"{editor.indent(statement)}{name} = {value}\n")
        self._written |= self._needed
        return found

    def _pointers(self, even: ast.expr, odd: ast.expr) -> str:
        require(not calls(even, "load") and not calls(odd, "load"))
        if self._is_halfway(even, odd):
            return self._widened(even)
        # The author adds 1 where the stride belongs. Triton compiles the correction away if that is 1.
        stride = next((name for name in parameters(self.kernel) if self._step(even) == {(name,): 2}), None)
        require(stride and stride not in stored(self.kernel) and self._gap(even, odd) == {(): 1})
        return f"{self._widened(even)} + {self._doubled(self._range(even))} % 2 * (1 - {stride})"

    def _keywords(self, even: ast.Call, odd: ast.Call) -> list[str]:
        order = ("pointer", "mask", "other") if called(even) == "load" else ("pointer", "value", "mask")
        require(all(len(each.args) <= len(order) and not find_all(each, ast.Starred) for each in (even, odd)))
        own, others = (
            dict(zip(order, each.args, strict=False)) | {item.arg or "**": item.value for item in each.keywords}
            for each in (even, odd)
        )
        require(own.keys() == others.keys() and "**" not in own)
        return [
            f"{word}={(self._mask if word == 'mask' else self._shared)(value, others[word])}"
            for word, value in own.items()
            if word not in ("pointer", "value")
        ]

    def _mask(self, even: ast.expr, odd: ast.expr) -> str:
        if not self.has_lanes(even):
            return self._shared(even, odd)
        needed = dict(self._needed)
        with contextlib.suppress(DeclinedError):
            return self._respelt_mask(even, odd)
        self._needed = needed
        require(self._are_equal(even, odd))
        return self._repeated(even)  # its accesses are coalesced, but only a pair wide

    def _respelt_mask(self, even: ast.expr, odd: ast.expr) -> str:
        match even, self._module.resolved(odd):
            case ast.Name(), _:
                return self._twin(even, "pairs", lambda value: self._respelt_mask(value, odd))
            case ast.Subscript(inner, ast.Tuple(parts) as index), ast.Subscript(other, same):
                require(ast.dump(index) == ast.dump(same) and isinstance(parts[-1], ast.Slice))
                return f"{_operand(self._mask(inner, other))}[{', '.join(map(ast.unparse, parts))}]"
            case (ast.BinOp(a, ast.BitAnd(), b), ast.BinOp(c, ast.BitAnd(), d)) | (
                ast.BoolOp(ast.And(), [a, b]),
                ast.BoolOp(ast.And(), [c, d]),
            ):
                return f"{_operand(self._mask(a, c))} & {_operand(self._mask(b, d))}"
            case ast.Compare(index, [ast.Lt()], [bound]), ast.Compare(other, [ast.Lt()], [same]):
                limit = self._shared(bound, same)
                if self._is_halfway(index, other):  # it counts elements
                    return f"{self._widened(index)} < {limit}"
                require(not self._gap(index, other) and self._step(index) == {(): 1})
                return f"{self._doubled(index)} < {self._twice(bound)}"
        raise DeclinedError

    def _shared(self, even: ast.expr, odd: ast.expr) -> str:
        """A value that is the same for both, and for all lanes."""
        require(not self.has_lanes(even) and not calls(even, "load") and self._are_equal(even, odd))
        return ast.unparse(even)

    def _are_equal(self, a: ast.expr, b: ast.expr) -> bool:
        if ast.dump(a) == ast.dump(b) and not calls(a, "load"):
            return names(a).isdisjoint(stored_between(self.kernel, *sorted((a.lineno, b.lineno))))
        values = [self._module.resolved(each) for each in (a, b)]
        return values != [a, b] and self._are_equal(*values)

    def _gap(self, even: ast.expr, odd: ast.expr) -> Polynomial:
        return difference(self._algebra.of(odd), self._algebra.of(even))

    def _is_halfway(self, even: ast.expr, odd: ast.expr) -> bool:
        """Whether the odd value lies midway to the next lane's even one."""
        return {term: 2 * factor for term, factor in self._gap(even, odd).items()} == self._step(even)

    def _step(self, node: ast.expr) -> Polynomial:
        """What the value grows by from one lane to the next."""
        require(len(lane := self._algebra.of(self._range(node))) == 1)
        [atom] = next(iter(lane))
        terms = {term: factor for term, factor in self._algebra.of(node).items() if atom in term}
        require(terms and all(term.count(atom) == 1 for term in terms))
        return {tuple(each for each in term if each != atom): factor for term, factor in terms.items()}

    def _range(self, node: ast.expr) -> ast.Call:
        """The `tl.arange` that makes its lanes."""
        ranges = [each for source in self._module.sources_of(self.kernel, [node]) for each in calls(source, "arange")]
        require(found := [each for each in ranges if self.has_lanes(each)])
        return found[0]

    def _widened(self, node: ast.expr) -> str:
        """With lane `j` in the place of twice lane `i`."""
        match node:
            case ast.BinOp(left, ast.Mult(), right):
                lanes, factor = self._lanes_first(left, right)
                match factor:
                    case _ if constant(factor) == 2:
                        return self._doubled(lanes)
                    case ast.BinOp(a, ast.Mult(), b) if 2 in (constant(a), constant(b)):
                        rest = b if constant(a) == 2 else a
                        return f"{_operand(self._doubled(lanes))} * {_operand(ast.unparse(rest))}"
        return self._with_lanes(node, "pairs", self._widened, ast.unparse)

    def _doubled(self, node: ast.expr) -> str:
        """Twice the value, likewise."""
        match node:
            case ast.Call(args=[low, size]) if called(node) == "arange" and constant(low) == 0:
                return f"tl.arange(0, 2 * {_operand(ast.unparse(size))})"
        return self._with_lanes(node, "doubled", self._doubled, self._twice)

    def _repeated(self, node: ast.expr) -> str:
        """Each lane's value twice in a row."""
        if not self.has_lanes(node):
            require(not calls(node, "load"))
            return ast.unparse(node)
        match node:
            case ast.Call() if called(node) == "arange":
                return f"{self._doubled(node)} // 2"
            case ast.Compare(left, ops, rest):
                return ast.unparse(
                    ast.Compare(_parsed(self._repeated(left)), ops, [*map(_parsed, map(self._repeated, rest))])
                )
            case ast.BinOp(left, op, right):
                return ast.unparse(ast.BinOp(_parsed(self._repeated(left)), op, _parsed(self._repeated(right))))
        return self._with_lanes(node, "repeated", self._repeated, ast.unparse)

    def _twice(self, node: ast.expr) -> str:
        """The author may double it only after a cast, or not at all, so 32 bits may not hold it."""
        is_known = names(node) <= set(constexprs(self.kernel))
        return f"2 * {_operand(ast.unparse(node)) if is_known else f'tl.cast({ast.unparse(node)}, tl.int64)'}"

    def _with_lanes(self, node: ast.expr, suffix: str, lanes: _Spelling, term: _Spelling) -> str:
        """Respells the one operand that has the lanes, and the terms that are added to it."""
        match node:
            case ast.Name():
                return self._twin(node, suffix, lanes)
            case ast.Subscript(inner, ast.Tuple(parts)):
                return f"{_operand(lanes(inner))}[{', '.join(map(ast.unparse, parts))}]"
            case ast.Call(ast.Attribute(inner, "to"), [dtype]) if last_word(dtype) == "int64":
                return f"{_operand(lanes(inner))}.to({ast.unparse(dtype)})"
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
                own, _ = self._lanes_first(left, right)
                other = ast.unparse if isinstance(op, ast.Mult) else term
                a, b = (_parsed(lanes(each) if each is own else other(each)) for each in (left, right))
                return ast.unparse(ast.BinOp(a, op, b))
        raise DeclinedError

    def _lanes_first(self, left: ast.expr, right: ast.expr) -> tuple[ast.expr, ast.expr]:
        require(self.has_lanes(left) != self.has_lanes(right))
        return (left, right) if self.has_lanes(left) else (right, left)

    def _twin(self, variable: ast.Name, suffix: str, respell: _Spelling) -> str:
        if not isinstance(value := self._module.definition(variable), ast.expr):
            raise DeclinedError
        twin = self._module.statement(value), unused_name(f"{variable.id}_{suffix}", self.kernel)
        text = respell(value)
        require(self.draft.editor.owns_its_lines(twin[0]) and self._needed.setdefault(twin, text) == text)
        return twin[1]

    def _shape(self, node: ast.expr) -> list[str]:
        return [ast.dump(size) for size in self._shapes.get(node, ())]


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _operand(text: str) -> str:
    return bracketed(_parsed(text), text)
