"""File sync for a cluster: which of the driver's files go with a job, and where those that come back are put."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from teco.evaluation.runner.cluster.messages import digest, pack, paths_in
from teco.records.errors import InputError
from teco.records.jobs.probe import Effect
from teco.records.jobs.protocol import Code, Job
from teco.records.packages import project_root
from teco.workload.local_files import needed_files

MOST_BYTES = 2**30


class FileSync:
    """Packs the files that a job needs. The user's files on disk decide which, never a model's code or a reply."""

    def __init__(self, scratch: Path, put: Callable[[bytes], Any]) -> None:
        self._scratch, self._put = scratch, put
        self._lock = threading.Lock()
        self._bundles: dict[object, dict[str, Any]] = {}

    def bundles(self, job: Job) -> dict[str, Any]:
        """References to the archives of the user's code, which many jobs need, by digest."""
        return {name: reference for file in paths_in(job, Code) for name, reference in self._bundle(file).items()}

    def tensors(self, job: Job) -> bytes:
        files = [path for path in paths_in(job, Effect) if path.resolve().is_relative_to(self._scratch)]
        return pack(_contents(path for path in files if path.is_file()))

    def _bundle(self, path: Path) -> dict[str, Any]:
        key = path, path.stat().st_mtime_ns if path.exists() else 0
        with self._lock:
            if key not in self._bundles:
                data = pack(_code_around(path))
                self._bundles[key] = {digest(data): self._put(data)}
            return self._bundles[key]


def store_returned(files: dict[str, bytes], folders: Iterable[Path]) -> None:
    """Only plain names, in the folders that were asked for."""
    allowed = set(folders)
    for name, data in files.items():
        if (path := Path(name)).parent in allowed and path.name != "..":
            path.write_bytes(data)


def _code_around(file: Path) -> dict[str, bytes]:
    root = project_root(file)
    mark = {str(root / "pyproject.toml"): b""} if root else {}  # so that the worker finds the same top
    return mark | _contents(needed_files([file]))


def _contents(files: Iterable[Path]) -> dict[str, bytes]:
    sizes = {path: path.stat().st_size for path in files}
    if sum(sizes.values()) > MOST_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(f"a job's files, such as {largest}, are over the limit of {MOST_BYTES >> 30} GB for --cluster")
    return {str(path): path.read_bytes() for path in sizes}
