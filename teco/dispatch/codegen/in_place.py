"""In-place dispatch, for targets that cannot be replaced: an operator's function, or a method of an nn.Module.

Registrations, subclasses and saved models refer to such a target, so no dispatcher can take its name. Instead its
body starts with a call to the dispatcher, and each variant is reduced to a plain function to call from there.
"""

import ast
import copy
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from teco.dispatch.codegen.formatting import bracketed, indent
from teco.records.errors import InputError
from teco.records.workload import Workload
from teco.source.definitions import Definitions
from teco.source.parsing import first_line, is_main_block, parse, with_newlines
from teco.source.registrations import operator_literals
from teco.source.splicing import Edit, edited, span_of, spliced, split_lines
from teco.source.statements import AnyDefinition, Function

_CALL_ON_COPY = """

def {entry}(self, /, *args, **kwargs):
    twin = object.__new__({cls})
    twin.__dict__ = self.__dict__  # the same parameters and attributes, with this variant's methods
    return {method}(twin, *args, **kwargs)
"""

_CALL_ON_COPIES = """

def {entry}(self, /, *args, **kwargs):
    classes = {classes}

    def twin_of(module):  # the same parameters and buffers, with this variant's methods
        twin = object.__new__(classes.get(module.__class__.__name__, module.__class__))
        children = {{name: None if child is None else twin_of(child) for name, child in module._modules.items()}}
        twin.__dict__ = {{**module.__dict__, "_modules": children}} if children else module.__dict__
        return twin

    return {method}(twin_of(self), *args, **kwargs)
"""

_GRADIENTS = """\
{table} = {{None: {original}}}  # by variant: setup_context and backward


def {setup}(ctx, inputs, output, **options):
    with torch.enable_grad():  # so that the guard sees which inputs need a gradient
        variant = {choose}(*inputs, **options.get("keyword_only_inputs", {{}}))
    setup_context, ctx.chosen_backward = {table}.get(variant, {table}[None])
    if setup_context is not None:
        setup_context(ctx=ctx, inputs=inputs, output=output, **options)


def {backward}(ctx, *gradients):
    return ctx.chosen_backward(ctx, *gradients)


{registration}"""


@dataclass(frozen=True)
class Detached:
    """A version of the file that no longer registers the target, nor defines it under its public name."""

    source: str
    gradients: str  # an operator's setup_context and backward, as a pair, if it has them
    needs_twin: bool = False  # it runs on a copy of the module, of the variant's class, that shares its state


@dataclass(frozen=True)
class GradientNames:
    table: str
    setup: str
    backward: str


def detach(source: str, workload: Workload, entry: str) -> Detached:
    """Turns the target into a plain function named `entry`. No other name in the source may end with `entry`."""
    if workload.target.kind == "module":
        return _detach_method(source, workload, entry)
    return _detach_operator(source, workload, entry, entry)


def detach_original(workload: Workload, entry: str) -> Detached:
    """The part of the original that variants may share. It leaves out the target and its class, which dispatch."""
    source = with_newlines(workload.source)
    if workload.target.kind != "module":
        return _detach_operator(source, workload, entry, f"unused_{entry}")
    owners = _classes(parse(source), workload.target.root)
    return Detached(spliced(source, [_replacement(owner, "pass") for owner in owners]), "")


def opening_edits(
    source: str, workload: Workload, condition: Sequence[str], choose: str, passed: list[str], local: str
) -> list[Edit]:
    """Edits that make the target start by calling the variant that `choose` returns, if all of `condition` holds."""
    definitions = _target_definitions(parse(source), workload)
    if not definitions:
        raise InputError(f"{workload.file} has no `def` for {workload.target.name}, so nothing can dispatch its calls")
    lines, edits = split_lines(source), []
    for node in definitions:
        first = node.body[ast.get_docstring(node) is not None and len(node.body) > 1]
        line, before = first_line(first), lines[first_line(first) - 1].encode()[: first.col_offset].decode()
        prefix = f"{_indentation(lines, node)}    " if before.strip() else before
        depth = len(prefix.expandtabs(4)) // 4 + bool(condition)
        choice = bracketed(f"if {local} := {choose}(", passed, "):", depth)
        opening = f"{choice}\n{indent(bracketed(f'return {local}(', passed, ')', depth + 1))}"
        opening = f"if {' and '.join(condition)}:\n{indent(opening)}" if condition else opening
        opening = textwrap.indent(f"{opening}\n", prefix)
        if before.strip():  # the body shares the line of the `def`
            edits.append(Edit((line, len(before.rstrip().encode())), (line, first.col_offset), f"\n{opening}{prefix}"))
            continue
        while lines[line - 2].lstrip().startswith("#"):  # a comment stays with the statement below it
            line -= 1
        edits.append(Edit((line, 0), (line, 0), opening))
    return edits


def gradient_edits(source: str, workload: Workload, names: GradientNames, choose: str) -> list[Edit]:
    """Makes the operator's autograd formula that of the variant that serves the call."""
    lines, edits = split_lines(source), []
    for node in _registrations(parse(source), workload)[0]:
        if (call := _autograd_call(node)) is not None:
            ours = copy.deepcopy(call)
            ours.args[-1] = ast.Name(names.backward)
            ours.keywords = [item for item in ours.keywords if item.arg != "setup_context"]
            ours.keywords.append(ast.keyword("setup_context", ast.Name(names.setup)))
            pair = _gradient_pair(call)
            code = _GRADIENTS.format(original=pair, choose=choose, registration=ast.unparse(ours), **vars(names))
            edits.append(Edit(*span_of(node), textwrap.indent(code, _indentation(lines, node)).lstrip()))
    return edits


def instance_classes(workload: Workload) -> list[str]:
    """The classes of the modules that the workload calls the method on."""
    return list(dict.fromkeys(str(item.call.arguments[0].value) for item in workload.cases))


def _detach_operator(source: str, workload: Workload, entry: str, name: str) -> Detached:
    tree, lines, gradients = parse(source), split_lines(source), ""
    statements, decorators = _registrations(tree, workload)
    definitions = _target_definitions(tree, workload)
    edits = [_deletion(item) for item in {*decorators, *(item for node in definitions for item in node.decorator_list)}]
    edits += [_renaming(lines, node, name) for node in definitions]
    for node in statements:
        # A function that is called directly has not had its operator's gradients checked.
        call = _autograd_call(node) if workload.target.kind == "operator" else None
        gradients = f"gradients_of_{entry}" if call else gradients
        edits.append(Edit(*span_of(node), f"{gradients} = {_gradient_pair(call)}" if call else "pass"))
    alias = "" if definitions else f"\n{name} = {workload.target.name}\n"
    return Detached(spliced(source, edits) + alias, gradients)


def _registrations(tree: ast.Module, workload: Workload) -> tuple[list[ast.stmt], list[ast.expr]]:
    """The statements and the decorators that register the target's operator, or something for it."""
    name, handles = workload.target.operator.rpartition("::")[2], {workload.target.name}
    statements: list[ast.stmt] = []
    decorators: list[ast.expr] = []

    def names_it(node: ast.AST) -> bool:
        return any(found == name for found, _ in operator_literals(node, {name}))

    def uses_handle(node: ast.AST) -> bool:
        return bool(handles & _names(node, ast.Load) or re.search(rf"\bops\.\w+\.{name}\b", ast.unparse(node)))

    for node in _on_import(tree.body):
        if isinstance(node, AnyDefinition):
            decorators += [item for item in node.decorator_list if names_it(item) or uses_handle(item)]
        elif names_it(node) or (uses_handle(node) and not _names(node, ast.Store)):
            statements.append(node)
            handles |= _names(node, ast.Store)  # `double = custom_op("demo::double", body, ...)`
    return statements, decorators


def _autograd_call(node: ast.stmt) -> ast.Call | None:
    match node:
        case ast.Expr(ast.Call(function, [_, *_]) as call) if ast.unparse(function).endswith("register_autograd"):
            return call
    return None


def _gradient_pair(call: ast.Call) -> str:
    setup = next((ast.unparse(item.value) for item in call.keywords if item.arg == "setup_context"), "None")
    return f"({setup}, {ast.unparse(call.args[-1])})"


def _detach_method(source: str, workload: Workload, entry: str) -> Detached:
    """If only the method changed, it becomes a function. Otherwise the variant's classes run on the module's state."""
    tree, lines, root = parse(source), split_lines(source), workload.target.root
    methods, owners = _target_definitions(tree, workload), _classes(tree, root)
    before, after = _rest_of_classes(workload.source, workload), _rest_of_classes(source, workload)
    changed = [name for name in after if after[name] != before.get(name)]
    if not changed and len(methods) == len(owners) == 1 and not _needs_its_class(methods[0], owners[0]):
        return Detached(spliced(source, [_as_function(lines, methods[0], owners[0], entry)]), "")
    instances = instance_classes(workload)
    classes = _classes(tree, root, *instances, *changed)
    edits = [_deletion(item) for node in methods for item in node.decorator_list]
    edits += [_deletion(item) for node in classes for item in node.decorator_list if "register" in ast.unparse(item)]
    edits += [_member_deletion(node, item) for node in classes for item in _methods(node, "__init__")]
    submodules = [name for name in changed if name not in (root, *instances)]
    table = "{" + ", ".join(f'"{name}": {name}' for name in [*instances, *submodules]) + "}"
    cls = f"{table}[self.__class__.__name__]" if instances[1:] else instances[0]
    template = _CALL_ON_COPIES if submodules else _CALL_ON_COPY
    function = template.format(entry=entry, cls=cls, classes=table, method=workload.target.name)
    return Detached(spliced(source, edits) + function, "", needs_twin=True)


def _as_function(lines: list[str], method: Function, owner: ast.ClassDef, name: str) -> Edit:
    """Puts the method, without its decorators, in the place of its class."""
    own = edited(lines, [_renaming(lines, method, name)])[method.lineno - 1 : method.end_lineno]
    function = "".join(line.removeprefix(_indentation(lines, method)) for line in own)
    return _replacement(owner, textwrap.indent(function, _indentation(lines, owner)).strip())


def _rest_of_classes(source: str, workload: Workload) -> dict[str, str]:
    """The fingerprint of each module's class, apart from the target and the constructors."""
    tree = parse(source)
    modules = [str(item.value) for case in workload.cases for item in case.call.arguments if item.kind == "module"]
    classes = _classes(tree, workload.target.root, *modules)
    methods = _target_definitions(tree, workload)
    for node in classes:
        left_out = [*methods, *_methods(node, "__init__")]
        node.body = [item for item in node.body if item not in left_out] or [ast.Pass()]
    rest = Definitions(ast.unparse(tree), workload.file)
    return {node.name: rest.fingerprint(node.name) for node in classes}


def _needs_its_class(method: Function, owner: ast.ClassDef) -> bool:
    """Whether the method depends on being inside its class: through `super()`, a private name or a default."""
    members = {name for item in owner.body if not isinstance(item, Function) for name in _names(item, ast.Store)}
    is_private = re.search(r"\b__\w*[^\W_]_?\b", ast.unparse(method))
    return bool(is_private or _names(method, ast.Load) & {"super", "__class__", *members})


def _target_definitions(tree: ast.Module, workload: Workload) -> list[Function]:
    root, _, method = workload.target.name.partition(".")
    if workload.target.kind == "module":
        return [item for node in _classes(tree, root) for item in _methods(node, method)]
    return [node for node in _on_import(tree.body) if isinstance(node, Function) and node.name == root]


def _classes(tree: ast.Module, *names: str) -> list[ast.ClassDef]:
    return [node for node in _on_import(tree.body) if isinstance(node, ast.ClassDef) and node.name in names]


def _methods(owner: ast.ClassDef, name: str) -> list[Function]:
    return [node for node in owner.body if isinstance(node, Function) and node.name == name]


def _on_import(nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Definitions and simple statements, also those under an `if` or a `try`."""
    for node in nodes:
        if isinstance(node, ast.stmt) and is_main_block(node):
            continue
        if isinstance(node, AnyDefinition) or (isinstance(node, ast.stmt) and not hasattr(node, "body")):
            yield node
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            yield from _on_import(ast.iter_child_nodes(node))


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, context)}


def _indentation(lines: list[str], node: ast.stmt) -> str:
    line = lines[node.lineno - 1]
    return line[: len(line) - len(line.lstrip())]


def _deletion(decorator: ast.expr) -> Edit:
    return Edit((decorator.lineno, 0), ((decorator.end_lineno or decorator.lineno) + 1, 0), "")


def _replacement(node: AnyDefinition, text: str) -> Edit:
    return Edit((first_line(node), node.col_offset), span_of(node)[1], text)


def _member_deletion(owner: ast.ClassDef, member: Function) -> Edit:
    if owner.body == [member]:
        return _replacement(member, "pass")
    following = owner.body[owner.body.index(member) + 1 :]
    # With the blank line below it, unless it ends the class.
    end = (member.end_lineno or member.lineno) + 1
    return Edit((first_line(member), 0), (min(end + 1, first_line(following[0])) if following else end, 0), "")


def _renaming(lines: list[str], node: Function, name: str) -> Edit:
    header = re.match(rb"\s*(async\s+)?def\s+", lines[node.lineno - 1].encode())
    start = header.end() if header else node.col_offset
    return Edit((node.lineno, start), (node.lineno, start + len(node.name.encode())), name)
