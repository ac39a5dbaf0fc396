"""What one H100 measured, read with today's code."""

import gzip
import math
import statistics

import pytest

from benchmarks.cost_model.h100 import h100_points
from benchmarks.cost_model.points import estimate_ms
from benchmarks.gpu_run.kernels import EXAMPLES, OWN
from benchmarks.gpu_run.record import MODULE, ORIGINAL, measured_speedup
from benchmarks.gpu_run.run import (
    PROGRAMS_FILE,
    RECORDED_H100,
    append_program,
    measured_points,
    read_programs,
    read_saved,
)
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.hardware.calibration import constants_for
from teco.hardware.cost import model_error
from teco.hardware.gpus import find_gpu, installed_gpu
from teco.hardware.roofline import floor_ms
from teco.records.errors import InputError
from teco.tools.diagnosis import diagnose
from teco.tools.ncu import read_report
from teco.tools.ncu.counters import Metric

H100 = find_gpu("h100")
SOFTMAX, MATMUL = OWN


def test_the_gpu_table_agrees_with_the_card():
    card = read_saved(RECORDED_H100).environment.gpu
    assert installed_gpu(card).name == H100.name
    listed = (H100.sm_count, H100.l2_bytes, H100.max_shared_per_block, H100.clock_mhz * 1000)
    assert listed == (card.sm_count, card.l2_bytes, card.max_shared_per_block, card.sm_clock_khz)
    assert H100.bandwidth_gbps == pytest.approx(card.memory_clock_khz * card.memory_bus_bits / 4e6, rel=0.01)


@pytest.mark.parametrize(
    ("export", "file", "spec", "finding", "evidence"),
    [
        ("ncu.csv", "softmax.py", SOFTMAX.spec, "needless_traffic", "L2 is busy 83% of the time (ncu)"),
        ("ncu_matmul.csv", "matmul.py", MATMUL.spec, "idle_tensor_cores", "tensor cores busy 20% of the time"),
        ("ncu_rms_norm.csv", "rms_norm.py", None, "small_programs", "DRAM is busy 25% of the time (ncu)"),
    ],
)
def test_real_counters_find_their_launches_and_give_the_known_fault(export, file, spec, finding, evidence, pool):
    """RMSNorm's export also holds torch's kernels, and those of the backward pass."""
    counters = read_report(RECORDED_H100 / export)
    assert all(set(kernel.values) == set(Metric) for kernel in counters.kernels) and not counters.notes
    with open_evaluator(EvaluatorSetup(EXAMPLES / file, spec, H100.name), pool=pool) as evaluator:
        found = {each.name: each.evidence for each in diagnose(H100, evaluator.baseline[:1], [counters])}
    assert evidence in found[finding]


def test_the_error_that_teco_states_is_the_cost_models_own():
    points = [point for point in h100_points("test") if point.recorded_ms >= 0.05]
    errors = [math.exp(abs(math.log(estimate_ms(H100, p, constants_for(H100)) / p.recorded_ms))) for p in points]
    stated = model_error(H100)
    assert stated.basis.startswith(f"{len(points)} held-out H100")
    assert stated.median == pytest.approx(statistics.median(errors), abs=0.006)
    assert not {point.group for point in points} & {point.group for point in h100_points("train")}


def test_no_measured_time_would_be_refused_as_impossible():
    points = measured_points(RECORDED_H100)
    assert len(points) > 400 and [p.label for p in points if p.recorded_ms < floor_ms(H100, p.profile)] == []


def test_a_module_that_crashes_has_gained_nothing():
    programs = {(each.kernel, each.program): each for each in read_programs(RECORDED_H100)}
    crashing, working = (
        [programs[name, each] for each in (ORIGINAL, MODULE)] for name in ("decay_cumsum", "triton_mul2")
    )
    assert crashing[1].estimated_speedup > 2 and measured_speedup(*crashing) is None
    assert measured_speedup(*working) == pytest.approx(1 / measured_speedup(*working[::-1]))
    assert measured_speedup(*working) > 1


def test_programs_are_saved_one_by_one_and_a_damaged_file_is_named(tmp_path):
    programs = read_programs(RECORDED_H100)[:2]
    for program in programs:
        append_program(tmp_path, program)
    assert read_programs(tmp_path) == programs
    file = tmp_path / PROGRAMS_FILE
    for damaged in (file.read_bytes()[:-20], b"not compressed", gzip.compress(b"{}")):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read"):
            read_programs(tmp_path)
