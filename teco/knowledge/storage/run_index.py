"""The run index, which is part of index.json: one JSON line for each run, and running totals over all of them.

Parsing 10,000 lines takes longer than a query may. So totals are updated as runs come and go, and a
line is parsed only when a search of its bytes says that it may be wanted.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from teco.knowledge.names import known_family, normal_gpu, normal_tag, release
from teco.knowledge.schema import KernelCharacteristics, RunRecord, Weights, WorkedExample
from teco.records.timing import Timing

EVERY_RUN = "*"  # the key, among tags, of the count over all runs
GAIN_UNIT = 1000  # totals are integers, so that taking a run out again is exact


class ExampleDigest(NamedTuple):
    """What the index keeps of a worked example: enough to tell whether it fits."""

    technique: str
    family: str
    origin: str
    won: bool
    gain: float  # on its best case
    symptoms: list[str]
    structure: list[str]

    @classmethod
    def of(cls, example: WorkedExample) -> "ExampleDigest":
        name, family, origin = example.strategy.name, known_family(example.strategy.family), example.strategy.origin
        symptoms = [finding.name for finding in example.symptoms]
        return cls(name, family, origin, example.won, round(example.best_gain, 2), symptoms, [*example.structure])


class RunDigest(NamedTuple):
    """What the index keeps of a run: enough to rank it without reading its file."""

    time: str  # first, and of one width, so that lines sort by it
    run_id: str
    path: str
    kind: str
    gpu: str
    timing: Timing
    triton: str  # the release
    fingerprint: str
    winners: int
    tags: list[str]
    vectors: tuple[Weights, Weights, Weights, Weights]
    attempts: list[tuple[str, str, float | None]]  # family, outcome, gain; of those that count
    advice: list[tuple[str, str]]  # path, outcome
    structure: Sequence[str] = ()
    example_rows: Sequence[Sequence[Any]] = ()

    @classmethod
    def of(cls, path: str, run: RunRecord) -> "RunDigest":
        kernel = run.characteristics
        return cls(
            time=f"{max(datetime.fromisoformat(run.time).timestamp(), 0):019.6f}",
            run_id=run.run_id,
            path=path,
            kind=run.kind,
            gpu=normal_gpu(run.gpu),
            timing=run.timing,
            triton=release(run.triton_version),
            fingerprint=run.fingerprint,
            winners=len(run.winners),
            tags=sorted(set(map(normal_tag, kernel.tags))),
            vectors=(kernel.operation, kernel.bottleneck, kernel.access, kernel.dtype),
            attempts=[
                (known_family(each.strategy.family), each.outcome, (gain := each.gain) and round(gain, 2))
                for each in run.counted
            ],
            advice=[(use.path, use.outcome) for use in run.advice],
            structure=kernel.structure,
            example_rows=[ExampleDigest.of(example) for example in run.examples],
        )

    @property
    def examples(self) -> list[ExampleDigest]:
        return [ExampleDigest._make(row) for row in self.example_rows]

    @property
    def characteristics(self) -> KernelCharacteristics:
        return KernelCharacteristics(*self.vectors, structure=tuple(self.structure))


class Totals(NamedTuple):
    """Counts of one family's attempts on one GPU, with one kind of timing and one Triton release."""

    family: str
    gpu: str
    timing: str
    triton: str
    counts: dict[str, int]  # "runs" and "failed"
    speedups: dict[str, int]  # how often each occurred
    attempts: dict[str, int]  # by tag, as are the next two
    wins: dict[str, int]
    gain: dict[str, int]  # the sum of `log_gain` over the wins


def log_gain(speedup: float | None) -> int:
    return round(GAIN_UNIT * math.log(max(speedup or 1, 1)))


@dataclass
class RunIndex:
    """The digests of all runs, parsed on demand, with totals by strategy family."""

    lines: dict[str, bytes] = field(default_factory=dict)  # by path
    copies: dict[str, str] = field(default_factory=dict)  # by path, the run id of each file that is not named after it
    totals: dict[tuple[str, ...], Totals] = field(default_factory=dict)
    advice: dict[str, int] = field(default_factory=dict)  # by "path timing outcome"

    def __len__(self) -> int:
        return len(self.lines) - len(self._ignored_copies())

    def at(self, path: str) -> RunDigest | None:
        return RunDigest._make(json.loads(self.lines[path])) if path in self.lines else None

    def get(self, run_id: str) -> RunDigest | None:
        return self.at(self._path_of(run_id))

    def latest(self, *words: Any) -> Iterator[RunDigest]:
        """Newest first, leaving out runs whose digest holds none of `words`. Callers check the rest."""
        ignored, needles = self._ignored_copies(), [_json(word).strip(b"[]") for word in words]
        lines = [line for path, line in self.lines.items() if path not in ignored]
        for line in sorted(lines, reverse=True):
            if not needles or any(map(line.__contains__, needles)):
                yield RunDigest._make(json.loads(line))

    def advice_count(self, path: str, timing: str, outcome: str) -> int:
        return self.advice.get(f"{path} {timing} {outcome}", 0)

    def add(self, run: RunDigest) -> None:
        self._count(self.get(run.run_id), -1)
        self.lines[run.path] = _json(run)
        if run.path != f"runs/{run.run_id}.json":
            self.copies[run.path] = run.run_id
        self._count(self.get(run.run_id), 1)

    def remove(self, run: RunDigest) -> None:
        self._count(self.get(run.run_id), -1)
        del self.lines[run.path]
        self.copies.pop(run.path, None)
        self._count(self.get(run.run_id), 1)

    def _path_of(self, run_id: str) -> str:
        """Of several files that hold one run, the file of its own name counts, or else the first."""
        own = f"runs/{run_id}.json"
        if own in self.lines and own not in self.copies:
            return own
        return min((path for path, held in self.copies.items() if held == run_id), default="")

    def _ignored_copies(self) -> set[str]:
        return {path for path, run_id in self.copies.items() if self._path_of(run_id) != path}

    def _count(self, run: RunDigest | None, sign: int) -> None:
        if run is None:
            return
        for path, outcome in run.advice:
            _add(self.advice, f"{path} {run.timing} {outcome}", sign)
        for family in {family for family, _, _ in run.attempts}:
            key = (family, run.gpu, run.timing, run.triton)
            totals = self.totals.setdefault(key, Totals(*key, {}, {}, {}, {}, {}))
            attempts = [(outcome, speedup) for name, outcome, speedup in run.attempts if name == family]
            gains = [log_gain(speedup) for outcome, speedup in attempts if outcome == "won"]
            for outcome, speedup in attempts:
                if outcome == "failed":  # how fast a wrong kernel ran says nothing
                    _add(totals.counts, "failed", sign)
                elif speedup is not None:
                    _add(totals.speedups, str(speedup), sign)
            for tag in (EVERY_RUN, *run.tags):
                _add(totals.attempts, tag, sign * len(attempts))
                if gains:
                    _add(totals.wins, tag, sign * len(gains))
                    _add(totals.gain, tag, sign * sum(gains))
            _add(totals.counts, "runs", sign)
            if not totals.attempts:
                del self.totals[key]


def _add(counts: dict[str, int], name: str, amount: int) -> None:
    if total := counts.pop(name, 0) + amount:
        counts[name] = total


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
