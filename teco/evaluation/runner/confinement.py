"""Decides how each job is confined: by whose code it runs, what the user allows, and what the original needs."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from teco.records.errors import InputError
from teco.records.jobs.confinement import SETTING, AccessAttempt, Accesses, Confinement
from teco.records.text import one_line

MODEL_WRITTEN = "# Model-written"  # a spec with a line that starts so stays confined


class ConfinementPolicy:
    """The confinement of one workload's jobs. Safe to use from several threads."""

    def __init__(self, spec: str = "", shortfall: str = "") -> None:
        """`shortfall` is what the worker's machine cannot enforce."""
        self._setting, self._shortfall = read_setting(), shortfall
        self._trusts_spec = not re.search(f"^{MODEL_WRITTEN}", spec, re.MULTILINE)
        self._precedents: dict[AccessAttempt, None] = {}

    def for_candidate(self) -> Confinement:
        if self._shortfall and self._setting.mode == "enforce":
            _warn_once(self._shortfall)
        return dataclasses.replace(self._setting, precedents=tuple(self._precedents.copy()))

    def for_original(self) -> Confinement | None:
        """Also for a job that runs the spec alone."""
        if self._setting.mode == "off":
            return None
        if not self._trusts_spec:
            return self.for_candidate()
        return dataclasses.replace(self._setting, mode="learn", precedents=tuple(self._precedents.copy()))

    def for_spec(self) -> Confinement | None:
        """For a job that runs more of the spec than a candidate's process will, so that nothing is learned."""
        return None if self._trusts_spec else self.for_candidate()

    def learn(self, replies: Iterable[object]) -> None:
        """From a job that ran the original. A model's spec could forge the reply, and so widen its own rules."""
        if self._trusts_spec:
            self._precedents |= dict.fromkeys(a for each in replies if isinstance(each, Accesses) for a in each.seen)


def read_setting() -> Confinement:
    text = os.environ.get(SETTING, "").strip()
    if text.lower() in ("", "on", "off"):
        return Confinement("off" if text.lower() == "off" else "enforce")
    paths: dict[str, list[str]] = {"read": [], "write": []}
    for item in text.split(","):
        action, _, named = item.strip().partition("=")
        if action not in paths or not named:
            raise InputError(f"{SETTING} takes `off`, or a list such as read=/data,write=/logs; not {one_line(item)!r}")
        path = os.path.expanduser(named)  # noqa: PTH111 - Path's raises for an unknown user
        if not os.path.exists(path):  # noqa: PTH110 - and for a name that is too long
            raise InputError(f"{SETTING} names {one_line(named)}, which does not exist")
        paths[action].append(str(Path(path).resolve()))
    return Confinement("enforce", tuple(paths["read"]), tuple(paths["write"]))


@functools.cache
def _warn_once(shortfall: str) -> None:
    logging.getLogger(__name__).warning(
        "teco: candidates are only partly confined: %s. See `teco doctor`.", one_line(shortfall, 400)
    )
