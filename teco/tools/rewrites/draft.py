import ast
from collections.abc import Iterable, Mapping

from teco.records.profile import Launch
from teco.tools.knobs.edits import SourceEditor
from teco.tools.knobs.module import KernelModule, LaunchSite
from teco.tools.knobs.syntax import argument, called, calls, constant, is_variable, names, parameters, stored


class RewriteDraft:
    """A kernel file with its launches, and the edits that one rewrite has made so far.

    Where no launch is known, as when a file is only read, conditions on launches count as met.
    """

    def __init__(self, module: KernelModule, launched: Mapping[LaunchSite, list[Launch]]) -> None:
        self.module, self.launched = module, launched
        self.editor = SourceEditor(module.source)
        self.kernels: dict[ast.FunctionDef, list[Launch]] = {}
        for site, launches in launched.items():
            self.kernels.setdefault(site.kernel, []).extend(launches)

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

    def prepend(self, kernel: ast.FunctionDef, *lines: str) -> None:
        """Puts statements at the top of the kernel's body, above any comments there."""
        first = kernel.body[ast.get_docstring(kernel) is not None]
        above = self.module.source.split("\n")[: first.lineno - 1]
        while above[-1].lstrip().startswith("#"):
            above.pop()
        self.editor.insert_above(len(above) + 1, "".join(f"{self.editor.indent(first)}{line}\n" for line in lines))

    def depends_on(self, kernel: ast.FunctionDef, node: ast.AST, *words: str) -> bool:
        """Whether a call of one of these functions feeds into the expression."""
        return any(calls(source, *words) for source in self.module.sources_of(kernel, [node]))

    def variables_behind(self, kernel: ast.FunctionDef, node: ast.AST) -> set[str]:
        return {name for source in self.module.sources_of(kernel, [node]) for name in names(source)}

    def read_through(self, kernel: ast.FunctionDef) -> set[str]:
        """The variables behind every address that the kernel may read."""
        addresses = [address(call) for call in calls(kernel, "load", *ATOMICS)]
        addresses += calls(kernel, *self.module.kernels)
        return {name for node in addresses for name in self.variables_behind(kernel, node)}


ATOMICS = tuple(f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "cas", "xchg"))


def address(access: ast.Call) -> ast.expr:
    return argument(access, 0, "pointer") or access


def program_axis(node: ast.AST) -> int | None:
    """The axis of a `tl.program_id(...)`."""
    return constant(argument(node, 0, "axis")) if isinstance(node, ast.Call) and called(node) == "program_id" else None


def program_ids(kernel: ast.FunctionDef, axis: int) -> list[ast.Call]:
    return [call for call in calls(kernel, "program_id") if program_axis(call) == axis]
