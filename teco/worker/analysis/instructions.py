"""Turns a basic block of PTX into the demand that it puts on an SM's units, and its critical path."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from teco.records.work import Instructions
from teco.worker.analysis.banks import WAVEFRONT_BYTES, BankConflictCounter
from teco.worker.analysis.ptx import Instruction

# Latencies in cycles, as microbenchmarks of Ampere and Hopper report them.
_ARITHMETIC, _SPECIAL, _SHARED, _TENSOR = 4, 20, 25, 25
_ROUND_TRIP = 10**7  # longer than any chain of arithmetic, so that one sum holds both

_FREE = {"mov", "cvta", "ret", "fence"}  # ptxas folds nearly all of these away
_FLOAT_ARITHMETIC = {"add", "sub", "mul", "fma", "mad"}
_TRANSCENDENTAL = {"ex2", "lg2", "sin", "cos", "tanh", "rcp", "rsqrt", "sqrt", "div"}
_MMA_SHAPE = re.compile(r"\.m(\d+)n(\d+)k(\d+)")
_WARPS_PER_GROUP = 4


def tally(block: Sequence[Instruction], banks: BankConflictCounter) -> Instructions:
    counts: dict[str, float] = defaultdict(float)
    for instruction in block:
        for unit, amount in _demand(instruction.opcode)[0].items():
            counts[unit] += amount
        if instruction.name in ("ld", "st", "ldmatrix", "stmatrix") and ".shared" in instruction.opcode:
            needed, least = banks.wavefronts(instruction)
            counts["shared_wavefronts"] += needed
            counts["conflict_wavefronts"] += needed - least
        elif instruction.opcode.startswith("wgmma.mma") and (shape := _MMA_SHAPE.search(instruction.opcode)):
            # It reads 32 bytes of depth from each column, and from each row unless those are in registers.
            rows = 0 if instruction.operands.count("{") > 1 else int(shape[1])
            counts["shared_wavefronts"] += 32 * (rows + int(shape[2])) / _WARPS_PER_GROUP / WAVEFRONT_BYTES
    counts["round_trips"], counts["chain_cycles"] = divmod(_critical_path(block), _ROUND_TRIP)
    return Instructions(**counts)


@functools.cache
def _demand(opcode: str) -> tuple[Mapping[str, float], int]:
    """The machine instructions that ptxas makes of an opcode, by unit, and their latency."""
    name, *modifiers = opcode.split(".")
    floats = [modifier for modifier in modifiers if re.match(r"b?f\d|tf32|e\dm\d", modifier)]
    if name in _FREE or "param" in modifiers:
        return {}, 0
    if name in ("mma", "wgmma") and (shape := _MMA_SHAPE.search(opcode)):
        return _tensor_demand(name, modifiers, [int(size) for size in shape.groups()])
    if name in ("bar", "barrier"):
        return {"total": 1, "barriers": "warp" not in modifiers}, 0
    if name in ("ld", "ldu", "atom") and not any("shared" in modifier for modifier in modifiers):
        return {"total": 1}, _ROUND_TRIP
    if name in ("shfl", "redux"):
        return {"total": 1, "shared_wavefronts": 1}, _SHARED
    if name in ("ld", "ldmatrix", "atom"):
        return {"total": 1}, _SHARED
    if name in ("st", "stmatrix", "red", "cp", "bra", "wgmma", "mbarrier", "tcgen05"):
        return {"total": 1}, 0
    if "f64" in floats:
        steps = 10 if name in _TRANSCENDENTAL else 1  # by Newton's iteration
        return {"total": steps, "fp64": steps}, 2 * _ARITHMETIC * steps
    if floats and name in _TRANSCENDENTAL:
        refinement = 8 if "rn" in modifiers else 0 if "ftz" in modifiers else 2
        return {"total": 1 + refinement, "special": 1, "fp32": refinement}, _SPECIAL + _ARITHMETIC * refinement
    if name in ("div", "rem"):
        steps = 60 if modifiers[-1].endswith("64") else 16
        return {"total": steps, "integer": steps - 1, "special": 1}, _ARITHMETIC * steps
    if name == "cvt" and len(floats) == 1:
        return {"total": 1, "special": 1}, _SPECIAL
    if floats and (name in _FLOAT_ARITHMETIC or (name == "cvt" and floats[0] == "f32")):
        return {"total": 1, "fp32": 1}, _ARITHMETIC
    steps = 2 if modifiers and modifiers[-1].endswith("64") else 1
    return {"total": steps, "integer": steps}, _ARITHMETIC


def _tensor_demand(name: str, modifiers: list[str], shape: list[int]) -> tuple[Mapping[str, float], int]:
    flops = 2 * math.prod(shape)
    if "f64" in modifiers:
        return {"total": 1, "fp64": flops / 128}, _TENSOR
    if "tf32" in modifiers:
        flops *= 2
    elif not {"f16", "bf16"} & set(modifiers):
        flops //= 2
    if name == "wgmma":
        return {"total": 1, "group_mma_flops": flops / _WARPS_PER_GROUP}, 0
    return {"total": 1, "warp_mma_flops": flops}, _TENSOR


def _critical_path(block: Sequence[Instruction]) -> int:
    """The latency of a block if every unit were free. No load moves above a barrier or an earlier store."""
    ready: dict[str, int] = {}
    longest = last_use = last_barrier = last_store = 0
    for instruction in block:
        opcode = instruction.opcode
        written, read = instruction.registers()
        start = max([ready.get(register, 0) for register in read], default=0)
        if opcode.startswith("bar"):
            last_barrier = last_store = last_use
        elif ".shared" in opcode:
            start = max(start, last_barrier)
        elif ".global" in opcode:
            start = max(start, last_store)
            if not opcode.startswith("ld"):
                last_store = start
        latency = _demand(opcode)[1]
        for register in written:
            ready[register] = start + latency
        if latency or not written:
            last_use = max(last_use, start)
        # An atomic whose result nobody reads is not waited for.
        longest = max(longest, start if opcode.startswith("atom") else start + latency)
    return longest
