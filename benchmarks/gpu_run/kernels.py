"""The kernels of the run, each with the grid that a user would give `triton.autotune`.

The ten have no autotuner of their own, and were chosen to span the usual operations before any had been timed.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SUITE = ROOT / "TritonBench" / "data" / "TritonBench_G_v1"
EXAMPLES = ROOT / "examples"


@dataclass(frozen=True)
class Kernel:
    name: str  # of its file
    spec_name: str  # its `reference` is what torch.compile gets
    function: str  # the @triton.jit one
    choices: Mapping[str, tuple[int, ...]]
    # Where the file computes its launch grid from a block size that is now tuned.
    launch_grid: Callable[[dict[str, Any]], tuple[int, ...]] | None = None

    @property
    def spec(self) -> Path:
        return Path(__file__).resolve().parent / "specs" / f"{self.spec_name}.py"

    def file(self, folder: Path | str) -> Path:
        return Path(folder, f"{self.name}.py")

    def configs(self) -> list[dict[str, int]]:
        return [dict(zip(self.choices, values, strict=True)) for values in itertools.product(*self.choices.values())]


def _over_queries(meta: dict[str, Any]) -> tuple[int, ...]:
    return -(-meta["SEQLEN"] // meta["BLOCK_M"]), meta["BS"] * meta["HEAD"]


def _over_tiles(meta: dict[str, Any]) -> tuple[int, ...]:
    return -(-meta["m"] // meta["BLOCK_M"]), -(-meta["n"] // meta["BLOCK_N"])


_BLOCKS, _WARPS = (256, 512, 1024, 2048, 4096), (4, 8)
_ELEMENTWISE = dict(BLOCK_SIZE=_BLOCKS, num_warps=_WARPS)
_WHOLE_ROWS = dict(num_warps=(1, 2, 4, 8, 16, 32))
_PIPELINED = dict(num_warps=_WARPS, num_stages=(3, 4))

TRITONBENCH = (
    Kernel("softmax_triton1", "softmax", "softmax_kernel", _WHOLE_ROWS),
    Kernel(
        "triton_matmul", "matmul", "matmul_kernel", dict(BLOCK_SIZE_M=(64, 128), BLOCK_SIZE_N=(128, 256), **_PIPELINED)
    ),
    Kernel(
        "flash_attn", "attention", "_fwd_kernel", dict(BLOCK_M=(64, 128), BLOCK_N=(32, 64), **_PIPELINED), _over_queries
    ),
    Kernel("rmsnorm_triton", "rms_norm", "rmsnorm_triton", dict(BLOCK_N_SIZE=_BLOCKS, num_warps=_WARPS)),
    Kernel("vector_addition", "add", "add_kernel", _ELEMENTWISE),
    Kernel("mean_reduction", "mean", "mean_dim_kernel", dict(BLOCK_M=(1, 4, 8), BLOCK_N=(256, 1024), num_warps=_WARPS)),
    Kernel("swiglu_triton", "swiglu", "_swiglu_forward_kernel", _WHOLE_ROWS),
    Kernel("l2_norm_triton1", "l2_norm", "_l2_norm_fwd_1pass_kernel", _WHOLE_ROWS),
    Kernel("sin_kernel", "sine", "kernel_function", _ELEMENTWISE),
    Kernel("kldiv_compute", "kl_divergence", "kldivergence_kernel", _ELEMENTWISE),
)
OWN = (
    Kernel("softmax", "softmax", "softmax_kernel", dict(BLOCK=(1024, 4096), num_warps=_WARPS)),
    Kernel("matmul", "matmul", "matmul_kernel", dict(BLOCK_M=(64, 128), BLOCK_N=(128, 256), **_PIPELINED), _over_tiles),
)
BY_NAME = {kernel.name: kernel for kernel in (*TRITONBENCH, *OWN)}
