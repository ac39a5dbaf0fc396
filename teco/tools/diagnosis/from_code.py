"""Facts from the compiled code and the launch trace. Counts are read; times and busy shares are estimated."""

import math
from collections import defaultdict

from teco.hardware.cost import Estimate, Limit, estimate_launch, estimate_torch_op
from teco.hardware.gpus import Gpu
from teco.hardware.occupancy import WARP_SIZE
from teco.hardware.roofline import roofline
from teco.records.profile import CaseProfile, Launch
from teco.records.text import counted
from teco.records.work import GUESSED_ACCESS, GUESSED_LOOP, Access, KernelWork
from teco.tools.diagnosis.facts import (
    Activity,
    CallFacts,
    Fact,
    Grid,
    KernelFacts,
    Source,
    Unit,
    amount,
    excess,
    small_programs,
)

_CODE: Source = "compiled code"
_ESTIMATED: Source = "estimated from the compiled code"
_LIMITS: dict[Unit, tuple[Limit, ...]] = {
    "dram": ("dram",),
    "atomics": ("atomics",),
    "l2": ("l2",),
    "l1": ("l1_and_shared",),
    "tensor": ("tensor",),
    "fp64": ("fp64",),
    "fp32": ("fp32",),
    "instructions": ("issue", "integer", "special"),
}
_NARROW_BYTES, _WIDEST_BYTES = 4, 16
_FEWEST_TRIPS = 4  # a shorter loop has nothing to overlap
_LEAST_PRODUCT_FLOPS = 1e8  # fewer take no longer than a launch
_PRODUCT_REUSE, _PRODUCT_FLOPS_PER_BYTE = 4, 20  # a sum of products reads its inputs many times


def call_facts(gpu: Gpu, profile: CaseProfile) -> CallFacts:
    return CallFacts(
        case=profile.case,
        kernels=tuple(_kernel_facts(gpu, launch) for launch in profile.launches if launch.work.programs),
        operator_ms=tuple(estimate_torch_op(gpu, op) for op in profile.torch_ops),
        times=_ESTIMATED,
        roofline=_roofline(gpu, profile),
        detours=_intermediate_traffic(gpu, profile),
    )


def _roofline(gpu: Gpu, profile: CaseProfile) -> Fact | None:
    limit = roofline(gpu, profile)
    depends_on_data = any(_is_data_dependent(launch.work) for launch in profile.launches)
    if profile.time is None or limit.bound == "launch" or depends_on_data:
        return None
    work, peak = amount(limit.necessary_bytes), "DRAM"
    if limit.bound == "compute":
        work, peak = f"{limit.necessary_flops / 1e9:.3g} GFLOP", "tensor-core"
    text = f"the {profile.time.timing} time reaches {limit.share:.0%} of the peak {peak} rate on the necessary {work}"
    return Fact(limit.share, text, _CODE)


def _intermediate_traffic(gpu: Gpu, profile: CaseProfile) -> Fact | None:
    steps: dict[str, float] = defaultdict(float)
    for launch in profile.launches:
        steps[launch.kernel.function] += launch.work.unique_bytes
    for op in profile.torch_ops:
        steps[op.name] += op.bytes_read + op.bytes_written
    moved, count = sum(steps.values()), len(profile.launches) + len(profile.torch_ops)
    necessary = profile.io_bytes + profile.saved_bytes
    if profile.time is None or count < 2 or moved <= necessary or not profile.io_bytes:
        return None
    largest = sorted((name for name in steps if steps[name] > moved / 20), key=steps.__getitem__, reverse=True)[:4]
    text = f"{count} steps move {amount(moved)} for {amount(necessary)} of arguments and results"
    text += ", with the backward pass reading the arguments again" * bool(profile.saved_bytes)
    text += "".join(f"{',' if name != largest[0] else ':'} {name} {amount(steps[name])}" for name in largest)
    least_ms = (moved - necessary) / (gpu.bandwidth_gbps * 1e6)
    is_known = not any(launch.work.guesses for launch in profile.launches)
    return Fact(min(1.0, least_ms / profile.time.ms), text, "launch trace" if is_known else _ESTIMATED)


def _kernel_facts(gpu: Gpu, launch: Launch) -> KernelFacts:
    work, used = launch.work, launch.resources
    estimate = estimate_launch(gpu, used, work)
    shares = {limit: min(1.0, ms / estimate.ms) for limit, ms in estimate.limits.items()}
    busy = {unit: max(shares.get(limit, 0.0) for limit in limits) for unit, limits in _LIMITS.items()}
    repeats, by_passes = _repeats(work)
    return KernelFacts(
        name=launch.kernel.function,
        line=launch.kernel.line,
        ms=estimate.ms,
        grid=Grid(
            work.programs, used.num_warps, used.registers, used.shared_bytes, estimate.occupancy, gpu.sm_count, _CODE
        ),
        activity=Activity(busy, shares.get("latency", 0.0), _ESTIMATED),
        spills=_spills(launch, estimate),
        scatter=_scatter(work),
        conflicts=_conflicts(launch),
        atomics=_atomics(work),
        narrow=_narrow(work),
        serial_loop=_serial_loop(work),
        small_programs=_small_programs(launch),
        repeated_passes=repeats if by_passes else None,
        repeated_tiles=None if by_passes else repeats,
        dram_repeats=Fact(
            excess(estimate.dram_bytes, work.unique_bytes), f"{amount(estimate.dram_bytes)} reach DRAM", _ESTIMATED
        ),
        fma_products=_fma_products(work),
        tensor_dots=_tensor_dots(work),
        upcast_dots=_upcast_dots(launch),
        needless_fp64=_needless_fp64(launch),
    )


def _spills(launch: Launch, estimate: Estimate) -> Fact:
    work, used = launch.work, launch.resources
    threads = work.programs * used.num_warps * WARP_SIZE
    traffic = estimate.spill_bytes * threads * max(1.0, sum(phase.trips for phase in work.phases))
    text = f"spills {estimate.spill_bytes:,} bytes a thread beyond its {used.registers} registers"
    return Fact(excess(traffic + work.bytes_moved, work.bytes_moved), text, _CODE)


def _scatter(work: KernelWork) -> Fact | None:
    plain = [access for access in work.accesses if access.coalescing and access.kind != "atomic"]
    if not plain:
        return None
    wasted = [access.bytes / access.coalescing - access.bytes for access in plain]
    worst = plain[wasted.index(max(wasted))]
    text = f"uses {worst.coalescing:.0%} of each 32-byte sector that a warp touches in {_named(worst)}"
    if GUESSED_ACCESS.format(worst.line) in work.guesses:
        text = f"lets data decide {_named(worst)}, so each lane may touch a 32-byte sector of its own"
    return Fact(excess(work.bytes_moved + sum(wasted), work.bytes_moved), text, _CODE, worst.line)


def _is_data_dependent(work: KernelWork) -> bool:
    """Whether unknown data decide how much work there is, and not only where it is."""
    return bool(set(work.guesses) - {GUESSED_ACCESS.format(access.line) for access in work.accesses})


def _source_of_counts(work: KernelWork) -> Source:
    return _ESTIMATED if work.guesses else _CODE


def _narrow(work: KernelWork) -> Fact | None:
    narrow = [access for access in work.accesses if _could_be_wider(work, access)]
    if not narrow or not work.bytes_moved:
        return None
    worst = max(narrow, key=lambda access: access.bytes / access.width_bytes)
    text = (
        f"moves {counted(worst.width_bytes, 'byte')} an instruction instead of {_WIDEST_BYTES} in {_named(worst)}: "
        "the compiler cannot prove its addresses aligned, or its mask constant over that many"
    )
    return Fact(sum(access.bytes for access in narrow) / work.bytes_moved, text, _CODE, worst.line)


def _could_be_wider(work: KernelWork, access: Access) -> bool:
    is_guessed = GUESSED_ACCESS.format(access.line) in work.guesses
    if access.kind == "atomic" or access.width_bytes > _NARROW_BYTES or is_guessed:
        return False
    # Under an awkward mask, a thread still holds 16 neighbouring bytes, and takes them one element at a time.
    # Unlike a stride, that leaves no gaps in memory.
    is_split_run = (
        math.isclose(access.coalescing, access.width_bytes / _WIDEST_BYTES, rel_tol=0.15)
        and work.unique_bytes < 1.2 * work.bytes_moved
    )
    holds_enough = access.elements_per_thread * access.element_bytes >= _WIDEST_BYTES
    return holds_enough and (access.coalescing > 0.7 or is_split_run)


def _conflicts(launch: Launch) -> Fact | None:
    phases, warps = launch.work.phases, launch.resources.num_warps
    shared = warps * sum(phase.instructions.shared_wavefronts for phase in phases)
    extra = warps * sum(phase.instructions.conflict_wavefronts for phase in phases)
    if not shared > extra > 0:
        return None
    worst = max(phases, key=lambda phase: phase.instructions.conflict_wavefronts)
    text = f"needs {shared / (shared - extra):.1f} times the conflict-free number of passes through shared memory"
    return Fact(extra / (shared + sum(phase.l1_wavefronts for phase in phases)), text, _CODE, worst.line)


def _atomics(work: KernelWork) -> Fact | None:
    atomics = [access for access in work.accesses if access.kind == "atomic"]
    if not atomics or not work.bytes_moved:
        return None
    worst = max(atomics, key=lambda access: access.bytes)
    text = f"makes {work.atomic_sectors:,.0f} atomic updates of 32-byte sectors, {work.atomic_depth:,.0f} to each"
    text += f", through {worst.argument}" * bool(worst.argument)
    return Fact(sum(access.bytes for access in atomics) / work.bytes_moved, text, _source_of_counts(work), worst.line)


def _serial_loop(work: KernelWork) -> Fact | None:
    """Gives a share of 0 when there is no such loop, so that ncu's guess does not replace it."""
    if not work.phases:
        return None
    waits = sum(phase.instructions.round_trips for phase in work.phases)
    waiting = [phase for phase in work.phases[1:] if phase.instructions.round_trips]
    loops = [phase for phase in waiting if phase.trips >= _FEWEST_TRIPS * phase.entries > 0]
    if not loops:
        return Fact(0.0, "has no loop that waits for its loads", _CODE)
    worst = max(loops, key=lambda phase: phase.instructions.round_trips)
    guessed = GUESSED_LOOP.format(worst.line) in work.guesses
    trips = "each trip" if guessed else f"each of {worst.trips / worst.entries:,.0f} trips"
    fetched = "although others are fetched ahead" if worst.prefetch else "with nothing fetched ahead"
    text = f"waits for {'some' if worst.prefetch else 'its'} loads on {trips} of a loop, {fetched}"
    text += f", as in {counted(len(loops) - 1, 'other loop')}" * (len(loops) > 1)
    return Fact(sum(phase.instructions.round_trips for phase in loops) / waits, text, _CODE, worst.line)


def _small_programs(launch: Launch) -> Fact | None:
    work, threads = launch.work, launch.resources.num_warps * WARP_SIZE
    if not work.accesses or _is_data_dependent(work):
        return None
    largest = max(work.accesses, key=lambda access: access.bytes)
    # Repeated passes over one row count once, and rows that programs share count for each of them.
    per_argument: dict[tuple[str, str], float] = defaultdict(float)
    for access in work.accesses:
        key = (access.argument or str(access.line), access.kind)
        per_argument[key] = max(per_argument[key], access.bytes / work.programs)
    size = max(sum(per_argument.values()), work.unique_bytes / work.programs)
    text = f"gives each of {work.programs:,} programs only {amount(size)} for {threads} threads"
    lanes = largest.elements_per_thread * threads
    filled = largest.bytes / largest.element_bytes / work.programs
    if largest.elements_per_thread > 1 and filled <= lanes / 2:
        return small_programs(size, f"{text}, and fills {filled:,.0f} of a tile's {lanes:,} lanes", _CODE, largest.line)
    return small_programs(size, text, _CODE)


def _repeats(work: KernelWork) -> tuple[Fact | None, bool]:
    """What is fetched more than once, and whether several loads of one argument are the cause."""
    loads: dict[str, list[Access]] = defaultdict(list)
    for access in work.accesses:
        if access.kind == "load":
            loads[access.argument or str(access.line)].append(access)
    if not loads or not work.unique_bytes:
        return None, False
    most = max(loads.values(), key=lambda accesses: sum(access.bytes for access in accesses))
    # L1 may serve some of the repeats, and sectors that are only partly used are another finding.
    moved = min(work.bytes_moved, work.programs * sum(phase.l2_bytes for phase in work.phases))
    total = sum(access.bytes for access in most)
    lines = sorted({access.line for access in most if access.bytes > total / 10})
    once = work.bytes_moved - total + max(access.bytes for access in most)
    by_passes = len(lines) > 1 and once < 2 * work.unique_bytes
    heavy = [each for each in loads.values() if sum(access.bytes for access in each) > total / 2]
    name = " and ".join(dict.fromkeys(each[0].argument or "an input" for each in ([most] if by_passes else heavy[:3])))
    text = f"moves {amount(moved)} through L2 for {amount(work.unique_bytes)} of data, "
    text += f"loading {name} on lines {', '.join(map(str, lines))}" if by_passes else f"as programs reload {name}"
    line = lines[1] if by_passes else max(most, key=lambda access: access.bytes).line
    return Fact(excess(moved, work.unique_bytes), text, _source_of_counts(work), line), by_passes


def _fma_products(work: KernelWork) -> Fact:
    line = max(work.phases, key=lambda phase: phase.instructions.fp32).line if work.phases else 0
    if work.fma_dot_flops:
        dots = "its dots" if work.tensor_flops else f"{work.dot_bits}-bit dots"  # the narrowest may be another
        text = f"runs {work.fma_dot_flops / 1e9:.3g} GFLOP of {dots} on the FMA units"
        return Fact(work.fma_dot_flops / work.flops, text, _source_of_counts(work), line)
    is_product = (
        not (work.dot_bits or work.tensor_flops)  # a dot that these inputs never reach counts too
        and not work.fp64_flops
        and work.flops > _LEAST_PRODUCT_FLOPS
        and work.bytes_moved > _PRODUCT_REUSE * work.unique_bytes
        and work.flops > _PRODUCT_FLOPS_PER_BYTE * work.unique_bytes
    )
    text = f"has no dot, yet does {work.flops / 1e9:.3g} GFLOP on inputs that it reuses as a matrix product would"
    return Fact(float(is_product), text, _source_of_counts(work), line)


def _tensor_dots(work: KernelWork) -> Fact | None:
    if not (work.tensor_flops and work.bytes_moved and work.phases):
        return None
    busiest = max(work.phases, key=lambda phase: phase.instructions.warp_mma_flops + phase.instructions.group_mma_flops)
    text = f"its tiles give {work.tensor_flops / work.bytes_moved:.0f} flops of dots for each byte that they move"
    return Fact(work.tensor_flops / work.flops, text, _CODE, busiest.line)


def _upcast_dots(launch: Launch) -> Fact | None:
    work = launch.work
    loads = [access for access in work.accesses if access.kind == "load"]
    halves = [access for access in loads if launch.pointers.get(access.argument) in ("float16", "bfloat16")]
    if work.dot_bits != 32 or sum(each.bytes for each in halves) <= 0.9 * sum(each.bytes for each in loads):
        return None
    worst = max(halves, key=lambda access: access.bytes)
    text = f"loads {worst.argument} as {launch.pointers[worst.argument]} but feeds its dots float32"
    return Fact(0.5, text, _CODE, worst.line)


def _needless_fp64(launch: Launch) -> Fact | None:
    work = launch.work
    if not work.fp64_flops or "float64" in launch.pointers.values():
        return None
    line = max(work.phases, key=lambda phase: phase.instructions.fp64).line
    share = min(1.0, work.fp64_flops / work.flops)
    return Fact(share, f"does {share:.0%} of its arithmetic in float64, though no tensor is float64", _CODE, line)


def _named(access: Access) -> str:
    return f"the {access.kind}" + f" through {access.argument}" * bool(access.argument)
