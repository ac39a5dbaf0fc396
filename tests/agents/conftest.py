import os
import socket

import pytest

from teco.knowledge.store import KnowledgeStore


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """The developer's keys, servers and proxies stay out, and a stray request stops before any look-up."""
    for name in list(os.environ):
        if name.startswith("OPENAI_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    resolve, strays = socket.getaddrinfo, []

    def guarded(host, *arguments, **keywords):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"tests may not reach {host}")
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strays


@pytest.fixture
def store(tmp_path):
    return KnowledgeStore(tmp_path / "store")
