"""Chooses among versions of a generated spec, by how far the original lets checks resize its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from teco.evaluation.verification.verifier import Verifier
from teco.records.workload import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class SpecTrial:
    """How the original did under a generated spec."""

    verdict: Literal["pass", "fail", "unchecked"]
    reasons: tuple[str, ...] = ()
    workload: Workload | None = None  # None if the spec could not be opened
    free_sizes: int = 0
    stuck_sizes: int = 0  # that cannot shrink alone, which suggests that they depend on others
    doubts: int = 0  # resized calls on which the original has a fault
    fails_as_recorded: bool = False


def trial_of(verifier: Verifier, workload: Workload) -> SpecTrial:
    """It passes if the original is sound, and can be compared, on its own calls."""
    verdict, own = verifier.soundness("quick"), verifier.own_expectations()
    dropped = verifier.skipped_own_calls() if verdict.status == "unchecked" else []
    stuck = [
        floor >= model.base.case.sizes[name] and not model.is_free(name)
        for model in verifier.size_models
        for name, floor in model.floors.items()
    ]
    return SpecTrial(
        verdict.status,
        (*map(str, verdict.faults), *dropped),
        workload,
        stuck.count(False),
        stuck.count(True),
        sum(item.doubted and bool(item.unsound) for item in own),
        workload.guessed_sizes and any(item.unsound and item.check.shrunk_from is None for item in own),
    )


def best_version(versions: Sequence[T], attempt: Callable[[T], SpecTrial], fixed: T | None) -> tuple[T, SpecTrial]:
    """The first that passes and can be resized, or the nearest to that. The later ones leave less to resize.

    The `fixed` version, which leaves nothing, is the last resort.
    """
    best, trial = versions[0], attempt(versions[0])
    for version in [*versions[1:], *filter(None, [fixed])]:
        # If the calls fail at their own sizes, resizing is not the cause.
        is_settled = trial.verdict == "pass" or trial.fails_as_recorded
        if trial.workload is None or (is_settled and (version is fixed or not (trial.stuck_sizes or trial.doubts))):
            break
        other = attempt(version)
        is_freer = other.free_sizes and (other.doubts, other.stuck_sizes) < (trial.doubts, trial.stuck_sizes)
        if (other.verdict == "pass" and trial.verdict != "pass") or (other.verdict == trial.verdict and is_freer):
            best, trial = version, other
    return best, trial
