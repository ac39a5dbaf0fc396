"""Facts from ncu's counters, alone or laid over those from the compiled code."""

from collections.abc import Mapping
from dataclasses import replace

from teco.hardware.occupancy import WARP_SIZE, Limiter, Occupancy
from teco.tools.diagnosis.facts import (
    Activity,
    CallFacts,
    Fact,
    Grid,
    KernelFacts,
    Unit,
    amount,
    excess,
    small_programs,
)
from teco.tools.ncu.counters import CaseCounters, KernelCounters, Metric

Values = Mapping[Metric, float]

_SECTOR_BYTES = 32
_UNITS: dict[Unit, tuple[Metric, ...]] = {
    "dram": (Metric.DRAM_PERCENT,),
    "atomics": (Metric.ATOMICS_PERCENT, Metric.BUSIEST_SLICE_ATOMICS_PERCENT),
    "l2": (Metric.L2_PERCENT,),
    "l1": (Metric.L1_PERCENT,),
    "tensor": (Metric.TENSOR_PERCENT,),
    "fp64": (Metric.FP64_PERCENT,),
    "fp32": (Metric.FP32_PERCENT,),
    "instructions": (Metric.SM_PERCENT,),
}
_LIMITERS: dict[Limiter, Metric] = {
    "warps": Metric.FIT_BY_WARPS,
    "blocks": Metric.FIT_BY_BLOCKS,
    "registers": Metric.FIT_BY_REGISTERS,
    "shared_memory": Metric.FIT_BY_SHARED,
}
_LOADS_OF_A_LOOP = 32  # a warp that makes this many is taken to loop
_ACCESSES_WORTH_WIDENING = 16  # of one warp


def report_facts(counters: CaseCounters) -> CallFacts:
    kernels = tuple(map(_kernel_facts, counters.kernels))
    return CallFacts("", kernels, (), "ncu", roofline=_roofline(kernels))


def with_counters(call: CallFacts, counters: CaseCounters) -> CallFacts:
    """A launch keeps its facts from the code unless ncu saw that very kernel, in the same configuration."""
    rest = [_kernel_facts(kernel) for kernel in counters.kernels]
    pairs: list[tuple[KernelFacts, KernelFacts | None]] = []
    for kernel in call.kernels:
        # A kernel in an emitted module may have been renamed.
        alike = sorted(filter(lambda seen: _is_same(kernel, seen), rest), key=lambda seen: seen.name != kernel.name)
        pairs.append((kernel, rest.pop(rest.index(alike[0])) if alike else None))
    if all(seen for _, seen in pairs):
        kernels = tuple(replace(_overlaid(kernel, seen), ms=seen.ms) for kernel, seen in pairs if seen)
        return replace(call, kernels=kernels, operator_ms=tuple(seen.ms for seen in rest), times="ncu")
    return replace(call, kernels=tuple(_overlaid(kernel, seen) if seen else kernel for kernel, seen in pairs))


def _is_same(kernel: KernelFacts, seen: KernelFacts) -> bool:
    ours, theirs = kernel.grid, seen.grid
    if not (ours and theirs) or (ours.programs, ours.registers) != (theirs.programs, theirs.registers):
        return False
    # Warp specialisation adds warps, so an equal name is enough.
    return ours.warps == theirs.warps or kernel.name == seen.name


def _overlaid(kernel: KernelFacts, seen: KernelFacts) -> KernelFacts:
    """ncu knows better what happened, and the code knows its own structure and its lines."""

    def located(measured: Fact | None, read: Fact | None) -> Fact | None:
        return replace(measured, line=read.line) if measured and read and read.share else measured or read

    return replace(
        kernel,
        grid=seen.grid,
        activity=seen.activity if seen.activity.busy else kernel.activity,
        spills=located(seen.spills, kernel.spills),
        scatter=located(seen.scatter, kernel.scatter),
        conflicts=located(seen.conflicts, kernel.conflicts),
        atomics=located(seen.atomics, kernel.atomics),
        serial_loop=kernel.serial_loop or seen.serial_loop,
    )


def _roofline(kernels: tuple[KernelFacts, ...]) -> Fact:
    """Without the workload, the work that the kernels do stands in for the necessary work."""
    total = sum(kernel.ms for kernel in kernels)
    dram, tensor = (sum(k.ms * k.activity.of(unit) for k in kernels) / total for unit in ("dram", "tensor"))
    share, unit = max((dram, "DRAM runs"), (tensor, "the tensor cores run"))
    return Fact(share, f"{unit} at {share:.0%} of the peak rate, though some of that work may be needless", "ncu")


def _kernel_facts(kernel: KernelCounters) -> KernelFacts:
    values, grid = kernel.values, _grid(kernel.values)
    activity = _activity(values)
    return KernelFacts(
        name=kernel.name,
        line=0,
        ms=kernel.ms,
        grid=grid,
        activity=activity,
        spills=_spills(values),
        scatter=_scatter(values),
        conflicts=_conflicts(values),
        atomics=_atomics(values),
        repeated_tiles=_repeats(values),
        fma_products=_fma_products(values, activity),
        narrow=_narrow(values, grid) if grid else None,
        serial_loop=_serial_loop(values, grid) if grid else None,
        small_programs=_small_programs(values, grid) if grid else None,
    )


def _total(values: Values, *metrics: Metric) -> float:
    return sum(values.get(metric, 0.0) for metric in metrics)


def _grid(values: Values) -> Grid | None:
    sizes = [round(values.get(each, 0)) for each in (Metric.PROGRAMS, Metric.THREADS, Metric.SM_COUNT)]
    limits = {limiter: round(values[metric]) for limiter, metric in _LIMITERS.items() if metric in values}
    if not (all(sizes) and limits and values.get(Metric.WARP_SLOTS)):
        return None
    programs, threads, sm_count = sizes
    warps, limiter = -(-threads // WARP_SIZE), min(limits, key=limits.__getitem__)
    resident = limits[limiter] * warps
    fit = Occupancy(limits[limiter], resident, resident / values[Metric.WARP_SLOTS], limiter)
    registers, shared = (round(values.get(each, 0)) for each in (Metric.REGISTERS, Metric.SHARED_BYTES))
    return Grid(programs, warps, registers, shared, fit, sm_count, "ncu")


def _activity(values: Values) -> Activity:
    busy = {
        unit: min(1.0, max(known) / 100)
        for unit, metrics in _UNITS.items()
        if (known := [values[metric] for metric in metrics if metric in values])
    }
    cycles = values.get(Metric.CYCLES_PER_INSTRUCTION)
    return Activity(busy, min(1.0, _total(values, Metric.MEMORY_STALL_CYCLES) / cycles) if cycles else 0.0, "ncu")


def _spills(values: Values) -> Fact | None:
    if Metric.LOCAL_LOAD_SECTORS not in values:
        return None
    local = _total(values, Metric.LOCAL_LOAD_SECTORS, Metric.LOCAL_STORE_SECTORS)
    others = _total(values, Metric.SECTORS)
    text = (
        f"moves {amount(local * _SECTOR_BYTES)} to and from local memory, "
        f"at {_total(values, Metric.REGISTERS):.0f} registers a thread"
    )
    return Fact(excess(local + others, others), text, "ncu")


def _scatter(values: Values) -> Fact | None:
    if not (ideal := values.get(Metric.IDEAL_SECTORS)):
        return None
    sectors = _total(values, Metric.SECTORS)
    text = f"touches {sectors / ideal:.1f} times the 32-byte sectors that coalesced accesses would"
    return Fact(excess(sectors, ideal), text, "ncu")


def _conflicts(values: Values) -> Fact | None:
    if Metric.IDEAL_WAVEFRONTS not in values:
        return None
    passes, ideal = _total(values, Metric.WAVEFRONTS), values[Metric.IDEAL_WAVEFRONTS]
    others = _total(values, Metric.LOADS, Metric.STORES)
    text = f"needs {passes / max(ideal, 1):.1f} times the conflict-free number of passes through shared memory"
    return Fact(excess(passes + others, ideal + others), text, "ncu")


def _atomics(values: Values) -> Fact | None:
    if Metric.ATOMIC_SECTORS not in values:
        return None
    sectors = _total(values, Metric.ATOMIC_SECTORS, Metric.REDUCTION_SECTORS)
    share = sectors / max(sectors, _total(values, Metric.SECTORS), 1)
    return Fact(share, f"makes {sectors:,.0f} atomic updates of 32-byte sectors", "ncu")


def _narrow(values: Values, grid: Grid) -> Fact | None:
    requests, ideal = _total(values, Metric.LOADS, Metric.STORES), _total(values, Metric.IDEAL_SECTORS)
    if not ideal or requests < _ACCESSES_WORTH_WIDENING * grid.programs * grid.warps:
        return None
    width = ideal * _SECTOR_BYTES / (requests * WARP_SIZE)
    is_narrow = width < 5 and _total(values, Metric.SECTORS) < 1.5 * ideal
    return Fact(float(is_narrow), f"moves {width:.2g} bytes a thread in an average access, of a possible 16", "ncu")


def _serial_loop(values: Values, grid: Grid) -> Fact | None:
    if Metric.ASYNC_LOADS not in values:
        return None
    loads = _total(values, Metric.LOADS) / (grid.programs * grid.warps)
    is_serial = loads >= _LOADS_OF_A_LOOP and not values[Metric.ASYNC_LOADS]
    return Fact(float(is_serial), f"makes {loads:,.0f} loads a warp, none of them asynchronous", "ncu")


def _small_programs(values: Values, grid: Grid) -> Fact | None:
    if not (ideal := values.get(Metric.IDEAL_SECTORS)):
        return None
    # Bulk copies are no accesses of a warp, and show only in the traffic from L2.
    size = max(ideal * _SECTOR_BYTES, _total(values, Metric.L2_READ_BYTES)) / grid.programs
    text = f"gives each of {grid.programs:,} programs only {amount(size)} for {grid.warps * WARP_SIZE} threads"
    return small_programs(size, text, "ncu")


def _repeats(values: Values) -> Fact | None:
    if not (from_dram := values.get(Metric.DRAM_READ_BYTES)):
        return None
    from_l2 = _total(values, Metric.L2_READ_BYTES)
    return Fact(excess(from_l2, from_dram), f"reads {amount(from_l2)} from L2 for {amount(from_dram)} from DRAM", "ncu")


def _fma_products(values: Values, activity: Activity) -> Fact | None:
    if "tensor" not in activity.busy:
        return None
    reuses = _total(values, Metric.L2_READ_BYTES) > 4 * _total(values, Metric.DRAM_READ_BYTES)
    is_product = reuses and activity.of("fp32") > 0.3 and not activity.of("tensor")
    return Fact(float(is_product), "uses no tensor cores, yet reuses its inputs as a matrix product would", "ncu")
