"""Finds what a module does to the world outside itself as it is imported, without running it."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from teco.source.parsing import is_main_block, parse
from teco.source.statements import AnyImport, Function, analyse

# Calls that have an effect whatever becomes of their result.
_ACTS = re.compile(
    r"(open|exec|eval|input|print|breakpoint|exit|quit)$"
    r"|(subprocess|shutil|socket|tempfile|ctypes|signal|atexit|threading|multiprocessing|urllib|http|requests)\."
    r"|os\.(?!path\.|getenv$|environ\.(get|copy|keys|items)$|cpu_count$|sched_getaffinity$|getpid$|getcwd$|fspath$)"
    r"|sys\.(set|add|exit|(path|meta_path|modules)\.(insert|append|extend|pop|remove|update|setdefault))"
    r"|io\.open|(torch|numpy)\.(save|load|hub\.|fromfile)|torch\.([\w.]+\.)?(set_|manual_seed|seed$)"
)
_FILE_METHODS = re.compile(r"(read|write)_(text|bytes)|open|unlink|mkdir|rmdir|touch|chmod|(sym|hard)link_to")
# Calls that are made for their effect alone, and that honest kernels need.
_DECLARES = re.compile(
    r"triton\.(runtime\.(_allocation\.)?)?set_allocator$|torch\.library\.|functools\.update_wrapper$"
    r"|torch\.(compiler|_dynamo|fx)\.(allow_in_graph|disable|wrap)$|(?!atexit\.).*(register|(custom|triton)_op$)"
    r"|.*\.(define|impl)$|importlib\.import_module$"
)
_SETTING = re.compile(r"(torch|triton)\.(?!save|load|hub\.)")


@dataclass(frozen=True)
class SideEffect:
    action: str  # "calls" or "sets"
    name: str  # in full, whatever it was imported as
    line: int

    @property
    def is_setting(self) -> bool:
        """Whether it only changes torch or Triton, and so ends with the process."""
        return _SETTING.match(self.name) is not None


def new_side_effects(source: str, originals: Iterable[str]) -> list[SideEffect]:
    """Those that no original has. They are matched by name, since tuning and merging change a statement's text."""
    known = {(each.action, each.name) for original in originals for each in _side_effects(original)}
    return [each for each in _side_effects(source) if (each.action, each.name) not in known]


@functools.lru_cache(maxsize=16)
def _side_effects(source: str) -> tuple[SideEffect, ...]:
    reader = _ImportTimeReader()
    return tuple(effect for node in parse(source).body for effect in reader.effects(node))


class _ImportTimeReader:
    """Follows the code that an import runs, into the module's own functions where it calls them."""

    def __init__(self) -> None:
        self._foreign: dict[str, str] = {}  # the full name of what a variable holds, if that is another module's
        self._functions: dict[str, Function] = {}

    def effects(self, node: ast.AST) -> Iterator[SideEffect]:
        if isinstance(node, AnyImport):
            imports = analyse([node], ()).imports
            self._foreign |= {item.binds: item.meaning.replace(":", ".") for item in imports}
            return
        for child in _run_with(node):
            yield from self.effects(child)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                for decorator in node.decorator_list:
                    yield from self._of_call(decorator, is_discarded=False)
                self._foreign.pop(node.name, None)
                if isinstance(node, Function):
                    self._functions[node.name] = node
            case ast.Assign(targets, value):
                name = self._full_name(value)
                for target in (each.id for each in targets if isinstance(each, ast.Name)):
                    self._foreign.pop(target, None)
                    self._foreign |= {target: name} if name else {}
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                if name := self._full_name(node):
                    yield SideEffect("sets", name, node.lineno)
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]) if name := self._full_name(owner):
                yield SideEffect("sets", f"{name}'s attributes", node.lineno)
            case ast.Call(function):
                yield from self._of_call(function, is_discarded=False)
            case ast.Expr(ast.Call(function)):
                yield from self._of_call(function, is_discarded=True)

    def _of_call(self, function: ast.expr, *, is_discarded: bool) -> Iterator[SideEffect]:
        foreign = self._full_name(function)
        name = (foreign or (function.id if isinstance(function, ast.Name) else "")).removeprefix("builtins.")
        if not foreign and (own := self._functions.pop(name, None)):  # once is enough, and ends a recursion
            outer, self._foreign = self._foreign, dict(self._foreign)
            for argument in (each for each in ast.walk(own.args) if isinstance(each, ast.arg)):
                self._foreign.pop(argument.arg, None)
            yield from (effect for node in own.body for effect in self.effects(node))
            self._foreign = outer
        elif _ACTS.match(name) or (is_discarded and foreign and not _DECLARES.match(name)):
            yield SideEffect("calls", name, function.lineno)
        elif isinstance(function, ast.Attribute) and _FILE_METHODS.fullmatch(function.attr):
            yield SideEffect("calls", function.attr, function.lineno)

    def _full_name(self, node: ast.expr) -> str:
        """Such as `os.environ['HOME']`. Empty for what the module has made itself."""
        match node:
            case ast.Name(name):
                return self._foreign.get(name, "")
            case ast.Attribute(owner, name) if full := self._full_name(owner):
                return f"{full}.{name}"
            case ast.Subscript(owner, key) if full := self._full_name(owner):
                return f"{full}[{ast.unparse(key)}]"
            case ast.Call(ast.Name("__import__"), [ast.Constant(str(module)), *_]):
                return module
        return ""


def _run_with(node: ast.AST) -> Iterable[ast.AST]:
    """The parts of a node that run when it does."""
    if isinstance(node, Function | ast.Lambda):
        return [node.args, *getattr(node, "decorator_list", ())]
    if isinstance(node, ast.If) and is_main_block(node):
        return node.orelse
    return ast.iter_child_nodes(node)
