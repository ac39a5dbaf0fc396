"""What the checks ask of one launch beyond its results, and what it then finds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from teco.worker.interpreter.memory import Buffer
from teco.worker.interpreter.parsing.nodes import Op


@dataclass
class Outcomes:
    """Which ways one guard went, and the constant, the scalar or the largest index that it compared data with."""

    was_true: bool = False
    was_false: bool = False
    threshold: float | None = None


@dataclass
class LaunchInspection:
    """The settings and findings of one launch."""

    covers_guards: bool = False
    nudge: int = 0  # +1 or -1 moves each float a little before it is rounded to an integer
    tracks_reads: bool = False
    has_infinite_dot: bool = False  # seen only with `covers_guards`
    outcomes: dict[Op, Outcomes] = field(default_factory=dict)
    false_hints: dict[Op, str] = field(default_factory=dict)  # what is wrong with each
    reads: dict[Buffer, np.ndarray[Any, Any]] = field(default_factory=dict)  # a flag for each byte

    def note_read(self, buffer: Buffer, index: Any, item_size: int) -> None:
        if buffer not in self.reads:
            self.reads[buffer] = np.zeros(buffer.nbytes, bool)
        self.reads[buffer][: buffer.nbytes // item_size * item_size].reshape(-1, item_size)[index] = True
