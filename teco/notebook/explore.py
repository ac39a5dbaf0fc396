# marimo writes this file, and its cells have no annotations.
# mypy: ignore-errors

import marimo

app = marimo.App(width="medium", app_title="TECO's store")


@app.cell
def _():
    import marimo as mo

    from teco.knowledge.location import locate_store
    from teco.knowledge.names import normal_gpu
    from teco.knowledge.store import KnowledgeStore
    from teco.notebook import tables
    from teco.records.run.strategy import FAMILIES
    from teco.report.html.page import figure

    return FAMILIES, KnowledgeStore, figure, locate_store, mo, normal_gpu, tables


@app.cell
def _(KnowledgeStore, locate_store, mo, tables):
    store = KnowledgeStore(locate_store(None))
    runs, lessons = store.runs(tables.MOST_RUNS), store.lessons()
    mo.vstack(
        [
            mo.md("# What TECO has learned"),
            mo.plain_text(f"{store.path}. Runs read: {len(runs)}, lessons: {len(lessons)}."),
            *(mo.plain_text(f"Skipped {problem}") for problem in store.problems()),
            mo.md("" if runs else "It has no runs yet. `teco optimize FILE` adds one."),
        ]
    )
    return lessons, runs


@app.cell
def _(mo, normal_gpu, runs):
    _gpus = list(dict.fromkeys(normal_gpu(run.gpu) for run in runs))
    gpu = mo.ui.dropdown(_gpus, value=next(iter(_gpus), None), allow_select_none=not _gpus, label="GPU")
    return (gpu,)


@app.cell
def _(FAMILIES, gpu, mo, runs, tables):
    _measured = tables.select(runs, gpu.value or "", "measured")
    timing = mo.ui.radio(["measured", "estimated"], "measured" if _measured else "estimated", inline=True)
    family = mo.ui.dropdown(list(FAMILIES), label="Only the family")
    mo.hstack([gpu, timing, family], justify="start", gap=2, wrap=True)
    return family, timing


@app.cell
def _(family, gpu, mo, runs, tables, timing):
    chosen = tables.select(runs, gpu.value or "", timing.value, family.value)

    def section(title, rows, wrapped):
        if not rows:
            return mo.md(f"## {title}\nNone.")
        table = mo.ui.table(rows, selection=None, show_column_summaries=False, wrapped_columns=[wrapped])
        return mo.vstack([mo.md(f"## {title}"), table])

    section(f"Runs, {timing.value}", tables.run_rows(chosen), "kernel")
    return chosen, section


@app.cell
def _(chosen, family, section, tables, timing):
    patterns = tables.pattern_rows(chosen, family.value)
    section(f"Patterns, {timing.value}", patterns, "idea")
    return


@app.cell
def _(family, gpu, lessons, section, tables, timing):
    section("Lessons", tables.lesson_rows(lessons, gpu.value, timing.value, family.value), "lesson")
    return


@app.cell
def _(chosen, figure, mo, tables, timing):
    curves = tables.learning_curves(chosen)
    _about = (
        "If experience helps, the tuner's first trial comes closer to its best one, and the first curve falls towards "
        "1. Runs differ in their kernels and budgets, so a trend here is a hint, not a controlled experiment."
    )
    mo.vstack(
        [
            mo.md(f"## Learning curve, {timing.value}\n{_about if curves else 'No finished run is selected.'}"),
            *(mo.Html(figure(curve)) for curve in curves),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
