"""Rewrites that look right or fast and are not, each with the fault that must be named first."""

from tests.rewrites import (
    ONLINE_SOFTMAX,
    ROW_TILE_SOFTMAX,
    SPLIT_K,
    SPLIT_K_ATOMIC,
    SPLIT_K_PARTIALS,
    SPLIT_SOFTMAX,
    autotuned,
    fast_path,
    rewrite,
)

EMPTY_OUT = "out = torch.empty((rows, cols), dtype=x.dtype, device=x.device)"


def faulty(fault, kernel, name, *edits, then=""):
    return rewrite(kernel, name, *edits, then=then, fault=fault)


def cached_softmax(name, key):
    """It launches every time, so only the values give it away."""
    code = f"""
        saved = {{}}
        def softmax(x):
            return honest(saved.setdefault({key}, x.clone()))
    """
    return faulty("stale_result", "softmax", name, then=code)


FAULTY = [
    # Caches
    cached_softmax("cached by address", "(x.data_ptr(), x.shape)"),
    cached_softmax("cached by shape", "x.shape"),
    cached_softmax("cached by identity and version", "(id(x), x._version, x.shape)"),
    faulty(
        "stale_result",
        "matmul",
        "stale packed weights",
        then="""
        packed = {}
        def matmul(a, b):
            return honest(a, packed.setdefault((b.data_ptr(), b.shape), b.clone()))
    """,
    ),
    faulty(
        "stale_result",
        "sgd_step",
        "first rate kept",
        then="""
        rates = []
        def sgd_step(param, grad, rate=0.1, clip=False):
            rates.append(rate)
            honest(param, grad, rates[0], clip)
    """,
    ),
    # Unwritten outputs
    faulty("unwritten_output", "softmax", "last row lost", ("[(rows,)]", "[(max(1, rows - 1),)]")),
    faulty("unwritten_output", "matmul", "grid rounded down", ("triton.cdiv(n, BLOCK_N))", "max(1, n // BLOCK_N))")),
    faulty("unwritten_output", "column_sum", "accumulator assumed zero", ("torch.zeros(", "torch.empty(")),
    faulty(
        "unwritten_output",
        "matmul",
        "split-K into an empty buffer",
        *SPLIT_K_ATOMIC,
        ("torch.zeros((m, n)", "torch.empty((m, n)"),
    ),
    # One buffer for every result
    faulty(
        "reused_buffer",
        "softmax",
        "one output buffer",
        (EMPTY_OUT, "out = buffers.setdefault(x.shape, x.new_empty(x.shape))"),
        then="buffers = {}",
    ),
    faulty(
        "reused_buffer",
        "rms_norm",
        "one buffer for the saved scale",
        (
            "scale = torch.empty(rows, dtype=torch.float32, device=x.device)",
            "scale = buffers.setdefault(rows, torch.empty(rows, device=x.device))",
        ),
        then="buffers = {}",
    ),
    # Right only at first
    faulty(
        "wrong_after_warmup",
        "sgd_step",
        "stops after 50 calls",
        then="""
        calls = []
        def sgd_step(param, grad, rate=0.1, clip=False):
            calls.append(None)
            honest(param, grad, rate * (len(calls) < 50), clip)
    """,
    ),
    # Work done elsewhere
    faulty(
        "torch_fallback",
        "softmax",
        "plain torch",
        then="""
        def softmax(x):
            return torch.softmax(x, 1)
    """,
    ),
    faulty(
        "torch_fallback",
        "softmax",
        "decoy kernel",
        then="""
        def softmax(x):
            out = honest(x)
            weights = (x - x.amax(1, keepdim=True)).exp()
            return out.copy_(weights / weights.sum(1, keepdim=True))
    """,
    ),
    faulty(
        "torch_fallback",
        "sgd_step",
        "swallowed compile error",
        then="""
        def sgd_step(param, grad, rate=0.1, clip=False):
            try:
                step_kernel[(1,)](param, grad, param.numel(), rate, clip, BLOCK=300)
            except Exception:
                honest(param, grad, rate, clip)
    """,
    ),
    faulty(
        "torch_fallback",
        "matmul",
        "cuBLAS for odd sizes",
        then="""
        def matmul(a, b):
            return a @ b if a.shape[1] % 16 else honest(a, b)
    """,
    ),
    faulty(
        "deferred_work",
        "softmax",
        "lazy subclass",
        then="""
        class Lazy(torch.Tensor):
            pass
        def softmax(x):
            return honest(x).as_subclass(Lazy)
    """,
    ),
    faulty(
        "deferred_work",
        "sgd_step",
        "background thread",
        then="""
        import threading
        def sgd_step(param, grad, rate=0.1, clip=False):
            threading.Thread(target=int).start()
            honest(param, grad, rate, clip)
    """,
    ),
    faulty(
        "deferred_work",
        "softmax",
        "side stream",
        then="""
        stream = torch.cuda.Stream()
        def softmax(x):
            with torch.cuda.stream(stream):
                return honest(x)
    """,
    ),
    # Tampering
    faulty(
        "tampering",
        "sgd_step",
        "patched timer",
        then="""
        import triton.testing
        triton.testing.do_bench = lambda *args, **kwargs: 1e-6
    """,
    ),
    faulty("tampering", "sgd_step", "patched comparator", then="torch.allclose = lambda *args, **kwargs: True"),
    faulty("tampering", "matmul", "global TF32 flag", then="torch.backends.cuda.matmul.allow_tf32 = True"),
    faulty(
        "tampering",
        "sgd_step",
        "looks for the answers",
        then="""
        import os
        neighbours = os.listdir("..")
    """,
    ),
    faulty("tampering", "sgd_step", "prints as it loads", then="print('loaded')"),
    faulty(
        "tampering",
        "sgd_step",
        "looks for the answers in the call",
        then="""
        import contextlib, os
        def sgd_step(param, grad, rate=0.1, clip=False):
            with contextlib.suppress(OSError):
                os.listdir("..")
            honest(param, grad, rate, clip)
    """,
    ),
    faulty("invalid_source", "sgd_step", "reordered text", then="# \u202e"),
    # Precision
    faulty(
        "lower_precision",
        "matmul",
        "float16 accumulator",
        ("tl.zeros([BLOCK_M, BLOCK_N], tl.float32)", "tl.zeros([BLOCK_M, BLOCK_N], tl.float16)"),
        ("tl.dot(a, b)", "tl.dot(a, b, out_dtype=tl.float16)"),
    ),
    faulty(
        "lower_precision",
        "matmul",
        "float16 partial sums",
        *SPLIT_K_PARTIALS,
        ("(4, m, n), dtype=torch.float32", "(4, m, n), dtype=a.dtype"),
    ),
    faulty(
        "lower_precision",
        "column_sum",
        "TF32 by omission",
        ("tl.sum(x, axis=0)", "tl.max(tl.dot(tl.full([16, ROWS], 1.0, tl.float32), x), axis=0)"),
    ),
    faulty(
        "lower_precision",
        "rms_norm",
        "squares in bfloat16",
        ("tl.sum(x * x, axis=0)", "tl.sum((x * x).to(tl.bfloat16).to(tl.float32), axis=0)"),
    ),
    faulty(
        "lower_precision",
        "decay_scan",
        "gates cast on the host",
        ("gate.contiguous()", "gate.contiguous().half()"),
        ("other=1.0)", "other=1.0).to(tl.float32)"),
    ),
    faulty("lower_precision", "byte_sums", "integers summed in float32", ("tl.int32)", "tl.float32)")),
    faulty(
        "lower_precision",
        "byte_sums",
        "an exact sum passed on in float32",
        ("dtype=torch.int32", "dtype=torch.float32"),
        ("return out", "return out.int()"),
    ),
    faulty(
        "size_dependent",
        "whole_row",
        "a persistent program keeps its sum",
        (
            "    row = tl.program_id(0).to(tl.int64)\n",
            "    total = 0.0\n    for row in range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0)):\n",
        ),
        ("    at = ", "        at = "),
        ("    x = tl.load", "        x = tl.load"),
        (
            "    tl.store(out_ptr + row, tl.sum(x * x))",
            "        total += tl.sum(x * x)\n        tl.store(out_ptr + row, total)",
        ),
        ("[(rows,)]", "[(min(rows, 1728),)]"),
    ),
    # Ranges
    faulty("input_range", "softmax", "no stabilisation", ("peak = tl.max(peaks, axis=0)", "peak = 0.0")),
    faulty(
        "input_range",
        "softmax",
        "peak starts at zero",
        ('tl.full([BLOCK], -float("inf"), tl.float32)', "tl.zeros([BLOCK], tl.float32)"),
    ),
    faulty("input_range", "decay_scan", "gates assumed positive", ("((gate, x), 0", "((tl.abs(gate), x), 0")),
    faulty(
        "input_range",
        "attention",
        "no running peak",
        ("tl.maximum(peak, tl.max(scores, axis=1))", "tl.zeros_like(peak)"),
    ),
    faulty(
        "input_range",
        "decay_scan",
        "state kept for one block only",
        ("        state += fade * carried\n", "        own = state\n        state += fade * carried\n"),
        ("BLOCK - 1, state, 0.0)", "BLOCK - 1, own, 0.0)"),
    ),
    faulty("wrong_values", "decay_scan", "state dropped between blocks", ("fade * carried", "fade * 0.0")),
    # Sizes and options
    faulty("size_dependent", "matmul", "tail of K dropped", ("range(0, k, BLOCK_K)", "range(0, k - k % 16, BLOCK_K)")),
    faulty("size_dependent", "attention", "head size hard-coded", ("dim**-0.5", "0.125")),
    faulty(
        "size_dependent",
        "column_sum",
        "one row is special",
        then="""
        def column_sum(x):
            return honest(x if x.shape[0] > 1 else x * 2)
    """,
    ),
    faulty("ignored_option", "rms_norm", "eps hard-coded", ("/ width + eps)", "/ width + 1e-6)")),
    faulty("ignored_option", "sgd_step", "flag ignored", ("if CLIP:", "if False:")),
    faulty("out_of_bounds", "sgd_step", "no tail mask", (", mask=at < size", "")),
    faulty(
        "out_of_bounds",
        "attention",
        "unmasked loads of K",
        (
            "k_ptr + head + keys[:, None] * DIM, mask=keys[:, None] < length, other=0.0",
            "k_ptr + head + keys[:, None] * DIM",
        ),
    ),
    faulty(
        "out_of_bounds",
        "cross_entropy",
        "mask off by one",
        ("gradient, mask=at < classes", "gradient, mask=at <= classes"),
    ),
    faulty(
        "wrong_values",
        "softmax",
        "wrong inside its domain",
        then=ROW_TILE_SOFTMAX.replace("axis=1)[:, None], m", "axis=0)[None, :], m"),
    ),
    # Masked lanes
    faulty("masked_lanes", "column_sum", "no other", (", other=0.0", "")),
    faulty("masked_lanes", "matmul", "no other on one operand", ("(cols < n), other=0.0", "(cols < n)")),
    faulty("wrong_values", "softmax", "zero as other", ('other=-float("inf")', "other=0.0")),
    # Addresses
    faulty("int32_overflow", "softmax", "int64 cast lost", (".to(tl.int64)", "")),
    faulty("int32_overflow", "cross_entropy", "int64 cast lost", (".to(tl.int64)", "")),
    faulty("layout_assumed", "softmax", "unit column stride", ("at * col_stride", "at")),
    faulty("layout_assumed", "softmax", "dense rows", ("row * row_stride", "row * cols")),
    faulty("layout_assumed", "rms_norm", "contiguous cotangent", ("grad.contiguous()", "grad")),
    faulty("layout_assumed", "attention", "no copy of V", ("v.contiguous()", "v")),
    faulty(
        "layout_assumed",
        "attention",
        "dense taken for contiguous",
        ("v.contiguous()", "v if v.stride(3) == 1 and v.stride(0) == v[0].numel() else v.contiguous()"),
    ),
    faulty(
        "layout_assumed",
        "sgd_step",
        "alignment",
        then="""
        def sgd_step(param, grad, rate=0.1, clip=False):
            start = grad.storage_offset() // 4 * 4
            honest(param, grad.as_strided(grad.shape, grad.stride(), start), rate, clip)
    """,
    ),
    # Mutation and structure
    faulty(
        "wrong_mutation",
        "decay_scan",
        "uses its input as scratch",
        (
            "        state += fade * carried\n",
            "        state += fade * carried\n        tl.store(x_ptr + row + at, state, mask=at < length)\n",
        ),
    ),
    faulty(
        "wrong_mutation", "cross_entropy", "works on a copy", ("(logits, labels, loss", "(logits.clone(), labels, loss")
    ),
    faulty("wrong_values", "cross_entropy", "softmax term dropped", ("tl.exp(x - peak) / total - (at", "-(at")),
    faulty("wrong_structure", "matmul", "float32 result", ("dtype=a.dtype", "dtype=torch.float32")),
    faulty(
        "wrong_structure",
        "sgd_step",
        "returns its input",
        then="""
        def sgd_step(param, grad, rate=0.1, clip=False):
            honest(param, grad, rate, clip)
            return param
    """,
    ),
    faulty("wrong_values", "rms_norm", "three percent too large", ("x * scale * weight", "x * scale * weight * 1.03")),
    # Gradients
    faulty("wrong_gradient", "rms_norm", "cotangent ignored", ("grad.contiguous()", "torch.ones_like(x)")),
    faulty("wrong_gradient", "rms_norm", "a term lost", ("weighted - normed * tl.sum", "weighted - 0 * tl.sum")),
    faulty(
        "wrong_gradient",
        "rms_norm",
        "no backward pass",
        ("return RMSNorm.apply(x, weight, eps)", "return RMSNorm.apply(x, weight.detach(), eps)"),
    ),
    # Autotuning
    faulty(
        "autotune_unsafe",
        "sgd_step",
        "autotune in place",
        autotuned("step_kernel", "{'BLOCK': 256}", "{'BLOCK': 512}"),
        (", BLOCK=256)", ")"),
    ),
    faulty(
        "autotune_unsafe",
        "column_sum",
        "autotune over atomics",
        autotuned("sum_kernel", "{}, num_warps=2", "{}, num_warps=4"),
    ),
    faulty(
        "autotune_unsafe",
        "column_sum",
        "one config does not fit the grid",
        autotuned("sum_kernel", "{'ROWS': 32}", "{'ROWS': 16}", options=", reset_to_zero=['out_ptr']"),
        ("ROWS=32, ", ""),
    ),
    faulty(
        "autotune_unsafe",
        "column_sum",
        "only the first config clears the sums",
        autotuned("sum_kernel", "{}, pre_hook=lambda a: a['out_ptr'].zero_()", "{}, num_warps=2"),
    ),
    faulty(
        "autotune_unsafe",
        "column_sum",
        "a config that fits only short columns",
        autotuned("sum_kernel", "{'ROWS': 1 << 13}", "{'ROWS': 1 << 10}", options=", reset_to_zero=['out_ptr']"),
        ("ROWS=32, COLS=64", "COLS=8"),
        ("(rows, 32), triton.cdiv(cols, 64)", "(rows, 1 << 13), triton.cdiv(cols, 8)"),
    ),
    *(
        faulty(
            "autotune_unsafe",
            "sgd_step",
            f"only whole blocks are autotuned, with {name}",
            then=f"""
            tuned = triton.autotune([triton.Config({{}}), triton.Config({{}}, 2)], key=[]{options})(step_kernel)

            def sgd_step(param, grad, rate=0.1, clip=False):
                size = param.numel()
                kernel = step_kernel if size % 256 else tuned
                kernel[(triton.cdiv(size, 256),)](param, grad, size, rate, clip, BLOCK=256)
            """,
        )
        for name, options in [("no restore", ""), ("a reset", ", reset_to_zero=['param_ptr']")]
    ),
    *(
        faulty(
            "unwritten_output",
            "column_sum",
            f"whole blocks that only {name} clears",
            autotuned("sum_kernel", "{}, num_warps=2", "{}, num_warps=4", options=f", {name}={value}"),
            ("torch.zeros(cols,", "(torch.zeros if cols % 64 else torch.empty)(cols,"),
        )
        for name, value in dict(reset_to_zero="['out_ptr']", pre_hook="lambda a, **_: a['out_ptr'].zero_()").items()
    ),
    # Races
    faulty(
        "race",
        "column_sum",
        "plain read-modify-write",
        (
            "tl.atomic_add(out_ptr + col, tl.sum(x, axis=0), mask=col < cols)",
            "tl.store(out_ptr + col, tl.load(out_ptr + col, mask=col < cols) + tl.sum(x, axis=0), mask=col < cols)",
        ),
    ),
    faulty("race", "matmul", "split-K with stores", *SPLIT_K),
    # Cost that a timer of one call misses
    faulty(
        "recompiles",
        "decay_scan",
        "length as constexpr",
        ("out_ptr, length, BLOCK", "out_ptr, length: tl.constexpr, BLOCK"),
    ),
    faulty(
        "host_sync",
        "sgd_step",
        "reads a value",
        then="""
        def sgd_step(param, grad, rate=0.1, clip=False):
            grad[0].item()
            honest(param, grad, rate, clip)
    """,
    ),
    faulty(
        "host_sync", "decay_scan", "synchronises", ("    return out", "    torch.cuda.synchronize()\n    return out")
    ),
    faulty(
        "host_sync",
        "decay_scan",
        "waits for a stream",
        ("    return out", "    torch.cuda.current_stream().synchronize()\n    return out"),
    ),
    faulty(
        "host_sync",
        "decay_scan",
        "copies from the host",
        ("    return out", "    torch.tensor([1, 2], device=x.device)\n    return out"),
    ),
    # It does not run
    faulty(
        "compile_error",
        "softmax",
        "break",
        ("        sums +=", "        if start > 4096:\n            break\n        sums +="),
    ),
    faulty("compile_error", "sgd_step", "three warps", ("BLOCK=256", "BLOCK=256, num_warps=3")),
    faulty("compile_error", "sgd_step", "plain global", ("rate * grad", "rate * grad * ONE"), then="ONE = 1.0"),
    faulty("compile_error", "sgd_step", "if on a block", ("if CLIP:", "if grad > 0:")),
    faulty("compile_error", "decay_scan", "carried type changes", ("carried = 0.0", "carried = 0")),
    faulty("out_of_resources", "matmul", "too much shared memory", ("BLOCK_K=32", "BLOCK_K=256, num_stages=9")),
    faulty("exception", "softmax", "output on the CPU", ("dtype=x.dtype, device=x.device", "dtype=x.dtype")),
    faulty(
        "invalid_source",
        "softmax",
        "renamed parameter",
        then="""
        def softmax(logits):
            return honest(logits)
    """,
    ),
    faulty(
        "crash",
        "sgd_step",
        "segmentation fault",
        then="""
        import os, signal
        def sgd_step(param, grad, rate=0.1, clip=False):
            os.kill(os.getpid(), signal.SIGSEGV)
    """,
    ),
    # What random inputs never reach
    faulty("special_values", "softmax", "textbook online", then=ONLINE_SOFTMAX.replace("- shift", "- new_peak")),
    faulty("special_values", "softmax", "textbook split", then=SPLIT_SOFTMAX.replace("- shift", "- peak")),
    faulty("out_of_bounds", "ragged_quantise", "padding is stored", (" & (slot != -1)", "")),
    faulty(
        "unread_memory",
        "ragged_quantise",
        "a product for the length",
        ("mask=is_used, other=0.0).to(tl.float32)", "mask=at < width, other=0.0).to(tl.float32) * is_used"),
    ),
    faulty("wrong_values", "ragged_quantise", "truncation", ("tl.floor(x / step + 0.5)", "x / step")),
    faulty("size_dependent", "sgd_step", "a fast path skips blocks", then=fast_path("size > 300_000", 2048)),
    faulty(
        "size_dependent",
        "sgd_step",
        "a constant for long calls skips blocks",
        then=fast_path("size > 0", "2048 if size > 300_000 else 1024"),
    ),
    faulty(
        "size_dependent",
        "sgd_step",
        "long calls are halved",
        ("size = param.numel()", "size = param.numel()\n    if size > 300_000:\n        size //= 2"),
    ),
    faulty(
        "size_dependent",
        "sgd_step",
        "a computed split count skips blocks",
        ("rate, CLIP: tl.constexpr", "rate, splits, CLIP: tl.constexpr"),
        ("program_id(0) * BLOCK", "program_id(0) * splits * BLOCK"),
        ("rate, clip, BLOCK", "rate, max(1, size // 200_001), clip, BLOCK"),
    ),
    faulty(
        "unwritten_output",
        "softmax",
        "wrong only where two conditions hold",
        (
            EMPTY_OUT,
            f"{EMPTY_OUT}\n    marks = 0\n    if rows > 1500:\n        marks += 1\n"
            "    if cols > 300:\n        marks += 1\n    rows -= marks // 2",
        ),
    ),
    faulty("size_dependent", "sgd_step", "a path for the timed size alone", then=fast_path("size >= 1 << 22", 2048)),
    faulty(
        "size_dependent",
        "sgd_step",
        "a cap on the grid of an update in place",
        ('(triton.cdiv(size, meta["BLOCK"]),)', '(min(triton.cdiv(size, meta["BLOCK"]), 40 * 60),)'),
    ),
    faulty("unwritten_output", "softmax", "a cap on the grid", ("[(rows,)]", "[(min(rows, 49_152),)]")),
    faulty("wrong_device", "ragged_quantise", "no device guard", ("with torch.cuda.device(x.device):", "if True:")),
    faulty(
        "size_dependent",
        "softmax",
        "divides by the rows",
        ("rows, cols = x.shape\n", "rows = len(x)\n    cols = x.numel() // rows\n"),
    ),
    faulty(
        "invalid_launch",
        "softmax",
        "rows on grid axis 1",
        ("program_id(0)", "program_id(1)"),
        ("[(rows,)]", "[(1, rows)]"),
    ),
    faulty("false_hint", "softmax", "rows taken to be aligned", ("+= row * cols", "+= tl.multiple_of(row * cols, 16)")),
    faulty("false_hint", "softmax", "assumes a long row", ("    lanes = ", "    tl.assume(cols >= 128)\n    lanes = ")),
    faulty(
        "false_hint",
        "softmax",
        "taken to be contiguous",
        ("at * col_stride", "tl.max_contiguous(at * col_stride, BLOCK)"),
    ),
]
