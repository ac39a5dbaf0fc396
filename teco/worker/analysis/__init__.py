"""Static analysis: counts a launch's work from its compiled code and its arguments, without running it."""

from teco.worker.analysis.launch import analyse_launch

__all__ = ["analyse_launch"]
