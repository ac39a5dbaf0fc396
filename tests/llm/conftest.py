from tests.agents.conftest import loopback_only  # noqa: F401
