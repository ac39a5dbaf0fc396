"""What a compiled kernel needs and does: the cost model's input."""

import re
from dataclasses import dataclass, field
from typing import Literal

# The stored forms of `KernelWork.guesses`, each for a line.
GUESSED_LOOP = "data decide the trips of the loop on line {}"
GUESSED_BRANCH = "data decide the branch on line {}"
GUESSED_ACCESS = "data decide the addresses or the mask of the access on line {}"
GUESSED_ATOMIC = "the order of the programs decides the result of the atomic on line {}"
GUESSED_CARRY = "the loop on line {} is too long to follow, so the values that it carries are extrapolated"


def guess_kind(guess: str) -> str:
    """A guess without its line or its reason, which differ between two versions of a kernel."""
    return re.sub(r"\(.*\)|\d+", "", guess)


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spill_bytes: int  # per thread
    shared_bytes: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class Instructions:
    """What one warp of an average program executes."""

    total: float = 0.0
    fp32: float = 0.0  # on the FMA units, so 16-bit arithmetic too
    integer: float = 0.0  # also comparisons, selections and logic
    special: float = 0.0  # exponentials, reciprocals and slow conversions
    fp64: float = 0.0
    # Tensor-core flops, scaled to 16-bit inputs. From Hopper on, only groups of warps reach the full rate.
    warp_mma_flops: float = 0.0
    group_mma_flops: float = 0.0
    shared_wavefronts: float = 0.0  # passes through shared memory's banks, of up to 128 bytes each
    conflict_wavefronts: float = 0.0  # those of them that only bank conflicts cause
    barriers: float = 0.0
    round_trips: float = 0.0  # waits for global memory that follow one another, unless prefetched
    chain_cycles: float = 0.0  # the latency of the other instructions that follow one another


@dataclass(frozen=True)
class Phase:
    """One loop without the loops inside it, or all the code outside loops. Totals for an average program."""

    line: int  # of the loop; 0 outside loops
    trips: float
    entries: float  # how often the loop starts
    prefetch: int  # how many trips ahead its loads are requested; 0 when it is not pipelined
    instructions: Instructions
    l1_wavefronts: float = 0.0  # cache lines that its global accesses touch, over all warps
    l2_bytes: float = 0.0  # what passes between the SM and L2
    l2_requests: float = 0.0  # the same, in parts of 128-byte lines


@dataclass(frozen=True)
class Access:
    """One load, store or atomic in the source."""

    kind: Literal["load", "store", "atomic"]
    line: int
    argument: str  # the pointer parameter that it goes through; "" when that is unknown
    bytes: float  # over the whole launch, without masked lanes
    element_bytes: int
    width_bytes: int  # what one thread moves with one instruction; 16 is the widest
    elements_per_thread: int
    coalescing: float  # the useful share of the 32-byte sectors that one instruction of a warp touches
    most_bytes: float | None = None  # if each trip moved its fullest tile. None where the analysis missed a write


@dataclass(frozen=True)
class WorkingSet:
    """The memory that a run of consecutive programs touches."""

    programs: int
    unique_bytes: float  # every byte once
    streamed_bytes: float  # bytes that programs share count once, but again whenever one program rereads them


@dataclass(frozen=True)
class KernelWork:
    """The work of one launch, read from its compiled code and its arguments. Totals over all programs."""

    programs: int
    flops: float = 0.0  # of every kind; the next three are parts of it
    bytes_moved: float = 0.0  # as the source asks for them, so with every repeat
    tensor_flops: float = 0.0
    fma_dot_flops: float = 0.0  # of dots that do not run on tensor cores
    fp64_flops: float = 0.0
    dot_bits: int = 0  # of the narrowest input of any dot
    unique_bytes: float = 0.0  # every byte that is read, once, and every byte that is written, once
    atomic_sectors: float = 0.0  # atomic operations as L2 counts them
    atomic_depth: float = 0.0  # how many of them meet in one sector
    local_array_bytes: int = 0  # the part of Resources.spill_bytes that library code declares: no spill
    imbalance: float = 1.0  # the longest program over the average one
    phases: tuple[Phase, ...] = ()  # the first is the code outside loops
    accesses: tuple[Access, ...] = ()
    working_sets: tuple[WorkingSet, ...] = ()  # growing, up to all programs
    guesses: tuple[str, ...] = ()  # what could not be read, in words
    unmasked: float = 1.0  # the least share of its lanes that a mask on computed values keeps


# "library" is a matrix product or a convolution. The cost of an "unmodelled" one is only known to exceed its bytes.
OperatorRole = Literal["copy", "arithmetic", "library", "random", "unmodelled"]


@dataclass(frozen=True)
class TorchOp:
    """A torch operator that did work on the device during a call."""

    name: str  # "aten.zeros"
    bytes_read: int
    bytes_written: int
    flops: float = 0.0
    dtype: str = "float32"
    role: OperatorRole = "arithmetic"
    launches: int = 1
    line: int = field(default=0, compare=False)  # of the user's code that called it


@dataclass(frozen=True)
class DeviceProperties:
    """An installed GPU, as torch.cuda.get_device_properties and Triton's driver describe it."""

    name: str
    capability: tuple[int, int]  # torch: major, minor
    sm_count: int  # torch: multi_processor_count
    memory_bytes: int  # torch: total_memory
    l2_bytes: int  # torch: L2_cache_size
    max_threads_per_sm: int  # torch: max_threads_per_multi_processor
    max_shared_per_block: int  # Triton: max_shared_mem
    sm_clock_khz: int  # Triton: sm_clock_rate
    memory_clock_khz: int  # Triton: mem_clock_rate
    memory_bus_bits: int  # Triton: mem_bus_width
