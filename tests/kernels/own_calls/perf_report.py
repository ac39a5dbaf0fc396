import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)


def double(x):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


@triton.testing.perf_report(
    triton.testing.Benchmark(
        x_names=["n"],
        x_vals=list(range(256, 4097, 128)),
        line_arg="provider",
        line_vals=["triton", "torch"],
        line_names=["Triton", "Torch"],
        plot_name="double",
        args={},
    )
)
def benchmark(n, provider):
    x = torch.randn(n, n, device="cuda", dtype=torch.float16)
    twice = 2 * torch.eye(n, device="cuda", dtype=torch.float16)
    return triton.testing.do_bench(lambda: double(x) if provider == "triton" else torch.matmul(x, twice))


benchmark.run(print_data=True)
