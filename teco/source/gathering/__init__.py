"""Gathers a call's code from several files into one working copy, which is all that a search edits."""

from teco.source.gathering.working_copy import gather

__all__ = ["gather"]
