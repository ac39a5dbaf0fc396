import math
import threading
import time

from teco.evaluation.runner.deadline import Deadline
from teco.llm.spending import Spending
from teco.records.errors import ModelError
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Usage
from teco.records.run.state import RunState

INTERRUPTED = "interrupted"  # the one reason to stop that is no limit
_SHORTEST_BOUND_SECONDS = 60.0  # a lower limit ends only the search, since no result could be had within it
_SECONDS_TO_WRITE = 10.0  # the files and the store, with the command's own start and exit
# Finishing checks and times a few modules, each of which takes about as long as the original did.
_FINISHING_SECONDS, _FINISHING_STARTS, _MOST_FOR_FINISHING = 60.0, 6.0, 0.5
SHARE_FOR_JOINING = 0.1  # of the time limit, to check the joint module of several entry points
_GRACE = 0.1  # of the time for finishing, in which the jobs of the search may end by themselves


class Budget:
    """A run's limits of time, money and tokens, and its Ctrl-C. The search stops in time to finish within them."""

    def __init__(self, state: RunState, began: float, spending: Spending | None = None, share: float = 1.0) -> None:
        """`share` is of the time limit, which a file's other entry points need too."""
        self.interrupted = threading.Event()
        self._state = state
        self._began = began
        self._spending = spending
        self.end = deadline_of(state.settings, began, share)
        if share < 1 and self.end.seconds_left() < self.seconds:  # too little to be of use after so slow a start
            self.end = deadline_of(state.settings, began)
        # A gain that has been found is worth more than the time of the later entry points.
        borrowed = deadline_of(state.settings, began, 1 - SHARE_FOR_JOINING)
        self.securing_ends = max(self.end, borrowed, key=Deadline.seconds_left)
        most = _MOST_FOR_FINISHING * max(0.0, self.end.seconds_left())
        self._finishing_seconds = min(most, _FINISHING_SECONDS + _FINISHING_STARTS * self.seconds)

    @property
    def search_end(self) -> Deadline:
        """When the search's jobs and model calls are stopped. New ones do not start shortly before."""
        return Deadline(self.end.at and self.end.at - self._finishing_seconds * (1 - _GRACE))

    @property
    def securing_begins(self) -> Deadline:
        """When the thorough last checks must give way to those of a plain result."""
        return Deadline(self.end.at and self.end.at - self._finishing_seconds)

    @property
    def is_short_of_time(self) -> bool:
        return self.end.seconds_left() < 2 * self._finishing_seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def stop_reason(self) -> str | None:
        minutes = self._state.settings.max_minutes
        if self.interrupted.is_set():
            return INTERRUPTED
        if minutes is not None and (self.seconds >= minutes * 60 or self.end.seconds_left() <= self._finishing_seconds):
            return time_limit_reason(minutes)
        return None

    def spent_reason(self) -> str | None:
        """Why no more model calls may be made. Tuning goes on, as it is free."""
        return self._spending.reason() if self._spending else spent_reason(self._state.settings, self._state.usage)

    def before_model_call(self) -> None:
        if reason := self.stop_reason() or self.spent_reason():
            raise ModelError(reason)


def deadline_of(settings: RunSettings, began: float, share: float = 1.0) -> Deadline:
    """For all of a run's jobs."""
    if settings.max_minutes in (None, math.inf):
        return Deadline()
    return Deadline(
        began + max(60 * share * (settings.max_minutes or 0.0), _SHORTEST_BOUND_SECONDS) - _SECONDS_TO_WRITE
    )


def time_limit_reason(minutes: float | None) -> str:
    return f"the limit of {minutes or 0:g} minutes was reached"


def spending_of(settings: RunSettings, spent: Usage | None = None, within: Spending | None = None) -> Spending:
    """Of one file."""
    limits = [limit for limit in (settings.max_cost, settings.max_cost_per_file) if limit is not None]
    return Spending(min(limits, default=None), settings.max_tokens, spent, within)


def spent_reason(settings: RunSettings, usage: Usage) -> str | None:
    return spending_of(settings, usage).reason()
