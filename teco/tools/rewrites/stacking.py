"""Edits a kernel's body so that one program does the work of several, along one axis of the grid.

Every value that depends on that axis gets a leading dimension of rows. A scalar becomes a column, so that it
broadcasts against a vector as it did before. All other values stay as they are.
"""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from teco.tools.knobs.syntax import argument, assignments, called, constant, names, parameters, stored
from teco.tools.rewrites.analysis.elementwise import is_elementwise
from teco.tools.rewrites.analysis.paths import is_static
from teco.tools.rewrites.draft import ATOMICS, DeclinedError, RewriteDraft, bracketed, number, program_axis, require

ROWS = "ROWS_PER_PROGRAM"
NEW_NAMES = (ROWS, "row_count", "row_numbers", "row_exists")
_REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")
_SCANS = ("cumsum", "cumprod")


@dataclass(frozen=True)
class _StackedValue:
    rank: int = 0  # as the author wrote it
    per_row: bool = False
    start: ast.expr | None = None  # the number or the `tl.zeros` that it comes from, which could be given rows


def stacking_edits(draft: RewriteDraft, kernel: ast.FunctionDef, axis: int) -> list[Callable[[], None]]:
    """The edits, in order. Raises DeclinedError if rows may differ in a loop's trips, or if a shape is not clear."""
    starts: set[ast.expr] = set()
    while True:
        known = len(starts)
        stacker = _Stacker(draft, kernel, axis, starts)
        stacker.run(kernel.body)
        if len(starts) == known:
            return stacker.edits[::-1]  # of two edits to one node, the editor makes the earlier one last


class _Stacker:
    """One walk through the kernel. It adds to `starts` the first values of variables that later depend on the row."""

    def __init__(self, draft: RewriteDraft, kernel: ast.FunctionDef, axis: int, starts: set[ast.expr]) -> None:
        self.draft, self.editor, self.kernel, self.axis, self.starts = draft, draft.editor, kernel, axis, starts
        self.variables = dict.fromkeys(parameters(kernel), _StackedValue())
        self.edits: list[Callable[[], None]] = []
        self.some_returned = False
        self.taken: list[str] = []  # the masks of the branches around the current statement
        self.flattened: set[ast.stmt] = set()

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name() as variable], node) | ast.AugAssign(ast.Name() as variable, _, node) if (
                    self.taken
                ):
                    self._assign_where_taken(statement, variable, node)
                case ast.Assign() | ast.AnnAssign() if not self.taken:
                    for target, value in [(target, self._assigned(node)) for target, node in assignments(statement)]:
                        self.variables |= dict.fromkeys(stored(target), value)
                case ast.AugAssign(target=ast.Name(id=name) as target, value=node):
                    before = self.value(target)
                    self.variables[name] = after = self._combine([target, node])
                    require(not before.per_row or max(before.rank, 1) >= after.rank)
                case ast.If():
                    self._branch(statement)
                case ast.For(target=ast.Name(id=counter), iter=ast.Call(args=bounds), orelse=[]):
                    require(not self._combine(bounds).per_row)
                    before_loop = dict(self.variables)
                    self.variables[counter] = _StackedValue()
                    self.run(statement.body)
                    self._merge(before_loop, is_settled=False)
                case ast.Expr(value=node):
                    self.value(node)
                case ast.Return(value=None) | ast.Pass():
                    pass
                case _:
                    raise DeclinedError

    def _assigned(self, node: ast.expr) -> _StackedValue:
        if type(first := number(node)) not in (int, float):
            return self.value(node)
        if node in self.starts:
            dtype = "float32" if isinstance(first, float) else "int32"
            self._change(node, lambda text: f"tl.full([{ROWS}, 1], {text}, tl.{dtype})")
        return _StackedValue(per_row=node in self.starts, start=node)

    def _branch(self, branch: ast.If) -> None:
        if not self.value(branch.test).per_row:
            before = dict(self.variables)
            self.run(branch.body)
            taken, self.variables = self.variables, before
            self.run(branch.orelse)
            self._merge(taken, is_static(self.kernel, branch.test))
            return
        tests = branch.test.values if isinstance(branch.test, ast.BoolOp) else [branch.test]
        require(all(isinstance(test, ast.Compare) for test in tests))
        if isinstance(branch.body[0], ast.Return):
            self._early_return(branch)
        else:
            self._both_arms(branch)

    def _early_return(self, branch: ast.If) -> None:
        """The rows that would return go on, but touch no memory."""
        require(branch in self.kernel.body and not branch.orelse)
        test = self._edited(branch.test)
        self._change(branch, lambda text: "  ".join([f"row_exists &= ~({test()})", *re.findall("#.*", text)]))
        self.some_returned = True

    def _both_arms(self, branch: ast.If) -> None:
        """All rows run both arms, and a mask says for which of them each counts."""
        outer, name = self.taken[-1:], f"taken_{len(self.taken) + 1}" if self.taken else "taken"
        require(
            name not in stored(self.kernel) and not any(isinstance(n, ast.For | ast.Return) for n in ast.walk(branch))
        )
        require(all(self.editor.owns_its_lines(arm[0]) for arm in (branch.body, branch.orelse) if arm))
        test = self._edited(branch.test)
        self._change(branch.test, lambda _: "\0")
        self.taken.append(name)
        self.run(branch.body + branch.orelse)
        self.taken.pop()
        indent, deeper = self.editor.indent(branch), self.editor.indent(branch.body[0])
        require(not branch.orelse or self.editor.indent(branch.orelse[0]) in (indent, deeper))

        def flattened(text: str) -> str:
            arms = text.partition("\0")[2].partition(":")[2]
            otherwise = f"\n{deeper}{name} = {' & '.join([*outer, f'~{name}'])}"
            arms = re.sub(rf"\n{indent}else\s*:", otherwise, arms, count=1).replace(f"\n{deeper}", f"\n{indent}")
            return f"{name} = {f'{outer[0]} & ({test()})' if outer else test()}{arms}"

        def under_else(text: str) -> str:
            return f"else:\n{indent}{re.sub('^elif ', 'if ', text)}".replace(f"\n{indent}", f"\n{deeper}")

        if branch.orelse and self._is_elif(branch.orelse[0]) and branch.orelse[0] not in self.flattened:
            self._change(branch.orelse[0], under_else)
        self._change(branch, flattened)
        self.flattened.add(branch)
        if self._is_elif(branch):
            self._change(branch, under_else)

    def _is_elif(self, statement: ast.stmt) -> bool:
        return isinstance(statement, ast.If) and self.editor.text(statement).startswith("elif")

    def _assign_where_taken(self, statement: ast.stmt, name: ast.Name, node: ast.expr) -> None:
        operator = ast.unparse(statement).split()[1].removesuffix("=")  # of `+=` and the like
        value = self._combine([name, node]) if operator else self.value(node)
        if old := self.variables.get(name.id):
            require(max(old.rank, 1) == max(value.rank, 1))
            taken, edited = self.taken[-1] + _lifting(1, value.rank), self._edited(node)

            def selected(_: str) -> str:
                new = f"{name.id} {operator} {bracketed(node, edited())}" if operator else edited()
                return f"{name.id} = tl.where({taken}, {new}, {name.id})"

            self._change(statement, selected)
            value = _StackedValue(max(old.rank, value.rank), per_row=True)
        self.variables[name.id] = replace(value, start=None)

    def _merge(self, other: dict[str, _StackedValue], is_settled: bool) -> None:
        for name, value in other.items():
            self.variables[name] = self._either(value, self.variables.get(name, value), is_settled)

    def _either(self, a: _StackedValue, b: _StackedValue, is_settled: bool) -> _StackedValue:
        """Unless the compiler takes just one of two paths, a value must have the same shape on both."""
        require(a.rank == b.rank or max(a.rank, b.rank) == 1)
        if a.per_row != b.per_row:
            start = (b if a.per_row else a).start
            if start:
                self.starts.add(start)
            require(start or is_settled)
        return _StackedValue(max(a.rank, b.rank), a.per_row or b.per_row, a.start if a.start is b.start else None)

    def value(self, node: ast.expr) -> _StackedValue:
        match node:
            case ast.Name(id=name):
                return self.variables.get(name, _StackedValue())
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return _StackedValue()
            case ast.Constant(value=value) if value is not None:
                return _StackedValue()
            case ast.BinOp() | ast.Compare() | ast.BoolOp() | ast.UnaryOp():
                result = self._combine([part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])
                require(not (result.per_row and isinstance(getattr(node, "op", None), ast.Not)))
                return result
            case ast.IfExp(test=test, body=body, orelse=orelse):
                require(not self.value(test).per_row)
                return self._either(self.value(body), self.value(orelse), is_static(self.kernel, test))
            case ast.Attribute(value=owner, attr=attribute):
                require(attribute != "T" and (not self.value(owner).per_row or attribute == "dtype"))
                return _StackedValue()
            case ast.Subscript(value=inner, slice=index):
                block, parts = self.value(inner), index.elts if isinstance(index, ast.Tuple) else [index]
                spelt = list(map(ast.unparse, parts))
                require(set(spelt) <= {":", "None"} and (block.rank or not block.per_row))
                if block.per_row:
                    self._change(index, lambda text: f":, {text}")
                return _StackedValue(block.rank + spelt.count("None"), block.per_row)
            case ast.Call():
                return self._call(node)
        raise DeclinedError

    def _call(self, call: ast.Call) -> _StackedValue:
        word, owner = called(call), call.func.value if isinstance(call.func, ast.Attribute) else None
        receiver = [owner] if (owner and names(owner) & self.variables.keys()) or isinstance(owner, ast.Call) else []
        operands = [*filter(None, receiver), *call.args, *(item.value for item in call.keywords)]
        if word in ("program_id", "num_programs"):
            require((axis := constant(argument(call, 0, "axis"))) is not None)
            if axis == self.axis:
                self._change(call, lambda _: "row_numbers" if word == "program_id" else "row_count")
            return _StackedValue(per_row=program_axis(call) == self.axis)
        if word == "arange":
            return _StackedValue(1)
        if word in ("zeros", "full"):
            return self._filled(call)
        if word in ("load", "store", *ATOMICS):
            require(not receiver)
            return self._access(call, operands)
        if owner and word in (*_REDUCTIONS, *_SCANS) and operands:
            return self._along_axis(call, operands[0], argument(call, 1 - len(receiver), "axis"))
        if word in ("multiple_of", "max_contiguous") and call.args:
            hinted = self.value(call.args[0])
            if hinted.per_row:  # the promise was about another shape
                bare = self._edited(call.args[0])
                self._change(call, lambda _: bracketed(call.args[0], bare()))
            return hinted
        result = self._combine(operands)
        if word in ("min", "max") and result.per_row:
            require(len(operands) == 2)
            self._change(call.func, lambda _: f"tl.{word}imum")
        require(word in ("min", "max") or is_elementwise(self.draft, call))
        return replace(result, start=None)

    def _filled(self, call: ast.Call) -> _StackedValue:
        shape = argument(call, 0, "shape")
        if not isinstance(shape, ast.Tuple | ast.List):
            raise DeclinedError
        require(called(call) == "zeros" or not self.value(argument(call, 1, "value") or call.func).per_row)
        if call in self.starts:
            self._change(shape, lambda _: f"[{ROWS}, {', '.join(map(self.editor.text, shape.elts)) or 1}]")
        return _StackedValue(len(shape.elts), call in self.starts, call)

    def _access(self, call: ast.Call, operands: list[ast.expr]) -> _StackedValue:
        word, pointer = called(call), argument(call, 0, "pointer")
        values = [self.value(operand) for operand in operands]
        result = replace(self._broadcast(operands, values), start=None)
        if word in ATOMICS:
            require(word != "atomic_cas" and isinstance(self.draft.module.parents[call], ast.Expr))
            require(all(value.per_row or not value.rank for value in values[:2]))
        if not (pointer in operands and values[operands.index(pointer)].per_row):
            require(not (result.per_row or self.taken or word in ATOMICS or (word == "store" and self.some_returned)))
        elif masks := ["row_exists"] * (word != "load" or self.some_returned) + self.taken[-1:]:
            exists = " & ".join(name + _lifting(1, result.rank) for name in masks)
            if mask := argument(call, 1 if word == "load" else 2, "mask"):
                self._change(mask, lambda text: f"{exists} & {bracketed(mask, text)}")
            else:
                self.edits.append(partial(self.editor.add_keywords, call, {"mask": exists}))
        return result

    def _along_axis(self, call: ast.Call, operand: ast.expr, given: ast.expr | None) -> _StackedValue:
        block, word, axis = self.value(operand), called(call), constant(given)
        kept = argument(call, None, "keep_dims")
        require(block.rank and (not given or axis is not None) and (not kept or constant(kept) == 1))
        rank = block.rank if kept or word in _SCANS else block.rank - 1 if given else 0
        if block.per_row:
            keywords = {"keep_dims": "True"} if not rank else {}
            if axis is not None and given:
                self._change(given, lambda _: str(axis + 1 if axis >= 0 else axis))
            else:
                keywords = {"axis": "1"} | keywords
                if block.rank > 1 and word not in _SCANS:  # over the whole block
                    require(block.rank == 2 and word in _REDUCTIONS[:3] and call.args == [operand])
                    require(not call.keywords)
                    self._change(operand, lambda text: f"tl.{word}({text}, axis=2)")
            self.edits.append(partial(self.editor.add_keywords, call, keywords))
        return _StackedValue(rank, block.per_row)

    def _combine(self, operands: Sequence[ast.expr]) -> _StackedValue:
        return self._broadcast(operands, [self.value(operand) for operand in operands])

    def _broadcast(self, operands: Sequence[ast.expr], values: Sequence[_StackedValue]) -> _StackedValue:
        rank = max((value.rank for value in values), default=0)
        for operand, value in zip(operands, values, strict=True):
            if value.per_row and (index := _lifting(value.rank, rank)):
                self._change(operand, partial(_indexed, operand, index))
        starts = [value.start for value in values if value.rank == rank and isinstance(value.start, ast.Call)]
        return _StackedValue(rank, any(value.per_row for value in values), next(iter(starts), None))

    def _change(self, node: ast.expr | ast.stmt, change: Callable[[str], str]) -> None:
        self.edits.append(partial(self.editor.change_lines, node, change))

    def _edited(self, node: ast.expr) -> Callable[[], str]:
        """For an edit around the node: its text, once the edits inside it are made."""
        texts: list[str] = []

        def keep(text: str) -> str:
            texts.append(text)
            return text

        self._change(node, keep)
        return lambda: texts[-1]


def _lifting(rank: int, wanted: int) -> str:
    """Triton would add the missing dimensions in front of the rows."""
    have = max(rank, 1)
    return f"[{', '.join([':', *['None'] * (wanted - have), *[':'] * have])}]" if wanted > have else ""


def _indexed(node: ast.expr, index: str, text: str) -> str:
    return bracketed(node, text) + index
