"""Errors that the user should read as one message, each with its exit code."""


class TecoError(Exception):
    """The check or run failed."""

    exit_code = 1


class InputError(TecoError):
    """Bad usage or input."""

    exit_code = 2


class StaleRunError(InputError):
    """A run cannot be resumed, because its code, its workload or its GPU has changed."""


class DiskFullError(TecoError):
    """A file could not be written for lack of space. It says nothing about the kernel."""


class UncheckableError(TecoError):
    """The work cannot be checked on this machine."""

    exit_code = 3


class Interrupted(TecoError):
    """The user stopped the command before it had a result."""

    exit_code = 130


class NoWorkloadError(InputError):
    """The file has no spec, and makes no calls of its own."""


class ModelError(TecoError):
    """The model's endpoint gave no usable reply. It costs one step, and the search goes on."""
