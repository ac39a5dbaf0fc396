"""The diagnosis's rules. Each gives a finding whose severity is roughly the share of the time that a fix could save."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from teco.records.text import counted
from teco.tools.diagnosis.facts import SHORTEST_KERNEL_MS, Activity, CallFacts, Fact, KernelFacts, Unit, excess

AT_ROOFLINE = "at_roofline"
WORTH_SAYING = 0.06

_NEAR_THE_ROOFLINE = 0.7
_ALWAYS_WORTH_A_TRY = 0.12  # the least severity of a fault that is certain, when its cost is not
_FEW_WARPS_PER_SM = 8
_CLEAR_SLACK = 0.15  # with less, more warps would only queue
_UNITS: dict[Unit, str] = {
    "dram": "DRAM is",
    "atomics": "L2's atomic units are",
    "l2": "L2 is",
    "l1": "L1 and shared memory are",
    "tensor": "the tensor cores are",
    "fp64": "the FP64 units are",
    "fp32": "the FMA units are",
    "instructions": "the instruction pipelines are",
}


@dataclass(frozen=True)
class Symptom:
    name: str
    severity: float
    evidence: str
    families: tuple[str, ...]
    line: int = 0


def of_kernel(kernel: KernelFacts) -> Iterator[Symptom]:
    """Severities are shares of the kernel's own time."""
    return (symptom for rule in _KERNEL_RULES for symptom in rule(kernel))


def of_call(call: CallFacts) -> Iterator[Symptom]:
    if call.detours:
        families = ("remove_host_work", "fusion") if call.operator_ms else ("fusion",)
        yield Symptom("needless_traffic", call.detours.share, str(call.detours), families)
    durations = call.durations
    starting = sum(min(ms, SHORTEST_KERNEL_MS) for ms in durations) / (sum(durations) or 1.0)
    if starting >= 0.5:
        each = f"{sum(durations) / len(durations) * 1e3:.1f} us ({call.times})"
        fixed = f"about {SHORTEST_KERNEL_MS * 1e3:.0f} us is the cost of any launch"
        if len(durations) == 1:
            evidence = f"the only launch takes {each}, and {fixed}, so the kernel can save only the rest"
            yield Symptom("launch_bound", _ALWAYS_WORTH_A_TRY, evidence, ("remove_host_work", "fixed_config"))
        else:
            evidence = f"{len(durations)} launches take on average {each}, and {fixed}"
            severity = starting * excess(len(durations), 1)
            yield Symptom("launch_bound", severity, evidence, ("fusion", "remove_host_work"))
    if call.roofline and call.roofline.share >= _NEAR_THE_ROOFLINE:
        yield Symptom(AT_ROOFLINE, WORTH_SAYING, f"{call.roofline}: only less work can gain much", ("skip_work",))


def _busy(activity: Activity, *units: Unit) -> str:
    """Of the busiest among the units."""
    unit = max(units, key=activity.of)
    return f"{_UNITS[unit]} busy {activity.of(unit):.0%} of the time ({activity.source})"


def _waste(name: str, fact: Fact, severity: float, consequence: str, *families: str) -> Symptom:
    return Symptom(name, severity, f"{fact}; {consequence}", families, fact.line)


def _too_few_programs(kernel: KernelFacts) -> Iterator[Symptom]:
    grid, activity = kernel.grid, kernel.activity
    if grid is None or grid.programs >= grid.slots:
        return
    idle = excess(grid.sm_count, grid.programs)
    warps = grid.programs * grid.warps / grid.sm_count
    is_starved = warps < _FEW_WARPS_PER_SM and activity.slack() >= _CLEAR_SLACK
    severity = max(min(idle, 1 - activity.of("dram")), activity.slack() if is_starved else 0.0)
    effect = f"so {idle:.0%} of them idle" if idle > 0.2 else f"about {warps:.0f} warps on each to hide latency"
    evidence = (
        f"launches {counted(grid.programs, 'program')} of {counted(grid.warps, 'warp')} "
        f"for {grid.sm_count} SMs, {effect} ({grid.source})"
    )
    yield Symptom("too_few_programs", severity, evidence, ("split_reduction", "finer_grid", "tile_sizes"))


def _tail_wave(kernel: KernelFacts) -> Iterator[Symptom]:
    grid, activity = kernel.grid, kernel.activity
    if grid is None or grid.programs <= grid.sm_count:
        return
    waves, per_sm = grid.programs / grid.slots, grid.programs / grid.sm_count
    uneven, empty = excess(math.ceil(per_sm), per_sm), excess(math.ceil(waves), waves)
    if waves > 1:
        # A thin last wave runs faster than a full one, unless its programs mostly wait.
        lost = uneven + (empty - uneven) * activity.slack()
        shape = f"in waves of {grid.slots:,}, so the last of {math.ceil(waves)} waves is {waves % 1:.0%} full"
    else:
        lost = uneven if activity.slack() < 0.25 else 0.0
        shape = (
            f"on {grid.sm_count} SMs, so {grid.programs % grid.sm_count} of them run {math.ceil(per_sm)} "
            f"while the others finish after {math.floor(per_sm)}"
        )
    if (severity := min(lost, 1 - activity.of("dram"))) >= 0.15:
        evidence = f"runs {grid.programs:,} programs {shape} ({grid.source})"
        yield Symptom("tail_wave", severity, evidence, ("tile_sizes", "persistent", "split_reduction"))


def _low_occupancy(kernel: KernelFacts) -> Iterator[Symptom]:
    grid, activity = kernel.grid, kernel.activity
    if grid is None or grid.programs <= grid.slots or grid.occupancy.fraction > 0.5 or activity.slack() < _CLEAR_SLACK:
        return
    fit = grid.occupancy
    cause, families = {
        "registers": (f"{grid.registers} registers a thread", ("register_pressure", "tile_sizes", "warps_and_stages")),
        "shared_memory": (f"{grid.shared_bytes / 1024:.0f} KB of shared memory", ("warps_and_stages", "tile_sizes")),
    }.get(fit.limiter, (f"programs of {counted(grid.warps, 'warp')}", ("warps_and_stages", "rows_per_program")))
    evidence = (
        f"fits {counted(fit.programs_per_sm, 'program')} on an SM, {fit.fraction:.0%} of its warp slots, limited by "
        f"{cause} ({grid.source}); nothing is busier than {activity.of(activity.busiest):.0%} ({activity.source})"
    )
    yield Symptom("low_occupancy", activity.slack() * (1 - fit.fraction), evidence, families)


def _small_programs(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, grid, activity = kernel.small_programs, kernel.grid, kernel.activity
    if fact and grid and fact.share > 0.5 and grid.programs > 2 * grid.slots:
        severity = fact.share * activity.slack("dram", "l2", "fp64", "tensor", "atomics")
        families = ("rows_per_program", "tile_sizes", "warps_and_stages")
        yield _waste("small_programs", fact, severity, _busy(activity, "dram"), *families)


def _spills(kernel: KernelFacts) -> Iterator[Symptom]:
    if (fact := kernel.spills) and fact.share > 0.02:
        severity = max(_ALWAYS_WORTH_A_TRY, fact.share * (1 - kernel.activity.of("tensor", "fp32", "fp64")))
        yield Symptom("spills", severity, str(fact), ("register_pressure", "tile_sizes", "warps_and_stages"))


def _poor_access(kernel: KernelFacts) -> Iterator[Symptom]:
    scatter, narrow, activity = kernel.scatter, kernel.narrow, kernel.activity
    wasted = scatter.share * activity.of("l1", "l2") if scatter else 0.0
    # Accesses that were split up waste sectors too, and widening them fixes both.
    if narrow and narrow.share > 0.3:
        severity = max(_ALWAYS_WORTH_A_TRY, wasted, narrow.share * activity.slack("dram", "tensor", "fp64") / 2)
        yield Symptom("narrow_access", severity, str(narrow), ("mask_elision", "coalescing"), narrow.line)
    if scatter and scatter.share > 0.3 and not (narrow and narrow.share > 0.7):
        severity = max(wasted, _ALWAYS_WORTH_A_TRY * (1 - activity.of("tensor", "fp64")))
        yield _waste("uncoalesced_access", scatter, severity, _busy(activity, "l1", "l2"), "coalescing")


def _bank_conflicts(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, activity = kernel.conflicts, kernel.activity
    if fact and fact.share > 0.2 and activity.of("l1") > 0.4:
        severity = fact.share * activity.of("l1")
        yield _waste("bank_conflicts", fact, severity, _busy(activity, "l1"), "tile_sizes", "warps_and_stages")


def _unused_tensor_cores(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, activity = kernel.fma_products, kernel.activity
    if fact and fact.share > 0.3 and activity.of("fp32") > activity.of("dram"):
        severity = 0.9 * fact.share * (1 - activity.of("dram"))
        busy = _busy(activity, "fp32")
        if kernel.upcast_dots:
            yield _waste("idle_tensor_cores", fact, severity, busy, "tensor_cores", "native_dot_inputs")
        else:
            price = "tensor cores would round any float32 input to TF32, which needs --allow-lower-precision"
            yield _waste("idle_tensor_cores", fact, severity, f"{busy}; {price}", "tensor_cores")


def _underfed_tensor_cores(kernel: KernelFacts) -> Iterator[Symptom]:
    name, activity, dots = "idle_tensor_cores", kernel.activity, kernel.tensor_dots
    tensor = activity.of("tensor")
    if dots and (upcast := kernel.upcast_dots):
        severity = max(_ALWAYS_WORTH_A_TRY, upcast.share * (1 - activity.of("dram")))
        yield Symptom(name, severity, f"{upcast}, which halves their rate at best", ("native_dot_inputs",), upcast.line)
    elif activity.of("dram") / 2 < tensor < 0.6:
        bottleneck = activity.busiest if activity.slack() < 0.3 and activity.busiest != "tensor" else None
        evidence = f"keeps the tensor cores busy {tensor:.0%} of the time"
        evidence += f", while {_busy(activity, bottleneck)}" if bottleneck else f" ({activity.source})"
        evidence += f"; {dots}" if dots and bottleneck in ("l1", "l2") else ""
        fixes = ("cheaper_math", "mask_elision") if bottleneck in ("instructions", "fp32") else ()
        # With nothing else busy either, another finding names the cause.
        severity = activity.slack("tensor", "dram") * (1 - activity.slack())
        yield Symptom(name, severity, evidence, ("tile_sizes", "warps_and_stages", *fixes), dots.line if dots else 0)


def _fp64(kernel: KernelFacts) -> Iterator[Symptom]:
    activity = kernel.activity
    busy = activity.of("fp64")
    severity = min(busy, excess(busy, activity.of("dram")))
    if fact := kernel.needless_fp64:
        severity = max(severity, _ALWAYS_WORTH_A_TRY if busy > 0.05 else 0.0)
        yield _waste("fp64", fact, severity, _busy(activity, "fp64"), "cheaper_math")
    elif busy > 0.3:
        yield Symptom("fp64", severity, f"computes in float64: {_busy(activity, 'fp64')}", ("cheaper_math",))


def _instruction_bound(kernel: KernelFacts) -> Iterator[Symptom]:
    activity = kernel.activity
    busy, others = activity.of("instructions", "fp32"), activity.of("dram", "l2", "l1", "tensor", "fp64")
    # Tiny programs and products without tensor cores are causes, of which this would be only the effect.
    is_explained = any(fact and fact.share > 0.5 for fact in (kernel.small_programs, kernel.fma_products))
    if busy > max(0.6, 1.2 * others) and not is_explained:
        evidence = f"is held up by arithmetic: {_busy(activity, 'fp32', 'instructions')}"
        yield Symptom("instruction_bound", (busy - others) / 2, evidence, ("cheaper_math", "mask_elision"))


def _unpipelined_loop(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, activity = kernel.serial_loop, kernel.activity
    if fact and activity.waiting > 0.3:
        severity = fact.share * min(activity.waiting, activity.slack())
        consequence = f"waiting takes {activity.waiting:.0%} of the time ({activity.source})"
        yield _waste("unpipelined_loop", fact, severity, consequence, "pipelining", "tile_sizes", "warps_and_stages")


def _atomics(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, activity = kernel.atomics, kernel.activity
    if fact and fact.share and activity.of("atomics") > 0.3:
        severity = activity.of("atomics") * max(0.3, 1 - activity.of("dram"))
        yield _waste("atomics", fact, severity, _busy(activity, "atomics"), "fewer_atomics", "rows_per_program")


def _needless_traffic(kernel: KernelFacts) -> Iterator[Symptom]:
    fact, activity = kernel.repeated_passes or kernel.repeated_tiles, kernel.activity
    if fact is None or fact.share < 0.2 or not activity.busy:
        return
    costs: dict[Unit, float] = {
        "l2": fact.share * activity.of("l2"),
        "dram": min(fact.share, kernel.dram_repeats.share if kernel.dram_repeats else 0.0) * activity.of("dram"),
    }
    unit = max(costs, key=costs.__getitem__)
    if kernel.repeated_passes:
        yield _waste("needless_traffic", fact, costs[unit], _busy(activity, unit), "single_pass")
    # Every tiled kernel reloads its inputs. That matters only where it sets the pace.
    elif activity.of(unit) >= max(0.5, 0.9 * activity.of(activity.busiest)):
        families = ("program_order" if unit == "dram" else "rows_per_program", "tile_sizes")
        if unit == "l2" and activity.of("tensor"):
            families = ("tile_sizes", "program_order")
        yield _waste("needless_traffic", fact, costs[unit], _busy(activity, unit), *families)


_KERNEL_RULES: tuple[Callable[[KernelFacts], Iterator[Symptom]], ...] = (
    _too_few_programs,
    _tail_wave,
    _low_occupancy,
    _small_programs,
    _spills,
    _poor_access,
    _bank_conflicts,
    _unused_tensor_cores,
    _underfed_tensor_cores,
    _fp64,
    _instruction_bound,
    _unpipelined_loop,
    _atomics,
    _needless_traffic,
)
