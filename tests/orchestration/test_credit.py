"""What a run's steps are credited with, from real runs on the virtual GPU."""

import pytest

from teco.mcp.session import McpSession
from teco.orchestration.context import SilentObserver
from teco.records.run.journal import RunSettings
from teco.records.run.strategy import Strategy
from tests.small_kernel import KERNEL, kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

FILLED = KERNEL.replace("torch.empty_like(x)", "torch.zeros_like(x).clone().clone()")
BIG = ("1 << 20", "1 << 24")


@pytest.fixture
def examples_of(around, pool, virtual_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("teco.tools.builtin_strategies.rewrites", lambda *arguments: {})

    def run(file, **candidates):
        session, quiet = McpSession(around.store, pool), SilentObserver()
        run_id = session.inspect(file, RunSettings(gpu=virtual_gpu, trials=2, recall=False), tmp_path, quiet).run_id
        session.tune(run_id, None, None, quiet)
        for name, (family, code) in candidates.items():
            session.submit(run_id, Strategy(name, family, "An idea.", 0.5), code, None, None, quiet)
        session.emit(run_id, quiet)
        session.close()
        return around.store.find_run(run_id)

    return run


def test_each_step_gets_its_own_gain_under_the_name_of_what_it_does(examples_of, around, tmp_path):
    stored = examples_of(
        kernel_file(tmp_path, (KERNEL, FILLED), BIG),
        idle_change=("cheaper_math", FILLED.replace("x * 3", "3 * x").replace("32", "1024")),
        grand_claim=("pipelining", FILLED.replace("32", "2048")),
        wrong_family=("split_reduction", KERNEL),
        broken=("fusion", KERNEL.replace("x * 3", "x * 4")),
    )
    tuning, idle, numbers, renamed, broken = stored.examples[:5]
    assert (tuning.won, tuning.parent, tuning.diff) == (True, "the original", "")

    assert stored.attempts[1].speedup > 1.5 and stored.attempts[1].outcome == "no_gain"
    assert (idle.won, idle.parent, idle.why) == (False, "the tuned original", "tuning alone gained as much")

    assert (numbers.strategy.name, numbers.strategy.family) == ("tile sizes", "tile_sizes")

    assert renamed.won and renamed.strategy.family == "remove_host_work"
    assert renamed.gains[0] == pytest.approx(stored.attempts[3].speedup / stored.attempts[0].speedup, rel=0.01)
    assert [each.name for each in renamed.symptoms] == ["needless_traffic"] and "torch_copies" in renamed.structure
    assert "+    out = torch.empty_like(x)" in renamed.diff and "inputs" not in renamed.diff
    assert renamed.configs[0].keys() == {"BLOCK", "num_warps"}

    assert not broken.won and "wrong_values" in broken.why
    assert len(list(around.store.path.glob("examples/*.md"))) == len(stored.examples)
    assert all(len(trial.traits) == 1 for trial in (stored.attempts[0].start, *stored.attempts[0].trials))
