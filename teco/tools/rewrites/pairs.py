"""Loads and stores interleaved pairs in one access, as in rotary embeddings and complex numbers.

An access to every second element is not coalesced. So the even access is spelt for twice the lanes, and the values
are split or interleaved in registers. The lanes are the block's last axis.
"""

import ast
import contextlib
import itertools
from collections.abc import Callable

from teco.tools.knobs.footprint import footprint
from teco.tools.knobs.syntax import argument, called, calls, constant, find_all, last_word, names, parameters, stored
from teco.tools.rewrites.analysis.accesses import stored_between, tensors_of
from teco.tools.rewrites.analysis.algebra import Algebra, Polynomial, difference
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, address, bracketed, require, unused_name

_HELPER = "_even_and_odd"
_HELPER_BODY = ("return tl.split(tl.reshape(x, x.shape[:-1] + [x.shape[-1] // 2, 2]))",)
_MOST_ACCESSES = 200  # every two of them are compared


def join_pairs(draft: RewriteDraft) -> None:
    for kernel in sorted((each for each in draft.kernels if draft.can_extend(each, _HELPER)), key=lambda k: k.lineno):
        accesses = calls(kernel, "load", "store")
        if kernel not in draft.module.tree.body or len(accesses) > _MOST_ACCESSES:
            continue
        writer, joined = _PairWriter(draft, kernel), set[ast.Call]()
        for even, odd in itertools.permutations(accesses, 2):
            if called(even) == called(odd) and joined.isdisjoint({even, odd}):
                with contextlib.suppress(DeclinedError):
                    writer.join(even, odd)
                    joined |= {even, odd}
        if any(called(each) == "load" for each in joined):
            draft.add_helper(kernel, _HELPER, _HELPER_BODY)


class _PairWriter:
    """Joins the pairs of one kernel. A variable of the even lanes gets a twin for all lanes, just above it."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef) -> None:
        self.draft, self.module, self.kernel = draft, draft.module, kernel
        self.algebra = Algebra(draft.module)
        self.shapes = footprint(kernel, draft.module.kernels, {}).shape_of
        self.width = ""  # of the lanes of the pair at hand
        self.written: dict[tuple[ast.stmt, str], str] = {}  # the twins' values
        self.needed: dict[tuple[ast.stmt, str], str] = {}  # by the pair at hand
        self.halves: list[str] = []

    def join(self, even: ast.Call, odd: ast.Call) -> None:
        """Raises DeclinedError before any edit."""
        shape = self._shape(address(even))
        require(shape and shape == self._shape(address(odd)))
        self.width, self.needed = shape[-1], {}
        pointers = self._pointers(address(even), address(odd))
        options = self._options(even, odd)
        first, last = self._statements(even, odd)
        # A load moves up to its partner, and a store down.
        is_load = called(even) == "load"
        moved = names(first) if not is_load else set() if self.module.statement(even) is first else names(even)
        require(moved.isdisjoint(stored_between(self.kernel, first.lineno, last.lineno)))
        require(all(self.written.get(twin, value) == value for twin, value in self.needed.items()))
        values = [argument(each, 1, "value") or each for each in (even, odd)]
        require(is_load or any(map(self._has_lanes, values)))
        for (statement, name), value in self.needed.items():
            if (statement, name) not in self.written:
                self.draft.editor.insert_above(
                    statement.lineno, f"{self.draft.editor.indent(statement)}{name} = {value}\n"
                )
        self.written |= self.needed
        if is_load:
            self._load(even, odd, f"{_HELPER}(tl.load({', '.join([pointers, *options])}))")
        else:
            both = f"tl.interleave({', '.join(map(self.draft.editor.text, values))})"
            self.draft.editor.remove_lines(first)
            self.draft.editor.replace(last, f"tl.store({', '.join([pointers, both, *options])})")

    def _statements(self, even: ast.Call, odd: ast.Call) -> tuple[ast.stmt, ast.stmt]:
        """In their order. Nothing between them may depend on when the tensor is read or written."""
        first, last = sorted(map(self.module.statement, (even, odd)), key=lambda each: each.lineno)
        block, editor = self.module.block(first), self.draft.editor
        require(last in block and editor.owns_its_lines(first) and editor.owns_its_lines(last))
        if called(even) == "store":
            require(first is not last and all(isinstance(self.module.parents[each], ast.Expr) for each in (even, odd)))
            require(not calls(first, "load") and not calls(last, "load"))  # it may be one of a pair itself
        else:
            require(all(isinstance(each, ast.Assign | ast.AugAssign | ast.Expr) for each in (first, last)))
            require(
                not any(isinstance(outer, ast.IfExp) for each in (even, odd) for outer in self.module.ancestors(each))
            )
        span = ast.Module(block[block.index(first) : block.index(last) + 1], [])
        require(not (find_all(span, ast.Return) or calls(span, "debug_barrier", *ATOMICS)))
        require(not any(calls(each, "load", "store", *ATOMICS) for each in self.module.helpers(span)))
        tensors = tensors_of(self.draft, self.kernel, address(even))
        for other in calls(span, "store", *["load"] * (called(even) == "store")):
            require(other in (even, odd) or tensors.isdisjoint(tensors_of(self.draft, self.kernel, address(other))))
        return first, last

    def _load(self, even: ast.Call, odd: ast.Call, loading: str) -> None:
        editor, statements = self.draft.editor, [self.module.statement(each) for each in (even, odd)]
        first, last = sorted(statements, key=lambda each: each.lineno)
        plain = all(isinstance(each, ast.Assign) and each.value in (even, odd) for each in statements)
        targets = [
            ast.unparse(target) for each in statements if isinstance(each, ast.Assign) for target in each.targets
        ]
        between = {each.id for each in find_all(self.kernel, ast.Name) if first.lineno <= each.lineno < last.lineno}
        if plain and len(set(targets)) == 2 == len(targets) and between.isdisjoint(stored(last)):
            editor.replace(first, f"{', '.join(targets)} = {loading}")
            editor.remove_lines(last)
            return
        for access, word in ((even, "even"), (odd, "odd")):
            self.halves.append(unused_name(word, self.kernel, self.halves))
            editor.replace(access, self.halves[-1])
        editor.insert_above(first.lineno, f"{editor.indent(first)}{', '.join(self.halves[-2:])} = {loading}\n")

    def _pointers(self, even: ast.expr, odd: ast.expr) -> str:
        step, gap = self._half_step(even), difference(self.algebra.of(odd), self.algebra.of(even))
        if gap == step:
            return self._widened(even)
        # The author adds 1 where the stride belongs. Triton compiles the correction away if that is 1.
        stride = next((name for name in parameters(self.kernel) if step == {(name,): 1}), None)
        require(stride and stride not in stored(self.kernel) and gap == {(): 1})
        return f"{self._widened(even)} + {self._doubled(self._lanes(even))} % 2 * (1 - {stride})"

    def _lanes(self, node: ast.expr) -> ast.Call:
        ranges = [each for source in self.module.sources_of(self.kernel, [node]) for each in calls(source, "arange")]
        require(found := [each for each in ranges if self._has_lanes(each)])
        return found[0]

    def _half_step(self, node: ast.expr) -> Polynomial:
        """Half of what the value grows by from one lane to the next."""
        require(len(lane := self.algebra.of(self._lanes(node))) == 1)
        [atom] = next(iter(lane))
        terms = {term: factor for term, factor in self.algebra.of(node).items() if atom in term}
        require(terms and all(term.count(atom) == 1 and factor % 2 == 0 for term, factor in terms.items()))
        return {tuple(each for each in term if each != atom): factor // 2 for term, factor in terms.items()}

    def _options(self, even: ast.Call, odd: ast.Call) -> list[str]:
        """The mask and whatever else the two agree on, as keywords."""
        order = ("pointer", "mask", "other") if called(even) == "load" else ("pointer", "value", "mask")
        require(all(len(each.args) <= len(order) and not find_all(each, ast.Starred) for each in (even, odd)))
        require(not any(calls(address(each), "load") for each in (even, odd)))
        own, others = (
            dict(zip(order, each.args, strict=False)) | {item.arg or "**": item.value for item in each.keywords}
            for each in (even, odd)
        )
        require(own.keys() == others.keys() and "**" not in own)
        return [
            f"{word}={self._mask(value, others[word]) if word == 'mask' else self._shared(value, others[word])}"
            for word, value in own.items()
            if word not in ("pointer", "value")
        ]

    def _mask(self, even: ast.expr, odd: ast.expr) -> str:
        if not self._has_lanes(even):
            return self._shared(even, odd)
        match even, self.module.resolved(odd):
            case ast.Name(), _:
                return self._twin(even, "pairs", lambda value: self._mask(value, odd))
            case ast.Subscript(inner, index), ast.Subscript(other, same) if ast.dump(index) == ast.dump(same):
                return f"{_operand(self._mask(inner, other))}[{ast.unparse(index).strip('()')}]"
            case (ast.BinOp(a, ast.BitAnd(), b), ast.BinOp(c, ast.BitAnd(), d)) | (
                ast.BoolOp(ast.And(), [a, b]),
                ast.BoolOp(ast.And(), [c, d]),
            ):
                return f"{_operand(self._mask(a, c))} & {_operand(self._mask(b, d))}"
            case ast.Compare(index, [ast.Lt()], [bound]), ast.Compare(other, [ast.Lt()], [same]):
                return self._below(index, other, self._shared(bound, same))
        raise DeclinedError

    def _below(self, even: ast.expr, odd: ast.expr, bound: str) -> str:
        """The index counts elements, or else pairs."""
        if gap := difference(self.algebra.of(odd), self.algebra.of(even)):
            require(gap == self._half_step(even))
            return f"{self._widened(even)} < {bound}"
        with contextlib.suppress(DeclinedError):
            if self._half_step(even) == {(): 1}:  # the even element's mask serves both
                return f"{self._widened(even)} - {self._doubled(self._lanes(even))} % 2 < {bound}"
        is_long = any(
            last_word(each) == "int64"
            for node in self.module.sources_of(self.kernel, [even])
            for each in ast.walk(node)
        )
        return f"{self._doubled(even)} < 2 * {f'tl.cast({bound}, tl.int64)' if is_long else _operand(bound)}"

    def _shared(self, even: ast.expr, odd: ast.expr) -> str:
        """A value that is the same for both, and for all lanes."""
        require(not self._has_lanes(even) and not calls(even, "load") and self._are_equal(even, odd))
        return ast.unparse(even)

    def _are_equal(self, a: ast.expr, b: ast.expr) -> bool:
        if ast.dump(a) == ast.dump(b):
            return names(a).isdisjoint(stored_between(self.kernel, *sorted((a.lineno, b.lineno))))
        values = [self.module.resolved(each) for each in (a, b)]
        return values != [a, b] and self._are_equal(*values)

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
        return self._with_lanes(node, "doubled", self._doubled, lambda term: f"2 * {_operand(ast.unparse(term))}")

    def _with_lanes(
        self, node: ast.expr, suffix: str, lanes: Callable[[ast.expr], str], term: Callable[[ast.expr], str]
    ) -> str:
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
                a, b = (
                    ast.parse(lanes(each) if each is own else other(each), mode="eval").body for each in (left, right)
                )
                return ast.unparse(ast.BinOp(a, op, b))
        raise DeclinedError

    def _lanes_first(self, left: ast.expr, right: ast.expr) -> tuple[ast.expr, ast.expr]:
        require(self._has_lanes(left) != self._has_lanes(right))
        return (left, right) if self._has_lanes(left) else (right, left)

    def _twin(self, variable: ast.Name, suffix: str, respell: Callable[[ast.expr], str]) -> str:
        if not isinstance(value := self.module.definition(variable), ast.expr):
            raise DeclinedError
        twin = self.module.statement(value), unused_name(f"{variable.id}_{suffix}", self.kernel)
        text = respell(value)
        require(self.draft.editor.owns_its_lines(twin[0]) and self.needed.setdefault(twin, text) == text)
        return twin[1]

    def _shape(self, node: ast.expr) -> list[str]:
        return [ast.dump(size) for size in self.shapes.get(node, ())]

    def _has_lanes(self, node: ast.expr) -> bool:
        return self.width in self._shape(node)


def _operand(text: str) -> str:
    return bracketed(ast.parse(text, mode="eval").body, text)
