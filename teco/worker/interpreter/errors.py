"""Why a launch did not run to its end."""


class UnsupportedKernel(Exception):
    """The executor cannot run this kernel, which says nothing about whether it is right."""


class KernelAssertion(Exception):
    """A device assertion failed."""


class TooSlow(Exception):
    """The deadline passed."""
