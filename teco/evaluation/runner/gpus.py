"""The GPUs that a run may use. Each does one job at a time, since any other would disturb a timing."""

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
    """Its machine has gone."""


class GpuScheduler:
    """Safe to use from several threads."""

    def __init__(self, cards: Sequence[InstalledGpu]) -> None:
        self._cards = tuple(cards)
        self._lost: set[str] = set()

    def __len__(self) -> int:
        return len(self._cards)

    def use(self, pool: WorkerPool, work: Callable[[InstalledGpu, WorkerPool], T], prefer: Collection[str] = ()) -> T:
        """Does `work` on the first card to be free, and all of it again on another if that one is lost."""
        while left := [card for card in self._cards if card.id not in self._lost]:
            for card in sorted(left, key=lambda card: card.id not in prefer):
                turn = turn_on_gpu(card.id)
                try:
                    turn.acquire(blocking=False)
                except filelock.Timeout:
                    continue
                try:
                    return work(card, pool.on(card) if card.visible_as or card.node else pool)
                except GpuLost:
                    self._lost.add(card.id)
                finally:
                    turn.release()
            time.sleep(_POLL_SECONDS)
        raise TecoError("every GPU of this run has been lost; go on with --resume once one is back")


def cards_named(name: str | None, environment: Environment) -> list[InstalledGpu]:
    """The installed cards of that model, or with no name, of the first card's."""
    cards = environment.cards or (InstalledGpu(environment.gpu_id, environment.gpu),)
    models = [(card, installed_gpu(card.properties)) for card in cards if card.properties]
    if not models:
        return []
    known = (gpu.name for _, gpu in models if name in (None, gpu.name, gpu.display_name))
    wanted = next(known, None) or find_gpu(name or "").name
    return [card for card, gpu in models if gpu.name == wanted]


def turn_on_gpu(gpu_id: str) -> filelock.BaseFileLock:
    """A file, so that other runs on this machine wait too."""
    return filelock.FileLock(Path(tempfile.gettempdir()) / f"teco-gpu-{gpu_id}.lock", mode=0o666)
