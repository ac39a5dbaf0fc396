import threading
import time

from teco.records.errors import ModelError
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Usage
from teco.records.run.state import RunState

INTERRUPTED = "interrupted"  # the one reason to stop that is no limit


class Budget:
    """A search's limits of time, money and tokens, and its Ctrl-C. Checking and emitting the result come on top."""

    def __init__(self, state: RunState, began: float) -> None:
        self.interrupted = threading.Event()
        self._state = state
        self._began = began

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def stop_reason(self) -> str | None:
        minutes = self._state.settings.max_minutes
        if self.interrupted.is_set():
            return INTERRUPTED
        if minutes is not None and self.seconds >= minutes * 60:
            return f"the limit of {minutes:g} minutes was reached"
        return None

    def spent_reason(self) -> str | None:
        """Why no more model calls may be made. Tuning goes on, as it is free."""
        return spent_reason(self._state.settings, self._state.usage)

    def before_model_call(self) -> None:
        if reason := self.stop_reason() or self.spent_reason():
            raise ModelError(reason)


def spent_reason(settings: RunSettings, usage: Usage) -> str | None:
    if settings.max_cost is not None and usage.dollars is None:
        return "--max-cost cannot be kept, as the model's price is unknown; give it with --price"
    if settings.max_cost is not None and (usage.dollars or 0.0) >= settings.max_cost:
        return f"the limit of ${settings.max_cost:g} was reached"
    if settings.max_tokens is not None and usage.tokens >= settings.max_tokens:
        return f"the limit of {settings.max_tokens:,} tokens was reached"
    return None
