"""Gets a call's row of the table to each function that reads it. A function looks it up, or is given it."""

import ast
from collections.abc import Iterable, Mapping, Sequence

from teco.records.errors import InputError
from teco.records.workload import Target
from teco.source.parsing import first_line
from teco.tools.knobs.edits import SourceEditor
from teco.tools.knobs.module import KernelModule
from teco.tools.knobs.syntax import assignments, bind, find_all, last_word, parameters

_Names = Mapping[str, str]  # each of the table's parameters -> the variable that holds it


class RowPasser:
    """`table` names the look-up, whose `keys` are some of the target's parameters. The row's variable is `row`."""

    def __init__(self, module: KernelModule, target: Target, table: str, keys: Sequence[str], row: str) -> None:
        self._module, self._table, self._keys, self._row = module, table, keys, row
        self._classes = {node.name: node for node in module.tree.body if isinstance(node, ast.ClassDef)}
        self._functions = {node.name: node for node in module.tree.body if isinstance(node, ast.FunctionDef)}
        if (root := self._callee(ast.parse(target.name, mode="eval").body, None)) is None:
            raise InputError(f"{target.name} is not a plain definition")
        self._root = root

    def reaches(self, node: ast.AST) -> bool:
        return self._host(node) in self._reachable(self._root)

    def crosses_autograd(self, readers: Iterable[ast.AST]) -> bool:
        """Whether a reader is in an autograd function, or is called from one."""
        forwards = [each for each in self._reachable(self._root) if _method(self._module.parents[each], "backward")]
        inside = {each for forward in forwards for each in self._reachable(forward)}
        return not inside.isdisjoint(map(self._host, readers))

    def inline(self, node: ast.AST) -> str | None:
        """The look-up itself, for a sole reader in the target."""
        if self._host(node) is not self._root or self._rebinding(self._root, self._keys):
            return None
        return f"{self._table}({', '.join(self._keys)})"

    def write(self, editor: SourceEditor, readers: Iterable[ast.AST]) -> None:
        self._editor, self._readers = editor, list(readers)
        self._done: dict[ast.FunctionDef, _Names | None] = {}
        self._provide(self._root, {key: key for key in self._keys})

    def _provide(self, function: ast.FunctionDef, names: _Names | None, given: str = "") -> None:
        """With `names` the function can look the row up. Otherwise it is `given`, or becomes a parameter."""
        if function in self._done:
            if self._done[function] != names:
                raise InputError(f"{function.name} is called with different arguments")
            return
        self._done[function] = names
        needing = [node for node in self._readers if self._host(node) is function]
        for call, callee in self._calls(function):
            if not any(map(self._reachable(callee).__contains__, map(self._host, self._readers))):
                continue
            passed = self._passed_on(function, names, call, callee)
            is_autograd = callee.name == "forward" and last_word(call.func) != "forward"
            # A public helper keeps its signature where it can.
            is_sole = sum(other is callee for f in self._reachable(self._root) for _, other in self._calls(f)) == 1
            if passed and (is_autograd or (is_sole and not callee.name.startswith("_"))):
                self._provide(callee, passed)
            elif is_autograd:
                raise InputError("the autograd function is not given the target's own arguments")
            else:
                self._editor.add_keywords(call, {self._row: self._row})
                self._provide(callee, None)
                needing.append(call)
        lines = [f"{self._row} = {given or (self._look_up(names) if names else f'{self._row} or {{}}')}"]
        backward = self._backward(function)
        if backward and any(self._host(node) in self._reachable(backward) for node in self._readers):
            lines.append(f"{next(iter(parameters(function)))}.{self._row} = {self._row}")
            self._provide(backward, None, f"{next(iter(parameters(backward)))}.{self._row}")
            needing.append(function.body[self._has_docstring(function)])
        if not (names or given):
            self._editor.add_optional_parameter(function, self._row)
        if needing:
            last = [*needing, *self._rebinding(function, names.values() if names else ())]
            self._insert(function, min(getattr(node, "lineno", 0) for node in last), lines)

    def _insert(self, function: ast.FunctionDef, before: int, lines: Sequence[str]) -> None:
        statement = next(each for each in function.body if (each.end_lineno or 0) >= before)
        if not self._editor.owns_its_lines(statement):
            raise InputError(f"{function.name} has several statements on a line")
        indent = self._editor.indent(statement)
        self._editor.insert_above_comments(first_line(statement), "".join(f"{indent}{each}\n" for each in lines))

    def _look_up(self, names: _Names) -> str:
        return f"{self._table}({', '.join(names[key] for key in self._keys)})"

    def _passed_on(
        self, caller: ast.FunctionDef, names: _Names | None, call: ast.Call, callee: ast.FunctionDef
    ) -> _Names | None:
        if not names or any(node.lineno < call.lineno for node in self._rebinding(caller, names.values())):
            return None
        skipped = callee not in self._functions.values() and not self._is_static_helper(callee)
        bound = bind(callee, ast.Call(call.func, [ast.Constant(None)] * skipped + call.args, call.keywords))
        received = {_plain(value): parameter for parameter, value in bound.items()}
        return {key: received[name] for key, name in names.items()} if received.keys() >= {*names.values()} else None

    def _rebinding(self, function: ast.FunctionDef, variables: Iterable[str]) -> list[ast.Name]:
        """Where one of them gets a value with another shape, perhaps."""
        pairs = (pair for node in ast.walk(function) for pair in assignments(node))
        same = [target for target, value in pairs if _plain(value) == last_word(target)]
        names = find_all(function, ast.Name)
        return [n for n in names if isinstance(n.ctx, ast.Store) and n.id in variables and n not in same]

    def _reachable(self, function: ast.FunctionDef) -> list[ast.FunctionDef]:
        found = [function]
        for each in found:
            following = [*(callee for _, callee in self._calls(each)), self._backward(each)]
            found += [other for other in dict.fromkeys(following) if other and other not in found]
        return found

    def _calls(self, function: ast.FunctionDef) -> list[tuple[ast.Call, ast.FunctionDef]]:
        pairs = ((call, self._callee(call.func, function)) for call in find_all(function, ast.Call))
        return [(call, callee) for call, callee in pairs if callee and callee.name not in self._module.kernels]

    def _callee(self, node: ast.expr, caller: ast.FunctionDef | None) -> ast.FunctionDef | None:
        match node:
            case ast.Name(name) if name in self._functions:
                return self._functions[name]
            case ast.Name(name) if (value := self._module.sole_value(self._module.tree, name)) and value is not node:
                return self._callee(value, caller)
            case ast.Attribute(ast.Name(name), method):
                owner = self._module.parents[caller] if caller and name in ("self", "cls") else self._classes.get(name)
                return _method(owner, "forward" if method == "apply" else method)
        return None

    def _backward(self, function: ast.FunctionDef) -> ast.FunctionDef | None:
        owner = self._module.parents[function]
        has_context = function.name == "forward" and not _method(owner, "setup_context")
        return _method(owner, "backward") if has_context else None

    def _is_static_helper(self, method: ast.FunctionDef) -> bool:
        return method.name != "forward" and "staticmethod" in map(last_word, method.decorator_list)

    def _host(self, node: ast.AST) -> ast.FunctionDef | None:
        """The outermost function around it, whose variables its closures see."""
        return next((f for f in reversed([*self._module.ancestors(node)]) if isinstance(f, ast.FunctionDef)), None)

    @staticmethod
    def _has_docstring(function: ast.FunctionDef) -> bool:
        return ast.get_docstring(function) is not None


def _method(owner: ast.AST | None, name: str) -> ast.FunctionDef | None:
    body = owner.body if isinstance(owner, ast.ClassDef) else []
    return next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == name), None)


def _plain(value: ast.expr) -> str:
    """The variable that an expression passes on with its shape and dtype, if any."""
    match value:
        case ast.Name(name) | ast.Call(ast.Attribute(ast.Name(name), "contiguous"), []):
            return name
    return ""
