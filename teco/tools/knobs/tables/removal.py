"""Undoes the edits of `uses` and `passing`, so that a later run searches the author's own code."""

import ast
from collections.abc import Collection

import libcst as cst
import libcst.matchers as m

from teco.source.parsing import parse
from teco.tools.knobs.syntax import assignments


def without_table_uses(source: str, table: str, default: str, owners: Collection[str]) -> str:
    """`default` is the table's last row. Only the definitions named `owners` use it."""
    calls = (node for node in ast.walk(parse(source)) if isinstance(node, ast.Assign))
    rows = {ast.unparse(node.targets[0]) for node in calls if ast.unparse(node.value).startswith(f"{table}(")}
    module, remover = cst.parse_module(source), _Remover(table, rows, ast.literal_eval(default))
    body = [
        each.visit(remover) if isinstance(each, cst.FunctionDef | cst.ClassDef) and each.name.value in owners else each
        for each in module.body
    ]
    return module.with_changes(body=body).code


class _Remover(cst.CSTTransformer):
    def __init__(self, table: str, rows: Collection[str], default: dict[str, int]) -> None:
        super().__init__()
        self._default, self._variable = default, m.Name(m.MatchIfTrue(rows.__contains__))
        self._row = self._variable | m.Call(m.Name(table))
        self._holders: dict[str, str] = {}  # a key of the row -> the variable that is given its value
        self._get = m.Call(m.Attribute(self._row, m.Name("get")), [m.DoNotCare(), m.DoNotCare()])

    def visit_Assign(self, node: cst.Assign) -> None:
        for target, value in assignments(parse(cst.Module([]).code_for_node(node)).body[0]):
            match value:
                case ast.Subscript(ast.Name(row), ast.Constant(str(key))) if m.matches(cst.Name(row), self._variable):
                    self._holders[key] = ast.unparse(target)

    def leave_Subscript(self, original_node: cst.Subscript, updated_node: cst.Subscript) -> cst.BaseExpression:
        if not m.matches(updated_node.value, self._variable):
            return updated_node
        key = ast.literal_eval(cst.Module([]).code_for_node(updated_node.slice[0]))
        return cst.Integer(str(self._default[key]))

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        values = [each.value for each in updated_node.args]
        if m.matches(updated_node, self._get):
            return values[1]
        if m.matches(updated_node.func, m.Name("min")) and len(values) == 2 and values[0].deep_equals(values[1]):
            return values[0]
        arguments: list[cst.Arg] = []
        for old, new in zip(original_node.args, updated_node.args, strict=True):
            if m.matches(old, m.Arg(self._row, star="**")):
                keywords = ", ".join(f"{key}={self._holders.get(key, value)}" for key, value in self._default.items())
                arguments += cst.ensure_type(cst.parse_expression(f"f({keywords})"), cst.Call).args
            elif not m.matches(old, m.Arg(self._get, star="**") | m.Arg(keyword=self._variable)):
                arguments.append(new)
        if len(arguments) == len(updated_node.args) and all(each in updated_node.args for each in arguments):
            return updated_node
        return updated_node.with_changes(args=_ending_like(arguments, updated_node.args[-1]))

    def leave_BinaryOperation(
        self, original_node: cst.BinaryOperation, updated_node: cst.BinaryOperation
    ) -> cst.BaseExpression:
        is_scaled = m.matches(original_node, m.BinaryOperation(operator=m.Multiply(), right=self._get))
        return updated_node.left if is_scaled and m.matches(updated_node.right, m.Integer("1")) else updated_node

    def leave_Dict(self, original_node: cst.Dict, updated_node: cst.Dict) -> cst.BaseExpression:
        merging = m.Dict([m.StarredDictElement(), m.StarredDictElement(self._get)])
        return updated_node.elements[0].value if m.matches(original_node, merging) else updated_node

    def leave_Parameters(self, original_node: cst.Parameters, updated_node: cst.Parameters) -> cst.Parameters:
        for field in ("params", "kwonly_params"):
            old = getattr(updated_node, field)
            if old and m.matches(old[-1].name, self._variable):
                updated_node = updated_node.with_changes(**{field: _ending_like(old[:-1], old[-1])})
        return updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine | cst.RemovalSentinel:
        first = updated_node.body[0]
        if not isinstance(first, cst.Assign):
            return updated_node
        target = first.targets[0].target
        is_idle = target.deep_equals(first.value) and not original_node.deep_equals(updated_node)
        if is_idle or m.matches(target, self._variable | m.Attribute(attr=self._variable)):
            return cst.RemoveFromParent()
        return updated_node


def _ending_like(items: list[cst.Arg] | list[cst.Param], last: cst.Arg | cst.Param) -> list[cst.CSTNode]:
    """With the comma and the line break that the list ended with."""
    space = "whitespace_after_arg" if isinstance(last, cst.Arg) else "whitespace_after_param"
    return [*items[:-1], *(each.with_changes(comma=last.comma, **{space: getattr(last, space)}) for each in items[-1:])]
