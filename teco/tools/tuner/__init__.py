"""The tuner: a Bayesian search that finds good values for a source's knobs in few trials."""

from teco.tools.tuner.search import Trial, TunedSource, Tuning, tune

__all__ = ["Trial", "TunedSource", "Tuning", "tune"]
