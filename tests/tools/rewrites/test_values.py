"""Every built-in rewrite, and the tuner, through the real evaluator."""

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.hardware.roofline import floor_ms
from teco.tools.builtin_strategies import builtin_moves
from teco.tools.knobs import find_knobs
from teco.tools.rewrites import rewrites
from teco.tools.tuner import tune
from tests.tools.rewrites import kernels

ROW_SUMS = """\
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.abs(tl.load(x + row * n + at, mask=at < n, other=0.0))
    tl.store(out + row, tl.sum(sums))


@triton.jit
def add_up(out, total):
    tl.atomic_add(total, tl.load(out + tl.program_id(0)))


def target(x):
    rows, n = x.shape
    x, total = x.contiguous(), x.new_zeros(1)
    out = torch.zeros(rows, device=x.device)
    kernel[(rows,)](x, out, n, BLOCK=32)
    add_up[(rows,)](out, total)
    return out, total


cases = [dict(rows=2048, n=512)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

PRODUCT = """\
@triton.autotune([triton.Config({"BM": 16, "BN": 16}), triton.Config({"BM": 32, "BN": 16})], key=[])
@triton.jit
def kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    across = tl.cdiv(N, BN)
    tile_m = tl.program_id(0) // across
    tile_n = tl.program_id(0) % across
    rows = tile_m * BM + tl.arange(0, BM)[:, None]
    columns = tile_n * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, 16):
        inner = start + tl.arange(0, 16)
        left = tl.load(a + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        total += tl.dot(left.to(tl.float32), right.to(tl.float32))
    tl.store(c + rows * N + columns, total, mask=(rows < M) & (columns < N))


def target(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty((M, N))
    grid = lambda meta: (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)
    kernel[grid](a.contiguous(), b.contiguous(), c, M, N, K)
    return c


cases = [dict(m=512, n=256, k=128)]


def inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.float16), torch.randn(k, n, dtype=torch.float16)
"""


def evaluator_of(source, folder, pool):
    path = folder / "kernel.py"
    path.write_text(kernels.IMPORTS + source, encoding="utf-8")
    return open_evaluator(EvaluatorSetup(path, gpu="a100"), pool=pool)


@pytest.mark.parametrize(
    ("source", "families"),
    [
        (ROW_SUMS, {"remove_host_work", "rows_per_program", "fewer_atomics", "pipelining", "mask_elision"}),
        (PRODUCT, {"native_dot_inputs", "program_order", "fixed_config", "mask_elision"}),
    ],
    ids=["row sums", "product"],
)
def test_rewrites_pass_verification(source, families, tmp_path, pool):
    with evaluator_of(source, tmp_path, pool) as judge:
        moves = builtin_moves(judge.workload.source, judge.workload, judge.baseline)
        verdicts = {move.strategy.family: judge.verify(move.source) for move in moves if move.families is None}
    assert {family: (verdict.status, verdict.faults) for family, verdict in verdicts.items()} == dict.fromkeys(
        families, ("pass", ())
    )


@pytest.mark.parametrize(
    ("kernel", "names"),
    [
        ("QUANTISE_GROUPS", ["several rows"]),
        ("LOG_SOFTMAX", ["split loops", "one pass", "online sum"]),
        ("ROW_MEANS", ["split loops"]),
        ("SHORT_OR_LONG_SUMS", ["split loops"]),
        ("WINDOW_ATTENTION", ["split loops"]),
        ("LOG_SUM_EXP", ["split loops"]),
        ("LANE_SOFTMAX", ["split loops"]),
        ("LATER_PAIRS", ["joined pairs"]),
        ("SKINNY_PRODUCT", ["split loops"]),
        ("SCALED_BATCHES", ["split loops"]),
        ("WHOLE_ROW_SOFTMAX", ["split rows"]),
        ("GREEDY_TOKENS", ["split rows"]),
        ("DECAYING_STATES", ["split columns"]),
        ("STATES_ON_THREE_AXES", ["split columns"]),
        ("GATED_STATE", ["split scan"]),
        ("PRODUCTS_SO_FAR", ["split scan"]),
        ("PREFIX_SOFTMAX", ["loop bounds"]),
        ("RAGGED_SUMS", ["loop bounds"]),
        ("SLIDING_ATTENTION", ["loop bounds", "unmasked trips"]),
        ("CAUSAL_ATTENTION", ["unmasked trips", "base 2"]),
        ("UNLIMITED_WINDOW", ["loop bounds"]),
        ("FINITE_WINDOW", ["loop bounds"]),
        ("LEFT_PADDED", ["loop bounds"]),
        ("WITH_LOG_SUM", ["base 2"]),
        ("PEAKS_AND_NORMS", ["late reduction", "unmasked trips"]),
        ("WRAPPED_NORMS", ["fused operators"]),
        ("STRIDED_PARTS", ["no copies"]),
        ("SWAPPED_HALVES", ["strided loads"]),
    ],
)
def test_restructured_kernels_pass_verification(kernel, names, tmp_path, pool):
    with evaluator_of(getattr(kernels, kernel), tmp_path, pool) as judge:
        sources = {each.name: source for each, source in rewrites(judge.workload.source, judge.baseline).items()}
        for name in names:
            verdict = judge.verify(sources[name])
            assert (name, verdict.status, verdict.faults) == (name, "pass", ())
        assert judge.profile([sources[names[0]]])[0][0].time / judge.baseline[0].time < 1
        if names[0] in ("fused operators", "no copies", "strided loads"):
            assert judge.baseline[0].torch_ops and not judge.profile([sources[names[0]]])[0][0].torch_ops
        if kernel == "SWAPPED_HALVES":  # no case had anything to copy there
            assert "scales = scales.contiguous()" in sources["strided loads"]


@pytest.mark.parametrize(("kernel", "name"), [("CAPPED_ATTENTION", "base 2"), ("LAST_VISIBLE_BLOCK", "unmasked trips")])
def test_a_rewrite_keeps_extreme_values_and_types(kernel, name, tmp_path, pool):
    with evaluator_of(getattr(kernels, kernel), tmp_path, pool) as judge:
        [source] = [source for each, source in rewrites(judge.workload.source).items() if each.name == name]
        verdict = judge.verify(source)
    assert (verdict.status, verdict.faults) == ("pass", ())


def test_a_window_may_leave_most_of_the_originals_bytes_unread(tmp_path, pool):
    decoding = kernels.SLIDING_ATTENTION.replace("tl.program_id(0) * BM +", "n - BM +").replace(
        "cdiv(n, 64)", "cdiv(1, 1)"
    )
    decoding = decoding.replace("tl.minimum(n, (tl.program_id(0) + 1) * BM)", "n").replace("randn(8,", "randn(1024,")
    with evaluator_of(decoding.replace("n - BM +", "n - BM + tl.program_id(0) +"), tmp_path, pool) as judge:
        [source] = [source for each, source in rewrites(judge.workload.source).items() if each.name == "loop bounds"]
        [before], [after] = judge.baseline, judge.profile([source])[0]
    assert after.time.ms < floor_ms(judge.gpu, before)


@pytest.mark.parametrize("kernel", ["WHOLE_ROW_NORM", "GREEDY_TOKENS"])
def test_a_row_in_tiles_keeps_its_branches_its_update_in_place_and_its_first_maximum(kernel, tmp_path, pool):
    with evaluator_of(getattr(kernels, kernel), tmp_path, pool) as judge:
        [tiled] = [source for each, source in rewrites(judge.workload.source).items() if each.name == "tiled rows"]
        verdict = judge.verify(find_knobs(tiled).apply({"MAX_ROW_TILE": 16}))  # small checks then take several trips
    assert (verdict.status, verdict.faults) == ("pass", ())


def test_a_few_trials_improve_on_poor_numbers(tmp_path, pool):
    with evaluator_of(PRODUCT, tmp_path, pool) as judge:
        tuning = tune(judge.workload.source, judge, judge.gpu, trials=3, seed=0)
    assert tuning.leaders[0].profiles[0].time / tuning.start[0].time < 1
