"""The launch configuration of the original.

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
    side = _TILE_SIDES.get(len(hints)) or _between(256, total // 128, 1024)
    wanted = side ** len(hints) // (8 if total < side ** len(hints) else 1)
    blocks = {axis: min(side, hint) for axis, hint in hints.items()}
    for axis in sorted(blocks):  # what a short axis leaves over goes to the others
        blocks[axis] = _between(blocks[axis], blocks[axis] * wanted // math.prod(blocks.values()), hints[axis])
    elements = math.prod(blocks.values())
    return Config(blocks, _between(4 if elements >= 128 else 1, elements // 256, 8))


def _reduction(kernel: InductorKernel, hints: dict[str, int]) -> Config:
    reduced = [axis for axis in hints if axis.startswith("r")]
    rows, length = hints.get("x", 1), math.prod(hints[axis] for axis in reduced)
    direction = str(kernel.settings.get("reduction_hint")).removeprefix("ReductionHint.")
    persistent = kernel.kind == "persistent_reduction"
    heavy = rows >= 1024 and sum(kernel.meta("inductor", key) or 0 for key in ("num_load", "num_reduction")) >= 10
    step = length if persistent else min(length, 1024 if heavy else 2048)
    if direction == "OUTER_TINY":
        height = max(1, 512 // length if length <= 256 else 1)
    elif persistent and direction == "OUTER":
        height = max(size for size in (1, 8, 32, 128) if size == 1 or (size * length <= 4096 and size <= rows))
    elif persistent and direction == "INNER" and 256 <= length <= 1024 <= rows and "XBLOCK" in kernel.blocks:
        return Config({**dict.fromkeys(hints, 1), "x": 1024 // length}, num_warps=1)
    elif persistent:
        height = 1
    elif direction == "OUTER" and rows <= 1024:
        height, step = _between(2, rows // 128, 8), min(length, 64)
    elif direction == "OUTER":
        height = 16 if rows <= 32768 else _between(64, rows // 4096, 256)
        step = min(length, 512 // height)
    else:
        height = 2 if length <= 2048 else 1
    blocks = {**dict.fromkeys(hints, 1), "x": min(height, rows)}
    blocks |= {axis: min(step, hints[axis]) for axis in reduced[-1:]}
    elements = step if direction == "INNER" else blocks["x"] * step
    most = (16 if step <= 8192 else 32) // (2 if heavy or (persistent and direction != "OUTER_TINY") else 1)
    return Config(blocks, _between(2, elements // 128, most))


def _between(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))
