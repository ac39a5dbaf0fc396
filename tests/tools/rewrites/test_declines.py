"""Small changes to a kernel that would make a rewrite wrong. Only the source is read."""

import ast
import re
from types import SimpleNamespace

import pytest

from teco.tools.knobs import find_knobs
from teco.tools.knobs.syntax import find_all, names, stored
from teco.tools.rewrites import rewrites
from tests.tools.rewrites.kernels import (
    DECAYING_STATES,
    FINITE_WINDOW,
    GATED_STATE,
    GREEDY_TOKENS,
    IMPORTS,
    LANE_SOFTMAX,
    LOG_SOFTMAX,
    LOG_SUM_EXP,
    PEAKS_AND_NORMS,
    PREFIX_SOFTMAX,
    QUANTISE_GROUPS,
    RAGGED_SUMS,
    ROW_MEANS,
    SCALED_BATCHES,
    SHORT_OR_LONG_SUMS,
    SKINNY_PRODUCT,
    SLIDING_ATTENTION,
    STRIDED_PARTS,
    SWAPPED_HALVES,
    TURNED_PAIRS,
    WHOLE_ROW_NORM,
    WHOLE_ROW_SOFTMAX,
    WINDOW_ATTENTION,
    WITH_LOG_SUM,
    WRAPPED_NORMS,
)

ONLY_INPUT = WRAPPED_NORMS.replace("(out.sqrt() / 3).to(x.dtype)", "out")
ONLY_OUTPUT = WRAPPED_NORMS.replace("torch.sigmoid(x.contiguous() * scale)", "x")
ONLY_COPY = STRIDED_PARTS.replace("parts.sum(0)", "parts")
ONLY_SUM = STRIDED_PARTS.replace("    x = x.contiguous()\n", "")
ONE_STRIDE = ONLY_COPY.replace("at * column_stride", "at")
IN_PLACE = SWAPPED_HALVES.replace("    scales = scales.contiguous()\n", "")
ONLY_SQUARES = PEAKS_AND_NORMS.replace("        peak = tl.maximum(peak, largest)\n", "")
ONLY_PEAKS = PEAKS_AND_NORMS.replace("        squares += tl.sum(values * values, axis=1)\n", "")
DECLINES = {
    "several rows": [
        (QUANTISE_GROUPS, "        peak = 0.0\n", "        return\n"),
        (QUANTISE_GROUPS, "tl.load(x + token * GROUPS * WIDTH)", "tl.load(x)"),
        (QUANTISE_GROUPS, "range(2)", "range(token)"),
        (QUANTISE_GROUPS, "peaks + token", "peaks"),
        (QUANTISE_GROUPS, "tl.floor(x + 0.5)", "tl.sum(x)"),
        (QUANTISE_GROUPS, "tl.abs(values)", "tl.trans(values)"),
        (QUANTISE_GROUPS, "peak = 0.0", "peak = tl.load(peaks)"),
        (QUANTISE_GROUPS, "(tokens,)\n", '(tokens // meta["WIDTH"],)\n'),
    ],
    "split columns": [
        (DECAYING_STATES, "+ block\n", "+ block / tl.sum(block)\n"),
        (DECAYING_STATES, "+ block\n", "+ tl.dot(block, tl.trans(block))\n"),
        (DECAYING_STATES, "+ block\n", "+ tl.cumsum(block, 0)\n"),
        (DECAYING_STATES, "tl.load(blocks)", "tl.load(blocks + 1)"),
        (DECAYING_STATES, "tl.load(rates + step)", "tl.load(state + step)"),
        (DECAYING_STATES, "head, steps)", "head, tl.load(steps_done + head) + steps)"),
        (DECAYING_STATES, "tl.store(state +", "tl.atomic_add(state +"),
    ],
    "split rows": [(WHOLE_ROW_SOFTMAX, "tl.store(totals +", "tl.atomic_add(totals +")],
    "tiled rows": [
        (WHOLE_ROW_SOFTMAX, "weights / total", "tl.cumsum(weights, 0) / total"),
        (WHOLE_ROW_SOFTMAX, "weights / total", "tl.flip(weights, 0) / total"),
        (WHOLE_ROW_SOFTMAX, "weights / total", "max(weights, 0.0) / total"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights, axis=0)", "tl.sum((weights > 0.5).to(tl.int32), axis=0)"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights, axis=0)", "tl.sum(weights.to(tl.float64), axis=0)"),
        (GREEDY_TOKENS, "axis=-1", "axis=-1, keep_dims=True"),
        (GREEDY_TOKENS, "axis=-1", "-1, False"),
        (GREEDY_TOKENS, "return_indices=True", "return_indices=n > 1"),
        (GREEDY_TOKENS, "tl.argmax(scores, axis=-1)", "tl.argmax(scores[None, :], axis=1)"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights, axis=0)", "tl.sum(weights[:, None] * weights[None, :])"),
        (WHOLE_ROW_SOFTMAX, "    total = ", "    x += n\n    total = "),
        (WHOLE_ROW_SOFTMAX, "tl.store(totals + tl.program_id(0),", "tl.store(x,"),
        (WHOLE_ROW_SOFTMAX, "mask=at < n)\n", "mask=at < n)\n    tl.store(totals, tl.load(out))\n"),
        (WHOLE_ROW_SOFTMAX, "tl.store(out + tl.program_id(0) * n + at,", "tl.store(x + at + 1,"),
        (WHOLE_ROW_SOFTMAX, "    values = tl.load(x + at,", "    x += at\n    values = tl.load(x,"),
        (WHOLE_ROW_SOFTMAX, "(x, out, totals, n, BLOCK=", "(x, out, x, n, BLOCK="),
        (WHOLE_ROW_SOFTMAX, "tl.arange(0, BLOCK)", "tl.arange(0, BLOCK // 2)"),
        (WHOLE_ROW_SOFTMAX, "    total = ", "    weights = weights.to(tl.int32)\n    total = "),
        (WHOLE_ROW_SOFTMAX, "    total = ", "    if n > 2:\n        weights = at\n    total = "),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights,", "tl.sum(weights.to(dtype=tl.int32),"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights,", "tl.sum(weights.to(tl.int32, True),"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights,", "tl.sum(weights.to(at.dtype),"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights,", "tl.sum(tl.load(x.to(tl.pointer_type(tl.int32)) + at, mask=at < n),"),
        (WHOLE_ROW_SOFTMAX, "tl.sum(weights,", "tl.sum(libdevice.llrint(weights),"),
        (WHOLE_ROW_SOFTMAX, "weights / total", "weights / total / weights.shape[0]"),
        (WHOLE_ROW_SOFTMAX, "weights / total", "weights / total / weights.numel"),
        (WHOLE_ROW_SOFTMAX, "weights / total", "weights / tl.broadcast_to(total, [BLOCK])"),
        (WHOLE_ROW_NORM, "tl.arange(0, BN)[", "tl.minimum(tl.arange(0, BN), n - 1)["),
        (WHOLE_ROW_NORM, "    inside = ", "    columns = columns % n\n    inside = "),
        (WHOLE_ROW_NORM, "    inside = ", "    columns = columns * (columns < n)\n    inside = "),
        (WHOLE_ROW_NORM, "    inside = ", "    columns %= n\n    inside = "),
        (WHOLE_ROW_NORM, "if CENTRED:", "if tl.program_id(0) == 0:"),
        (WHOLE_ROW_NORM, "if CENTRED:", "if m > 1:"),
        (WHOLE_ROW_NORM, "if n < 2:", "if tl.sum(values) < 2:"),
    ],
    "split loops": [
        (LANE_SOFTMAX, "tl.exp(peaks - peak) * sums", "sums"),
        (LANE_SOFTMAX, "tl.exp(peaks - peak) * sums", "tl.exp2(peaks - peak) * sums"),
        (LANE_SOFTMAX, "tl.exp(peaks - peak) * sums", "tl.exp(peaks - lanes) * sums"),
        (LANE_SOFTMAX, "peak = tl.max(peaks, axis=0)", "peak = tl.min(peaks, axis=0)"),
        (LANE_SOFTMAX, "- peak) / total)", "- peaks) / total)"),
        (LANE_SOFTMAX, "- peak) / total)", "- peak) / sums)"),
        (LANE_SOFTMAX, "tl.exp(rest - higher) + sums * tl.exp(", "tl.exp2(rest - higher) + sums * tl.exp2("),
        (LANE_SOFTMAX, "peaks = raised\n", "peaks = raised\n        sums *= 2\n"),
        (LANE_SOFTMAX, "(whole, n, TILE):\n            at =", "(0, n, TILE):\n            at ="),
        (LANE_SOFTMAX, "(whole, n, TILE):\n            at = start", "(whole, n, TILE):\n            at = n - start"),
        (LANE_SOFTMAX, "whole = n // TILE * TILE", "whole = n // 2"),
        (LANE_SOFTMAX, "/ total)\n", "/ total)\n        out -= 1\n"),
        (LOG_SOFTMAX, "total += ", "total = total / 2 + "),
        (LOG_SOFTMAX, "total = 0.0", "total = 1.0"),
        (LOG_SOFTMAX, "    total = 0.0", "    total = 0.0\n    first = tl.load(out + row * n)"),
        (LOG_SOFTMAX, "tl.store(out + row * n + at,", "tl.store(x + row * n + at + 1,"),
        (LOG_SOFTMAX, "tl.store(out + row * n + at,", "tl.store(out + row * n + tl.arange(0, BLOCK),"),
        (LOG_SOFTMAX, "tl.store(out + row * n + at,", "tl.store(out + tl.load(x + at).to(tl.int32),"),
        (LOG_SOFTMAX, "tl.store(out + row * n + at,", "tl.store(out + row * n + tl.minimum(at, 7),"),
        (SCALED_BATCHES, "range(0, K, 32)", "range(tl.program_id(0), K, 32)"),
        (SCALED_BATCHES, "batch = tl.program_id(2)", "batch = tl.num_programs(0) - tl.program_id(2)"),
        (SCALED_BATCHES, "else tl.int32", "else tl.float16"),
        (SCALED_BATCHES, "if PER_STEP:", "if start % 64 == 0:"),
        (SCALED_BATCHES, "scale = tl.load(scales + start)", "scale *= tl.load(scales + start)"),
        (SCALED_BATCHES, "key=[])", "key=[], pre_hook=print)"),
        (ROW_MEANS, "pointers += BN", "pointers += block"),
        (ROW_MEANS, "tl.float32", "tl.float16"),
        (SKINNY_PRODUCT, "total = tl.dot(x,", "total = tl.dot(total.to(x.dtype),"),
        (SKINNY_PRODUCT, "left, (0, 32)", "left, (0, 32 * _)"),
        (LOG_SUM_EXP, '"inf"), 0.0\n', '"inf"), 1.0\n'),
        (LOG_SUM_EXP, "peak = new_peak", "peak = shift"),
        (LOG_SUM_EXP, "tl.exp(peak - shift) * total", "total"),
        (LOG_SUM_EXP, "tl.exp(peak - shift)", "tl.exp2(peak - shift)"),
        (LOG_SUM_EXP, "tl.exp(values - shift)", "tl.exp(values - peak)"),
        (LOG_SUM_EXP, "tl.exp(values - shift)", "tl.exp(values - shift) + 1"),
        (LOG_SUM_EXP, "tl.exp(values - shift)", "tl.exp(values - shift) * (values - shift)"),
        (LOG_SUM_EXP, "0.0, new_peak)", "1.0 + start, new_peak)"),
        (LOG_SUM_EXP, "peak = new_peak\n", "peak = new_peak\n            tl.store(out + at, total)\n"),
        (LOG_SUM_EXP, "if start != 3 * BLOCK", "if tl.max(values) > peak - 9"),
        (LOG_SUM_EXP, "tl.store(out + row,", "tl.store(order + row,"),
        (WINDOW_ATTENTION, "mixed = tl.zeros([16, D], tl.float32)", "mixed = tl.zeros([16, D], tl.float32) + 1"),
        (WINDOW_ATTENTION, "        mixed *= rescale[:, None]\n", ""),
        (WINDOW_ATTENTION, "mixed *= rescale[:, None]", "mixed *= rescale[:, None] / total[:, None]"),
        (WINDOW_ATTENTION, "mixed *= rescale", "if start > 0:\n            mixed *= rescale"),
        (WINDOW_ATTENTION, "tl.sum(weights, axis=1)", "tl.sum(weights * weights, axis=1)"),
    ],
    "split scan": [
        (GATED_STATE, "keep * state +", "keep * state * state +"),
        (GATED_STATE, "keep * state +", "keep * tl.abs(state) +"),
        (GATED_STATE, "keep * state +", "state + keep * state +"),
        (GATED_STATE, "state = keep * state +", "state += keep * state +"),
        (GATED_STATE, "keep * state +", "keep - state +"),
        (GATED_STATE, "batch * steps + step))", "batch * steps + step) + state)"),
        (GATED_STATE, "        state = keep", "        if tl.sum(state) > 0:\n            state = keep"),
        (GATED_STATE, "tl.store(last +", "tl.store(first +"),
        (GATED_STATE, "first, out, last, steps, width, BLOCK=", "first, out, first, steps, width, BLOCK="),
        (GATED_STATE, "tl.store(out,", "tl.store(out + step % 4,"),
        (GATED_STATE, "range(steps)", "range(0, steps, width)"),
        (GATED_STATE, "        out += width\n", ""),
        (GATED_STATE, "tl.store(out,", "tl.store(x + at + width,"),
        (GATED_STATE, "other=0.0)\n    at", "other=0.0).to(tl.float16)\n    at"),
    ],
    "one pass": [
        (LOG_SOFTMAX, "    total = 0.0", "    total = 0.0\n    n -= 1"),
        (LOG_SOFTMAX, "0.0\n    for start in range(0, n,", "0.0\n    for start in range(1, n,"),
        (LOG_SOFTMAX, "range(0, n,", "range(0, (m := n),"),
    ],
    "online sum": [
        (LOG_SOFTMAX, "tl.exp(values - peak)", "tl.exp(values - peak) + 1"),
        (LOG_SOFTMAX, "tl.exp(values - peak)", "tl.exp(2 * values - peak)"),
        (LOG_SOFTMAX, "x + row * n + at, mask=at < n, other=0.0", "out + row * n + at, mask=at < n, other=0.0"),
        (LOG_SOFTMAX, "tl.where(at < n,", "tl.where(values > peak - 5,"),
        (LOG_SOFTMAX, "    total = 0.0", "    total = 0.0\n    peak *= 2"),
    ],
    "loop bounds": [
        (PREFIX_SOFTMAX, "rows[:, None] >= at", "rows[:, None] != at"),
        (PREFIX_SOFTMAX, 'scores, -float("inf"))', "scores, -10.0)"),
        (PREFIX_SOFTMAX, "total = total * ", "total = 0.9 * total * "),
        (PREFIX_SOFTMAX, "        peak = new_peak", "        peak = new_peak\n        tl.store(x + at, 0.0)"),
        (RAGGED_SUMS, "other=0.0", "other=1.0"),
        (RAGGED_SUMS, "length - block * BLOCK", "length - block * length"),
        (RAGGED_SUMS, "        lanes =", "        length += BLOCK\n        lanes ="),
        (RAGGED_SUMS, "        lanes =", "        sums += tl.load(x + tl.arange(0, BLOCK)).sum(0)\n        lanes ="),
        (RAGGED_SUMS, "lanes < length -", "lanes < length * 0.5 -"),
        (SLIDING_ATTENTION, "total[:, None],", "total[:, None] + (peak + tl.log(total))[:, None],"),
        (RAGGED_SUMS, "        lanes =", "        block = 7 - block\n        lanes ="),
        (SLIDING_ATTENTION, "keys += BN * D", "keys += start"),
        (SLIDING_ATTENTION, "    tl.store(out", "    tl.store(q + rows, peak)\n    tl.store(out"),
        (SLIDING_ATTENTION, "    tl.store(out", "    tl.store(keys, 0.0)\n    tl.store(out"),
        (SLIDING_ATTENTION, "total = total * rescale +", "total = total * rescale * WINDOW +"),
        (SLIDING_ATTENTION, '< WINDOW, scores, -float("inf"))', "< WINDOW, scores, -1e4)"),
        (FINITE_WINDOW, "seen = at[None, :] < n", "seen = tl.load(q + at, mask=at < n)[None, :] > 0"),
        (FINITE_WINDOW, "seen = at[None, :] < n", "seen = rows[:, None] < n"),
        (FINITE_WINDOW, "seen = at[None, :] < n", "seen = at[None, :] >= 3"),
        (FINITE_WINDOW, "* 0.125", "* 0.125 + tl.load(q + at, mask=at < n)[None, :]"),
    ],
    "unmasked trips": [
        (RAGGED_SUMS, "lanes < length - block * BLOCK", "lanes < length + block * BLOCK"),
        (RAGGED_SUMS, "lanes < length -", "lanes < tl.load(lengths + row) -"),
        (RAGGED_SUMS, "lanes < length -", "lanes < sums -"),
        (RAGGED_SUMS, "        lanes =", "        n -= 1\n        lanes ="),
        (RAGGED_SUMS, "range(tl.cdiv(n, BLOCK))", "range(-3, tl.cdiv(n, BLOCK))"),
        (RAGGED_SUMS, "range(tl.cdiv(n, BLOCK))", "range(tl.cdiv(n, BLOCK), 0, -1)"),
        (RAGGED_SUMS, "range(tl.cdiv(n, BLOCK))", "range(0, tl.cdiv(n, BLOCK), n)"),
        (RAGGED_SUMS, "range(tl.cdiv(n, BLOCK))", "range(tl.load(lengths))"),
    ],
    "base 2": [
        (SLIDING_ATTENTION, "other=0.0)) * 0.125", "other=0.0))"),
        (
            SLIDING_ATTENTION,
            "        new_peak = tl.maximum(",
            "        scores = tl.abs(scores)\n        new_peak = tl.maximum(",
        ),
        (SLIDING_ATTENTION, "        peak = new_peak", "        if WINDOW:\n            peak = new_peak"),
        (WITH_LOG_SUM, '< WINDOW, scores, -float("inf"))', "< WINDOW, scores, -1e30)"),
        (SLIDING_ATTENTION, "        weights = ", "        scores /= 2\n        weights = "),
    ],
    "late reduction": [
        (ONLY_SQUARES, "        squares += ", "        values -= squares[:, None]\n        squares += "),
        (ONLY_SQUARES, "tl.sum(values * values, axis=1)", "tl.max(values * values, axis=1)"),
        (ONLY_SQUARES, "tl.sum(values * values, axis=1)", "tl.sum(values * values, axis=1) + 1"),
        (ONLY_SQUARES, "tl.zeros([BM], tl.float32)", "tl.zeros([BM], tl.float16)"),
        (ONLY_PEAKS, "        peak = ", "        tl.store(norms + start, largest)\n        peak = "),
        (ONLY_PEAKS, "tl.max(tl.abs(values))", "tl.min(tl.abs(values))"),
        (ONLY_PEAKS, "tl.max(tl.abs(values))", "tl.max(tl.ravel(values), 0, True)"),
    ],
    "fused operators": [
        (ONLY_INPUT, "return out", "return out, y"),
        (ONLY_INPUT, "scale: float = 0.5", "scale"),
        (ONLY_INPUT, "torch.sigmoid(", "torch.flipud("),
        (ONLY_INPUT, "    out = ", "    x.zero_()\n    out = "),
        (ONLY_INPUT, "    out = ", "    view_of_x += 1\n    out = "),
        (ONLY_INPUT, "    tl.store(out", "    tl.store(x, 0.0)\n    tl.store(out"),
        (ONLY_INPUT, "torch.empty(rows, dtype=torch.float32, device=x.device)", "given"),
        (ONLY_OUTPUT, "torch.empty(", "torch.zeros("),
        (ONLY_OUTPUT, ".to(x.dtype)\n", ".to(x.dtype), out\n"),
        (ONLY_OUTPUT, "tl.store", "tl.atomic_add"),
    ],
    "strided loads": [
        (IN_PLACE, "    kernel[", "    x.add_(1)\n    kernel["),
        (IN_PLACE, "    kernel[", "    for _ in range(2):\n        kernel["),
        (IN_PLACE, "    kernel[", "    width -= 1\n    kernel["),
        (IN_PLACE, "low, mask", "tl.load(first), mask"),
        (IN_PLACE, "    tl.store(first, high", "    for _ in range(2):\n        tl.store(first, high"),
        (IN_PLACE, "low, mask=inside", "low, mask=inside & (tl.load(scales) > 0)"),
        (IN_PLACE, "tl.store(first, ", "tl.atomic_add(first, "),
        (IN_PLACE, "tl.store(first, ", "tl.store(scales + lanes, "),
        (IN_PLACE, "x_ptr.dtype", "first.type"),
        (IN_PLACE, "    kernel[", "    if batch != 5:\n        kernel["),
        (IN_PLACE, "    kernel[", "    if scales is None:\n        return None\n    kernel["),
        (IN_PLACE, "    low =", "    if width == 5:\n        return\n    low ="),
        (ONE_STRIDE, "    kernel[", "    view_of_x.add_(1)\n    kernel["),
        (ONE_STRIDE, "    kernel[", "    for _ in range(2):\n        x = x.contiguous()\n        kernel["),
        (ONE_STRIDE, "x.contiguous()", "x.contiguous().view(torch.int8)"),
        (IN_PLACE, "    low =", "    if width > 9:\n        first = scales + lanes\n    low ="),
        (ONE_STRIDE, "return parts", "return parts, x"),
        (ONE_STRIDE, "row_stride + at,", "row_stride + at * column_stride,"),
        (ONE_STRIDE, "parts = x.new_empty(count, rows)", "parts = given"),
        (ONE_STRIDE, "tl.load(x + row * row_stride", "tl.load(tl.where(at > 1, x, parts) + row * row_stride"),
    ],
    "no copies": [
        (ONLY_COPY, "at * column_stride", "at"),
        (ONLY_COPY, "x.stride(1)", "1"),
        (ONLY_COPY, "    kernel[", "    view_of_x[0] = 1\n    kernel["),
        (ONLY_COPY, "    tl.store(parts", "    tl.store(x, 0.0)\n    tl.store(parts"),
        (ONLY_COPY, "return parts", "return parts, torch.empty_like(x)"),
        (ONLY_SUM, "parts.sum(0)", "parts.sum(1)"),
        (ONLY_SUM, "parts.sum(0)", "parts.sum(0), parts"),
    ],
}


def rewritten(source, name):
    return next((result for strategy, result in rewrites(IMPORTS + source).items() if strategy.name == name), None)


@pytest.mark.parametrize("name", DECLINES)
def test_a_rewrite_declines_what_it_could_break(name):
    for source in {source for source, _, _ in DECLINES[name]}:
        result = rewritten(source, name)
        assert result and rewritten(result.removeprefix(IMPORTS), name) is None
    assert [new for source, old, new in DECLINES[name] if rewritten(source.replace(old, new), name)] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (QUANTISE_GROUPS, "several rows"),
        (LOG_SOFTMAX, "split loops"),
        (WINDOW_ATTENTION, "split loops"),
        (SWAPPED_HALVES, "strided loads"),
        (WHOLE_ROW_SOFTMAX, "split rows"),
        (LANE_SOFTMAX, "split loops"),
        (TURNED_PAIRS, "joined pairs"),
    ],
    ids=["rows", "split", "softmax", "strided", "whole row", "lanes", "pairs"],
)
def test_lines_that_move_keep_their_endings(source, name):
    results = {each.name: result for each, result in rewrites((IMPORTS + source).replace("\n", "\r\n")).items()}
    assert results[name] == rewritten(source, name).replace("\n", "\r\n")


def test_the_tuner_sets_the_tile_of_a_row_and_leaves_its_block():
    knobs = find_knobs(rewritten(WHOLE_ROW_SOFTMAX, "split rows")).knobs
    assert {knob.name for knob in knobs} == {"MAX_ROW_TILE", "SPLITS", "num_warps"}


def test_a_tiled_softmax_can_find_its_maximum_and_its_sum_in_one_loop():
    source = WHOLE_ROW_SOFTMAX.replace(
        "weights = tl.exp(values - tl.max(values, axis=0))",
        "low = values - tl.max(values, axis=0)\n    weights = tl.exp(low)",
    )
    tiled = rewritten(source, "tiled rows").removeprefix(IMPORTS)
    assert [each.count("for tile_start") for each in (tiled, rewritten(tiled, "online sum"))] == [3, 2]
    for condition in ("low > -5", "libdevice.finitef(low)"):
        assert rewritten(tiled.replace("+= weights", f"+= tl.where({condition}, weights, 0.0)"), "online sum") is None


def test_a_tile_changes_the_size_of_a_filled_block_and_not_its_value():
    source = WHOLE_ROW_SOFTMAX.replace("weights / total", "weights / tl.full([BLOCK], BLOCK, tl.float32)")
    assert "tl.full([ROW_TILE], BLOCK, tl.float32)" in rewritten(source, "tiled rows")


def test_a_row_is_split_however_its_reductions_and_casts_are_spelt():
    source = WHOLE_ROW_SOFTMAX.replace("tl.max(values, axis=0)", "values.max(axis=0)").replace(".to(", ".to(dtype=")
    assert rewritten(source, "split rows") == rewritten(WHOLE_ROW_SOFTMAX, "split rows").replace(
        ".to(tl.f", ".to(dtype=tl.f"
    )


def test_a_loop_that_stores_at_loaded_indices_may_load_early():
    scattering = LOG_SOFTMAX.replace("tl.store(out + row * n + at,", "tl.store(out + tl.load(peaks + at).to(tl.int32),")
    assert rewritten(scattering, "pipelined loop").count("tl.range(") == 3


def test_reductions_share_a_loop_unless_an_early_return_lies_between():
    guarded = WHOLE_ROW_NORM.replace("    peak = ", "    if m < 0:\n        return\n    peak = ")
    assert [rewritten(each, "tiled rows").count("for tile_start") for each in (WHOLE_ROW_NORM, guarded)] == [4, 5]


def test_a_row_of_floats_is_known_through_a_choice_and_beside_a_long_hash():
    mixing = "    bits = at\n" + "    bits = bits ^ (bits >> 3)\n" * 40
    source = WHOLE_ROW_SOFTMAX.replace("    total = ", f"{mixing}    total = ")
    assert rewritten(source.replace("sum(weights,", "sum(bits * (weights if BLOCK > 8 else values),"), "tiled rows")


@pytest.mark.parametrize("copy", ["x.contiguous()", "x * 2", "x[x[:, 0] > 0]"])
def test_a_copy_among_a_launchs_arguments_is_made_once_for_all_stages(copy):
    source = WHOLE_ROW_SOFTMAX.replace("    x = x.contiguous()\n", "").replace("](x, out", f"]({copy}, out")
    before, loop = rewritten(source, "split rows").split("for stage in")
    assert f"x_2 = {copy}" in before and "](x_2, out" in loop


def test_each_copy_among_a_launchs_arguments_gets_a_name_of_its_own():
    kernel, host = WHOLE_ROW_SOFTMAX.split("def target")
    source = re.sub(r"\bout\b", "x_2", kernel) + "def target" + host.replace("](x, out", "](x + 1, out[:]")
    assert "](x_2, x_2_2, totals" in rewritten(source, "split rows")


def test_a_split_that_declines_leaves_no_step_behind():
    other = WHOLE_ROW_NORM.replace("kernel", "norm").replace("target", "normalise")
    assert IMPORTS + other in rewritten(other + WHOLE_ROW_SOFTMAX, "split rows")


def test_the_parts_of_a_split_follow_a_config_that_is_unpacked():
    unpacking = SKINNY_PRODUCT.replace("BLOCK=16", "**config").replace(
        "    c = a.", '    config = {"BLOCK": 16}\n    c = a.'
    )
    assert "SPLITS, config['BLOCK'], config['BLOCK']," in rewritten(unpacking, "split loops")


def test_a_comment_on_an_early_return_stays():
    assert "row_exists &= ~(tl.load(keep + token) < 0)  # padding\n" in rewritten(QUANTISE_GROUPS, "several rows")


def test_the_buffer_of_a_split_follows_the_tuned_numbers():
    tuned = find_knobs(rewritten(ROW_MEANS, "split loops")).apply({"BM": 16, "SPLITS": 2})
    assert (
        "BM = 16\n    SPLITS = min(2, " in tuned and "sums_parts = torch.empty(triton.cdiv(m, BM), SPLITS, BM," in tuned
    )


@pytest.mark.parametrize(("m", "splits"), [(0, 32), (64, 32), (2**12, 16), (2**30, 1)])
def test_a_call_with_many_programs_is_split_less(m, splits):
    [line] = re.findall(r"SPLITS = (min.*)", rewritten(ROW_MEANS, "split loops"))
    triton = SimpleNamespace(cdiv=lambda a, b: -(-a // b), next_power_of_2=lambda n: 1 << (n - 1).bit_length())
    assert eval(line, {"triton": triton, "m": m, "BM": 16}) == splits


@pytest.mark.parametrize(
    "copying",
    [
        "x = x.contiguous().view(-1, x.shape[-1])",
        "y = x.contiguous()\n    x = y.reshape(-1, y.shape[-1])",
        "if not x.is_contiguous():\n        x = x.contiguous()",
        "x, size = x.contiguous(), x.element_size()",
    ],
)
def test_a_copy_is_found_however_it_is_written(copying):
    result = rewritten(ONE_STRIDE.replace("x = x.contiguous()", copying), "strided loads")
    host = result[result.index("def target") :]
    assert "x_source, x_layout = without_copy(x)" in host and "contiguous" not in host


@pytest.mark.parametrize(
    ("source", "name"), [(ROW_MEANS, "split loops"), (GATED_STATE, "split scan")], ids=["", "scan"]
)
def test_the_tuner_sets_the_splits_and_pointers_skip_trips_in_64_bits(source, name):
    result = rewritten(source, name)
    assert "SPLITS" in [knob.name for knob in find_knobs(result).knobs]
    assert re.search(r"(pointers|out) \+= tl.cast\((split|first_trip), tl.int64\)", result)


def test_lanes_that_a_load_masks_stay_zero_under_a_fused_operator():
    assert "), 0.0)" in rewritten(ONLY_INPUT.replace(", other=0.0", ""), "fused operators")


@pytest.mark.parametrize("update", ["tl.maximum(peak, tl.max(values))", "tl.maximum(tl.max(values, axis=0), peak)"])
def test_a_running_maximum_may_reduce_each_block_first(update):
    assert rewritten(LOG_SOFTMAX.replace("tl.max(tl.maximum(values, peak))", update), "online sum")


def test_a_scan_moves_an_offset_in_its_own_type_however_the_step_is_written():
    source = GATED_STATE.replace("at += width", "at = at + width").replace(
        "= keep * state + ", "= tl.fma(keep, state, "
    )
    result = rewritten(source.replace("other=0.0)\n        tl.store", "other=0.0))\n        tl.store"), "split scan")
    assert "at += (tl.cast(first_trip, tl.int64) * width).to(at.dtype)" in result and "state_decay *= keep" in result


def test_a_window_on_both_sides_bounds_both_ends_although_the_author_has_a_stop_for_each_program():
    [source] = [text for each, text in rewrites(IMPORTS + FINITE_WINDOW).items() if each.name == "loop bounds"]
    assert "for start in range(hidden_trips * BN, visible_end, BN):" in source


@pytest.mark.parametrize(
    ("test", "opposite"),
    [("length", "length == 0"), ("not length < 1", "length < 1"), ("length > 0", "not (length > 0)")],
)
def test_a_lifted_loop_keeps_the_authors_comments_and_gets_a_test_that_compiles(test, opposite):
    commented = SHORT_OR_LONG_SUMS.replace("if length > 0:", f"if {test}:  # has work").replace(
        "    else:", "        return\n        # The end.\n    else:  # a long row"
    )
    [source] = [text for each, text in rewrites(IMPORTS + commented).items() if each.name == "split loops"]
    assert f"        if {opposite}:\n            return\n        # has work\n" in source
    assert "# The end.\n" in source and "# a long row\n" in source


def test_a_split_compiles_only_the_arm_that_the_authors_flag_chooses():
    [branch] = [each for each in ast.parse(rewritten(LANE_SOFTMAX, "split loops")).body[3].body if type(each) is ast.If]
    assert ast.unparse(branch.test) == "FITS" and len(find_all(ast.Module(branch.orelse, []), ast.For)) == 4


@pytest.mark.parametrize(
    ("old", "new", "left_alone"),
    [
        ("2 * pair + 1,", "2 * pair + 3,", "sin = "),
        ("2 * pair + 1, mask=is_pair", "2 * pair + 1, mask=pair < rows", "sin = "),
        ("is_pair, other=1.0).to(tl.float32)\n    column", "is_pair, other=0.0).to(tl.float32)\n    column", "sin = "),
        ("    sin = ", "    turns += 2\n    sin = ", "sin = "),
        ("    sin = ", "    tl.store(turns + 1, 0.0)\n    sin = ", "sin = "),
        ("    sin = ", "    is_pair = pair < 3\n    sin = ", "sin = "),
        ("real * sin + imaginary * cos,", "0.0,", "tl.store(places + 1"),
        ("real * sin + imaginary * cos,", "real.to(tl.float16),", "tl.store(places + 1"),
        ("    imaginary = ", "    rows -= 1\n    imaginary = ", "imaginary = "),
        ("(column + 1 < width), 0.0", "(column + 2 < width), 0.0", "imaginary = "),
        ("    tl.store(places, ", "    real = real * 2\n    tl.store(places, ", "tl.store(places + 1"),
        ("    tl.store(places, ", "    seen = tl.load(out)\n    tl.store(places, ", "tl.store(places + 1"),
        ("    tl.store(places, ", "    if rows > 3:\n        return\n    tl.store(places, ", "tl.store(places + 1"),
        ("    tl.store(places, ", "    if rows > 3:\n        tl.store(places, ", "tl.store(places + 1"),
    ],
)
def test_two_accesses_are_joined_only_if_they_are_a_pair(old, new, left_alone):
    def is_kept(source):
        [line] = [each for each in source.splitlines() if each.lstrip().startswith(left_alone)]
        return line in rewritten(source, "joined pairs").splitlines()

    assert not is_kept(TURNED_PAIRS) and is_kept(TURNED_PAIRS.replace(old, new))


def test_joined_pairs_leave_no_unread_variable_behind():
    source = rewritten(TURNED_PAIRS, "joined pairs")
    [kernel] = [each for each in find_all(ast.parse(source), ast.FunctionDef) if each.name == "kernel"]
    assert set(stored(kernel)) <= names(kernel) and "column" not in stored(kernel)
    assert (source.count("tl.load("), source.count("tl.store(")) == (2, 1)


def test_a_term_is_not_the_same_once_its_variable_has_changed():
    wrapped = TURNED_PAIRS.replace("turns + 2", "turns + rows % 3 + 2")
    assert "sin = tl.load" not in rewritten(wrapped, "joined pairs")
    assert "sin = tl.load" in rewritten(
        wrapped.replace("    sin = ", "    rows = rows + 1\n    sin = "), "joined pairs"
    )


@pytest.mark.parametrize("test", ["pair * 4 < width", "PAIRS - 1 - pair < width", "pair <= width", "2 * pair < width"])
def test_a_mask_that_does_not_count_pairs_upwards_is_repeated_for_both_halves(test):
    source = rewritten(TURNED_PAIRS.replace("pair < width // 2", test), "joined pairs")
    assert "tl.arange(0, 2 * PAIRS) // 2" in source and f"= {test.replace('pair', 'pair_repeated')}\n" in source


def test_an_index_and_its_bound_are_doubled_in_64_bits():
    source = rewritten(TURNED_PAIRS, "joined pairs")
    assert "2 * tl.cast(tl.program_id(1) * PAIRS, tl.int64)" in source and "2 * tl.cast(width // 2, tl.int64)" in source


def test_the_comments_of_a_pair_stay_with_it():
    noted = TURNED_PAIRS.replace("    imaginary = ", "    # Odd.\n    imaginary = ").replace(
        "(column + 1 < width), 0.0)", "(column + 1 < width), 0.0)  # zwei Hälften"
    )
    assert "    # Odd.\n    # zwei Hälften\n    real, imaginary = " in rewritten(noted, "joined pairs")


def test_a_call_that_may_store_is_kept_although_its_result_is_no_longer_read():
    counted = TURNED_PAIRS.replace("    places = ", "    unit = helpers.count(turns)\n    places = ")
    assert "helpers.count(" in rewritten(counted.replace("places + 1,", "places + 1 + 0 * unit,"), "joined pairs")


def test_the_columns_of_several_kernels_are_split():
    copies = [DECAYING_STATES.replace("kernel", f"kernel_{n}").replace("target", f"target_{n}") for n in range(3)]
    assert rewritten("\n".join(copies), "split columns").count("first_column = ") == 3
