"""A capable model's recorded replies on three of our kernels, taken through the real agent and evaluator.

Each journal is model-written, and cut down to its first line and the replies. They are found by a hash of the
prompt, so after a prompt or the example changes, record it again, or serve the same replies, with
`teco optimize examples/softmax.py --model NAME --iterations 1 --beam 2 --trials 1 --no-recall`, or the same for
examples/gated_norm.py with `--trials 2`, or for the int8 matmul with `--gpu h100`.
"""

from pathlib import Path

import pytest

from teco.knowledge.store import KnowledgeStore
from teco.orchestration.optimize import Services, optimize
from teco.records.run.journal import RunSettings, read_journal
from teco.records.run.state import RunState
from tests.rewrites import ROOT, kernel_path

pytestmark = pytest.mark.usefixtures("unwidened")

JOURNAL = Path(__file__).with_name("replay") / "softmax.journal.jsonl"


@pytest.mark.slow
def test_a_capable_models_run_replays_with_no_endpoint(tmp_path, pool):
    around = Services(KnowledgeStore(tmp_path / "store"), pool=pool)
    result = optimize(kernel_path("softmax"), RunSettings(), around, out=tmp_path, replay=str(JOURNAL))
    assert not any("no reply" in note for note in result.notes)
    assert result.speedup > 1.5 * result.tuning_speedup
    state = RunState(read_journal(Path(result.journal)))
    gains = {node.proposed.name: state.speedups([node]) for node in state.nodes.values()}
    best = state.speedups(state.nodes.values())
    assert gains["split_row_chunks"][0] == best[0] and gains["resident_row_tiles"][1] > 0.98 * best[1] > 1.5
    # Its revision to a single launch passed, but was slower on the case that the strategy aims at.
    [split] = (node for node in state.nodes.values() if node.proposed.name == "split_row_chunks")
    revision = "redundant_row_reduce"
    assert revision in JOURNAL.read_text() and split.step.strategy.name != revision and not split.written.cut_short


def test_a_capable_model_repairs_a_version_and_then_revises_it_for_speed(tmp_path, pool):
    file = ROOT / "benchmarks" / "starter_store" / "kernels" / "int8_dequant_matmul.py"
    around, journal = Services(KnowledgeStore(tmp_path / "store"), pool=pool), JOURNAL.with_stem(f"{file.stem}.journal")
    result = optimize(file, RunSettings(), around, out=tmp_path, replay=str(journal))
    assert not any("no reply" in note for note in result.notes)
    assert result.cases[-1].strategy == "transposed_tma_dequant" and result.speedup > 1.5
    state = RunState(read_journal(Path(result.journal)))
    [node] = (node for node in state.nodes.values() if node.proposed.name == "vector_scale_tiles")
    # It first scaled the weights in float16. After the repair it fetched the scales a trip ahead, which was faster.
    assert [(each.fault.kind, each.repaired) for each in node.written.setbacks] == [("lower_precision", True)]
    assert node.step.strategy.name == "prefetched_scale_tiles"


@pytest.mark.slow
def test_a_capable_models_triton_for_pytorch_code_replays(tmp_path, pool):
    around, journal = (
        Services(KnowledgeStore(tmp_path / "store"), pool=pool),
        JOURNAL.with_name("gated_norm.journal.jsonl"),
    )
    result = optimize(kernel_path("gated_norm"), RunSettings(), around, out=tmp_path, replay=str(journal))
    assert not any("no reply" in note for note in result.notes)
    assert {case.strategy for case in result.cases} == {"fused_row_tiles"}
    assert result.torch.launches_triton and result.speedup > 5 and result.patch
