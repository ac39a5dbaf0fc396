"""Builds prompts from records. The wording is in the templates in each agent's prompts/ folder."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from teco.agents.optimizer.strategist import Brief
from teco.llm.client import Prompt
from teco.records.calls import Argument, Call
from teco.records.profile import CaseProfile
from teco.records.run.strategy import FAMILIES
from teco.records.text import one_line, printable
from teco.records.workload import Workload
from teco.report.escaping import code_block
from teco.source.editing import Excerpt, statements
from teco.source.statements import is_kernel
from teco.tools.diagnosis.facts import amount
from teco.workload.recorded.choosing import spread

# The tuner covers these on every candidate, so a model's call would be wasted on them.
_TUNER_FAMILIES = ("tile_sizes", "warps_and_stages", "fixed_config")
_MOST_LAUNCHES = 4
_PATH = re.compile(r"(?<![\w.)\]])/(?:[^\s/\"':]+/)+[^\s/\"':,)]+")
_ADDRESS = re.compile(r"\b0x[0-9a-f]{9,}\b")


def build_prompt(task: str, brief: Brief | None, **values: Any) -> Prompt:
    """A template omits optional parts when `short`, and values that vary between runs unless `readings`."""
    template = _TEMPLATES.get_template(f"{task}.md.j2")

    def render(short: bool, readings: bool) -> str:
        text = template.render(brief=brief, short=short, readings=readings, **values)
        return text.strip().encode(errors="replace").decode()

    system = _TEMPLATES.get_template(f"{task}_system.md.j2").render(brief=brief).strip()
    return Prompt(system, render(False, True), render(True, True), identity=render(False, False))


def rules_for_outside_agents(brief: Brief) -> str:
    return _TEMPLATES.get_template("outside_agent.md.j2").render(brief=brief)


def excerpt(brief: Brief, source: str) -> Excerpt:
    """Also without the original's functions that no timed case reaches, such as an untimed backward kernel."""
    whole, timed = excerpt_for(brief.workload, source), _launched(brief)
    kernels = {name for part in statements(brief.workload.source) if is_kernel(part.node) for name in part.binds}
    callers = {frame.function for profile in brief.baseline for launch in profile.launches for frame in launch.chain}
    entries = {*_entry_points(brief.workload), *callers}
    return whole.without_untimed(entries, timed, kernels - timed) if timed else whole


def excerpt_for(workload: Workload, source: str) -> Excerpt:
    return Excerpt.of(source, _entry_points(workload))


def _entry_points(workload: Workload) -> tuple[str, ...]:
    return workload.target.name, *workload.target.aliases, *workload.edit


def _launched(brief: Brief) -> set[str]:
    return {launch.kernel.function for profile in brief.baseline for launch in profile.launches}


def _fenced(code: str, language: str = "python") -> str:
    return code_block(code.rstrip(), language)


def _diff(new: str, old: str) -> str:
    """The change, or the new text where that is shorter."""
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=2, lineterm=""))[2:]
    change = "\n".join(lines)
    return _fenced(change, "diff") if len(change) < len(new) else f"(in full, as most of it differs)\n{_fenced(new)}"


def _brief_text(text: str, limit: int) -> str:
    """Without paths and addresses. Long text loses its middle, since a compiler's error is at either end."""
    text = _ADDRESS.sub("0x...", _PATH.sub("<file>", printable(text))).strip()
    return text if len(text) <= limit else f"{text[: limit // 2]}\n...\n{text[-limit // 2 :]}"


def _quoted_lines(message: str, module: str) -> list[str]:
    """Models count lines badly, and numbering every line would cost more."""
    lines = module.split("\n")
    numbers = dict.fromkeys(int(number) for number in re.findall(r"\bline (\d{1,6})\b", message))
    return [f"line {n} of the whole file is `{lines[n - 1].strip()}`" for n in numbers if 0 < n < len(lines)][:3]


def _argument(argument: Argument) -> str:
    if not (tensor := argument.tensor):
        return f"{argument.path}={one_line(_ADDRESS.sub('0x...', str(argument.value)), 40)}"
    strides = "" if tensor.contiguous else f" strides {list(tensor.strides)}"
    return f"{argument.path}={tensor.dtype}{list(tensor.shape)}{strides}{' grad' * tensor.requires_grad}"


def _call(call: Call) -> str:
    return one_line(", ".join(_argument(each) for each in call.telling_first() if each.kind != "sequence"), 600)


def _launches(profile: CaseProfile) -> str:
    parts = [
        f"{launch.kernel.function} grid {list(launch.grid)}, {launch.resources.num_warps} warps"
        + "".join(f", {name}={value}" for name, value in launch.constants.items())
        for launch in profile.launches[:_MOST_LAUNCHES]
    ]
    if len(profile.launches) > _MOST_LAUNCHES:
        parts.append(f"{len(profile.launches)} launches in all")
    parts += dict.fromkeys(operator.name for operator in profile.torch_ops)
    return "; ".join(one_line(part) for part in parts)


def _speedups(speedups: Iterable[float | None]) -> str:
    return ", ".join("n/a" if speedup is None else f"{speedup:.2f}x" for speedup in speedups)


def _config(values: Mapping[str, object]) -> str:
    """Each kernel is named once, or the names of three launches would crowd out their numbers."""
    by_kernel: dict[str, list[str]] = {}
    for name, value in values.items():
        kernel, _, knob = name.rpartition(".")
        by_kernel.setdefault(f"{kernel} " if kernel else "", []).append(f"{knob}={value}")
    return one_line("; ".join(kernel + ", ".join(knobs) for kernel, knobs in by_kernel.items()), 600)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted(Path(__file__).parent.glob("**/prompts"))),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals["families"] = {name: text for name, text in FAMILIES.items() if name not in _TUNER_FAMILIES}
_TEMPLATES.filters.update(
    fenced=_fenced,
    amount=amount,
    config=_config,
    spread=spread,
    diff=_diff,
    brief_text=_brief_text,
    quoted_lines=_quoted_lines,
    call=_call,
    launches=_launches,
    speedups=_speedups,
)
