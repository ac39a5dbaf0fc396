"""Reads the GPU script's output again with today's code, on any machine, and scores the cost model on it.

python -m benchmarks.gpu_run.replay OUT [--refit [--write]]
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cost_model.fitting import fit
from benchmarks.cost_model.metrics import Accuracy, Times, accuracy, groups, recorded
from benchmarks.cost_model.points import Point, estimate_ms
from benchmarks.gpu_run.record import MODULE, ORIGINAL, TimedProgram, measured_speedup
from benchmarks.gpu_run.run import measured_points, read_programs, read_saved
from teco.evaluation.machine import choose_device
from teco.hardware import calibration
from teco.hardware.calibration import Constants, CostModelError, constants_for
from teco.hardware.cost import model_error
from teco.hardware.gpus import Gpu
from teco.records import codec
from teco.records.errors import InputError, TecoError
from teco.records.timing import geometric_mean
from teco.tools.ncu.report import read_report


def held_out_estimates(gpu: Gpu, points: Sequence[Point]) -> Times:
    """Each half of the kernels is estimated with constants that were fitted to the other half."""
    halves = [[index for group in groups(points)[start::2] for index in group] for start in (0, 1)]
    estimated = np.empty(len(points))
    for seen, unseen in (halves, halves[::-1]):
        constants = _refit(gpu, [points[index] for index in seen])
        estimated[unseen] = [estimate_ms(gpu, points[index], constants) for index in unseen]
    return estimated


def _score(title: str, points: Sequence[Point], estimated: Times) -> Accuracy:
    score = accuracy(recorded(points), estimated)
    print(f"{title}: {score.points} times, median error {score.median:.2f}x, {score.within_2x:.0%} within 2x")
    return score


def _refit(gpu: Gpu, points: Sequence[Point]) -> Constants:
    return fit(constants_for(gpu), gpu, (), points)


def _compare_gains(programs: Sequence[TimedProgram], files: int | None) -> None:
    originals = {each.kernel: each for each in programs if each.program == ORIGINAL}
    modules = [each for each in programs if each.program == MODULE]
    gains = [(each.estimated_speedup or 1.0, measured_speedup(originals[each.kernel], each)) for each in modules]
    for module, (estimated, measured) in zip(modules, gains, strict=True):
        print(
            f"{module.kernel:28}{estimated:.2f}x estimated, " + (f"{measured:.2f}x measured" if measured else "fails")
        )
    if gains:
        gains += [(1.0, 1.0)] * ((files or 0) - len(gains))
        estimated, measured = (geometric_mean([each or 1.0 for each in side]) for side in zip(*gains, strict=True))
        print(f"{len(gains)} files, with failures as 1.0: {estimated:.2f}x estimated, {measured:.2f}x measured")


def _write(gpu: Gpu, constants: Constants, score: Accuracy) -> None:
    # So few configs cannot vouch for a smaller margin.
    margin = round(max(model_error(gpu).margin, score.median), 2)
    basis = f"{score.points} held-out {gpu.display_name} times"
    error = CostModelError(round(score.median, 2), round(score.within_2x, 2), margin, basis)
    for file, entry in ((calibration.CONSTANTS_FILE, constants), (calibration.ERRORS_FILE, error)):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {gpu.name: codec.encode(entry)}, indent=2) + "\n")


def replay(folder: Path, *, refit: bool = False, write: bool = False, files: int | None = None) -> None:
    report = read_saved(folder)
    if (folder / "ncu.csv").exists():
        print("ncu.csv has counters of", ", ".join(each.name for each in read_report(folder / "ncu.csv").kernels))
    if not (points := measured_points(folder)):
        raise InputError(f"{folder} has no measured configs. They come from the part `rivals`, on a real GPU")
    gpu, _ = choose_device(None, report.environment)
    _compare_gains(read_programs(folder), files)
    before = _score(gpu.name, points, np.array([estimate_ms(gpu, point, constants_for(gpu)) for point in points]))
    if not (refit or write):
        return
    if len(groups(points)) < 2:
        raise InputError("a refit needs two kernels, so that it can be scored on one that it has not seen")
    after = _score("refitted, on kernels that the fit has not seen", points, held_out_estimates(gpu, points))
    constants = _refit(gpu, points)
    print(json.dumps(dataclasses.asdict(constants), indent=2))
    if write and after.median >= before.median:
        raise TecoError("nothing was written, as the refit is no better")
    if write:
        _write(gpu, constants, after)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run.replay", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that the script wrote")
    parser.add_argument("--refit", action="store_true", help="fit the constants to these times")
    parser.add_argument("--write", action="store_true", help="ship the refit for this GPU, if it scores better")
    parser.add_argument("--files", type=int, help="how many the estimated runs had, with those that gained nothing")
    options = parser.parse_args()
    try:
        replay(options.out, refit=options.refit, write=options.write, files=options.files)
    except TecoError as error:
        print(f"replay: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
