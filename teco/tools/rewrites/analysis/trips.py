"""Comparisons that follow a loop's counter, such as a causal mask or a window, and the trips where they turn."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from teco.tools.knobs.footprint import Shape, footprint
from teco.tools.knobs.module import constexprs
from teco.tools.knobs.syntax import (
    assignments,
    called,
    calls,
    constant,
    evaluate,
    find_all,
    is_variable,
    last_word,
    names,
    stored,
)
from teco.tools.rewrites.analysis.loops import CountedLoop
from teco.tools.rewrites.analysis.paths import is_static
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, bracketed, negated, require


@dataclass(frozen=True)
class Turn:
    """A comparison that changes once in each lane, as the counter grows. Its limits are known before the loop."""

    check: ast.Compare
    holds_first: bool  # and is false afterwards
    begins: str  # below this value of the counter, no lane has turned
    ends: str  # from this one on, all have
    varies: bool  # between programs
    options: tuple[tuple[ast.expr, bool], ...]  # the compile-time tests around it, with the outcomes that lead to it

    @property
    def condition(self) -> str:
        """Under which the kernel makes the comparison at all."""
        tests = [test if outcome else negated(test) for test, outcome in self.options]
        return ast.unparse(tests[0]) if len(tests) == 1 else " and ".join(bracketed(t, ast.unparse(t)) for t in tests)


def turns(
    draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop, *, also_unused: bool = False
) -> Iterator[Turn]:
    """Of the comparisons that some launch makes, or of all."""
    launches = [
        {name: float(n) for name, n in each.constants.items() if isinstance(n, int)} for each in draft.kernels[kernel]
    ]
    shapes = footprint(kernel, draft.module.kernels, {}).shape_of
    for check in sorted(find_all(loop.node, ast.Compare), key=lambda each: (each.lineno, each.col_offset)):
        with contextlib.suppress(DeclinedError):
            require(check not in ast.walk(loop.steps))
            turn = _Difference(draft, kernel, loop, shapes).turn(check)
            skipped = [
                any(evaluate(test, flags) == (not outcome) for test, outcome in turn.options) for flags in launches
            ]
            if also_unused or not (launches and all(skipped)):
                yield turn


def end_within(draft: RewriteDraft, loop: CountedLoop, name: str, limits: Iterable[tuple[str, str]]) -> list[str]:
    """Lines that set a variable to the least of the loop's stop and the limits, each under its condition, if any.

    It keeps the counter's type, and never lies before the start.
    """
    start = ast.unparse(loop.start) if loop.start else "0"
    lines = [f"{name} = tl.maximum({ast.unparse(loop.stop)}, {start})"]
    for condition, limit in dict.fromkeys(limits):
        line = f"{name} = tl.minimum({name}, tl.maximum({limit}, {start})).to({name}.dtype)"
        lines += [f"if {condition}:", draft.indent_step(loop.node) + line] if condition else [line]
    return lines


def trips_before(draft: RewriteDraft, loop: CountedLoop, value: str) -> str:
    """How many trips have a counter below `value`, which is not before the start."""
    distance = f"{value} - {draft.operand(loop.start)}" if loop.start and constant(loop.start) != 0 else value
    return f"tl.cdiv({distance}, {ast.unparse(loop.step)})" if loop.step and constant(loop.step) != 1 else distance


def counter_after(draft: RewriteDraft, loop: CountedLoop, trips: str) -> str:
    start = f"{draft.operand(loop.start)} + " if loop.start and constant(loop.start) != 0 else ""
    return start + trips + (f" * {draft.operand(loop.step)}" if loop.step and constant(loop.step) != 1 else "")


def set_range(draft: RewriteDraft, loop: CountedLoop, start: str, stop: str, step: str = "") -> None:
    """Without a `step`, it keeps its own."""
    editor = draft.editor
    bounds = [start, stop, step or (editor.text(loop.step) if loop.step else "")]
    options = [f"{item.arg}={editor.text(item.value)}" for item in loop.steps.keywords]
    editor.replace(loop.steps, f"{editor.text(loop.steps.func)}({', '.join(filter(None, bounds + options))})")


@dataclass(frozen=True)
class _Term:
    """A part of a sum that is the same in every trip."""

    sign: int
    text: str
    kind: str = "scalar"  # or "block", or "lanes" for an arange, whose text is its size


class _Difference:
    """One side of a comparison less the other, as a multiple of the counter plus terms that stay the same."""

    def __init__(
        self, draft: RewriteDraft, kernel: ast.FunctionDef, loop: CountedLoop, shapes: Mapping[ast.expr, Shape]
    ) -> None:
        self._draft, self._kernel, self._loop, self._shapes = draft, kernel, loop, shapes
        self._changing = set(stored(loop.node))
        self._counters: list[_Term] = []  # each with what it is multiplied by
        self._terms: list[_Term] = []
        self._number = 0
        self._varies = False

    def turn(self, check: ast.Compare) -> Turn:
        require(len(check.ops) == 1 and isinstance(op := check.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE))
        sign = 1 if isinstance(op, ast.Lt | ast.LtE) else -1
        self._add(check.left, sign)
        self._add(check.comparators[0], -sign)
        self._number -= isinstance(op, ast.LtE | ast.GtE)  # it now holds where the difference is below 0
        require(len(self._counters) == 1 and self._counter_stays() and self._is_positive(self._loop.step))
        counter = self._counters[0]
        limits = [self._limit(counter.sign, is_highest) for is_highest in (False, True)]
        if counter.text:  # the division rounds towards 0, which is right only for counters from 0 on
            require(evaluate(self._loop.start or ast.Constant(0), {}) >= 0)
            limits = [f"tl.cdiv({limit}, {counter.text})" for limit in limits]
        return Turn(check, counter.sign > 0, limits[0], limits[1], self._varies, tuple(self._options(check))[::-1])

    def _add(self, node: ast.expr, sign: int) -> None:
        module, counter = self._draft.module, self._loop.counter
        match node:
            case _ if (value := constant(node)) is not None:
                self._number += sign * value
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                self._add(left, sign)
                self._add(right, sign if isinstance(op, ast.Add) else -sign)
            case ast.Subscript(inner, ast.Tuple(parts)) if {*map(ast.unparse, parts)} <= {":", "None"}:
                self._add(inner, sign)
            case ast.Name(name) if name == counter:
                self._counters.append(_Term(sign, ""))
            case ast.BinOp(a, ast.Mult(), b) if is_variable(a, counter) or is_variable(b, counter):
                size = b if is_variable(a, counter) else a
                require(self._is_positive(size))
                self._counters.append(_Term(sign, ast.unparse(size)))
            case ast.Name(name) if name in self._changing:
                if not isinstance(definition := module.definition(node), ast.expr):
                    raise DeclinedError
                self._add(definition, sign)
            case _:
                self._add_term(node, sign)

    def _add_term(self, node: ast.expr, sign: int) -> None:
        require(self._changing.isdisjoint(names(node)) and not calls(node, "load") and not self._may_be_fraction(node))
        lanes = self._draft.module.resolved(node)
        if isinstance(lanes, ast.Call) and called(lanes) == "arange" and len(lanes.args) == 2:
            require(constant(lanes.args[0]) == 0)
            self._terms.append(_Term(sign, self._draft.operand(lanes.args[1]), "lanes"))
            return
        self._varies |= self._draft.depends_on(self._kernel, node, "program_id", "load")
        is_block = bool(self._shapes.get(node))
        text = ast.unparse(node)
        self._terms.append(_Term(sign, text, "block") if is_block else _Term(sign, bracketed(node, text)))

    def _is_positive(self, node: ast.expr | None) -> bool:
        """As a block size is, a count of programs, or a product of those."""
        sizes = {size.id for shape in self._shapes.values() for size in shape if isinstance(size, ast.Name)}
        match node:
            case ast.Name(name) if name in sizes and name in constexprs(self._kernel):
                return name not in stored(self._kernel)
            case ast.Name(name) if (
                name not in self._changing and (value := self._draft.module.resolved(node)) is not node
            ):
                return self._is_positive(value)
            case ast.BinOp(left, ast.Mult(), right):
                return self._is_positive(left) and self._is_positive(right)
        return node is None or called(node) == "num_programs" or (constant(node) or 0) > 0

    def _may_be_fraction(self, node: ast.expr) -> bool:
        """A limit is rounded as if all were integers."""
        draft, launches = self._draft, self._draft.kernels[self._kernel]
        behind = draft.variables_behind(self._kernel, node)
        floats = {name for each in launches for name, dtype in each.pointers.items() if "float" in dtype}
        floats |= {name for each in launches for name, value in each.non_pointers.items() if isinstance(value, float)}
        parts = [part for source in draft.module.sources_of(self._kernel, [node]) for part in ast.walk(source)]
        return not behind.isdisjoint(floats) or any(
            isinstance(part, ast.Div) or isinstance(getattr(part, "value", 0), float) or "float" in last_word(part)
            for part in parts
        )

    def _counter_stays(self) -> bool:
        """`start = tl.multiple_of(start, BLOCK)` leaves it as it was."""
        node, counter = self._loop.node, self._loop.counter
        values = [value for each in node.body for target, value in assignments(each) if is_variable(target, counter)]
        hints = [each for each in values if isinstance(each, ast.Call) and called(each) == "multiple_of"]
        return stored(node).count(counter) == 1 + sum(any(is_variable(a, counter) for a in h.args[:1]) for h in hints)

    def _limit(self, direction: int, is_highest: bool) -> str:
        """The lowest or the highest multiple of the counter at which a lane turns."""
        number, parts = -direction * self._number + (direction < 0), []
        for term in self._terms:
            sign = -direction * term.sign
            takes_most = (sign > 0) == is_highest
            if term.kind != "lanes":
                parts.append(
                    (sign, f"tl.{'max' if takes_most else 'min'}({term.text})" if term.kind == "block" else term.text)
                )
            elif takes_most:
                parts.append((sign, term.text))
                number -= sign
        parts.sort(key=lambda part: -part[0])
        parts += [(number, str(abs(number)))] * bool(number or not parts)
        parts[0] = parts[0][0], f"tl.cast({parts[0][1]}, tl.int64)"  # 2**31 - 1 often stands for no limit
        return "".join(f" {'-' if sign < 0 else '+'} {text}" for sign, text in parts).removeprefix(" + ").strip()

    def _options(self, check: ast.Compare) -> Iterator[tuple[ast.expr, bool]]:
        inner: ast.AST = check
        for outer in self._draft.module.ancestors(check):
            if outer is self._loop.node:
                return
            if (
                isinstance(outer, ast.If | ast.IfExp)
                and inner is not outer.test
                and is_static(self._kernel, outer.test)
            ):
                require(self._changing.isdisjoint(names(outer.test)))
                yield outer.test, inner in outer.body if isinstance(outer, ast.If) else inner is outer.body
            inner = outer
