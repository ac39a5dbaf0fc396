"""Findings on real compiled kernels, without ncu."""

import dataclasses
import re
from pathlib import Path

import pytest

from teco.records.profile import CaseProfile
from teco.records.run.strategy import FAMILIES
from teco.records.timing import Duration
from teco.records.verdict import Fault
from teco.tools.diagnosis import diagnose

EXAMPLES = Path(__file__).parents[3] / "examples"
SOURCE = Path(__file__).with_name("faults.py").read_text().splitlines()


def by_name(gpu, profiles):
    return {finding.name: finding for finding in diagnose(gpu, profiles)}


def line_of(mark):
    return next(number for number, text in enumerate(SOURCE, 1) if text.endswith(f"# @{mark}"))


@pytest.mark.parametrize(
    ("name", "faulty", "cured", "family", "words"),
    [
        ("too_few_programs", "four_rows", "many_rows", "split_reduction", "4 programs of 4 warps for 108 SMs"),
        ("tail_wave", "tail", "full_wave", "persistent", "112 programs in waves of 108"),
        ("tail_wave", "uneven", "full_wave", "tile_sizes", "4 of them run 2 while the others finish after 1"),
        ("low_occupancy", "deep_stages", "small_tiles", "warps_and_stages", "limited by 128 KB of shared memory"),
        ("small_programs", "small_blocks", "copy", "rows_per_program", "256 bytes for 128 threads"),
        ("spills", "spilling", "one_pass", "register_pressure", "bytes a thread beyond its"),
        ("narrow_access", "odd_length", "even_length", "mask_elision", "2 bytes an instruction instead of 16"),
        ("uncoalesced_access", "interleaved", "copy", "coalescing", "12% of each 32-byte sector"),
        ("uncoalesced_access", "strided", "odd_length", "coalescing", "in the load through x"),
        ("uncoalesced_access", "gather", "copy", "coalescing", "lets data decide the load through table"),
        ("bank_conflicts", "ieee_transposed", "small_tiles", "tile_sizes", "times the conflict-free number"),
        ("idle_tensor_cores", "ieee", "product", "tensor_cores", "32-bit dots on the FMA units"),
        ("idle_tensor_cores", "ieee", "product", "tensor_cores", "TF32, which needs --allow-lower-precision"),
        ("idle_tensor_cores", "multiply_and_sum", "float32_math", "tensor_cores", "has no dot"),
        ("idle_tensor_cores", "upcast", "product", "native_dot_inputs", "as float16 but feeds its dots float32"),
        ("idle_tensor_cores", "small_tiles", "product", "tile_sizes", "16 flops of dots for each byte"),
        ("fp64", "float64_math", "float32_math", "cheaper_math", "no tensor is float64"),
        ("fp64", "float64_math", "float64_copy", "cheaper_math", "FP64 units"),
        ("instruction_bound", "heavy_math", "float32_math", "cheaper_math", "held up by arithmetic"),
        ("unpipelined_loop", "serial_loop", "pipelined_loop", "pipelining", "each of 1,024 trips"),
        ("unpipelined_loop", "four_rows", "many_rows", "pipelining", "nothing fetched ahead"),
        ("atomics", "atomic_per_row", "atomic_per_tile", "fewer_atomics", "through y"),
        ("needless_traffic", "two_passes", "one_pass", "single_pass", "loading x on lines"),
        ("needless_traffic", "small_tiles", "product", "tile_sizes", "reload a and b"),
        ("needless_traffic", "chain", "copy", "fusion", "3 steps move 3.22 GB for 1.07 GB"),
        ("needless_traffic", "zero_filled", "copy", "remove_host_work", "aten.zeros 537 MB"),
        ("launch_bound", "tiny_chain", "chain", "fusion", "8 launches"),
        ("launch_bound", "tiny", "copy", "remove_host_work", "the only launch"),
        ("at_roofline", "copy", "zero_filled", "skip_work", "peak DRAM rate on the necessary 1.07 GB"),
    ],
)
def test_a_fault_is_found_and_its_cure_ends_the_finding(case, name, faulty, cured, family, words):
    findings = by_name(*case(faulty))
    assert name in list(findings)[:3]
    assert words in findings[name].evidence
    assert family in findings[name].families
    assert name not in by_name(*case(cured))
    for finding in findings.values():
        assert finding.evidence.startswith(f"On name={faulty}, ")
        assert re.search(r"compiled code\)|\(launch trace\)", finding.evidence)
        assert "ncu" not in finding.evidence and "measured" not in finding.evidence
        assert set(finding.families) <= FAMILIES.keys()
        assert 0 < finding.severity <= 1


@pytest.mark.parametrize("name", ["copy", "even_length", "float32_math", "many_rows", "one_pass", "product"])
def test_a_good_kernel_has_no_fault(case, name):
    assert by_name(*case(name)).keys() <= {"at_roofline"}


def test_a_tiny_call_is_not_told_to_launch_more_programs(case):
    assert list(by_name(*case("tiny"))) == ["launch_bound"]


@pytest.mark.parametrize(
    ("faulty", "name", "kernel", "mark"),
    [
        ("odd_length", "narrow_access", "double", "double"),
        ("interleaved", "uncoalesced_access", "interleaved", "interleaved"),
        ("serial_loop", "unpipelined_loop", "row_sums", "row_sums"),
        ("two_passes", "needless_traffic", "normalise_in_passes", "second_pass"),
        ("atomic_per_row", "atomics", "column_sums", "column_sums"),
        ("ieee", "idle_tensor_cores", "product", "product"),
    ],
)
def test_evidence_names_the_kernel_and_the_line(case, faulty, name, kernel, mark):
    assert f"{kernel} (line {line_of(mark)})" in by_name(*case(faulty))[name].evidence


@pytest.mark.parametrize(
    ("resources", "words", "family"),
    [
        (dict(registers=255), "limited by 255 registers a thread", "register_pressure"),
        (dict(num_warps=1), "limited by programs of 1 warp", "warps_and_stages"),
    ],
)
def test_low_occupancy_names_its_limiter(case, resources, words, family):
    gpu, [profile] = case("small_blocks")
    launch = profile.launches[0]
    launch = dataclasses.replace(launch, resources=dataclasses.replace(launch.resources, **resources))
    finding = by_name(gpu, [dataclasses.replace(profile, launches=(launch,))])["low_occupancy"]
    assert words in finding.evidence
    assert finding.families[0] == family


def test_a_busy_share_stays_an_estimate_beside_a_measured_time(case):
    gpu, [profile] = case("two_passes")
    measured = dataclasses.replace(profile, time=Duration(profile.time.ms, "measured"))
    assert "of the time (estimated from the compiled code)" in by_name(gpu, [measured])["needless_traffic"].evidence


def test_a_measurement_at_the_roofline_overrules_a_suspicion(case):
    gpu, [profile] = case("interleaved")
    fast = Duration(profile.io_bytes / (0.96 * gpu.bandwidth_gbps * 1e6), "measured")
    [finding] = diagnose(gpu, [dataclasses.replace(profile, time=fast)])
    assert finding.name == "at_roofline"
    assert "the measured time reaches 96%" in finding.evidence


def test_work_that_data_decide_is_never_called_finished(case):
    gpu, [profile] = case("copy")
    launch = profile.launches[0]
    work = dataclasses.replace(launch.work, guesses=("data decide the trips of the loop on line 3",))
    assert diagnose(gpu, [dataclasses.replace(profile, launches=(dataclasses.replace(launch, work=work),))]) == ()


def test_many_faults_become_five_ranked_findings(case):
    names = ["copy", "four_rows", "tail", "spilling", "interleaved", "float64_math", "atomic_per_row", "serial_loop"]
    gpu = case("copy")[0]
    findings = diagnose(gpu, [case(name)[1][0] for name in names])
    assert len({finding.name for finding in findings}) == len(findings) == 5
    assert findings[-1].name == "at_roofline"
    assert [each.severity for each in findings] == sorted((each.severity for each in findings), reverse=True)
    loops = next(finding for finding in findings if finding.name == "unpipelined_loop")
    assert loops.evidence.startswith("On name=four_rows") and loops.evidence.endswith("Also on 1 other case.")


def test_cases_that_failed_or_could_not_be_read_give_nothing(case):
    gpu, [profile] = case("copy")
    launch = profile.launches[0]
    unread = dataclasses.replace(launch, work=type(launch.work)(launch.work.programs))
    empty = dataclasses.replace(launch, work=type(launch.work)(0))
    profiles = [
        CaseProfile("a", fault=Fault("crash", "")),
        CaseProfile("b"),
        CaseProfile("c", launches=(unread, empty)),
    ]
    assert diagnose(gpu, profiles, [None]) == diagnose(gpu, []) == ()


@pytest.mark.parametrize(
    ("example", "mode", "expected"),
    [
        (
            "softmax",
            "forward",
            {
                "too_few_programs": "rows=8,",
                "small_programs": "128 of a tile's 1,024 lanes",
                "unpipelined_loop": "rows=8,",
                "needless_traffic": "loading x_ptr on lines",
            },
        ),
        (
            "matmul",
            "forward",
            {
                "needless_traffic": "reload a_ptr and b_ptr",
                "idle_tensor_cores": "its tiles",
                "too_few_programs": "m=16,",
            },
        ),
        ("rms_norm", "forward_backward", {"needless_traffic": "aten.zeros"}),
        ("attention", "forward", {"idle_tensor_cores": "its tiles"}),
    ],
)
def test_the_examples(profiled, example, mode, expected):
    findings = by_name(*profiled(EXAMPLES / f"{example}.py", mode=mode))
    assert next(iter(findings)) in expected
    for name, words in expected.items():
        assert words in findings[name].evidence


@pytest.mark.parametrize("change", [{"dot_bits": 16}, {"flops": 5e7, "unique_bytes": 1e3}], ids=["idle dot", "tiny"])
def test_a_hand_written_product_is_reported_only_without_a_dot_and_with_work_to_speak_of(case, change):
    gpu, [profile] = case("multiply_and_sum")
    [launch] = profile.launches
    launch = dataclasses.replace(launch, work=dataclasses.replace(launch.work, **change))
    assert "idle_tensor_cores" not in by_name(gpu, [dataclasses.replace(profile, launches=(launch,))])


def test_what_a_backward_pass_must_read_again_is_no_needless_traffic(evaluator_for, virtual_gpu):
    evaluator = evaluator_for("rms_norm", virtual_gpu)
    profile, tensors = evaluator.baseline[0], evaluator.workload.cases[0].call.tensors()
    assert profile.saved_bytes == sum(meta.bytes for meta in tensors.values())
    forgetful = dataclasses.replace(profile, saved_bytes=0)
    ours, theirs = (by_name(evaluator.gpu, [each])["needless_traffic"].severity for each in (profile, forgetful))
    assert ours < theirs
