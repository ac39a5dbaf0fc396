"""The worked examples of a store and of the starter store, side by side."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath

from teco.knowledge.examples import ExampleSheet, sheets_of
from teco.knowledge.schema import RunRecord
from teco.knowledge.starter import STARTER_STORE, starter_runs
from teco.knowledge.storage.index import StoreIndex
from teco.knowledge.storage.run_index import ExampleDigest, RunDigest

STARTER = "starter/"  # in front of the starter store's paths
MAX_RUNS = 2000  # the latest that have examples

Loader = Callable[[RunDigest], RunRecord | None]


@dataclass(frozen=True)
class ShelvedExample:
    """An example that has not been read from its run's file."""

    run: RunDigest
    position: int
    digest: ExampleDigest

    @property
    def is_starter(self) -> bool:
        return self.run.path.startswith(STARTER)


@dataclass(frozen=True)
class ExampleShelf:
    index: StoreIndex
    load: Loader

    @functools.cached_property
    def examples(self) -> list[ShelvedExample]:
        """A kernel's latest win with a technique, and its latest dead end. Measured ones come before the rest."""
        own = (run for run in self.index.runs.latest("built_in", "model") if run.example_rows)
        runs = sorted([*islice(own, MAX_RUNS), *_starter_digests()], key=lambda run: run.timing != "measured")
        first: dict[object, str] = {}
        return [
            ShelvedExample(run, position, digest)
            for run in runs
            for position, digest in enumerate(run.examples)
            if first.setdefault((run.fingerprint, run.gpu, digest.technique, digest.won), run.path) == run.path
        ]

    def read(self, example: ShelvedExample) -> ExampleSheet | None:
        return next(islice(self._sheets(example.run), example.position, None), None)

    def find(self, path: str) -> ExampleSheet | None:
        """By its path, or the name of its page."""
        name = PurePosixPath(path.strip()).name.removesuffix(".md")
        run_id = name.rpartition("--")[0]
        runs = [self.index.runs.get(run_id), *(run for run in _starter_digests() if run.run_id == run_id)]
        sheets = (sheet for run in filter(None, runs) for sheet in self._sheets(run))
        return next((sheet for sheet in sheets if PurePosixPath(sheet.path).stem == name), None)

    def _sheets(self, run: RunDigest) -> Iterator[ExampleSheet]:
        if run.path.startswith(STARTER):
            for sheet in sheets_of(next(each for each in starter_runs() if each.run_id == run.run_id)):
                yield replace(sheet, path=STARTER + sheet.path, file=str(STARTER_STORE / sheet.path))
            return
        for sheet in sheets_of(self.load(run)):
            page = self.index.root / sheet.path
            yield replace(sheet, file=str(page if page.is_file() else self.index.root / run.path))


def _starter_digests() -> list[RunDigest]:
    return [RunDigest.of(f"{STARTER}runs/{run.run_id}.json", run) for run in starter_runs()]
