import functools
from pathlib import Path

import pytest

from teco.evaluation.machine import open_harness
from teco.workload.discovery import read_kernel_file

FAULTS = Path(__file__).with_name("faults.py")


@pytest.fixture(scope="session")
def profiled(pool):
    """A file's GPU and profiles. Always on the virtual GPU, so that a real one changes no finding."""

    @functools.cache
    def opened(path):
        return open_harness(read_kernel_file(path, None), "a100-sxm4-80gb", pool)

    @functools.cache
    def profile(path, label=None, mode="forward"):
        harness, gpu, _ = opened(path)
        cases = [case for case in harness.found.discovery.cases if label in (None, case.label)]
        profiles = harness.profile(None, cases, mode, real=False)
        assert profiles and not any(each.fault for each in profiles), [each.fault for each in profiles]
        return gpu, profiles

    return profile


@pytest.fixture(scope="session")
def case(profiled):
    """The GPU and the one profile of a case of faults.py."""
    return lambda name: profiled(FAULTS, f"name={name}")
