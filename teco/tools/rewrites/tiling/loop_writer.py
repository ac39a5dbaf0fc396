"""Takes the statements that vary along a row out of a kernel, and repeats them in loops over the row's tiles.

Each reduction gets a loop with the statements that it needs, unless the loop before can serve it too. A last loop
makes the stores.
"""

import ast
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from teco.tools.knobs.module import constexprs
from teco.tools.knobs.syntax import called, calls, find_all, names, stored
from teco.tools.rewrites.analysis.accesses import stored_between
from teco.tools.rewrites.analysis.paths import is_static
from teco.tools.rewrites.draft import DeclinedError, RewriteDraft, require, unused_name
from teco.tools.rewrites.tiling.accumulators import START, TILE, LaneAccumulator, lane_accumulator
from teco.tools.rewrites.tiling.row_values import MAKERS, RowValues, operand_of, tile_of


@dataclass
class _RowLoop:
    """It stands at `line`, and repeats what it needs of `statements`. Without accumulators, it makes the stores."""

    line: int
    statements: list[ast.stmt]
    accumulators: Mapping[ast.Call, LaneAccumulator] = field(default_factory=dict)


class LoopWriter:
    """Makes the edits to one kernel's body."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef, row: RowValues) -> None:
        self._draft, self._editor, self._kernel, self._row = draft, draft.editor, kernel, row
        self._step = draft.indent_step(kernel.body[0])
        self._added: list[str] = []

    def write(self) -> None:
        self._edit(body := self._kernel.body)
        if not isinstance(body[-1], ast.Return):
            for line in self._lines(_RowLoop((body[-1].end_lineno or 0) + 1, body)):
                self._editor.insert_after(body[-1], line)

    def _edit(self, block: list[ast.stmt]) -> None:
        loops = self._reducing_loops(block)
        for statement in block:
            if statement.lineno in loops:
                self._draft.insert_before(statement, *self._lines(loops[statement.lineno]))
            elif isinstance(statement, ast.Return):
                self._draft.insert_before(statement, *self._lines(_RowLoop(statement.lineno, self._up_to(statement))))
            elif self._moves(statement):
                first = statement.lineno - len(self._editor.comments_above(statement.lineno))
                self._editor.remove_lines(ast.Pass(lineno=first, end_lineno=statement.end_lineno))
            elif isinstance(statement, ast.If):
                for arm in filter(None, (statement.body, statement.orelse)):
                    self._edit(arm)
                    if all(map(self._moves, arm)) and not self._editor.text(arm[0]).startswith("elif"):
                        self._editor.insert_after(arm[-1], "pass")

    def _moves(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return all(map(self._moves, statement.body + statement.orelse))
        return self._row.varies(statement)

    def _reducing_loops(self, block: list[ast.stmt]) -> dict[int, _RowLoop]:
        loops: list[_RowLoop] = []
        for statement in (each for each in block if not isinstance(each, ast.If) and self._row.reductions_in(each)):
            accumulators = {each: self._accumulator(statement, each) for each in self._row.reductions_in(statement)}
            loops.append(_RowLoop(statement.lineno, self._up_to(statement), accumulators))
            if len(loops) > 1 and (merged := self._merged(*loops[-2:])):
                loops[-2:] = [merged]
        return {loop.line: loop for loop in loops}

    def _merged(self, first: _RowLoop, second: _RowLoop) -> _RowLoop | None:
        """Unless the second needs a result of the first, or an early return may keep it from loading."""
        merged = _RowLoop(first.line, second.statements, {**first.accumulators, **second.accumulators})
        try:
            require(not any(first.line < each.lineno < second.line for each in find_all(self._kernel, ast.Return)))
            self._repeated(merged, merged.statements, set())
        except DeclinedError:
            return None
        return merged

    def _accumulator(self, statement: ast.stmt, reduction: ast.Call) -> LaneAccumulator:
        stem = next(iter(stored(statement)), f"row_{called(reduction)}").strip("_")

        def name_for(word: str) -> str:
            self._added.append(name := unused_name(f"{stem}_{word}", self._kernel, self._added))
            return name

        shape = self._row.shape(operand_of(reduction))
        require(all(names(size) <= set(constexprs(self._kernel)) for size in shape))
        sizes = [TILE if self._row.block in names(size) else ast.unparse(size) for size in shape]
        accumulator = lane_accumulator(reduction, sizes, name_for)
        self._editor.replace(reduction, accumulator.result)
        return accumulator

    def _up_to(self, statement: ast.stmt) -> list[ast.stmt]:
        """It, and those before it in each block around it."""
        blocks = itertools.takewhile(lambda each: each is not self._kernel, self._draft.module.earlier(statement))
        return [*(each for block in reversed(list(blocks)) if isinstance(block, list) for each in block), statement]

    def _lines(self, loop: _RowLoop) -> list[str]:
        lines = [line for each in loop.accumulators.values() for line in each.before]
        if body := self._repeated(loop, loop.statements, set()):
            lines += [f"for {START} in range(0, {self._row.block}, {TILE}):", *self._indented(body)]
        return lines

    def _repeated(self, loop: _RowLoop, statements: Sequence[ast.stmt], needed: set[str]) -> list[str]:
        """Goes backwards. `needed` holds the row's variables that later lines read, and then those that these do."""
        lines: list[str] = []
        for statement in reversed(statements):
            if isinstance(statement, ast.If):
                lines[:0] = self._repeated_branch(loop, statement, needed)
            elif not self._row.varies(statement):
                for call in (each for each in self._row.reductions_in(statement) if each in loop.accumulators):
                    needed |= self._inputs(loop, statement, operand := operand_of(call))
                    term = self._tiled(operand, ast.unparse(operand), ast.unparse)
                    lines[:0] = [line.format(term) for line in loop.accumulators[call].updates]
            elif needed.intersection(stored(statement)) or (calls(statement, "store") and not loop.accumulators):
                needed.difference_update(() if isinstance(statement, ast.AugAssign) else stored(statement))
                needed |= self._inputs(loop, statement, statement)
                lines[:0] = self._copy(statement)
        return lines

    def _repeated_branch(self, loop: _RowLoop, branch: ast.If, needed: set[str]) -> list[str]:
        arms, after = [], needed.copy()
        needed.clear()
        for arm in (branch.body, branch.orelse):
            leaves = bool(arm) and isinstance(arm[-1], ast.Return)
            arms.append([] if leaves else self._repeated(loop, arm, own := after.copy()))
            needed |= set() if leaves else own
        if not any(arms):
            return []
        # What only one arm sets is not visible after a branch that is taken at run time.
        require(is_static(self._kernel, branch.test) or self._row.variables.issuperset(stored(branch)))
        self._inputs(loop, branch, branch.test)
        otherwise = ["else:", *self._indented(arms[1])] if arms[1] else []
        return [f"if {ast.unparse(branch.test)}:", *self._indented(arms[0] or ["pass"]), *otherwise]

    def _inputs(self, loop: _RowLoop, statement: ast.stmt, node: ast.AST) -> set[str]:
        """The row's variables that it reads. The others must hold in the loop what they held at the statement."""
        changed = stored_between(self._kernel, *sorted((statement.lineno, loop.line)))
        require(changed.isdisjoint(names(node) - self._row.variables))
        return names(node) & self._row.variables

    def _copy(self, statement: ast.stmt) -> list[str]:
        """With its comments, and without its indentation."""
        lines = self._editor.lines[statement.lineno - 1 : statement.end_lineno]
        text = self._tiled(statement, "\n".join(lines), lambda part: self._editor.text(part).replace("\r\n", "\n"))
        own = [line.removeprefix(self._editor.indent(statement)) for line in text.split("\n")]
        return [*self._editor.comments_above(statement.lineno), *own]

    def _tiled(self, node: ast.AST, text: str, spell: Callable[[ast.expr], str]) -> str:
        """The node's text, with each block of the row cut to a tile."""
        makers = {spell(call): call for call in calls(node, *MAKERS) if self._row.varies(call)}
        for old, call in makers.items():
            text = text.replace(old, tile_of(self._draft, call, spell, self._row.block, TILE, START))
        return text

    def _indented(self, lines: Sequence[str]) -> list[str]:
        return [self._step + line for line in lines]
