"""The errors that end an interpreted launch early."""


class UnsupportedKernel(Exception):
    """The interpreter cannot run this kernel, which says nothing about whether it is right."""


class KernelAssertion(Exception):
    """A device assertion failed."""


class TooSlow(Exception):
    """The deadline passed."""


class InvalidLaunch(RuntimeError):
    """The launch breaks a rule of the hardware, so a real GPU would refuse it or fault."""
