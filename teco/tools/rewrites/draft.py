import ast
import contextlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from teco.records.profile import Launch
from teco.records.work import TorchOp
from teco.source.parsing import first_line
from teco.tools.knobs.autotune import autotuner
from teco.tools.knobs.edits import SourceEditor
from teco.tools.knobs.module import KernelModule, LaunchSite, decorator, heuristics
from teco.tools.knobs.syntax import (
    argument,
    called,
    calls,
    constant,
    find_all,
    is_variable,
    last_word,
    names,
    parameters,
    stored,
)


class DeclinedError(Exception):
    """A rewrite cannot show that it is right for a kernel. It is raised before any edit, or within an `attempt`."""


def require(condition: object) -> None:
    if not condition:
        raise DeclinedError


class RewriteDraft:
    """A kernel file with its launches, and the edits that one rewrite has made so far.

    Where no launch is known, as when a file is only read, conditions on launches count as met.
    """

    def __init__(
        self,
        module: KernelModule,
        launched: Mapping[LaunchSite, list[Launch]],
        torch_ops: Sequence[TorchOp] | None = None,
    ) -> None:
        self._torch_ops = torch_ops
        self._open(module, launched)

    def _open(self, module: KernelModule, launched: Mapping[LaunchSite, list[Launch]]) -> None:
        self.module, self.launched = module, launched
        self.editor = SourceEditor(module.source)
        self._helpers: set[str] = set()  # that the edits add
        self.kernels: dict[ast.FunctionDef, list[Launch]] = {}
        for site, launches in launched.items():
            self.kernels.setdefault(site.kernel, []).extend(launches)

    def apply_edits(self, kernel: ast.FunctionDef) -> ast.FunctionDef:
        """Reads the edited file, for a rewrite that works in steps. It returns the kernel as it is there."""
        if (source := self.editor.result()) != self.module.source:
            module = KernelModule(source)
            moved = dict(zip(self.module.sites, module.sites, strict=True))
            self._open(module, {moved[site]: launches for site, launches in self.launched.items()})
        return self.module.kernels[kernel.name]

    @contextlib.contextmanager
    def attempt(self, kernel: ast.FunctionDef) -> Iterator[ast.FunctionDef]:
        """Gives the kernel as it is now. If the rewrite then declines, all its steps are taken back."""
        kernel = self.apply_edits(kernel)
        before = self.module, self.launched
        try:
            yield kernel
        except DeclinedError:
            self._open(*before)

    def may_copy_with(self, operator: str, call: ast.Call) -> bool:
        """Whether some case ran this torch operator on the call's lines, and it wrote no less than it read."""
        lines = range(call.lineno, (call.end_lineno or 0) + 1)
        copies = [op.name for op in self._torch_ops or () if op.line in lines and op.bytes_read <= op.bytes_written]
        return self._torch_ops is None or f"aten.{operator}" in copies

    def most_trips(self, kernel: ast.FunctionDef) -> float:
        """Of any of its loops, in any launch."""
        trips = [phase.trips for launch in self.kernels[kernel] for phase in launch.work.phases if phase.line]
        return max(trips, default=0 if self.kernels[kernel] else math.inf)

    def sites(self, kernel: ast.FunctionDef) -> list[LaunchSite]:
        """Launched or not: a change of signature must reach them all."""
        return [site for site in self.module.sites if site.kernel is kernel]

    def can_extend(self, kernel: ast.FunctionDef, *new_names: str) -> bool:
        """Whether the kernel can take these as new variables, in code that says `tl` and `triton`."""
        taken = {*names(kernel), *stored(kernel), *parameters(kernel)}
        mentions = sum(is_variable(node, kernel.name) for node in self.module.parents)
        return (
            taken.isdisjoint(new_names)
            and {"tl", "triton"} <= names(kernel)
            and mentions == len(self.sites(kernel))
            and bool(kernel.args.args)
            and not (kernel.args.vararg or kernel.args.kwonlyargs)
            and self.editor.owns_its_lines(kernel.body[0])
        )

    def add_parameters(self, kernel: ast.FunctionDef, declarations: Iterable[str]) -> None:
        default = " = None" if kernel.args.defaults else ""
        self.editor.add_parameters(kernel, [declaration + default for declaration in declarations])

    def flags_can_read(self, kernel: ast.FunctionDef, *arguments: str) -> bool:
        """A heuristic does not see defaults."""
        tuner = autotuner(self.module, self.sites(kernel)[0], self.kernels[kernel])
        decorated = {*heuristics(kernel), *(tuner.keys if tuner else ())}
        return all(set(arguments) <= {*site.arguments, *decorated} for site in self.sites(kernel))

    def add_flags(self, kernel: ast.FunctionDef, rules: Mapping[str, str]) -> None:
        """Constants that are worked out from `args` at each launch, after what the other decorators set."""
        self.add_parameters(kernel, [f"{name}: tl.constexpr" for name in rules])
        jit = decorator(kernel, "jit")
        assert jit
        for name, rule in rules.items():
            line = f'{self.editor.indent(jit)}@triton.heuristics({{"{name}": lambda args: {rule}}})\n'
            self.editor.insert_above(jit.lineno, line)

    def add_helper(self, kernel: ast.FunctionDef, name: str, body: Iterable[str]) -> None:
        """A Triton function of `x`, above the first kernel that asks for it."""
        if name not in (*self.module.kernels, *self._helpers):
            self._helpers.add(name)
            lines = "".join(f"{self.indent_step(kernel.body[0])}{line}\n" for line in body)
            self.editor.insert_above_comments(first_line(kernel), f"@triton.jit\ndef {name}(x):\n{lines}\n\n")

    def prepend(self, kernel: ast.FunctionDef, *lines: str) -> None:
        """Puts statements at the top of the kernel's body, above any comments there."""
        self.insert_before(kernel.body[ast.get_docstring(kernel) is not None], *lines)

    def insert_before(self, statement: ast.stmt, *lines: str) -> None:
        """The comments above the statement stay with it."""
        indent = self.editor.indent(statement)
        self.editor.insert_above_comments(statement.lineno, "".join(f"{indent}{line}\n" for line in lines))

    def nest(self, statement: ast.stmt, header: str, *after: str) -> None:
        """Moves the statement under an `if` or a `for`, with more lines after it."""
        indent, step = self.editor.indent(statement), self.indent_step(statement)
        start = f"{header}\n{indent}"
        self.editor.change_lines(statement, lambda text: re.sub(r"\n(?=.)", f"\n{step}", start + text))
        for line in after:
            self.editor.insert_after(statement, step + line)

    def indent_step(self, statement: ast.stmt) -> str:
        return "\t" if "\t" in self.editor.indent(statement) else "    "

    def operand(self, node: ast.expr) -> str:
        """Its text, fit to stand beside any operator."""
        return bracketed(node, self.editor.text(node))

    def pointers(self, kernel: ast.FunctionDef) -> set[str]:
        """With no launch to tell, a guess: the parameters that an address starts with."""
        sums = [node.left for node in find_all(kernel, ast.BinOp) if isinstance(node.op, ast.Add)]
        bases = [argument(call, 0, "base") or call for call in calls(kernel, "make_block_ptr")]
        starts = {last_word(node) for node in (*sums, *bases, *map(address, calls(kernel, "load", "store")))}
        seen = {name for launch in self.kernels[kernel] for name in launch.pointers}
        return seen or starts & set(parameters(kernel))

    def depends_on(self, kernel: ast.FunctionDef, node: ast.AST, *words: str) -> bool:
        """Whether a call of one of these functions feeds into the expression."""
        return any(calls(source, *words) for source in self.module.sources_of(kernel, [node]))

    def variables_behind(self, scope: ast.FunctionDef | ast.For, node: ast.AST) -> set[str]:
        return {name for source in self.module.sources_of(scope, [node]) for name in names(source)}

    def tensors_behind(self, kernel: ast.FunctionDef, node: ast.AST) -> set[str]:
        """The parameters that an address may point into. Those that only supply its indices do not count."""
        pending, seen = [node], set[str]()
        while pending:
            if isinstance(item := pending.pop(), ast.Name) and item.id not in seen:
                seen.add(item.id)
                pending += self.module.values_of(kernel, item.id)
            elif called(item) != "load":
                pending += ast.iter_child_nodes(item)
        # An address that is loaded whole, from a table of pointers, is known only by its table.
        return seen & self.pointers(kernel) or self.variables_behind(kernel, node) & self.pointers(kernel)

    def read_through(self, kernel: ast.FunctionDef) -> set[str]:
        """The variables behind every address that the kernel may read."""
        addresses = [address(call) for call in calls(kernel, "load", *ATOMICS)]
        addresses += calls(kernel, *self.module.kernels)
        return {name for node in addresses for name in self.variables_behind(kernel, node)}


ATOMICS = tuple(f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "cas", "xchg"))


def address(access: ast.Call) -> ast.expr:
    return argument(access, 0, "pointer") or access


def addresses_and_masks(stores: Iterable[ast.Call]) -> list[ast.expr]:
    return [part for store in stores for part in (address(store), argument(store, 2, "mask")) if part]


def program_axis(node: ast.AST) -> int | None:
    """The axis of a `tl.program_id(...)`."""
    return constant(argument(node, 0, "axis")) if isinstance(node, ast.Call) and called(node) == "program_id" else None


def program_ids(kernel: ast.FunctionDef, axis: int) -> list[ast.Call]:
    return [call for call in calls(kernel, "program_id") if program_axis(call) == axis]


def bracketed(node: ast.expr, text: str) -> str:
    return text if isinstance(node, ast.Name | ast.Constant | ast.Attribute | ast.Call | ast.Subscript) else f"({text})"


def negated(test: ast.expr) -> ast.expr:
    """Of a truth value."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return inner
        case ast.Compare(left, [ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq() as op], right):
            opposite = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}[type(op)]
            return ast.Compare(left, [opposite()], right)
    return ast.UnaryOp(ast.Not(), test)


def number(node: ast.expr | None) -> float | None:
    """The value of a literal, such as `0`, `-1e9` or `float("-inf")`."""
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand) if (positive := number(operand)) is not None:
            return -positive
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value="inf" | "-inf" as infinity)]):
            return float(infinity)
    return None


def unused_name(wanted: str, scope: ast.AST, added: Collection[str] = ()) -> str:
    taken = {*names(scope), *stored(scope), *(each.arg for each in find_all(scope, ast.arg)), *added}
    return next(name for name in (wanted, *(f"{wanted}_{n}" for n in range(2, len(taken) + 3))) if name not in taken)
