"""A KernelBench problem: `Model`, `get_inputs` and `get_init_inputs`, with its sizes as module globals."""

import ast
import copy
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from teco.records.workload import CONSTRUCTOR_ARGUMENTS, Problem, SuiteTolerance
from teco.source.outline import Outline
from teco.source.parsing import parse
from teco.source.renaming import Namespace, slug
from teco.workload.inductor.arithmetic import names_in, value_of

ANSWER = "ModelNew"
_BUILDERS = ("get_init_inputs", "get_inputs")
_SMALLEST_LITERAL = 16  # inside those functions. A smaller one is as likely to be an axis

_ANSWER_CLASS = """

class {answer}(Model):
    @torch.no_grad()  # as the suite has it, there is no backward pass
    def forward({parameters}):
        return Model.forward({arguments})
"""

_SPEC = """\
import torch

target = {answer}.forward
cases = [dict({sizes})]


def inputs({names}):
{body}
    {arguments} = get_init_inputs()
    {model} = {answer}(*{arguments}).requires_grad_(False)
    vars({model})[{attribute!r}] = {arguments}
    return {model}, *get_inputs()
"""


def kernelbench_problem(file: Path, source: str) -> Problem | None:
    outline = Outline(source)
    is_problem = all(map(outline.binds, _BUILDERS)) and (outline.binds(ANSWER) or _forward(source))
    return Problem("KernelBench", file.stem, SuiteTolerance(1e-4, 1e-4)) if is_problem else None


def with_answer_class(source: str) -> str:
    """With a `ModelNew` that only calls `Model`, which is what a run then makes faster."""
    if Outline(source).binds(ANSWER) or (forward := _forward(source)) is None:
        return source
    given = forward.args
    arguments = [item.arg for item in (*given.posonlyargs, *given.args)]
    arguments += [f"*{given.vararg.arg}"] if given.vararg else []
    arguments += [f"{item.arg}={item.arg}" for item in given.kwonlyargs]
    arguments += [f"**{given.kwarg.arg}"] if given.kwarg else []
    answer = _ANSWER_CLASS.format(answer=ANSWER, parameters=ast.unparse(given), arguments=", ".join(arguments))
    return source.rstrip("\n") + "\n" + "\n\nimport torch\n" * (not Outline(source).binds("torch")) + answer


def kernelbench_spec(source: str, fixed: Collection[str] = (), tied: Mapping[str, str] | None = None) -> str:
    """Each integer that the problem's inputs depend on is a size, unless it is `fixed`, or `tied` to another."""
    outline, lifter = Outline(source), _SizeLifter(Namespace([source]), fixed, tied or {})
    in_model = outline.read_by([ANSWER])  # it reads the real globals, so those cannot change
    body = []
    for node in parse(outline.needed_for(_BUILDERS)).body:
        if isinstance(node, ast.FunctionDef) and not outline.kernels() & {node.name}:
            body.append(lifter.function(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            body += lifter.assignment(node, in_model)
        elif isinstance(node, ast.AugAssign | ast.If | ast.For) and in_model.isdisjoint(_assigned(node)):
            body.append(node)
    used = names_in(*body)
    sizes = {name: value for name, value in lifter.sizes.items() if name in used}
    arguments, model = map(Namespace([source]).fresh, ("arguments", "module"))
    return _SPEC.format(
        answer=ANSWER,
        sizes=", ".join(f"{name}={value}" for name, value in sizes.items()),
        names=", ".join(sizes),
        body=textwrap.indent("\n".join(ast.unparse(ast.fix_missing_locations(node)) for node in body), "    "),
        attribute=CONSTRUCTOR_ARGUMENTS,
        arguments=arguments,
        model=model,
    )


class _SizeLifter:
    """Puts names in the place of integers. The statements then run inside `inputs`, whose parameters those are."""

    def __init__(self, namespace: Namespace, fixed: Collection[str], tied: Mapping[str, str]) -> None:
        self.sizes: dict[str, int] = {}
        self._namespace, self._fixed, self._tied = namespace, fixed, tied
        self._literals: dict[int, str] = {}
        self._assigned: set[str] = set()

    def assignment(self, node: ast.Assign | ast.AnnAssign, left_alone: set[str]) -> Iterator[ast.stmt]:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target, value in (pair for each in targets if node.value for pair in _unpacked(each, node.value)):
            if names_in(target) & left_alone:
                continue
            name = target.id if isinstance(target, ast.Name) else "size"
            is_first = isinstance(target, ast.Name) and name not in self._assigned
            self._assigned.add(name)
            if isinstance(value, ast.Tuple | ast.List):
                value = type(value)(
                    [self._size(item, f"{name}_{at}") for at, item in enumerate(value.elts)], ast.Load()
                )
            elif isinstance(value, ast.Dict):
                labels = (slug(ast.unparse(key or value)) for key in value.keys)
                sizes = [self._size(item, f"{name}_{label}") for label, item in zip(labels, value.values, strict=True)]
                value = ast.Dict(value.keys, sizes)
            elif isinstance(value, ast.Call) and ast.unparse(value.func) == "dict":
                items = [ast.keyword(each.arg, self._size(each.value, f"{name}_{each.arg}")) for each in value.keywords]
                value = ast.Call(value.func, value.args, items)
            else:
                value = self._size(value, name, as_it_is=is_first)
            if ast.unparse(target) != ast.unparse(value):
                yield ast.Assign([target], value)

    def function(self, node: ast.FunctionDef) -> ast.stmt:
        def lifted(number: ast.expr) -> ast.expr | None:
            if (value := value_of(number, {})) is None or value < _SMALLEST_LITERAL:
                return None
            if value not in self._literals:
                self._literals[value] = self._namespace.fresh(f"size_{value}")
            return self._size(number, self._literals[value], as_it_is=True)

        class Literals(ast.NodeTransformer):
            def visit(self, inner: ast.AST) -> ast.AST:
                return (isinstance(inner, ast.expr) and lifted(inner)) or self.generic_visit(inner)

        result = Literals().visit(copy.deepcopy(node))
        assert isinstance(result, ast.stmt)
        return result

    def _size(self, node: ast.expr, name: str, *, as_it_is: bool = False) -> ast.expr:
        if (value := value_of(node, {})) is None or value < 2:
            return node
        name = name if as_it_is else self._namespace.fresh(name)
        if name in self._fixed:
            return node
        self.sizes.setdefault(name := self._tied.get(name, name), value)
        return ast.Name(name, ast.Load())


def _unpacked(target: ast.expr, value: ast.expr) -> Sequence[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return list(zip(target.elts, value.elts, strict=True))
    return [(target, value)]


def _assigned(node: ast.stmt) -> set[str]:
    stores = (item for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Store))
    return set() if isinstance(node, ast.FunctionDef | ast.ClassDef) else {item.id for item in stores}


def _forward(source: str) -> ast.FunctionDef | None:
    classes = [node for node in parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    methods = [item for node in classes[-1:] for item in node.body if isinstance(item, ast.FunctionDef)]
    return next((item for item in methods if item.name == "forward"), None)
