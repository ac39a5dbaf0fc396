"""The same findings from made-up counters, alone and laid over a compiled kernel."""

import pytest

from teco.tools.diagnosis import diagnose, diagnose_counters
from teco.tools.ncu import CaseCounters, KernelCounters
from teco.tools.ncu.counters import Metric
from tests.tools.ncu.pages import PLAIN

IDLE = dict(DRAM_PERCENT=20, L2_PERCENT=20)


def kernel(name="copy", without=(), **changes):
    values = {Metric[key]: value for key, value in (PLAIN | changes).items() if key not in without}
    return KernelCounters(name, values[Metric.DURATION_NS] / 1e6, values)


def seen(profile, name=None, **changes):
    """Counters of the profile's own launch."""
    launch = profile.launches[0]
    shape = dict(PROGRAMS=launch.work.programs, THREADS=32 * launch.resources.num_warps)
    return kernel(name or launch.kernel.function, **shape | dict(REGISTERS=launch.resources.registers) | changes)


def report(*kernels):
    return CaseCounters("NVIDIA A100-SXM4-80GB", kernels)


def test_plain_counters_give_no_finding():
    assert diagnose_counters(report(kernel())) == ()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("too_few_programs", dict(PROGRAMS=8, **IDLE), "8 programs of 4 warps for 108 SMs"),
        ("tail_wave", dict(PROGRAMS=112, FIT_BY_SHARED=1, TENSOR_PERCENT=66, **IDLE), "waves of 108"),
        ("low_occupancy", dict(REGISTERS=255, FIT_BY_REGISTERS=2, **IDLE), "255 registers"),
        ("low_occupancy", dict(SHARED_BYTES=81920, FIT_BY_SHARED=2, **IDLE), "80 KB of shared memory"),
        ("small_programs", dict(PROGRAMS=2**21, **IDLE), "512 bytes for 128 threads"),
        ("spills", dict(LOCAL_LOAD_SECTORS=2**24, LOCAL_STORE_SECTORS=2**24), "1.07 GB to and from local memory"),
        ("narrow_access", dict(LOADS=2**23, STORES=2**23), "2 bytes a thread"),
        ("uncoalesced_access", dict(SECTORS=2**28), "8.0 times"),
        ("bank_conflicts", dict(WAVEFRONTS=2**25, IDEAL_WAVEFRONTS=2**22, L1_PERCENT=90), "8.0 times"),
        ("idle_tensor_cores", dict(FP32_PERCENT=80, L2_READ_BYTES=2**33, **IDLE), "uses no tensor cores"),
        ("idle_tensor_cores", dict(TENSOR_PERCENT=20, L1_PERCENT=85, **IDLE), "tensor cores busy 20%"),
        ("fp64", dict(FP64_PERCENT=85, **IDLE), "FP64 units are busy 85%"),
        ("instruction_bound", dict(SM_PERCENT=85, **IDLE), "pipelines are busy 85%"),
        ("unpipelined_loop", dict(PROGRAMS=1728, **IDLE), "152 loads a warp"),
        ("atomics", dict(REDUCTION_SECTORS=2**20, BUSIEST_SLICE_ATOMICS_PERCENT=95, **IDLE), "1,048,576 atomic"),
        ("needless_traffic", dict(L2_READ_BYTES=2**33, L2_PERCENT=90), "8.59 GB from L2 for 537 MB from DRAM"),
        ("launch_bound", dict(DURATION_NS=3200, PROGRAMS=1, **IDLE), "3.2 us"),
        ("at_roofline", dict(DRAM_PERCENT=91), "DRAM runs at 91%"),
        ("at_roofline", dict(TENSOR_PERCENT=88), "tensor cores run at 88%"),
    ],
)
def test_each_finding_comes_from_counters_alone(name, changes, words):
    first = diagnose_counters(report(kernel(**changes)))[0]
    assert first.name == name
    assert words in first.evidence and "(ncu)" in first.evidence and "estimated" not in first.evidence


@pytest.mark.parametrize("missing", [name for name in PLAIN if name != "DURATION_NS"])
def test_a_missing_counter_invents_no_finding(missing):
    assert diagnose_counters(report(kernel(without=[missing]))) == ()


def test_a_report_of_durations_alone_or_of_zeros_gives_no_finding():
    others = PLAIN.keys() - {"DURATION_NS"}
    assert diagnose_counters(report(kernel(without=others), kernel(**dict.fromkeys(others, 0)))) == ()


def test_a_fault_counts_by_its_kernels_share_of_the_time():
    def names(duration):
        return [
            each.name for each in diagnose_counters(report(kernel(), kernel(PROGRAMS=8, DURATION_NS=duration, **IDLE)))
        ]

    assert "too_few_programs" in names(800_000)
    assert names(20_000) == []


@pytest.mark.parametrize("name", [None, "interleaved_renamed"])
def test_ncu_gives_the_numbers_and_the_code_the_line(case, name):
    gpu, profiles = case("interleaved")
    place = diagnose(gpu, profiles)[0].evidence.partition(" uses ")[0]
    counters = report(kernel("at::native::fill", PROGRAMS=7), seen(profiles[0], name, SECTORS=2**28, L2_PERCENT=93))
    [finding] = diagnose(gpu, profiles, [counters])
    assert finding.evidence.startswith(f"{place} touches 8.0 times")
    assert "L2 is busy 93% of the time (ncu)" in finding.evidence and "estimated" not in finding.evidence


def test_ncu_can_clear_a_kernel_of_a_suspicion(case):
    gpu, profiles = case("interleaved")
    assert diagnose(gpu, profiles, [report(seen(profiles[0]))]) == ()


def test_what_a_light_profile_lacks_comes_from_the_code(case):
    gpu, profiles = case("interleaved")
    [finding] = diagnose(
        gpu, profiles, [report(seen(profiles[0], without=["SECTORS", "IDEAL_SECTORS"], L2_PERCENT=93))]
    )
    assert "(compiled code); L2 is busy 93% of the time (ncu)" in finding.evidence


def test_counters_of_another_configuration_are_not_used(case):
    gpu, profiles = case("interleaved")
    assert diagnose(gpu, profiles, [report(seen(profiles[0], PROGRAMS=64))]) == diagnose(gpu, profiles)


def test_ncus_durations_never_meet_estimated_ones(case):
    gpu, profiles = case("tiny_chain")
    launches = [seen(profiles[0], DURATION_NS=2500)] * 8
    [complete], [partial] = (diagnose(gpu, profiles, [report(*some)]) for some in (launches, launches[:3]))
    assert "2.5 us (ncu)" in complete.evidence
    assert partial == diagnose(gpu, profiles)[0]


def test_a_report_of_bytes_without_any_units_activity_is_diagnosed():
    others = PLAIN.keys() - {"DURATION_NS", "DRAM_READ_BYTES", "L2_READ_BYTES"}
    assert diagnose_counters(report(kernel(without=others, L2_READ_BYTES=2**33))) == ()
