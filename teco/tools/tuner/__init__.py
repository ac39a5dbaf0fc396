"""Sets a source's numbers in few trials."""

from teco.tools.tuner.results import Trial, TunedSource, Tuning
from teco.tools.tuner.search import tune

__all__ = ["Trial", "TunedSource", "Tuning", "tune"]
