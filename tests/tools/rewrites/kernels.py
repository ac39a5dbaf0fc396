"""Kernels for the rewrites that restructure code. Each has a spec, so that its rewrites can be verified."""

IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n\n\n"

QUANTISE_GROUPS = """\
@triton.jit
def to_int8(x):
    return tl.floor(x + 0.5).to(tl.int8)


@triton.jit
def kernel(x, keep, out, scales, peaks, GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    if tl.load(keep + token) < 0:  # padding
        return
    groups = tl.arange(0, GROUPS)
    at = token * GROUPS * WIDTH + groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + at)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-6) / 100
    tl.store(out + at, to_int8(values / scale[:, None]))
    tl.store(scales + token * GROUPS + groups, tl.cumsum(scale))
    peak = 0.0
    for power in range(2):
        peak += tl.max(values * (power + 1))
    if token % 3 == 0:
        peak -= tl.load(x + token * GROUPS * WIDTH)
    elif token % 5 < 3:
        peak = 0.0
        if token % 2 == 0:
            values = -values
    elif WIDTH > 4:
        tl.store(scales + token * GROUPS + groups, 1.0)
    tl.store(peaks + token, peak + tl.min(values))


def target(x, keep):
    x, keep = x.contiguous(), keep.contiguous()
    tokens = x.shape[0]
    out, scales, peaks = torch.zeros_like(x, dtype=torch.int8), x.new_zeros(tokens, 4), x.new_zeros(tokens)
    grid = lambda meta: (tokens,)
    kernel[grid](x, keep, out, scales, peaks, GROUPS=4, WIDTH=8, num_warps=1)
    return out, scales, peaks


cases = [dict(tokens=100_003)]


def inputs(tokens):
    return torch.randn(tokens, 4, 8), torch.randint(-1, 3, (tokens,))
"""

LOG_SOFTMAX = """\
@triton.jit
def kernel(x, out, peaks, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    peak = -float("inf")
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * n + at, mask=at < n, other=-float("inf"))
        peak = tl.max(tl.maximum(values, peak))
    total = 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * n + at, mask=at < n, other=0.0)
        total += tl.sum(tl.where(at < n, tl.exp(values - peak), 0.0))
    tl.store(peaks + row, peak)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + row * n + at, tl.load(x + row * n + at, mask=at < n) - peak - tl.log(total), mask=at < n)


def target(x):
    x = x.contiguous()
    rows, n = x.shape
    out, peaks = torch.empty_like(x), x.new_empty(rows)
    kernel[(rows,)](x, out, peaks, n, BLOCK=16)
    return out, peaks


cases = [dict(rows=3, n=12_000)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

ROW_MEANS = """\
@triton.jit
def kernel(x, out, m, n, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    lanes = tl.arange(0, BN)[None, :]
    pointers = x + rows[:, None] * n + lanes
    sums = tl.zeros((BM, BN), tl.float32)
    for block in range(tl.cdiv(n, BN)):
        sums += tl.load(pointers, mask=(rows[:, None] < m) & (lanes < n - block * BN), other=0.0)
        pointers += BN
    tl.store(out + rows, tl.sum(sums, axis=1) / n, mask=rows < m)


def target(x):
    x = x.contiguous()
    m, n = x.shape
    out = x.new_empty(m)
    kernel[lambda meta: (triton.cdiv(m, meta["BM"]),)](x, out, m, n, BM=4, BN=8)
    return out


cases = [dict(m=10, n=20_000)]


def inputs(m, n):
    return (torch.rand(m, n),)
"""

PREFIX_SOFTMAX = """\
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, CAUSAL: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    peak = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        start = tl.multiple_of(start, BLOCK)
        at = start + tl.arange(0, BLOCK)
        scores = tl.load(x + at, mask=at < n, other=-float("inf"))[None, :] + 0.0 * rows[:, None]
        if CAUSAL:
            scores = tl.where(rows[:, None] >= at[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(scores - new_peak[:, None]), 1)
        peak = new_peak
    tl.store(out + rows, peak + tl.log(total), mask=rows < n)


def target(x, causal=True):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 8),)](x.contiguous(), out, len(x), 8, causal)
    return out


cases = [dict(n=300)]


def inputs(n):
    return (torch.randn(n),)
"""

RAGGED_SUMS = """\
@triton.jit
def kernel(x, lengths, out, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    length = tl.minimum(tl.load(lengths + row), n)
    sums = tl.zeros([BLOCK], tl.float32)
    for block in range(tl.cdiv(n, BLOCK)):
        lanes = tl.arange(0, BLOCK)
        sums += tl.load(x + row * n + block * BLOCK + lanes, mask=lanes < length - block * BLOCK, other=0.0)
    tl.store(out + row, tl.sum(sums))


def target(x, lengths):
    rows, n = x.shape
    out = x.new_empty(rows)
    kernel[(rows,)](x.contiguous(), lengths.contiguous(), out, n, BLOCK=8)
    return out


cases = [dict(rows=6, n=100)]


def inputs(rows, n):
    return torch.rand(rows, n), torch.randint(0, n + 1, (rows,))
"""

WRAPPED_NORMS = """\
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * n + at, mask=at < n, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(values.to(tl.float32)))


def target(x, scale: float = 0.5):
    rows, n = x.shape
    y = torch.sigmoid(x.contiguous() * scale)
    out = torch.empty(rows, dtype=torch.float32, device=x.device)
    kernel[(rows,)](y, out, n, triton.next_power_of_2(n))
    return (out.sqrt() / 3).to(x.dtype)


cases = [dict(rows=64, n=100)]


def inputs(rows, n):
    return (torch.randn(rows, n, dtype=torch.float16),)
"""

STRIDED_PARTS = """\
@triton.jit
def kernel(x, parts, row_stride, column_stride, n, BLOCK: tl.constexpr):
    part, row = tl.program_id(0), tl.program_id(1)
    at = part * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + at * column_stride, mask=at < n, other=0.0)
    tl.store(parts + part * tl.num_programs(1) + row, tl.sum(values))


def target(x):
    x = x.contiguous()
    rows, n = x.shape
    count = triton.cdiv(n, 32)
    parts = x.new_empty(count, rows)
    kernel[(count, rows)](x, parts, x.stride(0), x.stride(1), n, BLOCK=32)
    return parts.sum(0)


cases = [dict(rows=64, n=24)]


def inputs(rows, n):
    return (torch.rand(n, rows).t(),)
"""

GATED_STATE = """\
@triton.jit
def kernel(x, gate, first, out, last, steps, width, BLOCK: tl.constexpr):
    batch, lanes = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(first + batch * width + lanes, mask=lanes < width, other=0.0)
    at = batch * steps * width + lanes
    out += at
    for step in range(steps):
        keep = tl.sigmoid(tl.load(gate + batch * steps + step))
        state = keep * state + tl.load(x + at, mask=lanes < width, other=0.0)
        tl.store(out, tl.abs(state), mask=lanes < width)
        at += width
        out += width
    tl.store(last + batch * width + lanes, state, mask=lanes < width)


def target(x, gate, first):
    x, gate, first = x.contiguous(), gate.contiguous(), first.contiguous()
    batches, steps, width = x.shape
    out, last = torch.empty_like(x), torch.empty_like(first)
    kernel[(triton.cdiv(width, 32), batches)](x, gate, first, out, last, steps, width, BLOCK=32)
    return out, last


cases = [dict(batches=2, steps=8192, width=64)]


def inputs(batches, steps, width):
    return torch.randn(batches, steps, width), torch.randn(batches, steps) + 4, torch.randn(batches, width)
"""

PRODUCTS_SO_FAR = """\
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, D: tl.constexpr):
    start = (tl.cdiv(n, BLOCK) - 1) * BLOCK
    rows = tl.make_block_ptr(x, (n, D), (D, 1), (start, 0), (BLOCK, D), (1, 0))
    total = tl.zeros([D, D], tl.float32)
    for block in range(tl.cdiv(n, BLOCK) - 1, -1, -1):
        values = tl.load(rows, boundary_check=(0,), padding_option="zero")
        total = tl.dot(tl.trans(values), values, total)
        tl.store(out + block * D * D + tl.arange(0, D)[:, None] * D + tl.arange(0, D), total)
        rows = tl.advance(rows, (-BLOCK, 0))


def target(x):
    x = x.contiguous()
    n = len(x)
    out = torch.empty(triton.cdiv(n, 16), 16, 16, device=x.device)
    kernel[(1,)](x, out, n, BLOCK=16, D=16)
    return out


cases = [dict(n=32768)]


def inputs(n):
    return (torch.randn(n, 16, dtype=torch.float16),)
"""

WINDOW_ATTENTION = """\
@triton.jit
def kernel(q, k, v, out, n, BLOCK: tl.constexpr, D: tl.constexpr):
    head, dims = tl.program_id(0), tl.arange(0, D)
    tile = head * 16 * D + tl.arange(0, 16)[:, None] * D + dims
    queries = tl.load(q + tile)
    peak = tl.full([16], -float("inf"), tl.float32)
    total = tl.zeros([16], tl.float32) + 1
    mixed = tl.zeros([16, D], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        rows = (head * n + at)[:, None] * D + dims
        scores = tl.dot(queries, tl.trans(tl.load(k + rows, mask=at[:, None] < n, other=0.0)))
        scores = tl.where((at < n) & ((at < 4) | (at >= n // 2)), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))  # the first keys are never masked
        weights = tl.math.exp2(scores - new_peak[:, None])
        rescale = tl.math.exp2(peak - new_peak)
        total = total * rescale + tl.sum(weights, axis=1)
        mixed *= rescale[:, None]
        mixed = tl.dot(weights.to(tl.float16), tl.load(v + rows, mask=at[:, None] < n, other=0.0), mixed)
        peak = new_peak
    tl.store(out + tile, mixed / total[:, None])


def target(q, k, v):
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    kernel[(len(q),)](q, k, v, out, k.shape[1], BLOCK=16, D=16)
    return out


cases = [dict(heads=16, n=65536)]
checks = [dict(heads=2, n=150)]


def inputs(heads, n):
    return tuple(torch.randn(heads, length, 16, dtype=torch.float16) for length in (16, n, n))
"""

LOG_SUM_EXP = """\
@triton.jit
def kernel(x, order, out, n, BLOCK: tl.constexpr):
    row = tl.load(order + tl.program_id(0))
    if row == 1:
        tl.store(out + row, 0.0)
        return
    positive = 0.0
    peak, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * n + at, mask=at < n, other=-float("inf"))
        positive += tl.sum(tl.maximum(values, 0.0))
        if start != 3 * BLOCK:
            new_peak = tl.maximum(tl.max(values), peak)
            shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            total = tl.sum(tl.exp(values - shift)) + tl.exp(peak - shift) * total
            peak = new_peak
    tl.store(out + row, peak + tl.log(total) + positive / n)


def target(x):
    x = x.contiguous()
    out = x.new_empty(len(x))
    kernel[(len(x),)](x, torch.arange(len(x), device=x.device), out, x.shape[1], BLOCK=64)
    return out


cases = [dict(rows=4, n=2**18)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

SKINNY_PRODUCT = """\
@triton.jit
def kernel(a, b, c, M, N, K, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    left = tl.make_block_ptr(a, (M, K), (K, 1), (row, 0), (BLOCK, 32), (1, 0))
    right = tl.make_block_ptr(b, (K, N), (N, 1), (0, column), (32, BLOCK), (1, 0))
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(tl.cdiv(K, 32)):
        x = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(x, tl.load(right, boundary_check=(0, 1), padding_option="zero"), total)
        left = tl.advance(left, (0, 32))
        right = right.advance((32, 0))
    result = tl.make_block_ptr(c, (M, N), (N, 1), (row, column), (BLOCK, BLOCK), (1, 0))
    tl.store(result, total.to(tl.float16), boundary_check=(0, 1))


def target(a, b):
    a, b = a.contiguous(), b.contiguous()
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty((M, N))
    kernel[(triton.cdiv(M, 16), triton.cdiv(N, 16))](a, b, c, M, N, K, BLOCK=16)
    return c


cases = [dict(m=16, n=256, k=32768)]


def inputs(m, n, k):
    return torch.randn(m, k, dtype=torch.float16), torch.randn(k, n, dtype=torch.float16)
"""

SWAPPED_HALVES = """\
@triton.jit
def kernel(x_ptr, scales, width, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    x_ptr += tl.program_id(0) * width
    first, inside = x_ptr + lanes, lanes < width // 2
    low = tl.load(first, mask=inside)
    high = tl.load(first + width // 2, mask=inside) * tl.load(scales + lanes, mask=inside)
    tl.store(first, high.to(x_ptr.dtype.element_ty), mask=inside)
    tl.store(first + width // 2, low, mask=inside)


def target(x, scales):
    batch, heads, length, width = x.shape
    scales = scales.contiguous()
    x = x.transpose(1, 2).contiguous()
    kernel[(batch * heads * length,)](x, scales, width, BLOCK=triton.next_power_of_2(width))
    return x


cases = [dict(heads=8, length=4096, width=512)]


def inputs(heads, length, width):
    return torch.randn(2, heads, length, width), torch.randn(width)
"""

WHOLE_ROW_SOFTMAX = """\
@triton.jit
def kernel(x, out, totals, n, BLOCK: tl.constexpr):
    x += tl.program_id(0) * n
    # The block covers the row.
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n,
                     other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, axis=0))  # at most 1
    total = tl.sum(weights, axis=0)
    tl.store(totals + tl.program_id(0), total)
    tl.store(out + tl.program_id(0) * n + at, weights / total, mask=at < n)


def target(x):
    x = x.contiguous()
    rows, n = x.shape
    out, totals = torch.empty_like(x), x.new_empty(rows)
    kernel[(rows,)](x, out, totals, n, BLOCK=triton.next_power_of_2(n), num_warps=32)
    return out, totals


cases = [dict(rows=2, n=60_000)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

WHOLE_ROW_NORM = """\
@triton.heuristics({"BN": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def kernel(x, added, m, n, CENTRED: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.arange(0, BN)[None, :]
    inside = (rows < m) & (columns < n)
    values = tl.load(x + rows * n + columns, inside, 0.0)
    if added is not None:
        values += tl.load(added + columns, columns < n, 0.0) * inside
    if CENTRED:
        mean = values.sum(axis=1) / n
        values = tl.where(inside, values - mean[:, None], 0.0)
    squares = tl.sum(values * values, axis=1)
    peak = tl.max(tl.abs(values), 1)
    if n < 2:
        tl.store(x + rows * n + columns, values, inside)
        return
    tl.store(x + rows * n + columns, values / (tl.sqrt(squares / n) + peak + 1)[:, None], inside)


def target(x, added, centred=True):
    assert x.is_contiguous()
    m, n = x.shape
    kernel[(triton.cdiv(m, 2),)](x, added.contiguous(), m, n, centred, BM=2)
    return x


cases = [dict(m=4, n=10_000)]


def inputs(m, n):
    return torch.randn(m, n), torch.randn(n)
"""

SCALED_BATCHES = """\
@triton.autotune([triton.Config({"BM": 16, "BN": 16}), triton.Config({"BM": 16, "BN": 32})], key=[])
@triton.jit
def kernel(a, b, scales, c, M, N, K, SUM: tl.constexpr, PER_STEP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    batch = tl.program_id(2)
    scale = tl.load(scales)
    total = tl.zeros((BM, BN), SUM)
    for start in range(0, K, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + (batch * M + rows) * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        right = tl.load(b + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        if PER_STEP:
            scale = tl.load(scales + start)
        total += tl.dot(left, right) * scale
    tl.store(c + (batch * M + rows) * N + columns, total, mask=(rows < M) & (columns < N))


def target(a, b, scales):
    a, b, scales = a.contiguous(), b.contiguous(), scales.contiguous()
    (batches, M, K), N = a.shape, b.shape[1]
    c = a.new_empty((batches, M, N))
    grid = lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]), batches)
    kernel[grid](a, b, scales, c, M, N, K, tl.float32 if a.is_floating_point() else tl.int32, True)
    return c


cases = [dict(batches=2, m=32, n=64, k=16384)]


def inputs(batches, m, n, k):
    return torch.randn(batches, m, k, dtype=torch.float16), torch.randn(k, n, dtype=torch.float16), torch.rand(k)
"""

SLIDING_ATTENTION = """\
@triton.jit
def kernel(q, k, v, out, n, WINDOW: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1).to(tl.int64) * n * D
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    lanes, dims = tl.arange(0, BN), tl.arange(0, D)
    query = tl.load(q + head + rows[:, None] * D + dims[None, :], mask=rows[:, None] < n, other=0.0)
    keys = k + head + lanes[None, :] * D + dims[:, None]
    peak = tl.full([BM], -float("inf"), tl.float32)
    total = tl.zeros([BM], tl.float32)
    mixed = tl.zeros([BM, D], tl.float32)
    for start in range(0, tl.minimum(n, (tl.program_id(0) + 1) * BM), BN):
        at = start + lanes
        scores = tl.dot(query, tl.load(keys, mask=at[None, :] < n, other=0.0)) * 0.125
        scores = tl.where(rows[:, None] >= at[None, :], scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(rows[:, None] - at[None, :] < WINDOW, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        new_peak = tl.where(new_peak > -float("inf"), new_peak, 0.0)
        weights = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        values = tl.load(v + head + at[:, None] * D + dims[None, :], mask=at[:, None] < n, other=0.0)
        total = total * rescale + tl.sum(weights, 1)
        mixed = mixed * rescale[:, None] + tl.dot(weights.to(values.dtype), values)
        peak = new_peak
        keys += BN * D
    tl.store(out + head + rows[:, None] * D + dims[None, :], mixed / total[:, None], mask=rows[:, None] < n)


def target(q, k, v, window=0):
    heads, n, width = q.shape
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = torch.empty_like(q)
    kernel[(triton.cdiv(n, 64), heads)](q, k, v, out, n, window, width, BM=64, BN=32)
    return out


cases = [dict(n=4096, window=70)]


def inputs(n, window):
    return (*(torch.randn(8, n, 64, dtype=torch.float16) for _ in range(3)), window)
"""

CAUSAL_ATTENTION = SLIDING_ATTENTION.replace("window=70", "window=0")
FINITE_WINDOW = SLIDING_ATTENTION.replace(
    """        scores = tl.where(rows[:, None] >= at[None, :], scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(rows[:, None] - at[None, :] < WINDOW, scores, -float("inf"))
""",
    """        seen = at[None, :] < n
        behind = rows[:, None] - at[None, :] < WINDOW if WINDOW > 0 else None
        ahead = at[None, :] - rows[:, None] < WINDOW if WINDOW > 0 else None
        if behind is not None:
            seen &= behind
        if ahead is not None:
            seen &= ahead
        scores = tl.where(seen, scores, -1.0e8)
""",
).replace("tl.minimum(n, (tl.program_id(0) + 1) * BM)", "tl.where(tl.program_id(0) * BM < n, n, 0)")
# The rows before the padding's end see no key, and average all the values.
LEFT_PADDED = (
    FINITE_WINDOW.replace("rows[:, None] - at[None, :] < WINDOW if", "at[None, :] >= WINDOW if")
    .replace("at[None, :] - rows[:, None] < WINDOW if", "at[None, :] <= rows[:, None] if")
    .replace("cases =", "checks = [dict(n=200, window=70)]\ncases =")
)

PEAKS_AND_NORMS = """\
@triton.jit
def kernel(x, peaks, norms, m, n, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    squares = tl.zeros([BM], tl.float32) + 1e-6
    peak = 0.0
    for start in range(0, n, BN):
        at = start + tl.arange(0, BN)
        inside = (rows[:, None] < m) & (at[None, :] < n)
        values = tl.load(x + rows[:, None] * n + at[None, :], mask=inside, other=0.0)
        squares += tl.sum(values * values, axis=1)
        largest = tl.max(tl.abs(values))
        peak = tl.maximum(peak, largest)
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(norms + rows, tl.sqrt(squares), mask=rows < m)


def target(x):
    m, n = x.shape
    peaks, norms = x.new_empty(triton.cdiv(m, 4)), x.new_empty(m)
    kernel[(len(peaks),)](x.contiguous(), peaks, norms, m, n, BM=4, BN=128)
    return peaks, norms


cases = [dict(m=64, n=8192)]


def inputs(m, n):
    return (torch.randn(m, n),)
"""

UNLIMITED_WINDOW = SLIDING_ATTENTION.replace("cases =", "checks = [dict(n=90, window=2**31 - 1)]\ncases =")
WITH_LOG_SUM = CAUSAL_ATTENTION.replace("total[:, None],", "total[:, None] + (peak + tl.log(total))[:, None],")

# Its scores pass through a cap and get a 16-bit bias. The first keys are padding, hidden by float32's lowest value.
CAPPED_ATTENTION = (
    CAUSAL_ATTENTION.replace(
        "        scores = tl.where(rows[:, None] >=",
        "        if D < 32:\n            scores = 5 * tl.sigmoid(scores)\n"
        "        scores += tl.load(v + head + at * D, mask=at < n, other=0.0)[None, :]\n"
        "        scores += ((at < 5) * -3.4e38)[None, :]\n        scores = tl.where(rows[:, None] >=",
    )
    .replace("cases =", "checks = [dict(n=90, window=0, width=16)]\ncases =")
    .replace("def inputs(n, window):", "def inputs(n, window, width=64):")
    .replace("(8, n, 64,", "(8, n, width,")
)

# Its loop's counter is kept, and must stay 32 bits wide beside a length of 64.
LAST_VISIBLE_BLOCK = (
    RAGGED_SUMS.replace("    sums = tl.zeros", "    last = 0\n    sums = tl.zeros")
    .replace(
        "other=0.0)\n    tl.store(out + row, tl.sum(sums))",
        "other=0.0)\n        last = block\n    tl.store(out + row, tl.sum(sums) + last)",
    )
    .replace("tl.load(lengths + row), n)", "tl.load(lengths + row).to(tl.int64), n)")
)

DECAYING_STATES = """\
@triton.jit
def kernel(blocks, rates, state, steps_done, steps, D: tl.constexpr, E: tl.constexpr):
    head = tl.program_id(0)
    at = tl.arange(0, D)[:, None] * E + tl.arange(0, E)[None, :]
    blocks += head * steps * D * E + at
    total = tl.zeros([D, E], tl.float32)
    for step in range(steps):
        block = tl.load(blocks)
        tl.store(blocks, total)
        total = total * tl.sigmoid(tl.load(rates + step)) + block
        blocks += D * E
    tl.store(state + head * D * E + at, total)
    tl.store(steps_done + head, steps)


def target(blocks, rates):
    assert blocks.is_contiguous() and rates.is_contiguous()
    heads, steps, d, e = blocks.shape
    state, steps_done = blocks.new_empty(heads, d, e), blocks.new_empty(heads)
    kernel[(heads,)](blocks, rates, state, steps_done, steps, D=d, E=e)
    return state, steps_done


cases = [dict(heads=4, steps=32)]


def inputs(heads, steps):
    return torch.randn(heads, steps, 64, 64), torch.randn(steps)
"""
STATES_ON_THREE_AXES = (
    DECAYING_STATES.replace("tl.program_id(0)", "tl.program_id(0) * 2 + tl.program_id(1) + tl.program_id(2)")
    .replace("[(heads,)]", "[(heads // 2, 2, 1)]")
    .replace("randn(heads,", "randn(2 * heads,")
)

GREEDY_TOKENS = """\
@triton.jit
def kernel(logits, tokens, rarest, least, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    scores = tl.floor(tl.load(logits + row * n + at, mask=at < n, other=-float("inf")).to(tl.float32))
    tl.store(tokens + row, tl.argmax(scores, axis=-1))
    low, place = tl.min(tl.abs(scores), axis=0, return_indices=True)
    tl.store(rarest + row, place)
    tl.store(least + row, low)


def target(logits):
    logits = logits.contiguous()
    rows, n = logits.shape
    tokens, rarest = (torch.empty(rows, dtype=torch.int32, device=logits.device) for _ in range(2))
    least = logits.new_empty(rows)
    kernel[(rows,)](logits, tokens, rarest, least, n, BLOCK=triton.next_power_of_2(n), num_warps=32)
    return tokens, rarest, least


cases = [dict(rows=2, n=60_000)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

SHORT_OR_LONG_SUMS = """\
@triton.jit
def kernel(x, lengths, out, n, FITS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    length = tl.load(lengths + row)
    if FITS:
        # One block is enough.
        tl.store(out + row, tl.sum(tl.load(x + row * n + at, mask=at < length, other=0.0)))
    else:
        sums = tl.zeros([BLOCK], tl.float32)
        if length > 0:
            for start in range(0, length, BLOCK):
                sums += tl.load(x + row * n + start + at, mask=start + at < length, other=0.0)
            tl.store(out + row, tl.sum(sums))


def target(x, lengths):
    x, lengths = x.contiguous(), lengths.contiguous()
    rows, n = x.shape
    out = x.new_zeros(rows)
    kernel[(rows,)](x, lengths, out, n, n <= 64, BLOCK=64)
    return out


cases = [dict(rows=2, n=100_000)]


def inputs(rows, n):
    return torch.randn(rows, n), torch.arange(rows) % 2 * n
"""

# Each lane has a maximum of its own, and each pass has a loop for the whole tiles and one for the rest.
LANE_SOFTMAX = """\
@triton.heuristics({"TILE": lambda args: 64, "FITS": lambda args: args["n"] <= 64})
@triton.jit
def kernel(x, out, n, TILE: tl.constexpr, FITS: tl.constexpr):
    x, out = x + tl.program_id(0) * n, out + tl.program_id(0) * n
    lanes = tl.arange(0, TILE)
    if FITS:
        row = tl.load(x + lanes, mask=lanes < n, other=-float("inf"))
        weights = tl.exp(row - tl.max(row))
        tl.store(out + lanes, weights / tl.sum(weights), mask=lanes < n)
    else:
        whole = n // TILE * TILE
        peaks = tl.full([TILE], -float("inf"), tl.float32)
        sums = tl.zeros([TILE], tl.float32)
        for start in range(0, whole, TILE):
            values = tl.load(x + start + lanes)
            raised = tl.maximum(peaks, values)
            sums = sums * tl.exp(peaks - raised) + tl.exp(values - raised)
            peaks = raised
        for start in range(whole, n, TILE):
            rest = tl.load(x + start + lanes, mask=start + lanes < n, other=-float("inf"))
            higher = tl.maximum(peaks, rest)
            sums = tl.exp(rest - higher) + sums * tl.exp(peaks - higher)
            peaks = higher
        peak = tl.max(peaks, axis=0)
        total = tl.sum(tl.exp(peaks - peak) * sums, 0)
        for start in range(0, whole, TILE):
            at = start + lanes
            tl.store(out + at, tl.exp(tl.load(x + at) - peak) / total)
        for start in range(whole, n, TILE):
            at = start + lanes
            tl.store(out + at, tl.exp(tl.load(x + at, mask=at < n) - peak) / total, mask=at < n)


def target(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(len(x),)](x, out, x.shape[1])
    return out


cases = [dict(rows=4, n=2**18)]


def inputs(rows, n):
    return (torch.randn(rows, n),)
"""

# Three spellings of a pair: an index of pairs, an index of elements, and a 1 that ignores the stride.
TURNED_PAIRS = """\
@triton.jit
def kernel(x, turns, out, rows, width, row_stride, stride, ROWS: tl.constexpr, PAIRS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    x += row * row_stride
    pair = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)
    is_pair = pair < width // 2
    cos = tl.load(turns + 2 * pair, mask=is_pair, other=1.0).to(tl.float32)
    sin = tl.load(turns + 2 * pair + 1, mask=is_pair, other=1.0).to(tl.float32)
    column = pair[None, :] * 2
    real = tl.load(x + column * stride, (row < rows) & (column < width), 0.0)
    imaginary = tl.load(x + column * stride + 1, (row < rows) & (column + 1 < width), 0.0)
    places = out + row * width + column
    tl.store(places + 1, real * sin + imaginary * cos, mask=(row < rows) & (column + 1 < width))
    tl.store(places, real * cos - imaginary * sin, mask=(row < rows) & (column < width))


def target(x, turns):
    x, (rows, width) = x.contiguous(), x.shape
    out = torch.empty_like(x)
    grid = (triton.cdiv(rows, 16), triton.cdiv(width, 64))
    kernel[grid](x, turns.contiguous(), out, rows, width, *x.stride(), 16, 32)
    return out


cases = [dict(rows=2**14, width=128)]
checks = [dict(rows=5, width=71)]


def inputs(rows, width):
    return torch.randn(rows, width, dtype=torch.float16), torch.randn(width, dtype=torch.float16)
"""
LATER_PAIRS = TURNED_PAIRS.replace("pair < width // 2", "(pair >= rows % 3) & (pair < width // 2)")
