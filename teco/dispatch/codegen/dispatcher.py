import ast
import itertools
import re
from collections.abc import Sequence

from teco.dispatch.codegen.assembly import ModuleLayout
from teco.dispatch.codegen.entry_point import declared, public_definition
from teco.dispatch.codegen.formatting import banner, bracketed, comment, conjunction, indent
from teco.dispatch.codegen.merging import Addition
from teco.dispatch.condition_code import BUILTINS, ConditionWriter
from teco.dispatch.conditions import Condition, Structure
from teco.dispatch.plan import ORIGINAL, CallStructure, DispatchPlan, Leaf, Split, Variant, leaves, splits
from teco.records.text import one_line
from teco.records.timing import Timing
from teco.source.parsing import parse

_GPU_GUARD = """\
{capability} = {value}
{interpreted} = os.environ.get("TRITON_INTERPRET") == "1"
{gpu_cache} = {{}}  # by device index; filled on first use, so that importing never starts CUDA


def {on_gpu}(tensor):
    if {interpreted}:
        return True
    if not tensor.is_cuda:
        return False
    index = tensor.get_device()
    if index not in {gpu_cache}:
        {gpu_cache}[index] = torch.cuda.get_device_capability(index) == {capability}
    return {gpu_cache}[index]"""

_LAYOUT = """\
def {layout}(tensor):
    if tensor.is_contiguous():
        return "contiguous"
    strides = tensor.stride()
    if 0 in strides:
        return "expanded"
    if strides[-1] == 1:
        for axis in range(tensor.ndim - 2):
            if strides[axis] != strides[axis + 1] * tensor.shape[axis + 1]:
                return "uneven"
        return "padded"
    return "transposed" if 1 in strides else "strided\""""

_ALIGNED = """\
def {aligned}(*tensors):
    for tensor in tensors:
        if tensor.storage_offset() and tensor.storage_offset() * tensor.element_size() % 16:
            return False
    return True"""


class DispatcherWriter:
    """Writes the section that is added to the kernel file: variants, guards, decision tree and entry point."""

    def __init__(self, assembly: ModuleLayout, plan: DispatchPlan, capability: tuple[int, int], timing: Timing) -> None:
        self._assembly, self._plan, self._capability, self._timing = assembly, plan, capability, timing
        self._names = assembly.names
        self._parameter_names = [parameter.name for parameter in assembly.target.parameters]
        imported = (name for addition in assembly.additions for name in addition.names.values())
        self._visible = assembly.original.names.union(self._parameter_names, imported)

    def write(self) -> tuple[str, list[str]]:
        """The code that follows the original, and the imports that it needs."""
        guards = dict.fromkeys(self._guard(variant) for variant in self._plan.variants)
        dispatch = "\n\n\n".join(filter(None, [*guards, self._chooser(), public_definition(self._assembly)]))
        names = vars(self._names)
        helpers = [_GPU_GUARD.format(value=tuple(map(int, self._capability)), **names)]
        helpers += [
            template.format(**names)
            for template, name in ((_LAYOUT, self._names.layout), (_ALIGNED, self._names.aligned))
            if f"{name}(" in dispatch
        ]
        blocks = [*map(self._variant, self._assembly.additions), f"{banner('Dispatch')}\n\n{helpers[0]}"]
        modules = [m for m in ("builtins", "functools") if re.search(rf"\b{m}\.", dispatch)] + ["os", "torch"]
        imports = [f"import {module}" for module in modules]
        imports += [code for addition in self._assembly.additions for code in addition.imports]
        missing = [code for code in dict.fromkeys(imports) if code not in self._assembly.imports]
        return "\n\n\n".join([*blocks, *helpers[1:], dispatch]) + "\n", missing

    def _variant(self, addition: Addition) -> str:
        title = [banner(f"Variant: {addition.variant.name}"), comment(addition.variant.description)]
        return "\n\n\n".join(filter(None, ["\n".join(filter(None, title)), addition.code.rstrip("\n")]))

    def _condition_writer(self, shapes: dict[str, str] | None = None) -> ConditionWriter:
        return ConditionWriter(self._names.layout, self._names.aligned, BUILTINS & self._visible, shapes or {})

    def _guard(self, variant: Variant) -> str:
        body = ['"""Whether this call is like those that were verified and timed."""']
        for form in variant.forms:
            structure, tests = self._structure(form.structure), self._guard_body(form)
            body += [conjunction("if", structure, ":"), indent(tests)] if structure else [tests]
        header = bracketed(f"def {self._names.guards[variant.name]}(", self._parameter_names, "):")
        return f"{header}\n" + indent("\n".join([*body, "return False"]))

    def _structure(self, conditions: Structure) -> list[str]:
        """One line for each argument: its kind, then its rank or length."""
        by_argument = itertools.groupby(conditions, lambda condition: condition.path)
        return [" and ".join(map(self._condition_writer(), group)) for _, group in by_argument]

    def _hoisting_shapes(self, conditions: Sequence[Condition]) -> tuple[ConditionWriter, list[str]]:
        """Puts a `.shape` that is read twice into a local: each read builds an object, and costs more than its test."""
        counter = self._condition_writer()
        for condition in conditions:
            counter(condition)
        shapes = {
            path: local
            for path, reads in counter.shape_reads.items()
            if reads > 1 and path.isidentifier() and (local := f"{path}_shape") not in self._parameter_names
        }
        return self._condition_writer(shapes), [f"{local} = {path}.shape" for path, local in shapes.items()]

    def _guard_body(self, form: CallStructure) -> str:
        writer, assignments = self._hoisting_shapes(form.conditions)
        names = self._names
        current = f"({names.interpreted} or torch.cuda.get_device_capability() == {names.capability})"
        on_gpu = f"{names.on_gpu}({form.device_of})" if form.device_of else current
        return "\n".join([*assignments, conjunction("return", [on_gpu, *writer.all(form.conditions)], depth=2)])

    def _chooser(self) -> str:
        plan = self._plan
        writer, assignments = self._hoisting_shapes([split.question for split in splits(plan.tree)])
        guards = set(self._names.guards.values())
        guarded = len(guards) == 1  # a shared guard implies the gate, and is asked once, at the top
        depth = 1 + (guarded or bool(plan.gate))
        body = "\n".join([*assignments, self._branch(plan.tree, writer, depth, guarded=guarded)])
        if guarded:
            body = f"{bracketed(f'if {guards.pop()}(', self._parameter_names, '):', 1)}\n{indent(body)}"
        elif plan.gate:
            body = f"{conjunction('if', self._structure(plan.gate), ':')}\n{indent(body)}"
        header = bracketed(f"def {self._names.choose}(", list(declared(self._assembly.target.parameters)), "):")
        return f"{header}\n" + indent(f"{body}\nreturn {self._assembly.entries[ORIGINAL]}")

    def _branch(self, node: Leaf | Split, writer: ConditionWriter, depth: int, *, guarded: bool) -> str:
        """The code for a subtree. Where it returns no variant, it falls through to the original."""
        if isinstance(node, Leaf):
            if node.name == ORIGINAL:
                return ""
            gain = f"  # {node.speedup:.2f}x, {self._timing}" if node.cases else ""
            result = f"return {self._assembly.entries[node.name]}{gain}"
            test = bracketed(f"if {self._names.guards[node.name]}(", self._parameter_names, "):", depth)
            return result if guarded else f"{test}\n    {result}"
        yes, no = (self._branch(side, writer, depth + 1, guarded=guarded) for side in (node.yes, node.no))
        if not yes:
            return f"if {writer.negation(node.question)}:\n{indent(no)}" if no else ""
        head = f"if {writer(node.question)}:\n{indent(yes)}"
        if not no:
            return head
        if guarded and all(leaf.name != ORIGINAL for leaf, _ in leaves(node.yes)):
            return f"{head}\n{no}"  # every path through the first branch returns
        is_one_if = [type(statement) for statement in parse(no).body] == [ast.If]
        return f"{head}\nel{no}" if is_one_if else f"{head}\nelse:\n{indent(no)}"


def describe(
    plan: DispatchPlan, assembly: ModuleLayout | None, gpu: str, capability: tuple[int, int], timing: Timing
) -> str:
    """The comment at the top of the module."""
    device = f"{one_line(gpu)} (compute capability {capability[0]}.{capability[1]})"
    basis = "measured times" if timing == "measured" else "estimated times: nothing was measured on a GPU"
    if assembly is None:
        return comment(f"TECO found nothing faster for {device}, going by {basis}. This is the original.")
    lines = [comment(f"Optimised by TECO for {device}."), comment(f"The choice rests on {basis}."), "#"]
    lines += [
        comment(f"- {one_line(regime.name, 60)}, {regime.speedup:.2f}x: {regime.description}", "  ")
        for regime in plan.regimes()
        if regime.name != ORIGINAL and regime.cases
    ]
    fallback = f"the rest of {assembly.target.name}" if assembly.opening else assembly.entries[ORIGINAL]
    closing = (
        f"{assembly.names.choose} picks a variant only for the GPUs, dtypes, layouts, options and sizes "
        f"that its guard lists. Every other call runs {fallback}, which is unchanged."
    )
    return "\n".join([*lines, "#", comment(closing)])
