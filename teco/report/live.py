"""A display that redraws itself on a terminal, and is not shown anywhere else."""

import abc
import time
from typing import Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner


class LiveDisplay(abc.ABC):
    def __init__(self, console: Console) -> None:
        """It renders at once, so call this last."""
        self._console = console
        self._began = time.monotonic()
        self._spinner = Spinner("dots")
        self._live = Live(console=console, get_renderable=self._render, refresh_per_second=4, transient=True)
        self._is_live = console.is_terminal and not console.is_dumb_terminal

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    @abc.abstractmethod
    def _render(self) -> RenderableType: ...
