"""Tries a generated spec on the original, as a run would."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from teco.evaluation.opening import Setup, open_evaluator
from teco.evaluation.pool import WorkerPool
from teco.records.errors import InputError, UncheckableError
from teco.records.workload import Workload
from teco.workload.saving import save, shown
from teco.workload.unfilled import require_filled


@dataclass(frozen=True)
class SpecTrial:
    verdict: Literal["pass", "fail", "unchecked"]
    reasons: tuple[str, ...] = ()
    workload: Workload | None = None  # None if the spec could not be opened
    free_sizes: int = 0
    stuck_sizes: int = 0  # that cannot shrink alone, which suggests that they depend on others


def try_spec(setup: Setup, pool: WorkerPool) -> SpecTrial:
    """It passes if the original runs on every case, and is sound and can be compared on the resized ones."""
    try:
        with open_evaluator(setup, pool=pool) as evaluator:
            verdict = evaluator.verifier.soundness("quick")
            dropped = [text for text in verdict.not_checked if "own calls" in text and verdict.status == "unchecked"]
            reasons = (*map(str, verdict.faults), *dropped)
            stuck = [
                floor >= model.base.case.sizes[name] and not model.is_free(name)
                for model in evaluator.verifier.size_models
                for name, floor in model.floors.items()
            ]
            return SpecTrial(verdict.status, reasons, evaluator.workload, stuck.count(False), stuck.count(True))
    except InputError as error:
        return SpecTrial("fail", (str(error),))
    except UncheckableError as error:
        return SpecTrial("unchecked", (str(error),))


def first_sound(
    setup: Setup, paths: Sequence[Path], versions: Sequence[Sequence[str]], pool: WorkerPool | None = None
) -> tuple[Sequence[str], SpecTrial]:
    """Saves the first version that passes and can be resized, or the nearest to that. Each has a text for each path.

    The later ones leave checks less to resize. The files exist from the start, so an interruption loses nothing.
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
        best, trial = versions[0], try_spec(setup, workers)
        for version in versions[1:]:
            # If the calls fail at their own sizes, resizing is not the cause.
            if trial.workload is None or (trial.verdict == "pass" and not trial.stuck_sizes):
                break
            saved(version)
            other = try_spec(setup, workers)
            is_freer = other.free_sizes and other.stuck_sizes < trial.stuck_sizes
            if other.verdict == "pass" and (trial.verdict != "pass" or is_freer):
                best, trial = version, other
    return saved(best), trial


def next_command(setup: Setup) -> str:
    options = {"--spec": setup.spec and shown(setup.spec), "--python": setup.python, "--gpu": setup.gpu}
    given = [str(word) for name, value in options.items() if value for word in (name, value)]
    return shlex.join(["teco", "optimize", str(shown(setup.file)), *given])
