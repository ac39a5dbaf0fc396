"""Renders the HTML templates. Values are escaped, and a content security policy blocks scripts and requests."""

import base64
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup

from teco.records.results.bench import BenchEntry, BenchResult
from teco.records.text import counted, visible
from teco.report import summary
from teco.report.html import charts, tree
from teco.report.html.plot import Plot
from teco.report.report_data import ReportData

MOST_CHARACTERS = 12_000_000  # of diffs, prompts, replies and IR on one page
LONGEST_TEXT = 210_000
MOST_NODES, MOST_TRIALS, MOST_CALLS = 300, 40, 1000


class _TextBudget:
    """The characters left for a page's long texts, which use them up in page order."""

    def __init__(self, characters: int) -> None:
        self._left = characters

    def take(self, text: str) -> tuple[str, int]:
        """The part to show, and the number of characters left out."""
        shown = text[: min(self._left, LONGEST_TEXT)]
        self._left -= len(shown)
        return shown, len(text) - len(shown)


def run_page(dossier: ReportData) -> str:
    return _page("layout.html.j2", head=summary.summarise_run(dossier), body=_run_body(dossier, "", MOST_CHARACTERS))


def bench_page(bench: BenchResult, runs: Iterable[tuple[BenchEntry, ReportData | str]], count: int) -> str:
    """`runs` are the `count` entries that get their whole report, or a reason why they cannot."""
    bodies: dict[str, str] = {}
    not_checked = []
    for number, (entry, data) in enumerate(runs):
        if isinstance(data, ReportData):
            not_checked.append(summary.summarise_run(data).not_checked)
            bodies[entry.name] = _run_body(data, f"r{number}-", MOST_CHARACTERS // count)
        else:
            bodies[entry.name] = data
    widest = max([2.0, *(entry.speedup for entry in bench.entries)])
    return _page(
        "bench_page.html.j2",
        head=summary.summarise_bench(bench, not_checked),
        bench=bench,
        entries=summary.ranked(bench),
        bodies=bodies,
        bar=lambda speedup: math.log(max(speedup, 1.0)) / math.log(widest),
    )


def figure(plot: Plot) -> str:
    """One chart with its style, to embed in another page."""
    drawn = _templates().from_string('{% import "parts.html.j2" as parts %}{{ parts.chart(plot) }}').render(plot=plot)
    return f"<style>{_style('chart.css')}</style>{drawn}"


def _run_body(data: ReportData, prefix: str, characters: int) -> Markup:
    """`prefix` keeps the anchors of a bench's runs apart."""
    state, gpu, template = data.state, data.gpu, _templates().get_template("run.html.j2")
    rendered = template.render(
        prefix=prefix,
        budget=_TextBudget(characters),
        data=data,
        state=state,
        started=state.started,
        timing=state.started.timing,
        result=state.finished.result if state.finished else None,
        head=summary.summarise_run(data),
        cases=summary.case_results(state),
        notes=summary.notes_of(state),
        winners=list(summary.winners(state)),
        colours=charts.colours(state),
        time_plot=charts.time_plot(state, gpu),
        roofline_plot=charts.roofline_plot(state, gpu) if gpu else None,
        shares=charts.roofline_shares(state, gpu) if gpu else [],
        branches=list(itertools.islice(tree.branches(state), MOST_NODES)),
        calls=data.calls[:MOST_CALLS],
        most_trials=MOST_TRIALS,
    )
    return Markup(rendered)


def _page(template: str, **values: Any) -> str:
    style = _style("page.css") + _style("chart.css")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _templates().get_template(template).render(style=Markup(style), style_digest=digest, **values)


def _style(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    environment.filters |= {
        "abridged": summary.abridged,
        "counted": counted,
        "file_name": lambda path: PurePath(path).name,
        "grouped": "{:,}".format,
        "speedup": summary.speedup_in_words,
    }
    return environment
