"""The actor on each node: an ordinary pool, and a mirror of the driver's files."""

import json
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from teco.evaluation.runner.cluster.messages import (
    ANSWER_FILE,
    NodeReply,
    NodeRequest,
    pack,
    paths_in,
    unpack,
    with_paths,
)
from teco.evaluation.runner.pool import JobLimits, WorkerPool
from teco.records import codec
from teco.records.errors import TecoError
from teco.records.files import write_atomically
from teco.records.jobs.probe import Effect


class NodeActor:
    """The Ray actor that runs jobs on one node. It is called from several threads."""

    def __init__(self, python: str | None, item_seconds: float, width: int) -> None:
        self._lock = threading.Lock()
        self._unpacked: set[str] = set()
        self._pool: WorkerPool | TecoError
        try:
            self._pool = WorkerPool(python, JobLimits(item_seconds), width)
        except TecoError as error:
            self._pool = error

    def run(self, request: NodeRequest, bundles: Mapping[str, Any]) -> bytes:
        """`bundles` are references to archives, by digest. Each is fetched once."""
        try:
            if isinstance(self._pool, TecoError):
                raise self._pool
            mirror = self._pool.scratch / "mirror"
            with self._lock:
                if not mirror.exists():  # it goes with a server that has died
                    self._unpacked.clear()
                for name in bundles.keys() - self._unpacked:
                    _write(unpack(ray.get(bundles[name])), mirror)
                    self._unpacked.add(name)
            with self._pool.lend() as pool:
                return _answer(request, pool.on(request.card) if request.card else pool, mirror)
        except (TecoError, OSError) as error:
            return pack({ANSWER_FILE: codec.dumps(NodeReply(error=str(error))).encode()})

    def forget(self, folder: str) -> None:
        """The driver has deleted one of its scratch folders."""
        if not isinstance(self._pool, TecoError):
            shutil.rmtree(f"{self._pool.scratch / 'mirror'}{folder}", ignore_errors=True)

    def close(self) -> None:
        if not isinstance(self._pool, TecoError):
            self._pool.close()


def _answer(request: NodeRequest, pool: WorkerPool, mirror: Path) -> bytes:
    inbox = pool.new_folder()
    _write(unpack(request.tensors), inbox)
    outputs = {folder: Path(f"{mirror}{folder}") for folder in request.outputs}
    for folder in outputs.values():
        folder.mkdir(parents=True, exist_ok=True)
    job = with_paths(request.job, lambda record, path: f"{inbox if isinstance(record, Effect) else mirror}{path}")
    if request.wrapper is None:
        outcome, status, output = pool.run(job, patience=request.patience), 0, ""
    else:
        wrapper = [_local_word(word, request, mirror) for word in request.wrapper]
        outcome, status, output = pool.run_wrapped(job, wrapper, seconds=request.seconds)
    text = codec.dumps(NodeReply(outcome.replies, outcome.fault, status, output))
    for here, there in ((outcome.directory, request.directory), (mirror, ""), (inbox, "")):
        text = text.replace(json.dumps(str(here))[1:-1], json.dumps(there)[1:-1])
    tensors = {request.directory: [p for p in paths_in(outcome.replies, Effect) if p.parent == outcome.directory]}
    made = tensors | {name: list(folder.iterdir()) for name, folder in outputs.items()}
    files = {f"{name}/{path.name}": path.read_bytes() for name in made for path in made[name] if path.is_file()}
    return pack({ANSWER_FILE: text.encode(), **files})


def _local_word(word: str, request: NodeRequest, mirror: Path) -> str:
    """A wrapper names its report in an output folder, and its tool by where the driver has it."""
    path = Path(word)
    if str(path.parent) in request.outputs:
        return f"{mirror}{word}"
    return (shutil.which(path.name) or word) if path.is_absolute() and not path.exists() else word


def _write(files: Mapping[str, bytes], root: Path) -> None:
    for name, data in files.items():
        path = Path(f"{root}{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data, durable=False)  # a running job may be importing the file
