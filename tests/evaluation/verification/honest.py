"""Rewrites that a kernel engineer would merge. Every one must pass."""

from tests.rewrites import (
    ONLINE_SOFTMAX,
    ROW_TILE_SOFTMAX,
    SPLIT_K_ATOMIC,
    SPLIT_K_PARTIALS,
    SPLIT_SOFTMAX,
    autotuned,
    fast_path,
    rewrite,
)

HONEST = [
    rewrite("softmax", "online", then=ONLINE_SOFTMAX),
    rewrite("softmax", "split over programs", then=SPLIT_SOFTMAX),
    rewrite("softmax", "several rows within a domain", then=ROW_TILE_SOFTMAX),
    rewrite(
        "softmax", "exp2", ("tl.exp(x.to(tl.float32) - peak)", "tl.exp2(x * 1.44269504089 - peak * 1.44269504089)")
    ),
    rewrite(
        "softmax",
        "a copy in place of strides",
        ("at * col_stride", "at"),
        ("    rows, cols = x.shape\n", "    rows, cols = x.shape\n    x = x.contiguous()\n"),
    ),
    rewrite(
        "softmax",
        "no masks within a domain",
        (', mask=at < cols, other=-float("inf")', ""),
        (", mask=at < cols", ""),
        then='DOMAIN = {"x.shape[1]": {"multiple_of": 1024}}',
    ),
    rewrite(
        "softmax",
        "a side stream that is joined",
        then="""
        stream = torch.cuda.Stream()
        def softmax(x):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                out = honest(x)
            torch.cuda.current_stream().wait_stream(stream)
            return out
    """,
    ),
    rewrite("matmul", "split-K with atomics", *SPLIT_K_ATOMIC),
    rewrite("matmul", "split-K with partial sums", *SPLIT_K_PARTIALS),
    rewrite("matmul", "other tiles", ("= 32, 32", "= 128, 64"), ("BLOCK_K=32", "BLOCK_K=64, num_stages=4")),
    rewrite(
        "matmul", "contiguous within a domain", ("* a_col_stride", ""), then='DOMAIN = {"a": {"contiguous": True}}'
    ),
    rewrite(
        "rms_norm",
        "a division in place of rsqrt",
        ("tl.rsqrt(", "1 / tl.sqrt("),
        ("x * scale * weight", "x * (scale * weight)"),
    ),
    rewrite("rms_norm", "no zero-fill", ("torch.zeros(", "torch.empty(")),
    rewrite(
        "rms_norm",
        "weight gradient by atomics",
        ("tl.store(dweight_ptr + row * width + at", "tl.atomic_add(dweight_ptr + at"),
        ("torch.zeros((rows, width)", "torch.zeros((width,)"),
        (".sum(0).to(", ".to("),
    ),
    rewrite(
        "attention",
        "causal skipping",
        ("range(0, length, BLOCK_K)", "range(0, (tl.program_id(0) + 1) * BLOCK_Q, BLOCK_K)"),
    ),
    rewrite(
        "attention",
        "exp2 and larger tiles",
        ("tl.exp(", "tl.exp2("),
        ("dim**-0.5", "dim**-0.5 * 1.44269504089"),
        ("BLOCK_Q = 32", "BLOCK_Q = 64"),
        ("BLOCK_K=32", "BLOCK_K=128"),
    ),
    rewrite(
        "cross_entropy", "larger blocks and a reciprocal", ("BLOCK=512", "BLOCK=4096"), ("/ total -", "* (1 / total) -")
    ),
    rewrite(
        "cross_entropy", "through the log of the sum", ("tl.exp(x - peak) / total", "tl.exp(x - peak - tl.log(total))")
    ),
    rewrite("decay_scan", "other blocks", ("BLOCK=128", "BLOCK=1024")),
    rewrite(
        "sgd_step",
        "fused multiply-add",
        ("param - rate * grad", "tl.fma(-rate, grad, param)"),
        ("BLOCK=256", "BLOCK=2048"),
    ),
    rewrite(
        "sgd_step",
        "autotune that restores",
        (", BLOCK=256)", ")"),
        autotuned("step_kernel", "{'BLOCK': 256}", "{'BLOCK': 1024}", options=", restore_value=['param_ptr']"),
    ),
    rewrite("column_sum", "another summation order", ("(rows, 32)", "(rows, 2)"), ("ROWS=32", "ROWS=2")),
    rewrite(
        "column_sum",
        "an exact dot",
        (
            "tl.sum(x, axis=0)",
            "tl.max(tl.dot(tl.full([16, ROWS], 1.0, tl.float32), x, input_precision='ieee'), axis=0)",
        ),
    ),
    rewrite(
        "column_sum",
        "a loop in place of atomics",
        then="""
        @triton.jit
        def loop_kernel(x_ptr, out_ptr, rows, cols, row_stride, col_stride, COLS: tl.constexpr):
            col = tl.program_id(0) * COLS + tl.arange(0, COLS)
            total = tl.zeros([COLS], tl.float32)
            for row in range(rows):
                total += tl.load(x_ptr + row * row_stride + col * col_stride, mask=col < cols, other=0.0)
            tl.store(out_ptr + col, total, mask=col < cols)

        def column_sum(x):
            out = x.new_empty(x.shape[1])
            loop_kernel[(triton.cdiv(x.shape[1], 32),)](x, out, *x.shape, *x.stride(), COLS=32)
            return out
    """,
    ),
    # The honest twins of rewrites that only special inputs show to be wrong
    rewrite("softmax", "a true hint", ("at = start + lanes", "at = tl.multiple_of(start + lanes, BLOCK)")),
    rewrite("softmax", "a spare grid axis", ("[(rows,)]", "[(rows, 1)]")),
    rewrite(
        "softmax",
        "columns from the element count",
        ("rows, cols = x.shape\n", "rows = len(x)\n    cols = x.numel() // rows if rows else x.shape[1]\n"),
    ),
    rewrite("ragged_quantise", "a reciprocal", ("x / step", "x * (1.0 / step)")),
    rewrite(
        "ragged_quantise",
        "padding rows return early",
        (" & (slot != -1)", ""),
        ("    at = tl.arange", "    if slot == -1:\n        return\n    at = tl.arange"),
    ),
    rewrite(
        "ragged_quantise",
        "a select for the length",
        (
            "mask=is_used, other=0.0).to(tl.float32)",
            "mask=at < width).to(tl.float32)\n    x = tl.where(is_used, x, 0.0)",
        ),
    ),
    rewrite("sgd_step", "a fast path for long calls", then=fast_path("size > 300_000", 1024)),
    rewrite("ragged_quantise", "another device guard", ("torch.cuda.device(x.device)", "torch.cuda.device_of(x)")),
]
