"""The tuner: a Bayesian search that finds good values for a source's knobs in few trials."""

from teco.tools.tuner.results import Trial, TunedSource, Tuning
from teco.tools.tuner.search import tune

__all__ = ["Trial", "TunedSource", "Tuning", "tune"]
