"""`teco report` and `teco runs`: reports on a run or a bench, and the list of past runs."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from teco.commands.report_data import read_report_data
from teco.knowledge.claims import Lesson
from teco.knowledge.schema import RunRecord
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.experience import find_journal
from teco.records.errors import InputError
from teco.records.files import write_atomically
from teco.records.results.bench import BENCH_FILE, BenchEntry, read_bench
from teco.records.results.report import ListedRun, ReportFormat, ReportResult, RunList
from teco.records.run.journal import JOURNAL_SUFFIX
from teco.report.html import bench_page, run_page
from teco.report.markdown import bench_markdown, is_summary, run_markdown
from teco.report.report_data import ReportData
from teco.report.summary import ranked, summarise_run

MOST_BENCH_RUNS = 300  # whose journals are read
_ENOUGH_TO_TELL = 200_000  # characters: more than any summary has
_FORMATS: dict[str, ReportFormat] = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}


def write_report(run: str, store: KnowledgeStore, out: Path | None = None, *, markdown: bool = False) -> ReportResult:
    """Without `out`, a page goes beside its journal, and Markdown into the result's `text`."""
    form = _format(out, markdown=markdown)
    source = _source(run, store)
    report = _bench_report if source.suffix.lower() == ".json" else _run_report
    result = report(source, store, form)
    if out is None and markdown:
        return result
    return replace(result, path=_save(result.text or "", out or source.with_name("report.html")), text=None)


def list_runs(store: KnowledgeStore, limit: int) -> RunList:
    records = store.runs(min(limit + 1, sys.maxsize))
    latest = next((record for record in records if record.kind == "optimize"), None)
    runs = tuple(_listed(record, latest=record is latest) for record in records[:limit])
    return RunList(runs, str(store.path), more=len(records) > limit)


def _listed(run: RunRecord, *, latest: bool) -> ListedRun:
    return ListedRun(
        run_id=run.run_id,
        time=run.time,
        kind=run.kind,
        status=run.status,
        file=run.file,
        target=run.target,
        gpu=run.gpu,
        timing=run.timing,
        speedup=run.speedup if run.has_result else None,
        model=run.model,
        journal=run.journal or None,
        latest=latest,
    )


def _format(out: Path | None, *, markdown: bool) -> ReportFormat:
    """The suffix decides, which also keeps a typo from overwriting a journal or a kernel."""
    if out is None:
        return "markdown" if markdown else "html"
    form = _FORMATS.get(out.suffix.lower())
    if form is None or (markdown and form != "markdown"):
        raise InputError(f"--out takes a file that ends in {'.md' if markdown else '.html or .md'}, not {out}")
    return form


def _source(run: str, store: KnowledgeStore) -> Path:
    """A journal, or a bench's file."""
    path = Path(run)
    if (path / BENCH_FILE).is_file():
        return (path / BENCH_FILE).resolve()
    if path.is_dir() and not any(path.glob(f"*{JOURNAL_SUFFIX}")):
        raise InputError(f"{path} holds no journal and no {BENCH_FILE}; `teco runs` lists the runs")
    if "/" in run and not path.exists():
        raise InputError(f"{run} does not exist")
    return find_journal(run, store)


def _run_report(journal: Path, store: KnowledgeStore, form: ReportFormat) -> ReportResult:
    data = read_report_data(journal, _lessons(store))
    started, finished = data.state.started, data.state.finished
    text = run_page(data) if form == "html" else run_markdown(data)
    speedup = finished.result.speedup if finished else None
    return ReportResult(form, "run", str(journal), started.timing, speedup, text=text, run_id=started.run_id)


def _bench_report(file: Path, store: KnowledgeStore, form: ReportFormat) -> ReportResult:
    bench = read_bench(file)
    lessons = {**_lessons(KnowledgeStore(Path(bench.knowledge))), **_lessons(store)}
    entries = [entry for entry in ranked(bench) if entry.journal and entry.status != "pending"][:MOST_BENCH_RUNS]
    if form == "html":
        text = bench_page(bench, _read_runs(entries, lessons), len(entries))
    else:
        read = (data for _, data in _read_runs(entries, lessons) if isinstance(data, ReportData))
        text = bench_markdown(bench, [summarise_run(data).not_checked for data in read])
    speedup = bench.speedup if bench.pending < len(bench.entries) else None
    return ReportResult(form, "bench", str(file), bench.timing, speedup, text=text)


def _read_runs(
    entries: list[BenchEntry], lessons: Mapping[str, Lesson]
) -> Iterator[tuple[BenchEntry, ReportData | str]]:
    """One at a time, as each may be large. A run that cannot be read gives the error's message instead."""
    for entry in entries:
        try:
            yield entry, read_report_data(Path(entry.journal or ""), lessons)
        except InputError as error:
            yield entry, str(error)


def _lessons(store: KnowledgeStore) -> dict[str, Lesson]:
    """The run's store may not be on this machine. The page then says that the lessons' text is missing."""
    try:
        return store.lessons()
    except InputError:
        return {}


def _save(text: str, path: Path) -> str:
    path = path.expanduser().absolute()
    try:
        if path.exists() and not _may_replace(path):
            raise InputError(f"{path} exists and is no report of TECO's; name another file with --out, or delete it")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode(), durable=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {(error.strerror or '').lower()}; name a file with --out") from None
    return str(path)


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return path.is_dir()  # the write then fails, and says why
    with path.open(encoding="utf-8", errors="replace") as file:
        start = file.read(_ENOUGH_TO_TELL)
    return not start or is_summary(start) or (start.startswith("<!doctype html>") and " - TECO</title>" in start)
