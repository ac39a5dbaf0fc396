"""The GPUs that a run may use. Each does one job at a time, since any other would disturb a timing."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import filelock

from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.gpus import find_gpu, installed_gpu
from teco.records.errors import TecoError
from teco.records.jobs.protocol import Environment, InstalledGpu

T = TypeVar("T")

_POLL_SECONDS = 0.02


class GpuLost(TecoError):
    """The GPU's machine has left the cluster."""


class GpuScheduler:
    """Gives each job a GPU to itself. Safe to use from several threads."""

    def __init__(self, cards: Sequence[InstalledGpu]) -> None:
        self._gpus = tuple(cards)
        self._lost: set[str] = set()

    def __len__(self) -> int:
        return len(self._gpus)

    def use(self, pool: WorkerPool, work: Callable[[InstalledGpu, WorkerPool], T], prefer: Collection[str] = ()) -> T:
        """Does `work` on the first GPU to be free, and all of it again on another if that one is lost."""
        while left := [gpu for gpu in self._gpus if gpu.id not in self._lost]:
            for gpu in sorted(left, key=lambda gpu: gpu.id not in prefer):
                with contextlib.suppress(filelock.Timeout), turn_on_gpu(gpu.id).acquire(blocking=False):
                    try:
                        return work(gpu, pool.on(gpu) if gpu.visible_as or gpu.node else pool)
                    except GpuLost:
                        self._lost.add(gpu.id)
            time.sleep(_POLL_SECONDS)
        raise TecoError("every GPU of this run has been lost; go on with --resume once one is back")


def cards_named(name: str | None, environment: Environment) -> list[InstalledGpu]:
    """The installed GPUs of that model, or with no name, of the first one's model."""
    installed = environment.cards or (InstalledGpu(environment.gpu_id, environment.gpu),)
    models = [(gpu, installed_gpu(gpu.properties)) for gpu in installed if gpu.properties]
    if not models:
        return []
    known = (model.name for _, model in models if name in (None, model.name, model.display_name))
    wanted = next(known, None) or find_gpu(name or "").name
    return [gpu for gpu, model in models if model.name == wanted]


def turn_on_gpu(gpu_id: str) -> filelock.BaseFileLock:
    """The GPU's lock. It is a file, so that other runs on this machine wait too."""
    return filelock.FileLock(Path(tempfile.gettempdir()) / f"teco-gpu-{gpu_id}.lock", mode=0o666)
