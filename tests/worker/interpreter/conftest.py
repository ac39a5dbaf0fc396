import pytest

from teco.worker.interpreter import load_kernel, schedule


@pytest.fixture(params=["side by side", "one at a time"])
def either_grouping(request, monkeypatch):
    """Results must not depend on how many programs run at once."""
    if request.param == "one at a time":
        monkeypatch.setattr(schedule, "LANES_AT_ONCE", 1)
    load_kernel.cache_clear()
    yield
    load_kernel.cache_clear()
