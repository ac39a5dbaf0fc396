"""Tries a generated spec on the original, as a run would."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.confinement import MODEL_WRITTEN
from teco.evaluation.runner.pool import WorkerPool
from teco.evaluation.spec_choice import SpecTrial, best_version, trial_of
from teco.records.errors import InputError, UncheckableError
from teco.source.files import read_as_saved
from teco.workload.saving import save, shown
from teco.workload.unfilled import require_filled


def try_spec(setup: EvaluatorSetup, pool: WorkerPool) -> SpecTrial:
    """Tries a model's draft, whose file it marks as that, so that every job is confined."""
    assert setup.spec is not None
    save(setup.spec, f"{read_as_saved(setup.spec)}\n{MODEL_WRITTEN}\n")  # at the end, to keep the line numbers
    return _trial(setup, pool)


def _trial(setup: EvaluatorSetup, pool: WorkerPool) -> SpecTrial:
    """It passes if the original runs on every case, and is sound and can be compared on the resized ones."""
    try:
        with open_evaluator(setup, pool=pool) as evaluator:
            return trial_of(evaluator.verifier, evaluator.workload)
    except InputError as error:
        return SpecTrial("fail", (str(error),))
    except UncheckableError as error:
        return SpecTrial("unchecked", (str(error),))


def first_sound(
    setup: EvaluatorSetup, paths: Sequence[Path], versions: Sequence[Sequence[str]], pool: WorkerPool | None = None
) -> tuple[Sequence[str], SpecTrial]:
    """Saves the first version that passes and can be resized, or the nearest to that. Each has a text for each path.

    The last leaves checks nothing to resize. The files exist from the start, so an interruption loses nothing.
    """

    def saved(version: Sequence[str]) -> Sequence[str]:
        for path, text in zip(paths, version, strict=True):
            save(path, text)
        return version

    for path, text in zip(paths, saved(versions[0]), strict=True):
        try:
            require_filled(shown(path), text)
        except InputError as error:
            return versions[0], SpecTrial("fail", (str(error),))
    with contextlib.nullcontext(pool) if pool else WorkerPool(setup.python) as workers:

        def attempt(version: Sequence[str]) -> SpecTrial:
            saved(version)
            return _trial(setup, workers)

        best, trial = best_version(versions[:-1] or versions, attempt, versions[-1] if versions[1:] else None)
    return saved(best), trial


def next_command(setup: EvaluatorSetup) -> str:
    options = {"--spec": setup.spec and shown(setup.spec), "--python": setup.python, "--gpu": setup.gpu}
    given = [str(word) for name, value in options.items() if value for word in (name, value)]
    return shlex.join(["teco", "optimize", str(shown(setup.file)), *given])
