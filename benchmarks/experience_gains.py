"""What experience gains with no model, on TritonBench-G files that have room to gain. Estimated for the A100.

    uv run python -m benchmarks.experience_gains TritonBench/data/TritonBench_G_v1 out

It learns on the even half: each file has a run with the default trials and no recall, and all their journals are then
recorded in one store. It scores on the odd half, with a quarter of the trials: warm, from a fresh copy of that store
for each file, and cold, with no recall. Cold is then run with more trials. The scored files are chosen as in
benchmarks.builtin_gains, and a second run with the same output folder goes on where the first stopped.
"""

import argparse
import shutil
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.builtin_gains import Gain, Original, gain_of, slow_originals
from benchmarks.served_calls.optimizing import ROOT
from teco.agents.reflector.agent import reflect_after_run
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.experience import run_record
from teco.records.run.journal import JOURNAL_SUFFIX, read_journal
from teco.records.run.state import RunState

_WORSE = 0.95
# Of the even half's 40 originals that are under half of the roofline, without some that are slow to compile.
_LEARNED_ON = """
    apply_penalty attention_kernel attention_score attn_fwd_triton bgmv_expand_slice chunk_gla_fwd context_attn_fwd
    context_attn_llama context_attn_nopad cross_entropy1 cross_entropy2 destindex_copy fused_recurrent_retention
    kcache_copy_triton l2_norm_bwd l2_norm_triton1 layernorm_fwd_triton lora_expand_gemv matrix_transpose
    mean_reduction mixed_sparse_attention quantize_kv_copy rbe_triton_transform reversed_cumsum_scalar
    rope_transform rotary_emb sin_computation softmax_flaggems token_attn_llama2 triton_attention
"""


@dataclass(frozen=True)
class Runner:
    suite: Path
    out: Path
    side_by_side: int

    def gains(self, name: str, files: Sequence[Original], *options: str, store: Path | None = None) -> list[Gain]:
        def run(original: Original) -> Gain:
            return gain_of(original, self.suite, self.out / name, ROOT, options, store)

        with ThreadPoolExecutor(self.side_by_side) as threads:
            return list(threads.map(run, files))


def states_in(folder: Path) -> dict[Path, RunState]:
    return {journal: RunState(read_journal(journal)) for journal in sorted(folder.glob(f"*/run/*{JOURNAL_SUFFIX}"))}


def learned_store(runs: Path, folder: Path) -> KnowledgeStore:
    shutil.rmtree(folder, ignore_errors=True)
    store = KnowledgeStore(folder)
    for journal, state in states_in(runs).items():
        if state.finished:
            store.record_run(record := run_record(state, journal))
            reflect_after_run(store, record, None)
    return store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("out", type=Path, help="the folder that keeps each file's runs")
    parser.add_argument("--count", type=int, default=16, help="how many files of the odd half")
    parser.add_argument("--order-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, nargs="+", default=[2, 4, 8], help="cold's; warm has the first")
    parser.add_argument("--side-by-side", type=int, default=1, help="how many files are optimised at once")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.side_by_side, *arguments.trials) < 1:
        parser.error("--count, --trials and --side-by-side must be at least 1")
    runner = Runner(arguments.suite.resolve(), arguments.out.resolve(), arguments.side_by_side)
    even = [Original(name, None) for name in _LEARNED_ON.split()]
    odd = slow_originals(runner.suite, runner.out, "odd", arguments.count, arguments.order_seed)
    if not odd:
        parser.error(f"{runner.suite} has no original of the odd half that is under half of the roofline")
    runner.gains("learning", even, "--no-recall", "--max-minutes", "4")
    store = learned_store(runner.out / "learning", runner.out / "store")
    print(f"the store has {len(store.runs())} runs", flush=True)
    few = arguments.trials[0]
    columns = {f"warm-{few}": runner.gains(f"warm-{few}", odd, f"--trials={few}", store=store.path)}
    for trials in arguments.trials:
        columns[f"cold-{trials}"] = runner.gains(f"cold-{trials}", odd, f"--trials={trials}", "--no-recall")

    print(f"{'':30}{''.join(f'{name:>10}' for name in columns)}")
    for row in zip(*columns.values(), strict=True):
        cells = ("failed" if gain.failed else f"{gain.speedup:.2f}x" for gain in row)
        print(f"{row[0].original.name:30}{''.join(f'{cell:>10}' for cell in cells)}")
    means = [statistics.geometric_mean(gain.speedup for gain in gains) for gains in columns.values()]
    print(f"{'geometric mean, estimated':30}{''.join(f'{mean:9.3f}x' for mean in means)}")
    nodes = [
        [node for each in states_in(runner.out / name).values() for node in each.nodes.values()] for name in columns
    ]
    print(f"{'trials made':30}{''.join(f'{sum(len(node.trials) for node in column):10}' for column in nodes)}")
    worse = sum(warm.speedup < _WORSE * cold.speedup for warm, cold, *_ in zip(*columns.values(), strict=True))
    print(f"warm is {means[0] / means[1]:.3f} times cold, and more than 5% worse on {worse} of {len(odd)} files")


if __name__ == "__main__":
    main()
