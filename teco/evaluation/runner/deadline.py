"""The time at which a run's jobs are stopped."""

import time
from dataclasses import dataclass


class OutOfTimeError(Exception):
    """A job was stopped at the deadline. It is no TecoError, since it says nothing about the code that ran."""


@dataclass
class Deadline:
    """Shared by the pools of one run, which moves it from stage to stage."""

    at: float | None = None  # of time.monotonic(), which is the same in every process of a machine

    @staticmethod
    def after(seconds: float) -> "Deadline":
        return Deadline(time.monotonic() + seconds)

    def seconds_left(self, most: float = float("inf")) -> float:
        return most if self.at is None else min(most, self.at - time.monotonic())

    def share(self, share: float) -> "Deadline":
        """The earlier one that leaves this share of the time from now."""
        return Deadline(self.at and time.monotonic() + share * self.seconds_left())

    def check(self) -> None:
        if self.seconds_left() <= 0:
            raise OutOfTimeError("the time limit was reached")
