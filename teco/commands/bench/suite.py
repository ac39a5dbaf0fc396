import contextlib
import json
import os
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import fmean
from typing import Protocol

import filelock

from teco.commands.bench.file_run import DECISIVE_SETTINGS, BenchRun
from teco.commands.bench.files import find_kernels
from teco.evaluation.machine import choose_device, read_environment
from teco.evaluation.runner.gpus import cards_named
from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.cost import model_error
from teco.knowledge.store import KnowledgeStore
from teco.llm.spending import Spending
from teco.orchestration.context import Observer
from teco.orchestration.entry_points import with_every_entry
from teco.orchestration.model_connection import ModelConnection
from teco.orchestration.opening import without_secrets
from teco.orchestration.run import Services
from teco.records import codec
from teco.records.errors import InputError, TecoError
from teco.records.files import explaining_full_disk, write_atomically
from teco.records.results.bench import BENCH_FILE, BENCH_TABLE, BenchEntry, BenchResult, read_bench
from teco.records.run.basis import versions_of
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Usage
from teco.records.timing import Timing, geometric_mean
from teco.report.bench import bench_csv, is_bench_csv

_FILES_PER_GPU = 3  # while one uses the GPU, the others compile or wait for the model


class BenchObserver(Protocol):
    """Receives a bench's progress, from several threads."""

    def note(self, text: str) -> None: ...

    def planned(self, result: BenchResult) -> None: ...

    def watching(self, entry: BenchEntry) -> contextlib.AbstractContextManager[Observer]: ...

    def finished(self, entry: BenchEntry, result: BenchResult) -> None: ...

    def stopping(self) -> None: ...


class Bench:
    """Optimises many kernel files in parallel, with one store and one pool. It can be stopped and resumed."""

    def __init__(
        self,
        paths: Sequence[Path],
        settings: RunSettings,
        folder: Path,
        store: KnowledgeStore,
        pool: WorkerPool,
        observer: BenchObserver,
    ) -> None:
        self._began = time.monotonic()
        self._paths, self._settings, self._folder = paths, settings, folder.resolve()
        self._store, self._pool, self._observer = store, pool, observer
        self._stopping = threading.Event()
        self._earlier_seconds = 0.0
        entries, self._skipped = find_kernels(paths)
        self._require_store()
        environment = read_environment(pool)
        self._versions = versions_of(environment)
        self._gpu, device = choose_device(settings.gpu, environment)
        self._timing: Timing = "measured" if device.real else "estimated"
        gpus = len(cards_named(settings.gpu, environment)) if device.real else 0
        self._default_jobs = max(gpus, min(pool.width, _FILES_PER_GPU * gpus)) or pool.width
        # Part of every folder's name, so results for another device never reach this bench's mean.
        machine = f"{self._gpu.name} {self._timing} {environment.triton}"
        self._runs = [BenchRun.of(entry, settings, machine, self._folder) for entry in entries]
        self._entries: dict[str, BenchEntry] = {}
        self._spending = Spending(settings.max_cost)

    def run(self, *, jobs: int | None = None, retry_failed: bool = False) -> BenchResult:
        """After a Ctrl-C the pool is closed, and the result has pending entries."""
        with explaining_full_disk(self._saved, self._folder, self._pool.scratch), self._locked_folder():
            self._require_own_table()
            for run in self._runs:
                entry = run.earlier_outcome(self._versions)
                again = entry is None or (retry_failed and entry.status == "failed")
                self._entries[run.entry.file] = entry if entry and not again else run.with_journals(run.entry)
            self._spending.spent = sum((entry.usage for entry in self._entries.values()), Usage())
            self._compare_with_earlier()
            self._observer.planned(self._save())
            try:
                self._run_pending(jobs or self._default_jobs)
            except KeyboardInterrupt:
                pass
            finally:
                self._entries |= {run.entry.file: run.with_journals(run.entry) for run in self._pending()}
                result = self._save()
            return result

    def _saved(self) -> str:
        if not (self._folder / BENCH_FILE).exists():
            return "The bench had not begun"
        command = f"teco bench --resume {shlex.quote(str(self._folder))}"
        return f"Each file's run so far is saved. Free some space, and go on with: {command}"

    def _require_own_table(self) -> None:
        """A foreign bench.json is refused when it is read."""
        table = self._folder / BENCH_TABLE
        if table.exists() and not (table.is_file() and is_bench_csv(table.read_bytes())):
            raise InputError(f"{table} exists and is no table of TECO's; name another folder with --out")

    def _pending(self) -> list[BenchRun]:
        return [run for run in self._runs if self._entries[run.entry.file].status == "pending"]

    def _run_pending(self, jobs: int) -> None:
        jobs = max(1, min(jobs, len(self._pending())))
        with ThreadPoolExecutor(jobs) as threads:
            try:
                for future in as_completed([threads.submit(self._attempt, run, jobs) for run in self._pending()]):
                    if entry := future.result():
                        self._entries[entry.file] = entry
                        self._observer.finished(entry, self._save())
            except BaseException:
                self._stopping.set()
                self._observer.stopping()
                self._pool.close()
                raise

    def _attempt(self, run: BenchRun, jobs: int) -> BenchEntry | None:
        if self._stopping.is_set():
            return None
        with self._pool.lend(jobs) as pool, self._observer.watching(run.entry) as observer:
            self._require_device(pool)
            services = Services(self._store, observer, pool, spending=self._spending)
            entry = run.carry_out(with_every_entry(services), self._timing)
        if self._stopping.is_set():  # the closed pool may be what ended it
            return None
        if entry.status == "failed":
            self._require_setup()
        run.keep(entry)
        return entry

    def _require_setup(self) -> None:
        """Raises if the setup is broken, so that its failure is not recorded as one file's."""
        self._require_store()
        with self._pool.lend() as pool:
            self._require_device(pool)
        with contextlib.closing(
            ModelConnection(self._settings, spending=Spending(within=self._spending))
        ) as connection:
            connection.preflight()

    def _require_device(self, pool: WorkerPool) -> None:
        """Without its GPU a run would fall back to the virtual GPU, and mix estimates into measurements."""
        gpu, device = choose_device(self._settings.gpu, read_environment(pool))
        if (gpu.name, device.real) != (self._gpu.name, self._timing == "measured"):
            raise TecoError(f"the GPUs have changed, and {self._gpu.name} times can no longer be {self._timing}")

    def _require_store(self) -> None:
        self._store.problems()
        existing = next(path for path in (self._store.path, *self._store.path.parents) if path.exists())
        if not os.access(existing, os.W_OK):
            raise InputError(f"cannot write to the knowledge store {self._store.path}; name another with --knowledge")

    @contextlib.contextmanager
    def _locked_folder(self) -> Iterator[None]:
        lock = filelock.FileLock(self._folder / f".{BENCH_FILE}.lock")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another bench is running in {self._folder}") from None
        except OSError as error:
            raise InputError(f"cannot use the folder {self._folder}: {(error.strerror or '').lower()}") from None
        try:
            yield
        finally:
            lock.release()

    def _compare_with_earlier(self) -> None:
        if not (self._folder / BENCH_FILE).exists():
            return
        earlier = read_bench(self._folder)
        if any(entry.status != "pending" or entry.journal for entry in self._entries.values()):
            self._earlier_seconds = earlier.seconds
        changes = [
            f"--{name.replace('_', '-')}"
            for name in DECISIVE_SETTINGS
            if getattr(earlier.settings, name) != getattr(self._settings, name)
        ]
        changes += ["the GPU"] * ((earlier.gpu, earlier.timing) != (self._gpu.name, self._timing))
        done = {entry.file for entry in earlier.entries if entry.status in ("improved", "unchanged")}
        if again := [run.entry.name for run in self._pending() if run.entry.file in done]:
            cause = " and ".join(changes) or "a file, a limit, a version or the model's availability"
            self._observer.note(
                f"{cause} changed, so {len(again)} of the finished files will run again, such as {again[0]}"
            )

    def _save(self) -> BenchResult:
        entries = tuple(self._entries.values())
        done = [entry for entry in entries if entry.status != "pending"]
        improved = sum(entry.status == "improved" for entry in done)
        answers = [entry for entry in done if entry.correct is not None]
        result = BenchResult(
            timing=self._timing,
            gpu=self._gpu.name,
            speedup=geometric_mean([entry.speedup for entry in done]),
            share_improved=improved / len(done) if done else 0.0,
            improved=improved,
            failed=sum(entry.status == "failed" for entry in done),
            pending=len(entries) - len(done),
            usage=sum((entry.usage for entry in entries), Usage()),
            seconds=self._earlier_seconds + time.monotonic() - self._began,
            entries=entries,
            folder=str(self._folder),
            paths=tuple(str(path.absolute()) for path in self._paths),
            settings=without_secrets(self._settings),
            knowledge=str(self._store.path),
            skipped=tuple(self._skipped),
            estimate_error=str(model_error(self._gpu)) if self._timing == "estimated" else None,
            share_correct=fmean(bool(each.correct) for each in answers) if answers else None,
            share_faster=fmean(bool(each.correct and each.speedup > 1) for each in answers) if answers else None,
        )
        write_atomically(self._folder / BENCH_FILE, (json.dumps(codec.encode(result), indent=2) + "\n").encode())
        write_atomically(self._folder / BENCH_TABLE, bench_csv(result).encode(errors="replace"))
        return result
