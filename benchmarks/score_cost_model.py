"""Scores the cost model on the held-out halves of the recorded times."""

import json
from collections.abc import Sequence

import numpy as np

from benchmarks.cost_model.h100 import h100_points
from benchmarks.cost_model.matmul import A100, H100, matmul_points
from benchmarks.cost_model.metrics import Accuracy, Times, accuracy, groups, ranking, recorded, trusted_gain
from benchmarks.cost_model.options import parse_options
from benchmarks.cost_model.points import Point, estimate_ms
from benchmarks.cost_model.tritonbench import tritonbench_points
from teco.hardware.calibration import ERRORS_FILE, CostModelError, constants_for, held_out_errors
from teco.hardware.gpus import DEFAULT_GPU, GPUS, Gpu
from teco.hardware.roofline import floor_ms
from teco.records import codec

LONG_MS = 0.05


def estimates(gpu: Gpu, points: Sequence[Point]) -> Times:
    return np.array([estimate_ms(gpu, point, constants_for(gpu)) for point in points])


def report(title: str, points: Sequence[Point], estimated: Times) -> Accuracy:
    score = accuracy(recorded(points), estimated)
    print(f"{title}: {score.points} points, median error {score.median:.3f}x, {score.within_2x:.1%} within 2x")
    return score


def score_tritonbench(points: Sequence[Point]) -> Accuracy:
    long = [point for point in points if point.recorded_ms >= LONG_MS]
    traced = [point for point in long if not point.failure]
    estimated = estimates(DEFAULT_GPU, traced)
    score = report(f"TritonBench from 50 us, {len(groups(traced))} kernels", traced, estimated)
    naive = np.array([max(point.io_bytes, 1) / (DEFAULT_GPU.bandwidth_gbps * 1e6) for point in traced])
    report("  bytes over bandwidth", traced, naive)
    report("  with untraced points as misses", long, np.array([
        1e-9 if point.failure else estimate_ms(DEFAULT_GPU, point, constants_for(DEFAULT_GPU)) for point in long
    ]))  # fmt: skip
    untraced = [point for point in long if point.failure]
    for group in groups(untraced):
        print(f"    {len(group)} of {untraced[group[0]].group}: {untraced[group[0]].failure}")
    for group in groups(traced):
        if not 0.5 <= (ratio := np.median(estimated[group] / recorded(traced)[group])) <= 2:
            print(f"  {traced[group[0]].group}: {len(group)} estimates at {ratio:.2g} of the recorded time")
    refused = sum(point.recorded_ms < floor_ms(DEFAULT_GPU, point.profile) for point in points if not point.failure)
    print(f"  recorded times that the hardware's floor would refuse: {refused}")
    short = [point for point in points if point.recorded_ms < LONG_MS and not point.failure]
    report("TritonBench under 50 us", short, estimates(DEFAULT_GPU, short))
    return score


def score_h100(points: Sequence[Point]) -> Accuracy:
    gpu = GPUS[H100.name]
    long, short = ([each for each in points if (each.recorded_ms >= LONG_MS) == is_long] for is_long in (True, False))
    score = report(f"H100 from 50 us, {len(groups(long))} kernels", long, estimates(gpu, long))
    report("H100 under 50 us", short, estimates(gpu, short))
    return score


def main() -> None:
    options = parse_options(__doc__)
    scores = {H100: score_h100(h100_points("test"))}
    if not options.only_h100:
        scores[A100] = score_tritonbench(list(tritonbench_points(options.tritonbench, "test", options.cache)))
    errors = dict(held_out_errors())
    for gpu, general in scores.items():
        points = matmul_points(options.data, gpu, "test", options.cache)
        estimated = estimates(gpu, points)
        report(f"matmul on {gpu.name}", points, estimated)
        order, gain = ranking(points, estimated), trusted_gain(points, estimated)
        print(
            f"  {order.problems} problems: median Spearman {order.spearman:.3f}, best of the top three "
            f"{order.top_three:.3f}x, top one {order.top_one:.3f}x; gains hold from {gain:.2f}x"
        )
        basis = f"{general.points} held-out {gpu.name.partition('-')[0].upper()} times"
        margin = round(max(gain, general.median), 2)
        errors[gpu.name] = CostModelError(round(general.median, 2), round(general.within_2x, 2), margin, basis)
    if options.write:
        ERRORS_FILE.write_text(json.dumps(codec.encode(errors), indent=2) + "\n")


if __name__ == "__main__":
    main()
