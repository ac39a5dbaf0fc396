"""Checks that no estimate beats the bandwidth, on TritonBench-G's timed calls and on the even vLLM tasks.

    uv run python -m benchmarks.estimate_floor [--tritonbench ROOT] [--vllm ARENA/tasks/triton2triton/vllm]

It exits with 1 if an estimate is too short for the necessary bytes that L2 cannot hold. Those bytes come from the
same analysis as the estimate, so it also lists what is too short for the whole tensors, as a gather rightly may be.
"""

import argparse
import functools
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.cost_model.options import DEFAULT_CACHE
from benchmarks.cost_model.points import Point, cached, estimate_ms, point_of
from benchmarks.cost_model.tritonbench import tritonbench_points
from benchmarks.halves import is_held_out
from teco.evaluation.machine import Machine
from teco.evaluation.recorded_specs import record_command
from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.calibration import constants_for
from teco.hardware.gpus import DEFAULT_GPU
from teco.hardware.roofline import roofline
from teco.records.errors import TecoError
from teco.workload.discovery import read_called_file


def vllm_points(tasks: Path, cache: Path) -> Iterator[Point]:
    with WorkerPool() as pool:
        for task in sorted(tasks.iterdir()):
            if not is_held_out(task.name):
                yield from cached(cache / "vllm" / f"{task.name}.json", functools.partial(_trace, task, pool))


def _trace(task: Path, pool: WorkerPool) -> list[Point]:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(task, Path(folder) / task.name)  # its script writes a report
        command = (sys.executable, str(copy / "scripts/task_runner.py"), "correctness")
        try:
            file = read_called_file(next((copy / "source").glob("*.py")), None)
            recording = record_command(file, command, DEFAULT_GPU.name, pool.new_folder(), lambda status: None)
            opened = Machine(pool, DEFAULT_GPU.name).recorded_specs(file, recording, "command").with_calls()
            profiles = opened.harness.profile(
                None, [item.case for item in opened.workload.cases], "forward", real=False
            )
            return [point_of(task.name, 0.0, profile) for profile in profiles]
        except TecoError as error:
            return [Point(task.name, "", 0.0, failure=str(error))]


def report(title: str, points: Sequence[Point]) -> int:
    """How many estimates are impossible. They are the model's own, before the evaluator applies its floor."""
    gpu, traced = DEFAULT_GPU, [point for point in points if not point.failure]

    def is_too_short(ms: float, size: float) -> bool:
        return ms < (size - gpu.l2_bytes) / (gpu.bandwidth_gbps * 1e6)

    timed = [(point, estimate_ms(gpu, point, constants_for(gpu))) for point in traced]
    impossible = [point for point, ms in timed if is_too_short(ms, roofline(gpu, point.profile).necessary_bytes)]
    partial = [point for point, ms in timed if is_too_short(ms, point.io_bytes)]
    print(
        f"{title}: {len(traced)} estimates of {len({point.group for point in traced})} kernels, "
        f"{sum(point.io_bytes > gpu.l2_bytes for point in traced)} with more data than L2 holds; "
        f"{len(impossible)} beat the bandwidth on the necessary bytes, and {len(partial)} on the whole tensors"
    )
    for name in dict.fromkeys(point.group for point in impossible + partial):
        own = [point for point in impossible + partial if point.group == name]
        recorded = sum(is_too_short(point.recorded_ms, point.io_bytes) for point in own if point.recorded_ms)
        print(f"  {name}: {len(own)} estimates, and {recorded} of their recorded times")
    return len(impossible)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tritonbench", type=Path)
    parser.add_argument("--vllm", type=Path)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="shared with score_cost_model")
    options, impossible = parser.parse_args(), 0
    if not (options.tritonbench or options.vllm):
        parser.error("give --tritonbench or --vllm")
    if options.tritonbench:
        points = [
            point
            for half in ("train", "test")
            for point in tritonbench_points(options.tritonbench, half, options.cache)
        ]
        impossible += report("TritonBench-G", points)
    if options.vllm:
        impossible += report("vLLM", list(vllm_points(options.vllm, options.cache)))
    sys.exit(bool(impossible))


if __name__ == "__main__":
    main()
