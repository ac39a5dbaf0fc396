"""Finds the parts of a kernel file without running it.

Parts of a file are cut out by blanking the other lines, so line numbers stay those of the file.
"""

import ast
import re
import sys
from collections.abc import Iterable
from dataclasses import replace

from teco.records.workload import SPEC_NAMES
from teco.source.parsing import by_line, first_line, parse
from teco.source.registrations import is_registration, operators_called
from teco.source.statements import AnyDefinition, AnyImport, Statement, analyse, is_kernel, root_name

_TEST_NAME = re.compile(r"_*(test|main$|bench|check|verify|validate|compare|run_(test|bench))|.*_test$")
_TOUCHES_DEVICE = re.compile(r"cuda|driver\.active|manual_seed|torch\.(rand|zeros|ones|empty|full|arange|tensor)")
_WELL_KNOWN = {"torch", "triton", "numpy", "pytest", *sys.stdlib_module_names}


class Outline:
    """A kernel file, told apart into its library, its script of tests and benchmarks, and its entry points."""

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")
        self._operators = operators_called(source)
        self._statements = [_analyse(node, self._operators) for node in parse(source).body]
        # The same, with the parts of a block such as `if HAS_TRITON:` in its place.
        self._parts = [part for item in self._statements for part in _parts_of(item, self._operators)]
        self._kernels = {name for item in self._parts if is_kernel(item.node) for name in item.binds}
        self._launching = self._find_launching(set())
        self._script = self._find_script()
        self._library = [item for item in self._statements if item not in self._script]

    def binds(self, name: str) -> bool:
        return any(name in item.binds for item in self._library)

    def global_names(self) -> set[str]:
        return {name for item in self._statements for name in item.binds | item.uses}

    def foreign_names(self) -> set[str]:
        """What it imports from anywhere but the frameworks and the standard library, where kernels may be."""
        return {name for item in self._library if _is_foreign_import(item) for name in item.binds or {"*"}}

    def library(self) -> str:
        """The file without the statements that run its tests or benchmarks."""
        return self._keeping(self._library, self._lines.copy())

    def script(self) -> str:
        """Just those statements."""
        return self._only(self._script)

    def needed_for(self, names: Iterable[str]) -> str:
        """The part of the library that these names depend on."""
        return self._only(_closure(self._library, set(names)))

    def read_by(self, names: Iterable[str]) -> set[str]:
        """The globals that these definitions read, directly or not."""
        return {name for item in _closure(self._library, set(names)) for name in item.uses}

    def with_hollow_methods(self) -> "Outline":
        """Its classes can still be built, but a method that would reach a kernel raises. Lines stay where they are."""
        lines = self._lines.copy()
        classes = [item.node for item in self._statements if isinstance(item.node, ast.ClassDef)]
        methods = [(cls.name, node) for cls in classes for node in cls.body if isinstance(node, ast.FunctionDef)]
        building = {"__init__"}
        while more := _methods_called(node for _, node in methods if node.name in building) - building:
            building |= more
        for owner, method in methods:
            if method.name not in building and (_analyse(method, self._operators).uses - {owner}) & self._launching:
                start, end = first_line(method.body[0]), method.end_lineno or method.lineno
                head = lines[start - 1].encode()[: method.body[0].col_offset].decode()
                error = f"raise RuntimeError('`inputs` may not call {owner}.{method.name}, which launches a kernel')"
                lines[start - 1 : end] = [head + error] + [""] * (end - start)
        return Outline("\n".join(lines))

    def definitions(self) -> dict[str, str]:
        """Each function and class, in a form that ignores comments and layout."""
        return {
            item.node.name: ast.dump(item.node) for item in self._statements if isinstance(item.node, AnyDefinition)
        }

    def constructor(self, name: str) -> list[str]:
        """The `__init__` of a class, in the same form."""
        classes = (item.node for item in self._statements if isinstance(item.node, ast.ClassDef) and name in item.binds)
        return [ast.dump(node) for cls in classes for node in cls.body if getattr(node, "name", "") == "__init__"]

    def kernels(self) -> set[str]:
        return self._kernels

    def entries(self) -> tuple[str, ...]:
        """The functions that a caller might use to launch a kernel."""
        # Only running it can tell whether a function of another file launches a kernel.
        return self._callable(self._find_launching(self.foreign_names()) - self._kernels)

    def may_be_torch(self) -> bool:
        """Whether it uses torch and has no kernel. Only running it tells if what it imports launches one."""
        imported = {(each.module or each.name).partition(".")[0] for item in self._statements for each in item.imports}
        return "torch" in imported and not self._kernels

    def torch_entries(self) -> tuple[str, ...]:
        """The functions and modules that a caller might use, if it may be PyTorch code."""
        names = {name for item in self._parts if item.is_definition for name in item.binds} - SPEC_NAMES
        return self._callable(names) if self.may_be_torch() else ()

    def _callable(self, launching: set[str]) -> tuple[str, ...]:
        names = []
        for item in self._parts:
            if item in self._script or _is_test(item) or not item.binds & launching:
                continue
            if isinstance(item.node, ast.FunctionDef):
                names.append(item.node.name)
            elif isinstance(item.node, ast.ClassDef) and "Function" in "".join(map(ast.unparse, item.node.bases)):
                names += [f"{item.node.name}.apply", f"{item.node.name}.forward"]  # some callers skip autograd
            elif isinstance(item.node, ast.ClassDef) and _defines_forward(item.node):
                names.append(f"{item.node.name}.forward")
            elif isinstance(item.node, ast.Assign) and isinstance(item.node.value, ast.Attribute | ast.Name):
                names += sorted(item.binds) if item.uses & launching else []
        return tuple(dict.fromkeys(names))

    def _find_launching(self, foreign: set[str]) -> set[str]:
        names = set(self._kernels)
        for item in self._parts:
            called = [call.func for call in _calls(item.node)] if item.is_definition else []
            if any(isinstance(f, ast.Subscript) or {root_name(f), "*"} & foreign for f in called):
                names |= item.binds
        while more := {n for item in self._parts if item.uses & names for n in item.binds} - names:
            names |= more
        return names

    def _find_script(self) -> list[Statement]:
        roots = {name for item in self._statements if item.is_definition for name in _uses_without_tests(item)}
        # In a script, `inputs`, `target` and `weights` are as likely to be tensors.
        if any("cases" in item.binds for item in self._statements):
            roots |= SPEC_NAMES
        needed = {name for item in _closure(self._statements, roots, mutations=False) for name in item.binds}
        tests = {name for item in self._statements if _is_test(item) for name in item.binds}
        # Calling a class or a function that returns a function sets something up; it launches nothing yet.
        makers = {name for item in self._statements if _is_maker(item.node) for name in item.binds}
        script: list[Statement] = []
        for item in self._statements:
            registers = not item.is_main_block and is_registration(item.node, self._operators)
            if item.is_definition or item.is_import or registers:
                continue
            called = [call.func for call in _calls(item.node) if ast.unparse(call.func) not in makers]
            runs = any(root_name(function) in self._launching | tests for function in called)
            follows = any(item.uses & earlier.binds for earlier in script)
            sets_up = (
                bool(called)
                and "set_allocator" not in item.code
                and bool(_TOUCHES_DEVICE.search(ast.unparse(item.node)))
            )
            defines = any(isinstance(node, AnyDefinition | AnyImport) for node in ast.walk(item.node))
            is_script = (runs or follows or sets_up) and not defines and not item.binds & needed
            if is_script or item.is_main_block:
                script.append(item)
        # A plotting library, or a rival that a benchmark compares with, need not be installed.
        in_library = {
            name
            for item in self._statements
            if item not in script
            for name in (_uses_without_tests(item) if _is_surely_test(item) and not item.binds & needed else item.uses)
        }
        only_in_tests = {name for item in self._statements for name in item.uses} - in_library - SPEC_NAMES
        extras = [s for s in self._statements if _is_foreign_import(s) and s.binds and s.binds <= only_in_tests]
        extras = [item for item in extras if not getattr(item.node, "level", 0)]  # a package may pass those on
        return [item for item in self._statements if item in script or item in extras]

    def _only(self, statements: list[Statement]) -> str:
        return self._keeping(statements, [""] * len(self._lines))

    def _keeping(self, statements: list[Statement], lines: list[str]) -> str:
        """`lines` holds what stands between the statements."""
        kept = {item.node for item in statements}
        for group in by_line(item.node for item in self._statements):
            start, end = first_line(group[0]) - 1, group[-1].end_lineno or group[-1].lineno
            if kept.issuperset(group):
                lines[start:end] = self._lines[start:end]
            else:  # of `BLOCK = 4; run_test()`, a part may stay
                part = "; ".join(ast.unparse(node) for node in group if node in kept)
                lines[start:end] = [""] * (end - start - 1) + [part]
        return "\n".join(lines)


def mentioned_names(source: str) -> set[str]:
    """Every identifier, also after a dot or in an import: what a spec may take from the kernel file."""
    return set(re.findall(r"[^\W\d]\w*", ast.unparse(parse(source))))


def _analyse(node: ast.stmt, operators: set[str]) -> Statement:
    """Here operators count as globals, and so do the names in a quoted annotation."""
    item = analyse([node], operators)
    annotations = [inner.annotation for inner in ast.walk(node) if isinstance(inner, ast.arg) and inner.annotation]
    quoted = {name for annotation in annotations for name in mentioned_names(ast.unparse(annotation))}
    return replace(item, binds=item.binds | item.registers, uses=item.uses | item.calls | quoted)


def _is_test(item: Statement) -> bool:
    """A function named like `verify_draft_tokens` is none if it takes arguments and launches a kernel itself."""
    if _is_surely_test(item) or not isinstance(item.node, ast.FunctionDef):
        return _is_surely_test(item)
    launches = any(isinstance(call.func, ast.Subscript) for call in _calls(item.node))
    takes_arguments = len(item.node.args.args) > len(item.node.args.defaults)
    return bool(_TEST_NAME.match(item.node.name)) and not (launches and takes_arguments)


def _is_surely_test(item: Statement) -> bool:
    if not isinstance(item.node, ast.FunctionDef | ast.ClassDef):
        return False
    is_benchmark = any("perf_report" in ast.unparse(decorator) for decorator in item.node.decorator_list)
    return is_benchmark or bool(re.match(r"test_|Test[A-Z]|bench|main$", item.node.name))


def _uses_without_tests(item: Statement) -> frozenset[str]:
    """What must exist whether or not the file's tests are run."""
    return item.uses_on_import if _is_test(item) and isinstance(item.node, ast.FunctionDef) else item.uses


def _closure(statements: list[Statement], names: set[str], *, mutations: bool = True) -> list[Statement]:
    """With `mutations`, also statements such as `cases.append(...)`, which change a value without binding it."""
    modules = {name for item in statements if item.is_import for name in item.binds}
    while True:
        chosen = [
            item for item in statements if item.binds & names or (mutations and _may_change(item, names - modules))
        ]
        wider = names.union(*(item.uses for item in chosen))
        if wider == names:
            return chosen
        names = wider


def _may_change(item: Statement, names: set[str]) -> bool:
    if isinstance(item.node, ast.ImportFrom):
        return item.node.module == "__future__" or item.node.names[0].name == "*"
    plain = item.is_definition or (isinstance(item.node, ast.Assign | ast.AnnAssign) and item.binds)
    return not plain and bool(item.uses & names or "sys" in item.uses)


def _parts_of(item: Statement, operators: set[str]) -> list[Statement]:
    node = item.node
    defines = any(isinstance(inner, AnyDefinition) for inner in item.walk())
    if not isinstance(node, ast.If | ast.Try) or not defines or item.is_main_block:
        return [item]
    return [part for inner in [*node.body, *node.orelse] for part in _parts_of(_analyse(inner, operators), operators)]


def _is_foreign_import(item: Statement) -> bool:
    return any((each.module or each.name).partition(".")[0] not in _WELL_KNOWN for each in item.imports)


def _defines_forward(node: ast.ClassDef) -> bool:
    return bool(node.bases) and any(isinstance(item, ast.FunctionDef) and item.name == "forward" for item in node.body)


def _is_maker(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return isinstance(node, ast.ClassDef)
    inner = {item.name for item in node.body if isinstance(item, AnyDefinition)}
    return any(isinstance(item, ast.Return) and root_name(item.value) in inner for item in node.body)


def _calls(node: ast.AST) -> list[ast.Call]:
    return [item for item in ast.walk(node) if isinstance(item, ast.Call)]


def _methods_called(nodes: Iterable[ast.AST]) -> set[str]:
    return {call.func.attr for node in nodes for call in _calls(node) if isinstance(call.func, ast.Attribute)}
