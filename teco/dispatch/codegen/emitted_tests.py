"""Writes the standalone pytest file for an emitted module, and the files that it needs beside it."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template

from teco.dispatch.codegen.assembly import assemble
from teco.dispatch.codegen.emitted_rows import LARGEST_INTERPRETED, RowWriter, SpecCases
from teco.dispatch.codegen.formatting import bracketed, indent
from teco.dispatch.plan import ORIGINAL, DispatchPlan
from teco.records.calls import Call
from teco.records.packages import place_of
from teco.records.workload import Target, TimedCase, Workload
from teco.source.definitions import Definitions
from teco.source.outline import Outline, mentioned_names
from teco.source.parsing import with_newlines

_LOAD_INLINE = """\
spec = importlib.util.spec_from_file_location({name!r}, MODULE)
kernel = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernel)"""

_LOAD_ONCE = """\
class InPlaceOfTheOriginal:  # an operator can be registered only once, so every import must get this module
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, MODULE) if name == {name!r} else None


sys.meta_path.insert(0, InPlaceOfTheOriginal)
kernel = importlib.import_module({name!r})"""

_NOTHING_TO_COMPARE = 'VALUES = [skipped("all", "the original registers operators, so it cannot be loaded too", 3)]'

# Two lines, so that a coding line below them does not count: these files are saved as UTF-8.
_HEADER = "# {}, for the test beside this file.\n\n"


@dataclass(frozen=True)
class EmittedInputs:
    """What the test needs from the run, to build its inputs with the spec."""

    code: str = ""  # `cases`, `checks` and `inputs`. It sees the kernel file's names. Empty if that file has them
    cases: SpecCases = field(default_factory=SpecCases)
    side_file: tuple[str, bytes] | None = None  # the name under which `code` reads it, and its contents
    import_path: tuple[str, ...] = ()  # the folders of the spec's local imports, relative to the test
    file: str = ""  # the spec's own, relative to the test, if `code` finds other files by it
    original: str = ""  # the kernel file before any entry point was changed


def standalone_test_files(
    workload: Workload,
    plan: DispatchPlan,
    module_name: str,
    import_path: Sequence[str] = (),
    inputs: EmittedInputs | None = None,
    capability: tuple[int, int] | None = None,
    number: str = "",
) -> dict[str, bytes]:
    """The test, and then the files that it reads, by name. `number` tells the entry points of one module apart."""
    writer = _TestWriter(workload, plan, module_name, inputs, number)
    return {f"test_{module_name}{number}.py": writer.test(import_path, capability).encode(), **writer.files_beside()}


def render_test(
    workload: Workload,
    plan: DispatchPlan,
    module_name: str,
    import_path: Sequence[str] = (),
    inputs: EmittedInputs | None = None,
    capability: tuple[int, int] | None = None,
) -> str:
    """A pytest file, to be saved beside `module_name`.py, that needs only pytest, torch and Triton.

    `import_path` lists the folders of the kernel file's local imports, relative to the test. With `inputs`, or with a
    plan that edits the original, it may also need the other `standalone_test_files`.
    """
    return _TestWriter(workload, plan, module_name, inputs, "").test(import_path, capability)


class _TestWriter:
    def __init__(
        self, workload: Workload, plan: DispatchPlan, module_name: str, inputs: EmittedInputs | None, number: str
    ) -> None:
        self._workload, self._plan, self._name = workload, plan, module_name
        self._spec_name, self._original_name = f"{module_name}_inputs{number}", f"{module_name}_original{number}"
        self._source = with_newlines((inputs and inputs.original) or workload.host_source)
        self._host = Definitions(self._source, workload.file)
        self._place = place_of(Path(workload.file), self._source)
        self._inputs = inputs or _inputs_in_file(workload, self._host)
        self._registers = bool(workload.target.operator) or any(each.registers for each in self._host.statements)
        # A table's default row restores the original. Nothing in the module undoes any other edit.
        in_place = [variant for variant in plan.variants if not variant.dispatched]
        is_lost = bool(plan.edited) and not (plan.table and all(v.row and v.config is not None for v in in_place))
        self._has_original = is_lost and not self._registers
        self._tuned = self._autotuned() if is_lost and self._registers else []

    def _autotuned(self) -> list[str]:
        """A file that registers operators cannot be loaded twice, but its autotuned kernels can."""
        searched = Definitions(with_newlines(self._workload.source), self._workload.file).statements
        names = {name for each in searched if "autotune(" in each.code for name in each.binds} & self._host.names
        needed = Definitions(Outline(self._source).needed_for(names), self._workload.file)
        return [] if any(each.registers for each in needed.statements) else sorted(names)

    def files_beside(self) -> dict[str, bytes]:
        files = {}
        if self._has_original:
            files[f"{self._original_name}.py"] = _saved("The code before the change", self._source)
        elif self._tuned:
            kernels = _without_gaps(Outline(self._source).needed_for(self._tuned))
            files[f"{self._original_name}.py"] = _saved("The autotuned kernels before the change", kernels)
        if self._plan.variants and self._inputs and (code := self._inputs.code):
            if self._inputs.side_file:
                name, contents = self._inputs.side_file
                files[renamed := self._spec_name + Path(name).suffix] = contents
                code = code.replace(repr(name), repr(renamed)).replace(f'"{name}"', repr(renamed))
            files[f"{self._spec_name}.py"] = _saved("The part of the spec that builds inputs", _without_gaps(code))
        return files

    def test(self, import_path: Sequence[str], capability: tuple[int, int] | None) -> str:
        target = self._workload.target
        operator = target.operator if target.kind == "operator" else None
        folders = dict.fromkeys([*(self._inputs.import_path if self._inputs else ()), *import_path])
        parts = {
            "file": repr(f"{self._name}.py"),
            "imports": "".join(f"\nsys.path.insert(0, str((MODULE.parent / {each!r}).resolve()))" for each in folders),
            "called": f"kernel.{target.name}" if operator is None else f"torch.ops.{operator.replace('::', '.')}",
        }
        if not self._plan.variants:
            load = self._load_once() or _LOAD_INLINE.format(name=self._in_package(self._name))
            return _filled("unchanged_test.py.txt", {**parts, "load": indent(load), "target": parts["called"]}, {})

        rows = RowWriter(self._workload, self._plan, self._inputs.cases if self._inputs else None)
        parts |= self._dispatcher(rows) | self._table(rows)
        parts["values"] = rows.values(original_changed=self._has_original or bool(self._tuned))
        if not ("choose" in parts or "table" in parts or self._has_original or self._tuned):
            parts["values"] = _NOTHING_TO_COMPARE
        sections = self._sections(parts) | {"operator": operator is not None}
        homes = [self._place.module, *[self._in_package(self._original_name)] * self._has_original]
        parts |= {
            "target": target.name,
            "load": self._loading(names_cuda=sections["names_cuda"]),
            "operator": repr(operator),
            "capability": repr(capability),
            "largest": f"{LARGEST_INTERPRETED:_}",
            "original": repr(ORIGINAL),
            "scratch": repr(list(self._workload.scratch)),
            "parameters": bracketed("def parameters(", _signature(target), "):"),
            "source": "original" if self._has_original else "kernel",
            "homes": repr(homes),
            "tuned": repr(self._tuned),
            "cpu_for_cuda": ", CpuForCuda()" * sections["names_cuda"],
        }
        return _filled("dispatch_test.py.txt", parts, sections)

    def _dispatcher(self, rows: RowWriter) -> dict[str, str]:
        if not any(variant.dispatched for variant in self._plan.variants):
            return {}
        layout = assemble(self._workload, self._plan)
        original = "None" if layout.opening else f"kernel.{layout.entries[ORIGINAL]}"
        entries = [
            f"{variant.name!r}: {f'kernel.{layout.entries[variant.name]}' if variant.dispatched else original}"
            for variant in self._plan.variants
        ]
        implementations = bracketed("IMPLEMENTATIONS = {", [f"ORIGINAL: {original}", *entries], "}")
        return {"choose": layout.names.choose, "implementations": implementations, "routes": rows.routes()}

    def _table(self, rows: RowWriter) -> dict[str, str]:
        plan = self._plan
        if not plan.table:
            return {}
        function = Definitions(with_newlines(plan.edited), self._workload.file).function(plan.table)
        assert function is not None
        parameters = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        numbers = [f"{variant.name!r}: {variant.row or plan.default_row}" for variant in plan.variants]
        return {
            "table": plan.table,
            "numbers": bracketed("NUMBERS = {", [f"ORIGINAL: {plan.default_row}", *numbers], "}"),
            "table_routes": rows.table_routes(parameters),
        }

    def _sections(self, parts: Mapping[str, str]) -> dict[str, bool]:
        """Which of the template's optional sections this test needs."""
        plan, workload = self._plan, self._workload
        code = "\n".join([self._source, workload.source, plan.edited, *(variant.source for variant in plan.variants)])
        rows = "\n".join(parts.get(name, "") for name in ("routes", "table_routes", "values"))
        spec = (self._inputs.code or Outline(self._source).needed_for(["inputs", "cases"])) if self._inputs else ""
        return {
            "dispatcher": "choose" in parts,
            "table": "table" in parts,
            "forces": "choose" in parts or "table" in parts,
            "routes": bool(parts.get("routes")),
            "table_routes": bool(parts.get("table_routes")),
            "chooses": "route(" in rows,
            "skips": "skipped(" in rows,
            "tensors": "tensor(" in rows,
            "spec": self._inputs is not None,
            "layers": any(item.kind == "module" for case in workload.cases for item in case.call.arguments),
            "original_file": self._has_original,
            "original_kernels": bool(self._tuned),
            "names_cuda": "cuda" in spec,
            "adds_libdevice": "libdevice." in code and "libdevice." not in self._source + workload.source,
            "dots": "tl.dot" in code,
            "autotunes": "autotune" in code,
            "wraps": "wrap_triton" in code or self._registers,
        }

    def _loading(self, *, names_cuda: bool) -> str:
        """The code that binds `kernel`, and `original` and `spec` where there are such."""

        def loaded(variable: str, name: str, *more: str) -> str:
            path = "MODULE" if name == self._name else f"MODULE.with_name({f'{name}.py'!r})"
            return bracketed(f"{variable} = load(", [repr(self._in_package(name)), path, *more], ")", len(more))

        lines = [self._load_once() or loaded("kernel", self._name)]
        source = "original" if self._has_original else "kernel"
        if self._has_original or self._tuned:
            lines.append(loaded("original" if self._has_original else "original_kernels", self._original_name))
        if not (self._inputs and self._inputs.code):
            return "\n".join(lines + [f"spec = {source}"] * bool(self._inputs))
        if not self._place.package and self._place.module in mentioned_names(self._inputs.code):
            lines.append(f"sys.modules.setdefault({self._place.module!r}, {source})  # the spec may import it")
        lines.append(f'seen_by_spec = {{k: v for k, v in vars({source}).items() if not k.startswith("__")}}')
        if self._inputs.file:
            lines.append(f'seen_by_spec["__file__"] = str((MODULE.parent / {self._inputs.file!r}).resolve())')
        spec = loaded("spec", self._spec_name, "seen_by_spec")
        return "\n".join([*lines, f"with CpuForCuda():\n{indent(spec)}" if names_cuda else spec])

    def _load_once(self) -> str:
        name = self._place.module if self._place.package else self._name
        return _LOAD_ONCE.format(name=name) if self._registers else ""

    def _in_package(self, name: str) -> str:
        return f"{self._place.package}.{name}" if self._place.package else name


def _inputs_in_file(workload: Workload, host: Definitions) -> EmittedInputs | None:
    """For a caller that gives no inputs: the kernel file's own spec, if that is the one that was searched."""
    if workload.origin != "spec" or workload.separate_spec or not {"inputs", "cases"} <= host.names:
        return None
    checks = tuple(TimedCase(case, Call(())) for case in workload.checks if case.group in host.names)
    return EmittedInputs(cases=SpecCases(checks))


def _signature(target: Target) -> list[str]:
    """The defaults are placeholders, since an argument that a call leaves out is not passed on."""
    items, kinds = [], [parameter.kind for parameter in target.parameters]
    for index, parameter in enumerate(target.parameters):
        if parameter.kind == "keyword_only" and not {"keyword_only", "var_positional"} & set(kinds[:index]):
            items.append("*")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind, "")
        items.append(stars + parameter.name + "=..." * (parameter.default is not None))
        items += ["/"] * (parameter.kind == "positional_only" and "positional_only" not in kinds[index + 1 :])
    return items


def _filled(template: str, parts: Mapping[str, str], sections: Mapping[str, bool]) -> str:
    """Lines between `#if NAME` or `#if not NAME` and `#end` stay only if that holds."""
    kept, holds = [], list[bool]()
    for line in (resources.files(__package__) / template).read_text(encoding="utf-8").splitlines(keepends=True):
        if opening := re.fullmatch(r"#if (not )?(\w+)\n", line):
            holds.append(sections[opening[2]] != bool(opening[1]))
        elif line == "#end\n":
            holds.pop()
        elif all(holds):
            kept.append(line)
    return Template("".join(kept)).substitute(parts)


def _without_gaps(source: str) -> str:
    """At most two blank lines where statements were cut out."""
    lines, text, end = source.split("\n"), "", 0
    for statement in Definitions(source, "").statements:
        gap = "\n" * min(statement.first - end - 1, 2) if text else ""
        text, end = text + gap + "\n".join(lines[statement.first - 1 : statement.last]) + "\n", statement.last
    return text


def _saved(title: str, source: str) -> bytes:
    return f"{_HEADER.format(title)}{source.strip()}\n".encode()
