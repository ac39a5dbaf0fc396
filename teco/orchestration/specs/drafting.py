"""Gives a kernel file without a workload a spec: a model's draft that the original accepts, or a template."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from teco.evaluation.opening import EvaluatorSetup
from teco.evaluation.runner.pool import WorkerPool
from teco.orchestration.budget import spending_of
from teco.orchestration.model_connection import ModelConnection
from teco.orchestration.opening import DEFAULT_OUT, new_run
from teco.orchestration.run import Run, Services
from teco.orchestration.specs.trial import try_spec
from teco.records.errors import InputError, NoWorkloadError, TecoError
from teco.records.run.journal import RunSettings
from teco.records.run.state import RunState
from teco.records.text import one_line
from teco.records.workload import Workload
from teco.report.rendering import cost_in_words
from teco.source.files import read_source
from teco.source.outline import Outline
from teco.workload.discovery import spec_beside
from teco.workload.saving import free_name, save, shown, spec_home
from teco.workload.template import spec_template
from teco.workload.unfilled import FILL_IN, require_filled, unfilled_lines


@contextlib.contextmanager
def new_run_with_spec(
    file: Path, settings: RunSettings, around: Services, out: Path | None, replayed: RunState | None = None
) -> Iterator[Run]:
    """Starts a run. If the file turns out to have no workload, it gets a spec first, where that is allowed."""
    link = ModelConnection(settings, replayed, spending=spending_of(settings, within=around.spending))
    with contextlib.ExitStack() as stack:
        try:
            run = stack.enter_context(new_run(file, settings, around, out, link, replayed=replayed))
        except NoWorkloadError:
            if not around.may_write_spec:
                raise
            spec = provide_spec(file, settings, link, out=out, pool=around.pool, on_status=around.observer.status)
            settings = dataclasses.replace(settings, spec=str(spec))
            run = stack.enter_context(new_run(file, settings, around, out, link, replayed=replayed))
        yield run


def provide_spec(
    file: Path,
    settings: RunSettings,
    link: ModelConnection,
    *,
    out: Path | None = None,
    pool: WorkerPool | None = None,
    on_status: Callable[[str], None] = lambda text: None,
) -> Path:
    """For a file that raised NoWorkloadError. The draft's calls stay in `link`, and count for the run that takes it."""
    given = Path(settings.spec) if settings.spec else spec_beside(file)
    home = given if given.is_file() else spec_home(file, out or DEFAULT_OUT)
    template = spec_template(read_source(file), next(iter(settings.targets), None))
    if home.is_file() and not (settings.model and (settings.spec, read_source(home)) == (None, template)):
        require_filled(shown(home), read_source(home))
        return home.resolve()
    if not settings.model:
        save(home, template)
        raise NoWorkloadError(
            f"{file.name} has no spec, and makes no calls of its own on this GPU. Add `-- COMMAND` with a test or "
            f"benchmark that calls it, or let --model draft a spec. Or fill in the template {shown(home)}: replace "
            f"{FILL_IN} on lines {', '.join(map(str, unfilled_lines(template)))} with the sizes and the arguments"
        )
    with contextlib.closing(link), contextlib.nullcontext(pool) if pool else WorkerPool(settings.python) as workers:
        spec = _drafted(file, settings, link, workers, home, on_status)
    header = (
        f"# Model-written, by {one_line(settings.model, 60)!r}. The original passed its checks on these calls, but\n"
        "# sizes and dtypes are a guess. TECO never changes this file: edit it, or delete it to draft anew.\n"
    )
    save(home, header + spec)
    on_status(f"saved the model-written spec as {shown(home)}")
    return home.resolve()


def _drafted(
    file: Path,
    settings: RunSettings,
    link: ModelConnection,
    pool: WorkerPool,
    home: Path,
    on_status: Callable[[str], None],
) -> str:
    from teco.agents.spec_drafter.agent import draft_spec

    outline = Outline(read_source(file))
    setup = EvaluatorSetup(
        file, None, settings.gpu, settings.python, settings.seed, target=next(iter(settings.targets), None)
    )

    def problem_with(spec: str) -> str | None:
        on_status("trying the drafted spec on the original")
        save(path := pool.new_folder() / home.name, spec)
        trial = try_spec(dataclasses.replace(setup, spec=path), pool)
        if trial.verdict != "pass" or trial.workload is None:
            return "; ".join(trial.reasons).replace(str(path), home.name) or "no values could be compared"
        return _why_too_weak(trial.workload, outline)

    link.preflight()
    if link.live_model is None:
        raise InputError(f"{file.name} has no spec, and a replay drafts none; give the run's own with --spec")
    on_status(f"{file.name} has no workload, so the model drafts a spec")
    entries = settings.targets or outline.entries() or outline.torch_entries()
    draft = draft_spec(link.live_model, outline.library(), entries, problem_with)
    if not draft.problem:
        return draft.source
    advice = "Write one, or add `-- COMMAND` with a test or benchmark that calls it"
    if draft.source:
        save(kept := free_name(home.with_stem(f"{home.stem}_refused")), f"# Model-written.\n{draft.source}")
        advice = f"Its last draft is in {shown(kept)}: if the fault is the kernel's own, pass that with --spec"
    cost = cost_in_words(settings.model, link.early_usage)
    raise TecoError(f"the model drafted no usable spec ({cost}): {one_line(draft.problem, 600)}. {advice}")


def _why_too_weak(workload: Workload, kernel: Outline) -> str | None:
    """A model may not loosen the checks. This goes by what the worker found, as a spec can hide a name."""
    found = dict(
        compare=workload.has_compare, reference=workload.has_reference, scratch=workload.scratch, tests=workload.tests
    )
    found |= dict(guessed_sizes=workload.guessed_sizes, never=workload.never)
    if names := [name for name, value in found.items() if value and not kernel.binds(name)]:
        return f"a drafted spec may not define `{names[0]}`"
    if not all(item.case.sizes for item in workload.cases):
        return "every case must give its sizes as integers, so that checks can change them"
    return None
