from collections.abc import Sequence
from typing import Protocol

from teco.records.profile import CaseProfile
from teco.records.verdict import Tier, Verdict
from teco.records.workload import Workload


class SourceEvaluator(Protocol):
    """Times and verifies whole modules, given as source. Answers are cached, so asking again is free."""

    @property
    def workload(self) -> Workload: ...

    def profile(self, sources: Sequence[str], cases: Sequence[int] | None = None) -> list[tuple[CaseProfile, ...]]:
        """Times each source on the given timed cases (default: all). Compiles in parallel, times serially."""
        ...

    def verify(self, source: str, tier: Tier = "quick") -> Verdict: ...
