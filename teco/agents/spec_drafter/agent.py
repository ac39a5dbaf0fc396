"""The spec drafter: asks a model for a spec, checks it, and asks for repairs."""

import ast
from collections.abc import Callable
from dataclasses import dataclass

from teco.agents.prompting import build_prompt
from teco.llm.client import ChatModel
from teco.llm.replies import code_blocks
from teco.records.errors import InputError, ModelError
from teco.records.text import printable
from teco.records.workload import SPEC_NAMES
from teco.source.files import normalised, require_valid
from teco.source.outline import Outline
from teco.source.parsing import parse

ROUNDS = 4
# The spec's other names decide what counts as correct or what is timed, and only the user may do that.
_FORBIDDEN = sorted(SPEC_NAMES - {"target", "cases", "inputs", "checks", "weights"})
_MODULES = ("torch", "triton", "math", "itertools", "functools")


@dataclass(frozen=True)
class SpecDraft:
    source: str  # empty if no reply held a spec that may be run
    problem: str = ""  # empty if it was accepted


def draft_spec(
    model: ChatModel, source: str, entries: tuple[str, ...], problem_with: Callable[[str], str | None]
) -> SpecDraft:
    """`problem_with` tries a draft on the original. The result is the accepted draft, or else the last."""
    spec = problem = runnable = ""
    for number in range(1, ROUNDS + 1):
        values = dict(source=source, entries=entries, modules=_MODULES, spec=spec, problem=problem, number=number)
        try:
            reply = model.ask("draft spec", build_prompt("draft", None, **values), ())
        except ModelError as error:
            return SpecDraft(runnable, f"{error}. Before that: {problem}" if problem else str(error))
        if reply.cut_off or not (blocks := code_blocks(reply.text)):
            problem = "the reply was cut off" if reply.cut_off else "the reply held no code block"
            continue
        spec = printable(normalised(blocks[-1]))
        if problem := _broken_rule(spec):
            continue
        runnable = spec
        if not (problem := problem_with(spec) or ""):
            break
    return SpecDraft(runnable, problem)


def _broken_rule(spec: str) -> str:
    try:
        require_valid(spec, "the spec")
    except InputError as error:
        return str(error)
    outline, tree = Outline(spec), parse(spec)
    if bound := [name for name in _FORBIDDEN if outline.binds(name)]:
        return f"a drafted spec may not define `{bound[0]}`"
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                imported = [alias.name for alias in names]
            case ast.ImportFrom(module=module):
                imported = [module or "."]
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if node.attr != "requires_grad":
                return f"line {node.lineno} sets an attribute, and a drafted spec may only build inputs"
            case _:
                continue
        if foreign := [name for name in imported if name.partition(".")[0] not in _MODULES]:
            return f"a drafted spec may not import {foreign[0]}; it sees the kernel file's names without an import"
    return ""
