import pytest

from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import Surroundings
from teco.records.journal import RunSettings


@pytest.fixture
def around(tmp_path, pool, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Surroundings(KnowledgeStore(tmp_path / "store"), pool=pool)


@pytest.fixture
def small(virtual_gpu):
    return RunSettings(gpu=virtual_gpu, iterations=1, beam=1, trials=3)
