"""TritonBench's recorded A100 times as points, traced the way `teco profile` traces any file."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.cost_model.points import Half, Point, cached, point_of
from benchmarks.halves import is_held_out
from teco.evaluation.machine import Machine
from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.gpus import DEFAULT_GPU
from teco.records.errors import InputError, TecoError
from teco.records.profile import CaseProfile
from teco.records.verdict import Fault
from teco.workload.discovery import read_kernel_file


def tritonbench_points(root: Path, half: Half, cache: Path) -> Iterator[Point]:
    """Every recorded time of one half. Those that cannot be traced say why."""
    with WorkerPool() as pool:
        for results in sorted((root / "performance_metrics/perf_G/golden_results").glob("*.json")):
            if is_held_out(results.stem) == (half == "test"):
                kernel = root / "data/TritonBench_G_v1" / f"{results.stem}.py"
                entries = json.loads(results.read_bytes())
                trace = functools.partial(_trace, kernel, [entry["ms"] for entry in entries], pool)
                points = cached(cache / f"tritonbench-{half}" / results.name, trace) if entries else []
                yield from map(_with_same_inputs, points, (entry["input_size"] for entry in entries))


def _with_same_inputs(point: Point, recorded_inputs: object) -> Point:
    """A few scripts were changed after their times had been recorded."""
    recorded = set(re.findall(r"\[([\d, ]+)\]", json.dumps(recorded_inputs)))
    traced = {shape.replace("x", ", ") for shape in re.findall(r" ([\dx]+) [a-z]", point.label)}
    if recorded and traced and recorded.isdisjoint(traced):
        return replace(point, failure="the script builds other shapes than those that were recorded")
    return point


def _trace(kernel: Path, times: list[float], pool: WorkerPool) -> list[Point]:
    failure = "the performance script's call was not captured"
    profiles: dict[int | None, CaseProfile] = {}
    try:
        specs = Machine(pool, DEFAULT_GPU.name).recorded_specs(read_kernel_file(kernel))
        if len(specs.whole.functions()) > 1:
            raise InputError("its recorded times cover several functions, and a workload has one")
        opened = specs.with_calls()
        points = [specs.whole.calls[key].point for key in opened.written.keys]
        # The scripts time the forward call alone, even where inputs ask for gradients.
        found = opened.harness.profile(None, [item.case for item in opened.workload.cases], "forward", real=False)
        profiles = dict(zip(reversed(points), reversed(found), strict=True))
    except TecoError as error:
        failure = str(error)
    missing = CaseProfile("", fault=Fault("unsupported", failure))
    return [point_of(kernel.stem, ms, profiles.get(index, missing)) for index, ms in enumerate(times)]
