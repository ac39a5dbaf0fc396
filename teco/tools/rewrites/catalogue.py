"""The list of built-in rewrites. Each result is a candidate like any other, and must be verified."""

import contextlib
from collections.abc import Callable, Sequence

from teco.records.profile import CaseProfile
from teco.records.run.strategy import Strategy
from teco.tools.knobs.edits import drop_unused
from teco.tools.knobs.module import KernelModule
from teco.tools.rewrites.dots import group_programs, use_native_inputs
from teco.tools.rewrites.draft import RewriteDraft
from teco.tools.rewrites.host import drop_copies, drop_fills, fix_config
from teco.tools.rewrites.inner_loops.bounds import bound_loops
from teco.tools.rewrites.inner_loops.exponentials import use_base_two
from teco.tools.rewrites.inner_loops.peeling import peel_masked_trips
from teco.tools.rewrites.inner_loops.reductions import reduce_late
from teco.tools.rewrites.masks import elide_masks
from teco.tools.rewrites.memory import pipeline_loops, relax_atomics
from teco.tools.rewrites.operators import fuse_operators
from teco.tools.rewrites.pairs import join_pairs
from teco.tools.rewrites.passes import keep_row, sum_online
from teco.tools.rewrites.rows import stack_rows
from teco.tools.rewrites.splitting.columns import split_columns
from teco.tools.rewrites.splitting.loops import split_loops, split_rows
from teco.tools.rewrites.splitting.scans import split_scans
from teco.tools.rewrites.strided import read_through_strides
from teco.tools.rewrites.tiling.rows import tile_rows


def _strategy(name: str, family: str, confidence: float, idea: str) -> Strategy:
    return Strategy(name, family, idea, confidence, origin="built_in")


REWRITES: dict[Strategy, Callable[[RewriteDraft], None]] = {
    _strategy(
        "no zero-fill", "remove_host_work", 0.85, "leave unfilled the buffers that a kernel overwrites"
    ): drop_fills,
    _strategy(
        "native dot inputs", "native_dot_inputs", 0.8, "multiply 16-bit loads without the upcast"
    ): use_native_inputs,
    _strategy(
        "loop bounds", "skip_work", 0.9, "leave out the trips that a causal mask, a window or a length hides"
    ): bound_loops,
    _strategy(
        "split columns", "finer_grid", 0.85, "share a block among several programs, where its columns are independent"
    ): split_columns,
    _strategy("split loops", "split_reduction", 0.8, "share a long loop among several programs"): split_loops,
    _strategy("split rows", "split_reduction", 0.8, "share a row in one block among several programs"): split_rows,
    _strategy(
        "split scan", "split_reduction", 0.8, "cut a loop that carries a state into segments that run in parallel"
    ): split_scans,
    _strategy("fused operators", "fusion", 0.8, "do elementwise torch operators in the kernel"): fuse_operators,
    _strategy("no copies", "remove_host_work", 0.75, "drop the copies that the kernel does not need"): drop_copies,
    _strategy(
        "strided loads", "remove_host_work", 0.7, "read a tensor through its strides, in place of a contiguous copy"
    ): read_through_strides,
    _strategy(
        "joined pairs", "coalescing", 0.85, "load and store even and odd elements together, and split them in registers"
    ): join_pairs,
    _strategy("several rows", "rows_per_program", 0.75, "give each program a block of short rows"): stack_rows,
    _strategy("tiled rows", "register_pressure", 0.6, "loop over a row that is too long for one block"): tile_rows,
    _strategy("one pass", "single_pass", 0.65, "load a row once where it fits in a block"): keep_row,
    _strategy("online sum", "single_pass", 0.4, "find a softmax's maximum and its sum in one loop"): sum_online,
    _strategy(
        "late reduction", "cheaper_math", 0.55, "accumulate in each lane, and reduce across threads once after the loop"
    ): reduce_late,
    _strategy(
        "unmasked trips",
        "mask_elision",
        0.45,
        "run the trips that a mask does not touch in a copy of the loop without it",
    ): peel_masked_trips,
    _strategy("base 2", "cheaper_math", 0.45, "fold log2(e) into a softmax's scale, and use exp2"): use_base_two,
    _strategy("relaxed atomics", "fewer_atomics", 0.45, "accumulate without memory fences"): relax_atomics,
    _strategy("pipelined loop", "pipelining", 0.35, "issue a loop's loads some trips ahead"): pipeline_loops,
    _strategy("grouped order", "program_order", 0.3, "walk the result's tiles in bands that share L2"): group_programs,
    _strategy("fixed config", "fixed_config", 0.25, "pass one config and drop the run-time autotuner"): fix_config,
    _strategy("idle masks", "mask_elision", 0.2, "compile bounds checks away at sizes that divide"): elide_masks,
}


def rewrites(source: str, profiles: Sequence[CaseProfile] | None = None) -> dict[Strategy, str]:
    """Each rewrite that applies to the launches in `profiles`, or to any launch, with the module it gives."""
    module = KernelModule(source)
    launched = module.launched(profiles)
    torch_ops = None if profiles is None else [op for profile in profiles for op in profile.torch_ops]
    results = {}
    for strategy, rewrite in REWRITES.items():
        draft = RewriteDraft(module, launched, torch_ops)
        # Generated code can nest too deep to follow, and an odd expression may not parse in its new place.
        with contextlib.suppress(RecursionError, SyntaxError):
            rewrite(draft)
            if (result := draft.editor.result()) != source:
                results[strategy] = drop_unused(module.tree, result)
    return results
