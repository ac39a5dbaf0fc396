"""After the last round, the rewrites that remain are timed on the fastest code."""

from pathlib import Path

import pytest

from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import Services, optimize, resume
from teco.records.run.journal import RunSettings, read_journal
from teco.records.run.state import RunState
from tests.tools.rewrites.kernels import CAUSAL_ATTENTION, IMPORTS

pytestmark = pytest.mark.usefixtures("quickly_checked")


@pytest.mark.slow
def test_gains_within_the_margin_add_up_to_one_beyond_it(tmp_path, pool):
    source = CAUSAL_ATTENTION.replace("BM=64, BN=32", "BM=128, BN=64").replace("cdiv(n, 64)", "cdiv(n, 128)")
    (file := tmp_path / "attention.py").write_text(IMPORTS + source.replace("randn(8,", "randn(32,"))
    around = Services(KnowledgeStore(tmp_path / "store"), pool=pool)
    settings = RunSettings(gpu="h100", iterations=1, beam=1, trials=0, recall=False)
    result = optimize(file, settings, around, out=tmp_path / "out")
    state = RunState(read_journal(Path(result.journal)))
    assert set(result.cases[0].strategy.split(" + ")) == {"unmasked trips", "base 2"}
    assert result.speedup > state.started.margin and not any(map(state.won, state.nodes.values()))
    assert state.iterations == {0, 1}

    again = resume(result.journal, lambda settings: settings, around)
    later = RunState(read_journal(Path(again.journal)))
    assert (later.nodes.keys(), again.speedup) == (state.nodes.keys(), pytest.approx(result.speedup))
