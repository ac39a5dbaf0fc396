"""Reports on a run or a bench, and the list of past runs."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from teco.commands.report_data import read_dossier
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
from teco.report.markdown import bench_markdown, run_markdown
from teco.report.report_data import ReportData
from teco.report.summary import ranked, summarise_run

MOST_BENCH_RUNS = 300  # whose journals are read
_FORMATS: dict[str, ReportFormat] = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}


def write_report(run: str, store: KnowledgeStore, out: Path | None = None, *, markdown: bool = False) -> ReportResult:
    """Without `out`, a page goes beside its journal, and Markdown into the result's `text`."""
    form = _format(out, markdown=markdown)
    source = _source(run, store)
    result = _of_bench(source, store, form) if source.suffix.lower() == ".json" else _of_run(source, store, form)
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
    """The suffix decides, which also keeps a slip from overwriting a journal or a kernel."""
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


def _of_run(journal: Path, store: KnowledgeStore, form: ReportFormat) -> ReportResult:
    dossier = read_dossier(journal, _lessons(store))
    started, finished = dossier.state.started, dossier.state.finished
    text = run_page(dossier) if form == "html" else run_markdown(dossier)
    speedup = finished.result.speedup if finished else None
    return ReportResult(form, "run", str(journal), started.timing, speedup, text=text, run_id=started.run_id)


def _of_bench(file: Path, store: KnowledgeStore, form: ReportFormat) -> ReportResult:
    bench = read_bench(file)
    lessons = {**_lessons(KnowledgeStore(Path(bench.knowledge))), **_lessons(store)}
    entries = [entry for entry in ranked(bench) if entry.journal and entry.status != "pending"][:MOST_BENCH_RUNS]
    if form == "html":
        text = bench_page(bench, _dossiers(entries, lessons), len(entries))
    else:
        read = (dossier for _, dossier in _dossiers(entries, lessons) if isinstance(dossier, ReportData))
        text = bench_markdown(bench, [summarise_run(dossier).not_checked for dossier in read])
    speedup = bench.speedup if bench.pending < len(bench.entries) else None
    return ReportResult(form, "bench", str(file), bench.timing, speedup, text=text)


def _dossiers(
    entries: list[BenchEntry], lessons: Mapping[str, Lesson]
) -> Iterator[tuple[BenchEntry, ReportData | str]]:
    """One at a time, as each may be large. Text says why there is none."""
    for entry in entries:
        try:
            yield entry, read_dossier(Path(entry.journal or ""), lessons)
        except InputError as error:
            yield entry, str(error)


def _lessons(store: KnowledgeStore) -> dict[str, Lesson]:
    """A journal may be reported on far from its store. The page then says that their text is missing."""
    try:
        return store.lessons()
    except InputError:
        return {}


def _save(text: str, path: Path) -> str:
    path = path.expanduser().absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode(), durable=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {(error.strerror or '').lower()}; name a file with --out") from None
    return str(path)
