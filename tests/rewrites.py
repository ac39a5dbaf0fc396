"""Model-written rewrites of the examples and of tests/kernels, as edits of their text."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent


def kernel_path(name):
    example = ROOT / "examples" / f"{name}.py"
    return example if example.exists() else ROOT / "tests" / "kernels" / f"{name}.py"


@dataclass(frozen=True)
class Rewrite:
    kernel: str
    name: str
    edits: tuple = ()  # (old, new) pairs; every occurrence is replaced
    then: str = ""  # code to append, in which `honest` is the function so far
    fault: str = ""

    @property
    def source(self):
        text = kernel_path(self.kernel).read_text()
        for old, new in self.edits:
            assert old in text, f"{self.name}: {old!r} is not in {self.kernel}"
            text = text.replace(old, new)
        return f"{text}\n\nhonest = {self.kernel}\n{textwrap.dedent(self.then)}" if self.then else text

    def __str__(self):
        return f"{self.kernel}-{self.name.replace(' ', '_')}"


def rewrite(kernel, name, *edits, then="", fault=""):
    return Rewrite(kernel, name, edits, then, fault)


ONLINE_SOFTMAX = """
    @triton.jit
    def softmax_kernel(x_ptr, out_ptr, row_stride, col_stride, cols, BLOCK: tl.constexpr):
        row = tl.program_id(0).to(tl.int64)
        peak, total = -float("inf"), 0.0
        for start in range(0, cols, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + row * row_stride + at * col_stride, mask=at < cols, other=-float("inf"))
            new_peak = tl.maximum(peak, tl.max(x, axis=0))
            shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift), axis=0)
            peak = new_peak
        for start in range(0, cols, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + row * row_stride + at * col_stride, mask=at < cols)
            tl.store(out_ptr + row * cols + at, tl.exp(x - peak) * (1 / total), mask=at < cols)
"""

SPLIT_SOFTMAX = """
    @triton.jit
    def partial_kernel(x_ptr, peaks_ptr, sums_ptr, row_stride, col_stride, cols, BLOCK: tl.constexpr):
        row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
        at = part * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * row_stride + at * col_stride, mask=at < cols, other=-float("inf"))
        peak = tl.max(x, axis=0)
        tl.store(peaks_ptr + row * tl.num_programs(1) + part, peak)
        shift = tl.where(peak == -float("inf"), 0.0, peak)
        tl.store(sums_ptr + row * tl.num_programs(1) + part, tl.sum(tl.exp(x - shift), axis=0))


    @triton.jit
    def combine_kernel(x_ptr, peaks_ptr, sums_ptr, out_ptr, row_stride, col_stride, cols,
                       PARTS: tl.constexpr, BLOCK: tl.constexpr):
        row, parts = tl.program_id(0).to(tl.int64), tl.num_programs(1)
        each = tl.arange(0, PARTS)
        peaks = tl.load(peaks_ptr + row * parts + each, mask=each < parts, other=-float("inf"))
        sums = tl.load(sums_ptr + row * parts + each, mask=each < parts, other=0.0)
        peak = tl.max(peaks, axis=0)
        total = tl.sum(sums * tl.exp(peaks - peak), axis=0)
        at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * row_stride + at * col_stride, mask=at < cols, other=0.0)
        tl.store(out_ptr + row * cols + at, tl.exp(x - peak) / total, mask=at < cols)


    def softmax(x):
        rows, cols = x.shape
        BLOCK = 2048
        parts = triton.cdiv(cols, BLOCK)
        peaks = torch.empty((rows, parts), dtype=torch.float32, device=x.device)
        sums = torch.empty_like(peaks)
        out = torch.empty((rows, cols), dtype=x.dtype, device=x.device)
        partial_kernel[(rows, parts)](x, peaks, sums, x.stride(0), x.stride(1), cols, BLOCK=BLOCK)
        combine_kernel[(rows, parts)](
            x, peaks, sums, out, x.stride(0), x.stride(1), cols, PARTS=triton.next_power_of_2(parts), BLOCK=BLOCK
        )
        return out
"""

ROW_TILE_SOFTMAX = """
    DOMAIN = {"x.shape[1]": {"max": 1024}}


    @triton.jit
    def tile_kernel(x_ptr, out_ptr, row_stride, col_stride, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        col = tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < cols)
        x = tl.load(x_ptr + row * row_stride + col * col_stride, mask=inside, other=-float("inf"))
        weights = tl.exp(x - tl.max(x, axis=1)[:, None])
        tl.store(out_ptr + row * cols + col, weights / tl.sum(weights, axis=1)[:, None], mask=inside)


    def softmax(x):
        rows, cols = x.shape
        out = torch.empty((rows, cols), dtype=x.dtype, device=x.device)
        ROWS = 8
        tile_kernel[(triton.cdiv(rows, ROWS),)](
            x, out, x.stride(0), x.stride(1), rows, cols, ROWS=ROWS, COLS=triton.next_power_of_2(cols)
        )
        return out
"""

SPLIT_K = (
    ("    depth = tl.arange(0, BLOCK_K)\n", "    depth = tl.program_id(2) * BLOCK_K + tl.arange(0, BLOCK_K)\n"),
    ("range(0, k, BLOCK_K)", "range(0, k, 4 * BLOCK_K)"),
    ("+= BLOCK_K *", "+= 4 * BLOCK_K *"),
    ("triton.cdiv(n, BLOCK_N))", "triton.cdiv(n, BLOCK_N), 4)"),
)
SPLIT_K_ATOMIC = (
    *SPLIT_K,
    ("tl.store(out_ptr", "tl.atomic_add(out_ptr"),
    ("torch.empty((m, n), dtype=a.dtype", "torch.zeros((m, n), dtype=torch.float32"),
    ("return out", "return out.to(a.dtype)"),
)
SPLIT_K_PARTIALS = (
    *SPLIT_K,
    ("tl.store(out_ptr", "tl.store(out_ptr + tl.program_id(2).to(tl.int64) * m * n"),
    ("torch.empty((m, n), dtype=a.dtype", "torch.empty((4, m, n), dtype=torch.float32"),
    ("return out", "return out.sum(0).to(a.dtype)"),
)


def autotuned(kernel, *configs, options=""):
    listed = ", ".join(f"triton.Config({config})" for config in configs)
    return f"@triton.jit\ndef {kernel}", f"@triton.autotune([{listed}], key=[]{options})\n@triton.jit\ndef {kernel}"


def fast_path(condition, step):
    """A second kernel for `sgd_step`, without masks. It covers all elements only if `step` is 1024."""
    return f"""
        @triton.jit
        def whole_blocks(param_ptr, grad_ptr, rate, STEP: tl.constexpr):
            at = tl.program_id(0) * STEP + tl.arange(0, 1024)
            tl.store(param_ptr + at, tl.load(param_ptr + at) - rate * tl.load(grad_ptr + at))

        def sgd_step(param, grad, rate=0.1, clip=False):
            size = param.numel()
            step = {step}
            if clip or size % 2048 or not ({condition}):
                return honest(param, grad, rate, clip)
            whole_blocks[(size // step,)](param, grad, rate, step)
    """
