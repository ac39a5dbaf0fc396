"""The run of one file in a bench. Its folder's name is a hash of everything that decides the result."""

import contextlib
import dataclasses
import hashlib
import re
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from teco.commands.bench.files import is_torch_or_problem
from teco.orchestration import optimize as runs
from teco.orchestration.opening import has_work_for_model
from teco.records import codec
from teco.records.errors import DiskFullError, InputError, StaleRunError, TecoError
from teco.records.files import write_atomically
from teco.records.results import OptimizeResult
from teco.records.results.bench import BenchEntry, located
from teco.records.run.journal import JOURNAL_SUFFIX, RunSettings, read_journal
from teco.records.run.model_calls import Usage
from teco.records.run.state import RunState
from teco.records.text import gist
from teco.records.timing import Timing
from teco.source.files import MAX_SOURCE_BYTES
from teco.workload.local_files import needed_files
from teco.workload.problems.definition import definition_at, short_name, workload_files

# Other settings are limits and addresses, which may change when a run is resumed.
_ALWAYS_IN_KEY = ("seed", "allow_lower_precision", "model", "iterations", "beam", "trials", "recall")
DECISIVE_SETTINGS = (*_ALWAYS_IN_KEY, "cuda_graph", "reasoning_effort")
_LIMITS = ("max_cost", "max_cost_per_file", "max_tokens", "max_minutes")
_OUTCOME_FILE, _TRACEBACK_FILE = "outcome.json", "traceback.txt"


@dataclass(frozen=True)
class BenchRun:
    """One file's optimisation within a bench, with the folder that keeps its journals and its outcome."""

    entry: BenchEntry  # while it is pending
    settings: RunSettings
    folder: Path

    @classmethod
    def of(cls, entry: BenchEntry, settings: RunSettings, device: str, bench_folder: Path) -> "BenchRun":
        # Later flags count only when set, so that keys from before them still match.
        decisive = [value for name in DECISIVE_SETTINGS if (value := getattr(settings, name)) or name in _ALWAYS_IN_KEY]
        decisive += [settings.revisions] * (settings.revisions != RunSettings.revisions)
        named = [Path(file) for file in (entry.file, entry.spec) if file]
        named += workload_files(named[0]) if definition_at(named[0]) else []
        texts = [*map(_contents, named), *_dependency_digests(named)]
        digest = hashlib.sha256(ascii([entry.file, texts, decisive, device]).encode()).hexdigest()[:10]
        stem = re.sub(r"[^A-Za-z0-9_]", "_", short_name(Path(entry.file)))[:60]
        return cls(entry, dataclasses.replace(settings, spec=entry.spec), bench_folder / f"{stem}-{digest}")

    def earlier_outcome(self, versions: dict[str, str]) -> BenchEntry | None:
        """None if there is none, or if its run should be resumed: it had other versions, other limits or an outage."""
        try:
            entry = located(codec.loads(BenchEntry, (self.folder / _OUTCOME_FILE).read_bytes()), self.folder.parent)
            if entry.journal and entry.status != "failed":
                run = RunState(read_journal(Path(entry.journal)))
                new_limits = any(getattr(run.settings, name) != getattr(self.settings, name) for name in _LIMITS)
                current = run.basis and run.basis.versions == versions and not run.basis.edited_files()
                stale = entry.status == "improved" and not current
                if stale or (new_limits if entry.stopped else has_work_for_model(run)):
                    return None
        except (OSError, codec.DecodeError, InputError):
            return None
        return dataclasses.replace(entry, name=self.entry.name)

    def carry_out(self, around: runs.Services, timing: Timing) -> BenchEntry:
        """Optimises the file. Any error becomes a failed entry, with its reason."""
        began = time.monotonic()
        self.folder.mkdir(exist_ok=True)
        (self.folder / _OUTCOME_FILE).unlink(missing_ok=True)
        try:
            result = self._optimize(around)
            entry = self._finished(result) if result.timing == timing else self._failed(f"its times are not {timing}")
        except DiskFullError:  # no failure of this file
            raise
        except (TecoError, OSError) as error:
            entry = self._failed(str(error))
        except Exception as error:
            (self.folder / _TRACEBACK_FILE).write_text(traceback.format_exc(), "utf-8", "replace")
            entry = self._failed(f"a bug in TECO, see {self.folder.name}/{_TRACEBACK_FILE}: {error!r}")
        return dataclasses.replace(self.with_journals(entry), seconds=time.monotonic() - began)

    def keep(self, outcome: BenchEntry) -> None:
        write_atomically(self.folder / _OUTCOME_FILE, codec.dumps(outcome).encode())

    def with_journals(self, entry: BenchEntry) -> BenchEntry:
        """The entry with the trials and model usage from its journals, even if its run failed or is unfinished."""
        states = self._states()
        if not states:
            return entry
        journal, latest = list(states.items())[-1]
        other_entry_points = self._states("*/").values()
        return dataclasses.replace(
            entry,
            run_id=latest.started.run_id,
            journal=str(journal),
            trials=sum(len(node.trials) for run in (latest, *other_entry_points) for node in run.nodes.values()),
            usage=sum((run.usage for run in (*states.values(), *other_entry_points)), Usage()),
        )

    def _optimize(self, services: runs.Services) -> OptimizeResult:
        file = Path(self.entry.file)
        if journals := list(self._states()):
            # The folder's hash misses some inputs, such as a data file that the spec reads.
            with contextlib.suppress(StaleRunError):
                return runs.resume(str(journals[-1]), lambda settings: self.settings, services, file=file)
        return runs.optimize(file, self.settings, services, out=self.folder)

    def _states(self, below: str = "") -> dict[Path, RunState]:
        states = {}
        for journal in self.folder.glob(f"{below}*{JOURNAL_SUFFIX}"):
            with contextlib.suppress(InputError):  # a kill during its first line leaves nothing to resume
                states[journal] = RunState(read_journal(journal))
        return dict(sorted(states.items(), key=lambda item: item[1].started.time))

    def _finished(self, result: OptimizeResult) -> BenchEntry:
        return dataclasses.replace(
            self.entry,
            status="improved" if result.speedup > 1 else "unchanged",
            speedup=result.speedup,
            strategies=tuple(dict.fromkeys(case.strategy for case in result.cases if case.ms < case.baseline_ms)),
            stopped=result.stopped,
            why_unchanged=result.reason,
            module=result.module,
            correct=result.torch.launches_triton if result.torch else True if result.suite else None,
            meets_suite_tolerance=result.suite.met if result.suite else None,
            solution=result.solution,
        )

    def _failed(self, reason: str) -> BenchEntry:
        correct = False if is_torch_or_problem(Path(self.entry.file)) else None
        return dataclasses.replace(self.entry, status="failed", reason=gist(reason, 500), correct=correct)


def _dependency_digests(named: list[Path]) -> Iterator[bytes]:
    with contextlib.suppress(InputError, OSError):
        for path in (path for path in needed_files(named) if path not in named):
            with path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").digest()


def _contents(file: Path) -> bytes | None:
    try:
        with file.open("rb") as opened:
            return opened.read(MAX_SOURCE_BYTES + 1)
    except OSError:
        return None  # the run says why
