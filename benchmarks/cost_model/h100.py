"""The times that the GPU script measured on an H100, as points."""

from benchmarks.cost_model.points import Half, Point
from benchmarks.gpu_run.run import RECORDED_H100, measured_points
from benchmarks.halves import is_held_out


def h100_points(half: Half) -> list[Point]:
    return [point for point in measured_points(RECORDED_H100) if is_held_out(point.group) == (half == "test")]
