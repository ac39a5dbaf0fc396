"""A worked example as people and models read it: in a query's answer, in a prompt, and as a page of the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from teco.knowledge.names import normal_tag
from teco.knowledge.schema import RunRecord, WorkedExample
from teco.knowledge.structure import TRAITS
from teco.records.profile import Finding
from teco.records.run.strategy import Config
from teco.records.text import one_line
from teco.records.timing import Timing
from teco.report.escaping import cell, code_span, diff_block, prose, table

_LONGEST_IDEA = 450  # in a summary, where the result must still fit


@dataclass(frozen=True)
class ShapeGain:
    """How an example did on one timed input."""

    case: str
    gain: float | None  # over its parent; None where it was not timed
    won: bool
    config: Config

    @property
    def gain_in_words(self) -> str:
        return "not timed" if self.gain is None else f"{self.gain:.2f}x"

    @property
    def config_in_words(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.config.items()) or "as written"


@dataclass(frozen=True)
class ExampleSheet:
    """A worked example together with what its run says of it."""

    path: str  # of its page, relative to the store; those of the starter store begin with `starter/`
    technique: str
    family: str
    idea: str
    won: bool
    kernel: str
    gpu: str
    timing: Timing
    parent: str  # what its gains are over
    conditions: tuple[str, ...]  # what the code did and what limited it, in words
    symptoms: tuple[str, ...]  # the diagnosis's evidence
    effects: tuple[str, ...]
    shapes: tuple[ShapeGain, ...]
    why_not: str  # for a dead end
    diff: str
    tuning_gain: float | None = None  # what tuning alone gained on that kernel, at best
    margin: float = 1.0  # a gain of at most this is noise
    file: str = ""  # the page on this machine, or else the run that holds the example

    @property
    def result(self) -> str:
        if not self.won:
            gain = f"no gain above the margin of {self.margin:.2f}x"
            return f"{gain} over {self.parent} ({self.timing}): {self.why_not.rstrip('.')}"
        return f"up to {max(each.gain or 0.0 for each in self.shapes):.2f}x {self.timing} over {self.parent}"

    def headline(self) -> str:
        """Enough to tell whether it applies to another kernel."""
        outcome = one_line(self.result, 160) if self.won else f"a dead end, as {one_line(self.why_not, 160)}"
        change = f"{self.technique} ({self.family}) in {self.kernel}: {one_line(self.idea, _LONGEST_IDEA).rstrip('.')}"
        return one_line(f"{change}. That kernel had {'; '.join(self.conditions)}. Result: {outcome}.", 1000)

    def summary(self) -> str:
        sides = (("It won on", True), ("It did not on", False)) if self.won else ()
        where = [
            f"{words} {'; '.join(cases)}."
            for words, won in sides
            if (cases := [f"{one_line(s.case, 60)} ({s.gain_in_words})" for s in self.shapes if s.won == won][-2:])
        ]
        sentences = [
            f"{'Worked example' if self.won else 'Dead end'}: {self.technique} ({self.family}), in {self.kernel}.",
            f"That kernel had {'; '.join(self.conditions)}." * bool(self.conditions),
            f"The change: {one_line(self.idea, _LONGEST_IDEA).rstrip('.')}.",
            f"On {self.gpu}, {one_line(self.result, 300).rstrip('.')}.",
            f"Before that, tuning alone had gained up to {self.tuning_gain:.2f}x." if self.tuning_gain else "",
        ]
        return one_line(" ".join([*sentences, *where]), 1400)

    def page(self) -> str:
        rows = [(cell(each.case), each.gain_in_words, cell(each.config_in_words)) for each in self.shapes]
        facts = {
            "Result": [self.result],
            "The kernel had": ["; ".join(self.conditions)],
            "Symptom": self.symptoms,
            "Effects, before tuning" if self.diff else "Effects": ["; ".join(self.effects)],
        }
        blocks = [
            f"# {'Worked example' if self.won else 'Dead end'}: {code_span(self.technique)}",
            f"Family {code_span(self.family)}, in {code_span(self.kernel)} on {code_span(self.gpu)}.",
            prose(self.idea, 1500),
            "\n".join(f"- **{name}:** {prose(text)}" for name, texts in facts.items() for text in texts if text),
            table(("case", f"gain, {self.timing}", "config"), (1,), rows) * bool(rows),
            f"A gain counts above {self.margin:.2f}x." * self.won,
            f"The change, with its numbers before tuning:\n\n{diff_block(self.diff)}" * bool(self.diff),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"


def conditions_in_words(findings: Sequence[Finding], structure: Sequence[str]) -> tuple[str, ...]:
    names = (*(finding.name for finding in findings), *structure)
    return tuple(TRAITS.get(name) or one_line(name.replace("_", " "), 40) for name in dict.fromkeys(names))


def sheets_of(run: RunRecord | None) -> list[ExampleSheet]:
    return [_sheet(run, example) for example in run.examples] if run else []


def _sheet(run: RunRecord, example: WorkedExample) -> ExampleSheet:
    results = zip(run.cases, example.gains, example.configs, strict=False)
    tuning = [each.best_gain for each in run.examples if each.won and not each.diff]
    stem = PurePath(run.file).stem
    return ExampleSheet(
        path=f"examples/{run.run_id}--{normal_tag(example.node)[:20]}.md",
        technique=one_line(example.strategy.name, 60),
        family=example.strategy.family,
        idea=example.strategy.idea,
        won=example.won and bool(example.gains and example.configs),
        kernel=one_line(run.target if run.target == stem else f"{stem}.{run.target}", 80),
        gpu=run.gpu,
        timing=run.timing,
        parent=example.parent,
        conditions=conditions_in_words(example.symptoms, example.structure),
        symptoms=tuple(finding.evidence for finding in example.symptoms),
        effects=example.effects,
        shapes=tuple(ShapeGain(case.label, gain, (gain or 0) > run.margin, config) for case, gain, config in results),
        why_not=example.why,
        diff=example.diff,
        tuning_gain=max(tuning, default=None) if example.diff else None,
        margin=run.margin,
    )
