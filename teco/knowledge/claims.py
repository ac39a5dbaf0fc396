"""Claims, which are lessons and hypotheses. Field names are the file format: add with defaults, never rename."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from teco.records.timing import Timing

LessonStatus = Literal["active", "contradicted", "merged", "retired"]
HypothesisVerdict = Literal["open", "supported", "refuted", "undecided"]


@dataclass(frozen=True)
class Conditions:
    """Where a claim holds. An empty list sets no limit."""

    tags: tuple[str, ...] = ()  # the kernel has all of these
    gpus: tuple[str, ...] = ()  # the GPU is one of these
    triton: tuple[str, ...] = ()  # the release is one of these: "3.6"
    kernels: Literal["similar", "any"] = "similar"  # similar to a kernel of its evidence, if that names runs


@dataclass(frozen=True)
class Evidence:
    """One observation for or against a claim, usually from a run."""

    run: str = ""  # a run id; empty for evidence from elsewhere, which the note then names
    supports: bool = True
    note: str = ""
    timing: Timing | None = None  # None when nothing was timed, as with a compile error
    speedup: float | None = None
    gpu: str = ""
    triton: str = ""

    def __post_init__(self) -> None:
        if self.speedup is not None and self.timing is None:
            raise ValueError("a speedup needs `timing: measured` or `timing: estimated`")
        if self.speedup is not None and not 0 < self.speedup < math.inf:
            raise ValueError("a speedup must be positive and finite")


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """A rule drawn from runs or written by a person, which later runs receive as advice."""

    text: str  # the file's body, which TECO writes once and people own from then on
    kind: Literal["speed", "correctness", "compile"] = "speed"
    family: str | None = None
    conditions: Conditions = Conditions()
    evidence: tuple[Evidence, ...] = ()
    status: LessonStatus = "active"  # only active lessons are recalled
    reason: str = ""  # for the status
    merged_into: str = ""  # a path
    author: str = ""  # a model's name, "statistics", or a person
    techniques: tuple[str, ...] = ()  # the strategies, by name, whose results count for or against it


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """A claim about speed that was read in documentation or code, for an experiment to test."""

    text: str  # the file's body
    source: str  # where it was read: a file and a heading or line, or an API name
    family: str | None = None
    conditions: Conditions = Conditions()
    factor: str = ""  # the one thing that an experiment changes: a knob's name, or a rewrite in words
    control: int | None = None  # for a knob: the value that should be slower
    treatment: int | None = None  # and the value that should be faster
    confidence: float = 0.5  # before any experiment
    verdict: HypothesisVerdict = "open"  # only supported hypotheses are recalled
    reason: str = ""  # for the verdict
    evidence: tuple[Evidence, ...] = ()
    merged_into: str = ""  # a path
    author: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.confidence <= 1:
            raise ValueError("confidence must be from 0 to 1")


def survivor(path: str, merged_into: Mapping[str, str]) -> str:
    """The path of the claim at the end of a chain of merges. `merged_into` has every claim of one kind, by path."""
    visited = {path}
    while (following := merged_into[path]) in merged_into and following not in visited:
        visited.add(path := following)
    return path
