"""Turns several configs of one source into one source that holds them all."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from teco.dispatch.codegen.branches import SHARED_IMPORTS, SharedNames, TunedGpu
from teco.dispatch.codegen.earlier import chooser_name, find_earlier, table_name, without_dispatcher
from teco.dispatch.codegen.table import TableWriter
from teco.dispatch.plan import DispatchPlan
from teco.records.calls import Scalar
from teco.records.errors import InputError
from teco.records.run.strategy import Config
from teco.records.workload import Target, Workload
from teco.source.definitions import Definitions
from teco.source.parsing import parse, with_newlines
from teco.source.renaming import Namespace
from teco.source.splicing import Edit, span_of, spliced, split_lines
from teco.source.transplanting import opening_imports, with_imports, without_unused
from teco.tools.knobs.autotune import Autotuner
from teco.tools.knobs.edits import SourceEditor
from teco.tools.knobs.finder import find_knobs
from teco.tools.knobs.knob import Knob, Knobs
from teco.tools.knobs.syntax import find_all
from teco.tools.knobs.tables.passing import RowPasser
from teco.tools.knobs.tables.removal import without_table_uses
from teco.tools.knobs.tables.uses import TableUses, config_in_row


@dataclass(frozen=True)
class Tabled:
    source: str
    table: str = ""  # none if every number went into an autotuner's list
    rows: Mapping[str, str] | None = None  # by variant
    default_row: str = ""


def tabled(
    workload: Workload, plan: DispatchPlan, knobs: Knobs, configs: Mapping[str, Config], gpu: TunedGpu | None
) -> Tabled:
    """`configs` are those of the plan's variants. With no `gpu` the source is for a dispatcher to call.

    Raises InputError if some number cannot be set for each call.
    """
    module, editor = knobs.module, SourceEditor(knobs.module.source)
    _extend_autotuners(editor, knobs, plan, configs)
    earlier = find_earlier(workload.patched or "", table_name(workload.target)) if gpu else None
    knobs, read_row = _with_earlier_knobs(knobs, workload, bool(earlier))
    branches = earlier.branches if earlier else []
    wanted = [*configs.values(), *(read_row(node) for code in branches for node in _rows_in(code))]
    fixed = {knob.name for knob in knobs.knobs if knob.autotuner}
    if not (names := {name for config in wanted for name in config} - fixed):
        return Tabled(editor.result())

    uses, code_words = TableUses(knobs, names), ast.unparse(module.tree) + workload.host_source * (not earlier)
    namespace = Namespace([code_words])
    name = earlier.name if earlier else namespace.fresh(table_name(workload.target))
    rows = {variant: uses.row(config) for variant, config in configs.items()}
    writer = TableWriter(workload, plan, name, rows, uses.row({}))
    shared = SharedNames.of(workload.host_source, Namespace([module.source, workload.host_source]))
    branches = [_with_rows(code, lambda node: uses.row(read_row(node))) for code in branches]
    table = writer.by_gpu(gpu, shared, branches) if gpu else writer.by_shape()

    variables = " ".join(node.id for node in find_all(module.tree, ast.Name)) + " ".join(["", *module.functions])
    row = Namespace([variables, *(node.arg for node in find_all(module.tree, ast.arg))]).fresh("tuned")
    passer = RowPasser(module, workload.target, name, table.parameters, row)
    readers = uses.keep_to(passer.reaches)
    if "is_grad_enabled" in table.code and passer.crosses_autograd(readers):
        raise InputError("inside an autograd function, a guard cannot see whether the call needs a gradient")
    if inline := uses.launch and uses.is_read_once and passer.inline(uses.launch.call):
        uses.write(editor, inline)
    else:
        passer.write(editor, readers)
        uses.write(editor, row)
    source = _above_first_user(editor.result(), name, table.code)
    if gpu:
        source = _with_shared_names(source, shared)
    return Tabled(source, name, rows, uses.row({}))


def without_earlier_change(source: str, target: Target) -> str:
    """The code as it was before TECO put a table or a dispatcher for this target into it."""
    source = without_dispatcher(source, target) if find_earlier(source, chooser_name(target)) else source
    if not (table := find_earlier(source, table_name(target))):
        return source
    module = Definitions(source, "the file")
    try:
        plain = without_table_uses(source, table.name, table.fallback, module.closure([target.root]) - {table.name})
    except (ValueError, KeyError):
        raise InputError(f"{table.name} must end by returning a plain dict, as TECO wrote it") from None
    return without_unused(plain, {name for name in module.closure([table.name]) if name.startswith("_")})


def _extend_autotuners(editor: SourceEditor, knobs: Knobs, plan: DispatchPlan, configs: Mapping[str, Config]) -> None:
    added: dict[Autotuner, list[dict[str, Scalar]]] = {}
    for variant in plan.variants:
        config = configs[variant.name]
        for tuner, values in knobs.autotuned.items():
            own = {
                k.uses[0].parameter: config[k.name] for k in knobs.knobs if k.autotuner is tuner and k.name in config
            }
            if own and (not (tried := variant.widening) or tried.differing or tried.wrong_gradients):
                raise InputError("an autotuner could choose its config for calls on which that is wrong")
            added.setdefault(tuner, []).extend([dict(values) | own] if own else [])
    for tuner, listed in added.items():
        if listed:
            tuner.extend(editor, listed)


def _with_earlier_knobs(
    knobs: Knobs, workload: Workload, has_table: bool
) -> tuple[Knobs, Callable[[ast.expr], Config]]:
    """An earlier run may have tuned launches that this workload does not make."""
    every: Sequence[Knob] = knobs.knobs
    if has_table:
        others = find_knobs(knobs.module, None, workload.target.name).knobs
        every = [*knobs.knobs, *(knob for knob in others if all(knob.name != own.name for own in knobs.knobs))]

    def read_row(node: ast.expr) -> Config:
        try:
            return config_in_row(every, ast.literal_eval(node))
        except (ValueError, AttributeError):
            raise InputError("a row of the table is no plain dict") from None

    return Knobs(knobs.module, tuple(every), knobs.footprints, knobs.autotuned), read_row


def _rows_in(code: str) -> list[ast.expr]:
    return [node.value for node in find_all(parse(code), ast.Return) if node.value]


def _with_rows(code: str, written: Callable[[ast.expr], str]) -> str:
    """A row that needs no change keeps its layout."""
    pairs = ((node, written(node)) for node in _rows_in(code))
    return spliced(code, [Edit(*span_of(n), row) for n, row in pairs if ast.literal_eval(row) != ast.literal_eval(n)])


def _above_first_user(source: str, name: str, code: str) -> str:
    statement = next(each for each in Definitions(source, "the table's source").statements if name in each.uses)
    lines = split_lines(with_newlines(source))
    lines.insert(statement.first - 1 - statement.lead.count("\n"), f"\n\n{code}")
    return "".join(lines)


def _with_shared_names(source: str, shared: SharedNames) -> str:
    present = opening_imports(source)
    source = with_imports(source, [code for code in SHARED_IMPORTS if code not in present])
    statements, lines = Definitions(source, "the table's source").statements, split_lines(source)
    first = next((each.first for each in statements if each.is_definition), len(lines))
    last = max(each.last for each in statements if each.imports and each.last < first)
    lines.insert(last, f"\n{missing}" if (missing := shared.missing_from(source)) else "")
    return "".join(lines)
