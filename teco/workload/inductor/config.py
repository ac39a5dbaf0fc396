"""The block sizes and warp count with which an Inductor kernel is launched as the baseline.

Inductor chooses at run time, often by timing several, and its code does not record the choice. This is one fixed
configuration, after the first that torch 2.11 tries in the usual cases.
"""

import math
from dataclasses import dataclass

from teco.workload.inductor.kernel import InductorKernel

_TILE_SIDES = {2: 32, 3: 16}  # by the number of axes


@dataclass(frozen=True)
class Config:
    blocks: dict[str, int]  # by axis
    num_warps: int
    num_stages: int = 1


def starting_config(kernel: InductorKernel) -> Config:
    if kernel.kind == "template":
        return Config({}, int(kernel.settings.get("num_warps", 4)), int(kernel.settings.get("num_stages", 1)))
    hints = {axis: kernel.hint(axis) for axis in kernel.axes}
    return _pointwise(hints) if kernel.kind == "pointwise" else _reduction(kernel, hints)


def _pointwise(hints: dict[str, int]) -> Config:
    total = math.prod(hints.values())
    side = _TILE_SIDES.get(len(hints)) or _clamp(256, total // 128, 1024)
    wanted = side ** len(hints) // (8 if total < side ** len(hints) else 1)
    blocks = {axis: min(side, hint) for axis, hint in hints.items()}
    for axis in sorted(blocks):  # what a short axis leaves over goes to the others
        blocks[axis] = _clamp(blocks[axis], blocks[axis] * wanted // math.prod(blocks.values()), hints[axis])
    elements = math.prod(blocks.values())
    return Config(blocks, _clamp(4 if elements >= 128 else 1, elements // 256, 8))


def _reduction(kernel: InductorKernel, hints: dict[str, int]) -> Config:
    reduced = [axis for axis in hints if axis.startswith("r")]
    rows, length = hints.get("x", 1), math.prod(hints[axis] for axis in reduced)
    reduction_hint = str(kernel.settings.get("reduction_hint")).removeprefix("ReductionHint.")
    persistent = kernel.kind == "persistent_reduction"
    heavy = rows >= 1024 and sum(kernel.meta("inductor", key) or 0 for key in ("num_load", "num_reduction")) >= 10
    r_block = length if persistent else min(length, 1024 if heavy else 2048)
    if reduction_hint == "OUTER_TINY":
        x_block = max(1, 512 // length if length <= 256 else 1)
    elif persistent and reduction_hint == "OUTER":
        x_block = max(size for size in (1, 8, 32, 128) if size == 1 or (size * length <= 4096 and size <= rows))
    elif persistent and reduction_hint == "INNER" and 256 <= length <= 1024 <= rows and "XBLOCK" in kernel.blocks:
        return Config({**dict.fromkeys(hints, 1), "x": 1024 // length}, num_warps=1)
    elif persistent:
        x_block = 1
    elif reduction_hint == "OUTER" and rows <= 1024:
        x_block, r_block = _clamp(2, rows // 128, 8), min(length, 64)
    elif reduction_hint == "OUTER":
        x_block = 16 if rows <= 32768 else _clamp(64, rows // 4096, 256)
        r_block = min(length, 512 // x_block)
    else:
        x_block = 2 if length <= 2048 else 1
    blocks = {**dict.fromkeys(hints, 1), "x": min(x_block, rows)}
    blocks |= {axis: min(r_block, hints[axis]) for axis in reduced[-1:]}
    elements = r_block if reduction_hint == "INNER" else blocks["x"] * r_block
    register_intensive = heavy or (persistent and reduction_hint != "OUTER_TINY")
    max_warps = (16 if r_block <= 8192 else 32) // (2 if register_intensive else 1)
    return Config(blocks, _clamp(2, elements // 128, max_warps))


def _clamp(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))
