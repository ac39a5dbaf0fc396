"""A run's two charts: time against shape, and the roofline."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from teco.hardware.gpus import Gpu
from teco.hardware.roofline import Bound, roofline
from teco.records.results import OptimizedCase
from teco.records.run.state import RunState
from teco.report.html.plot import Band, LogScale, Plot, Point, Series, Tick, compact, slots, thinned, with_shared_labels
from teco.report.summary import ORIGINAL, case_results

_COLOURS = 5  # as many as the style sheet has
_ELEMENTS = "elements in all tensors"


@dataclass(frozen=True)
class Share:
    """The fraction of the roofline that one case reaches, before and after."""

    case: str
    bound: Bound
    before: float
    after: float


def colours(state: RunState) -> dict[str, str]:
    """A CSS class for each strategy that has a case."""
    names = dict.fromkeys(case.strategy for case in case_results(state) if case.strategy != ORIGINAL)
    return {ORIGINAL: "original"} | {name: f"c{index % _COLOURS}" for index, name in enumerate(names)}


def time_plot(state: RunState, gpu: Gpu | None) -> Plot:
    cases, timing, styles = case_results(state), state.started.timing, colours(state)
    axis, sizes = _shape_axis(state, cases)
    order = sorted(range(len(cases)), key=sizes.__getitem__)
    lines: list[tuple[str, str, Sequence[float | None]]] = []
    if gpu:
        lines.append(("roofline, from the datasheet", "limit", [roofline(gpu, p).ms for p in state.started.baseline]))
    for each in state.finished.chosen if state.finished else ():
        name, times = state.nodes[each.node].step.strategy.name, [t.ms if t else None for t in each.leader.times]
        if sum(map(bool, times)) > len(each.cases):  # or the module's line would hide it
            lines.append((f"{name} alone", f"alone {styles.get(name, 'original')}", times))
    lines.append((ORIGINAL, "original", [case.baseline_ms for case in cases]))
    if len(styles) > 1:
        lines.append((_new_name(state), "new", [case.ms for case in cases]))
    y, xs = LogScale(ms for _, _, times in lines for ms in times if ms), slots(len(cases))

    def series(name: str, style: str, times: Sequence[float | None]) -> Series:
        points = tuple(
            Point(x, y(ms), f"{name} on {cases[index].case}: {ms:.4g} ms") if (ms := times[index]) else None
            for x, index in zip(xs, order, strict=True)
        )
        return Series(name, style, points, dots=style != "limit" or len(cases) == 1)

    bands, start = [], 0.0
    for (name, regime), same in itertools.groupby((cases[index].strategy, cases[index].regime) for index in order):
        end = start + 100 * len(list(same)) / len(cases)
        bands.append(Band(round(start, 2), round(end, 2), f"{name}: {regime}" if regime else name, styles[name]))
        start = end
    ticks = thinned([Tick(x, compact(sizes[index])) for x, index in zip(xs, order, strict=True)])
    shown = tuple(series(*line) for line in lines)
    return Plot(timing, f"cases, by {axis}", "ms per call", ticks, y.ticks(), shown, tuple(bands))


def roofline_plot(state: RunState, gpu: Gpu) -> Plot | None:
    """Both versions are credited with the original's work, so a gain is a step straight up. None without arithmetic."""
    counted, bits = [], 16
    for number, (case, profile) in enumerate(zip(case_results(state), state.started.baseline, strict=True), 1):
        limit = roofline(gpu, profile)
        flops = limit.necessary_flops or sum(launch.work.flops for launch in profile.launches)
        bits = min([bits, *(launch.work.dot_bits for launch in profile.launches if launch.work.dot_bits)])
        if flops > 0 and limit.necessary_bytes > 0:
            counted.append((number, case, flops / limit.necessary_bytes, flops / 1e9))
    if not counted:
        return None
    peak, slope = gpu.tensor_tflops * 16 / bits, gpu.bandwidth_gbps / 1e3
    x = LogScale([*(intensity for _, _, intensity, _ in counted), 2 * peak / slope])
    rates = [gigaflops / ms for _, case, _, gigaflops in counted for ms in (case.baseline_ms, case.ms)]
    y = LogScale([*rates, peak, x.low * slope])

    def roof(name: str, style: str, rate: float, corners: Sequence[float]) -> Series:
        return Series(name, style, tuple(Point(x(at), y(min(rate, at * slope))) for at in corners), dots=False)

    def dots(name: str, style: str, times: Sequence[float]) -> Series:
        points = with_shared_labels(
            Point(x(intensity), y(work / ms), f"{name} on {case.case}: {work / ms:.3g} TFLOP/s", str(number))
            for (number, case, intensity, work), ms in zip(counted, times, strict=True)
        )
        return Series(name, style, points, line=False)

    ridge, fp32 = peak / slope, gpu.fp32_tflops
    series = [roof(f"{slope:.3g} TB/s, {peak:.0f} TFLOP/s on tensor cores", "roof", peak, (x.low, ridge, x.high))]
    if x.low * slope < fp32 < peak:
        series.append(roof(f"{fp32:.3g} TFLOP/s in float32", "limit", fp32, (fp32 / slope, x.high)))
    series.append(dots(ORIGINAL, "original", [case.baseline_ms for _, case, _, _ in counted]))
    if len(colours(state)) > 1:
        series.append(dots(_new_name(state), "new", [case.ms for _, case, _, _ in counted]))
    return Plot(state.started.timing, "flops per necessary byte", "TFLOP/s", x.ticks(), y.ticks(), tuple(series))


def roofline_shares(state: RunState, gpu: Gpu) -> list[Share]:
    limits = [roofline(gpu, profile) for profile in state.started.baseline]
    return [
        Share(case.case, limit.bound, min(1.0, limit.ms / case.baseline_ms), min(1.0, limit.ms / case.ms))
        for case, limit in zip(case_results(state), limits, strict=True)
    ]


def _new_name(state: RunState) -> str:
    return "emitted module" if state.finished else "best so far, unconfirmed"


def _shape_axis(state: RunState, cases: Sequence[OptimizedCase]) -> tuple[str, list[int]]:
    """The size that the dispatcher's guards test, or else the one that best tells the cases apart."""
    calls = [item.call for item in state.started.workload.cases]
    sizes = [call.sizes() for call in calls]
    axes = {name: [each[name] for each in sizes] for name in sizes[0] if all(name in each for each in sizes)}
    axes[_ELEMENTS] = [sum(tensor.numel for tensor in call.tensors().values()) for call in calls]

    def merit(name: str) -> tuple[bool, int]:
        distinct = len(set(axes[name]))
        return distinct > 1 and any(name in case.regime for case in cases), distinct

    best = max(axes, key=merit)
    if len(set(axes[best])) == 1:
        return "number", list(range(1, len(cases) + 1))
    return best, axes[best]
