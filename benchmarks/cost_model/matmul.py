"""The matmul shapes tables as points: our own kernel, compiled with each recorded config."""

import csv
import functools
import gzip
import math
import random
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.cost_model.points import Half, Point, cached
from teco.hardware.gpus import GPUS, Gpu
from teco.records.work import Resources
from teco.worker.analysis import analyse_launch
from teco.worker.interpreter.memory import Buffer, Pointer

# The tables do not say which variant of a GPU they ran on. Their training halves stream at most 1,359 and
# 2,197 GB/s, which is nine tenths of the variants with slower memory.
A100 = replace(GPUS["a100-sxm4-80gb"], bandwidth_gbps=1555.0)
H100 = replace(GPUS["h100-sxm5-80gb"], bandwidth_gbps=2446.0)
PROBLEMS = {"train": 120, "test": 60}
SEED = 0
_VECTOR = 8  # 16-bit elements in the widest access


class Problem(NamedTuple):
    M: int
    N: int
    K: int
    stride_am: int
    stride_ak: int
    stride_bk: int
    stride_bn: int


class Config(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_stages: int
    num_warps: int


@triton.jit
def matmul(
    a, b, c, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WHOLE_TILES: tl.constexpr,
):  # fmt: skip
    # Bands of eight tile rows, each walked column by column, as in the recorded kernel.
    band_size = 8 * tl.cdiv(N, BLOCK_N)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - 8 * band, 8)
    rows = (8 * band + place % band_height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // band_height * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    left = a + (rows % M)[:, None] * stride_am + depth[None, :] * stride_ak
    right = b + depth[:, None] * stride_bk + (columns % N)[None, :] * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        if WHOLE_TILES:
            total = tl.dot(tl.load(left), tl.load(right), total)
        else:
            inside = depth < K - done
            total = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total)
        left += BLOCK_K * stride_ak
        right += BLOCK_K * stride_bk
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), inside)


def matmul_points(data: Path, gpu: Gpu, half: Half, cache: Path) -> list[Point]:
    """Every config of a seeded sample of the real-model problems."""
    table = data / f"matmul_shapes_{gpu.name.partition('-')[0]}.csv.gz"
    return cached(cache / f"matmul-{gpu.name}-{half}.json", lambda: list(_trace(table, gpu, half)))


def _trace(table: Path, gpu: Gpu, half: Half) -> Iterator[Point]:
    times: dict[Problem, dict[Config, float]] = defaultdict(dict)
    with gzip.open(table, "rt") as file:
        for row in csv.DictReader(file):
            if row["split"] == half and row["source"] in ("hf", "timm"):
                problem, config = (kind(*(int(row[name]) for name in kind._fields)) for kind in (Problem, Config))
                times[problem][config] = float(row["time_ms"])
    # Each odd alignment needs its own binaries, which the fit can do without. The score takes all kinds.
    problems = [problem for problem in sorted(times) if half == "test" or set(_alignments(problem)) <= {0, _VECTOR}]
    for problem in random.Random(SEED).sample(problems, PROBLEMS[half]):
        for config, ms in times[problem].items():
            yield launch_point(gpu, problem, config, ms)


def launch_point(gpu: Gpu, problem: Problem, config: Config, recorded_ms: float) -> Point:
    alignments = _alignments(problem)
    code, resources = _compile(gpu.capability, alignments, config, problem.K % config.BLOCK_K == 0)
    m, n, k, stride_am, stride_ak, stride_bk, stride_bn = problem
    sizes = (max(m * stride_am, k * stride_ak), max(k * stride_bk, n * stride_bn), m * n)
    pointers = [Pointer(Buffer("abc"[i], (i + 1) << 40, 2 * size, None), 0) for i, size in enumerate(sizes)]
    numbers = [number for number, alignment in zip(problem, alignments, strict=True) if alignment]
    grid = (triton.cdiv(m, config.BLOCK_M) * triton.cdiv(n, config.BLOCK_N), 1, 1)
    work = analyse_launch(*code, grid, [*pointers, *numbers], resources)
    return Point(str(tuple(problem)), str(tuple(config)), recorded_ms, ((resources, work),))


def _alignments(problem: Problem) -> tuple[int, ...]:
    """What a compiler that sees the sizes could use of each: its power of two, or 0 for a stride of 1."""
    m, *others = (math.gcd(number, _VECTOR) for number in problem[:3])
    strides = (0 if stride == 1 else math.gcd(stride, _VECTOR) for stride in problem[3:])
    return (m if problem.stride_am == 1 else _VECTOR, *others, *strides)


@functools.cache
def _compile(
    capability: tuple[int, int], alignments: tuple[int, ...], config: Config, whole_tiles: bool
) -> tuple[tuple[str, str, str], Resources]:
    constants = dict(zip(Config._fields[:3], config, strict=False)) | {"WHOLE_TILES": whole_tiles}
    constants |= {name: 1 for name, alignment in zip(Problem._fields, alignments, strict=True) if not alignment}
    signature = {
        name: "constexpr" if name in constants else "i32" if name in Problem._fields else "*fp16"
        for name in matmul.arg_names
    }
    hints = {(i,): [["tt.divisibility", known]] for i, known in enumerate((16, 16, 16, *alignments)) if known}
    compiled = triton.compile(
        ASTSource(matmul, signature, constants, hints),
        GPUTarget("cuda", 10 * capability[0] + capability[1], 32),
        {"num_warps": config.num_warps, "num_stages": config.num_stages},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    resources = Resources(registers, stack, compiled.metadata.shared, config.num_warps, config.num_stages)
    return (compiled.asm["ttir"], compiled.asm["ttgir"], compiled.asm["ptx"]), resources
