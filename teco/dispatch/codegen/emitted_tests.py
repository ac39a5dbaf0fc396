"""Writes the standalone pytest file for an emitted module."""

import ast
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from string import Template

from teco.dispatch.codegen.assembly import assemble
from teco.dispatch.codegen.formatting import bracketed, indent
from teco.dispatch.conditions import CallProperties, Term, parent_of
from teco.dispatch.guards import option_terms
from teco.dispatch.nearby_calls import near_misses, resized
from teco.dispatch.plan import ORIGINAL, DispatchPlan
from teco.records.calls import Call, TensorMeta
from teco.records.packages import place_of
from teco.records.text import one_line
from teco.records.workload import Case, Workload
from teco.source.definitions import Definitions
from teco.source.parsing import with_newlines
from teco.source.renaming import slug

_LOAD = """\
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


class _CannotRebuild(Exception):
    """The test cannot construct one of a call's arguments."""


def render_test(workload: Workload, plan: DispatchPlan, module_name: str, import_path: Sequence[str] = ()) -> str:
    """A pytest file, to be saved beside `module_name`.py, that needs only pytest, torch and Triton.

    `import_path` lists the folders of the kernel file's local imports, relative to the test.
    """
    folder = resources.files(__package__)
    target = workload.target.name
    operator = workload.target.operator if workload.target.kind == "operator" else None
    called = f"kernel.{target}" if operator is None else f"torch.ops.{operator.replace('::', '.')}"
    host = Definitions(with_newlines(workload.host_source), workload.file)
    load = _loading_code(workload, host, module_name)
    loading = {
        "file": repr(f"{module_name}.py"),
        "imports": "".join(f"\nsys.path.insert(0, str((MODULE.parent / {each!r}).resolve()))" for each in import_path),
    }
    if not plan.variants:
        template = (folder / "unchanged_test.py.txt").read_text(encoding="utf-8")
        return Template(template).substitute(loading, load=indent(load), target=called)

    assembly = assemble(workload, plan)
    rows = _RowWriter(workload, plan, host.names)
    entries = [
        f"{name!r}: {entry}" if assembly.opening and name == ORIGINAL else f"{name!r}: kernel.{entry}"
        for name, entry in assembly.entries.items()
    ]
    return Template((folder / "dispatch_test.py.txt").read_text(encoding="utf-8")).substitute(
        loading,
        target=target,
        load=load,
        called=called,
        operator=repr(operator),
        choose=assembly.names.choose,
        capability=assembly.names.capability,
        original=repr(ORIGINAL),
        implementations=bracketed("IMPLEMENTATIONS = {", entries, "}"),
        scratch=repr(list(workload.scratch)),
        routes=_table(rows.routes()),
        values=_table(rows.values()),
    )


def _loading_code(workload: Workload, host: Definitions, module_name: str) -> str:
    place = place_of(Path(workload.file), workload.host_source)
    if workload.target.operator or any(statement.registers for statement in host.statements):
        return _LOAD_ONCE.format(name=place.module if place.package else module_name)
    return _LOAD.format(name=f"{place.package}.{module_name}" if place.package else module_name)


class _RowWriter:
    """Writes the parameter rows of the two tests: which variant a call is routed to, and whether its values match."""

    def __init__(self, workload: Workload, plan: DispatchPlan, defined: set[str]) -> None:
        self._workload, self._plan, self._defined = workload, plan, defined

    def routes(self) -> Iterator[str]:
        cases = self._workload.cases
        calls = [(case.case.label, case.call) for case in cases]
        for boundary in self._plan.boundaries():
            low = cases[boundary.low].call
            for word, bound in (("at most", boundary.threshold), ("above", boundary.threshold + 1)):
                if call := resized(low, cases[boundary.high].call, boundary.size, bound, word == "above"):
                    calls.append((f"{boundary.expression} {word} {boundary.threshold}", call))
        for variant in self._plan.variants:
            served = [case.call for case in cases if self._plan.choose(case.call) == variant.name]
            for call in sorted(served, key=_elements)[:1]:
                misses = ((why, miss) for why, miss in near_misses(call) if self._plan.choose(miss) == ORIGINAL)
                calls += [(f"{slug(variant.name)} refuses {why}", miss) for why, miss in misses]
        for label, call in calls:
            yield self._from_call(label, self._plan.choose(call), call, with_values=False)

    def values(self) -> Iterator[str]:
        in_file = self._workload.origin == "spec" and not self._workload.separate_spec
        has_spec = in_file and {"inputs", "cases"} <= self._defined
        for timed in self._workload.cases:
            name = self._plan.choose(timed.call)
            if name != ORIGINAL and has_spec:
                yield _row(timed.case.label, name, _from_spec(timed.case), _elements(timed.call))
            elif name != ORIGINAL:
                yield self._from_call(timed.case.label, name, timed.call, with_values=True)
        for variant in self._plan.variants:
            for number, call in enumerate(variant.examples, start=1):
                label = f"{slug(variant.name)} verified {number}"
                yield self._from_call(label, variant.name, call, with_values=True)
        for case in self._workload.checks:
            if has_spec and case.group in self._defined:
                yield _row(f"check {case.label}", None, _from_spec(case), 0)

    def _from_call(self, label: str, name: str, call: Call, *, with_values: bool) -> str:
        try:
            build = f"lambda: {self._arguments(CallProperties(call), with_values)}"
        except _CannotRebuild as reason:
            return bracketed("skipped(", [repr(one_line(label)), repr(one_line(str(reason)))], ")", 1)
        return _row(label, name, build, _elements(call) if with_values else 0)

    def _arguments(self, facts: CallProperties, with_values: bool) -> str:
        items = []
        for parameter in self._workload.target.parameters:
            name = parameter.name
            if parameter.kind in ("var_positional", "var_keyword"):
                stars = "*" if parameter.kind == "var_positional" else "**"
                items += [stars + _value(name, facts, with_values)] if name in facts.items else []
            else:
                value = _value(name, facts, with_values)
                items.append(f"{name}={value}" if parameter.kind == "keyword_only" else value)
        # Trailing defaults are left out, as the workload's own calls most likely left them out.
        for parameter in reversed(self._workload.target.parameters[: len(items)]):
            if parameter.default is None or _literal(parameter.default) != items[-1].rpartition("=")[2]:
                break
            items.pop()
        return bracketed("call(", items, ")", depth=4)


def _value(path: str, facts: CallProperties, with_values: bool) -> str:
    kind = facts.kinds.get(path)
    items = {key: f"{path}[{key}]" for key in facts.items.get(path, ())}
    if kind == "tensor":
        meta = facts.tensors[path]
        if with_values and "float" not in meta.dtype:
            if not meta.shape and facts.kinds.get(parent_of(path) or "") == "module":  # a counter
                return f"torch.zeros((), dtype=torch.{meta.dtype}, device=DEVICE)"
            raise _CannotRebuild(f"{path} holds {meta.dtype} values, which cannot be made up at random")
        return _tensor(meta)
    if kind == "sequence":
        return f"({''.join(f'{_value(item, facts, with_values)}, ' for item in items.values()).rstrip()})"
    if kind == "dict":
        return f"{{{', '.join(f'{key}: {_value(item, facts, with_values)}' for key, item in items.items())}}}"
    if kind == "module":
        members = [f"{key[1:]}={_value(path + key, facts, with_values)}" for key in items]
        return f"module({', '.join([repr(facts.values[path]), *members])})"
    if kind in ("empty", "device"):
        return "()" if kind == "empty" else "torch.device(DEVICE)"
    if kind in (None, "record") or (kind == "object" and Term(path, "value") not in option_terms(facts)):
        raise _CannotRebuild(f"{parent_of(path) or path} holds an object that cannot be rebuilt")
    return str(Term(path, "value").read(facts))


def _tensor(meta: TensorMeta) -> str:
    extras = [f"strides={meta.strides}"] * (not meta.contiguous)
    extras += ["offset=1"] * (not meta.aligned) + ["grad=True"] * meta.requires_grad
    return f"tensor({', '.join([str(meta.shape), f'torch.{meta.dtype}', *extras])})"


def _literal(source: str) -> str | None:
    try:
        return repr(ast.literal_eval(source))
    except (ValueError, SyntaxError):
        return None


def _from_spec(case: Case) -> str:
    return f"lambda: from_spec(kernel.{case.group}[{case.index}], {case.sizes!r})"


def _elements(call: Call) -> int:
    return sum(meta.numel for meta in call.tensors().values())


def _row(label: str, name: str | None, build: str, elements: int) -> str:
    items = [repr(one_line(label)), "ORIGINAL" if name == ORIGINAL else repr(name), build]
    return bracketed("row(", items + [f"elements={elements:_}"] * (elements > 0), ")", 1)


def _table(rows: Iterator[str]) -> str:
    return indent("\n".join(f"{row}," for row in rows))
