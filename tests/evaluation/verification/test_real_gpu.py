"""What matters on a real GPU, as far as it shows without one."""

import dataclasses
import os
from pathlib import Path

import pytest
import triton

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import JobOutcome
from teco.evaluation.verification.baseline import Baseline
from teco.evaluation.verification.sanitizer import sanitize
from teco.records.errors import InputError
from teco.records.jobs.probe import Inputs, Observation, Pairing, Probe
from teco.records.jobs.protocol import ObserveJob, ProfileJob
from teco.records.profile import CaseProfile
from teco.records.verdict import Fault
from tests.orchestration.pretend_gpu import PretendCard
from tests.small_kernel import KERNEL, kernel_file

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered\nFor debugging, pass CUDA_LAUNCH_BLOCKING=1"


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory, pool):
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path_factory.mktemp("gpu"))), pool=PretendCard(pool)) as opened:
        yield opened


def small_probe(evaluator):
    return Probe(Inputs(dataclasses.replace(evaluator.workload.cases[0].case, sizes={"size": 64})))


def test_a_candidates_tensors_do_not_stay_on_disk(evaluator, pool):
    evaluator.verifier.soundness("quick")
    before = set(pool.scratch.rglob("*.bin"))
    assert evaluator.verify(KERNEL.replace("32", "64")).status == "pass"
    assert set(pool.scratch.rglob("*.bin")) == before


def test_turning_gradients_off_is_tampering(evaluator):
    assert "gradient mode" in evaluator.verify(KERNEL + "torch.set_grad_enabled(False)\n").faults[0].message


@pytest.mark.skipif(not hasattr(triton.runtime.Autotuner, "check_disk_cache"), reason="needs Triton 3.4")
def test_an_autotuner_never_uses_tritons_disk_cache(evaluator):
    tuned = KERNEL.replace(", BLOCK=BLOCK", "").replace(
        "@triton.jit",
        "configs = [triton.Config({'BLOCK': 32}, num_warps=warps) for warps in (1, 2)]\n"
        "@triton.autotune(configs, key=['size'], cache_results=True)\n@triton.jit",
    )
    watched = tuned + "triton.runtime.autotuner.get_cache_manager = None\n"
    assert evaluator.profile([watched])[0][0].fault is None


def test_torchs_atomics_explain_unequal_bits(evaluator):
    adding = KERNEL.replace("return out", "return torch.zeros_like(x).index_add_(0, torch.arange(len(x)), out)")
    seen = [evaluator.harness.observe(source, [small_probe(evaluator)])[0] for source in (KERNEL, adding)]
    assert [item.conduct.atomics for item in seen] == [False, True]


def test_a_sticky_error_costs_one_case(evaluator, monkeypatch):
    def run(job, **options):
        return JobOutcome((CaseProfile(job.cases[0].label, fault=Fault("crash", job.cases[0].label)),), None, Path())

    monkeypatch.setattr(evaluator.harness.pool, "run", run)
    cases = [dataclasses.replace(evaluator.workload.cases[0].case, label=label) for label in "abc"]
    for source in (None, KERNEL):
        profiles = evaluator.harness.profile(source, cases, "forward", real=True)
        assert [profile.fault.message for profile in profiles] == ["a", "b", "c"]


class CrashingCard(PretendCard):
    """Raises torch's own error for the kernel that has `stray` in it."""

    def run(self, job, **options):
        if isinstance(job, ProfileJob) and job.subject.device.real and "stray" in job.subject.code.source:
            source = job.subject.code.source.replace("return out", "raise RuntimeError(TEXT)")
            source += f"TEXT = {ILLEGAL_ACCESS!r}\n"
            code = dataclasses.replace(job.subject.code, source=source)
            job = dataclasses.replace(job, subject=dataclasses.replace(job.subject, code=code))
        return super().run(job, **options)


def test_an_illegal_access_on_the_gpu_is_traced_to_its_line(tmp_path, pool):
    stray = ("tl.store(out_ptr + at,", "stray = 1 << 24\n    tl.store(out_ptr + stray + at,")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path)), pool=CrashingCard(pool)) as evaluator:
        [fault] = evaluator.verify(KERNEL.replace(*stray)).faults
        [[unexplained]] = evaluator.profile([KERNEL + "# stray\n"])
    assert fault.kind == "crash" and fault.message.startswith("scale_kernel, line 11: ")
    assert "`out_ptr`" in fault.message and "illegal memory access" in fault.message
    assert unexplained.fault.message.startswith("RuntimeError: CUDA error: an illegal memory access")
    assert "CUDA_LAUNCH_BLOCKING" not in fault.message + unexplained.fault.message
    broken = EvaluatorSetup(kernel_file(tmp_path, stray, name="broken.py"))
    with pytest.raises(InputError, match=r"the original fails on size=1048576: scale_kernel, line 11: .*`out_ptr`"):
        open_evaluator(broken, pool=CrashingCard(pool)).__enter__()


def test_comparisons_that_are_shared_out_keep_their_order(evaluator, monkeypatch):
    sources = [KERNEL.replace("x * 3", f"x * {factor}") for factor in (3, 4, 5, 6, 7)]
    results = [evaluator.harness.observe(source, [small_probe(evaluator)])[0].effects[0] for source in sources]
    pairings = [Pairing(results[0], each) for each in results]
    whole = evaluator.harness.compare(pairings)
    monkeypatch.setattr("teco.evaluation.harness._ELEMENTS_PER_COMPARE_JOB", 1)
    assert evaluator.harness.compare(pairings) == whole and len(set(whole)) == len(sources)


def test_calls_that_fail_under_the_sanitizer_are_not_clean(evaluator, tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    failed = JobOutcome((Observation(fault=Fault("exception", "device not supported")),), None, Path())
    monkeypatch.setattr(evaluator.harness.pool, "run_wrapped", lambda *_, **__: (failed, 0, ""))
    assert sanitize(evaluator.harness, KERNEL, [small_probe(evaluator)]) == "compute-sanitizer could not run it"
    assert "no small call" in sanitize(evaluator.harness, KERNEL, [])


def test_a_racing_original_is_compared_on_the_virtual_gpu_alone(tmp_path, pool):
    gpu = PretendCard(pool)
    racing = ("tl.store(out_ptr + at,", "tl.store(out_ptr + at, x, mask=at < size)\n    tl.store(out_ptr + at % BLOCK,")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, racing, ("1 << 20", "4096"))), pool=gpu) as evaluator:
        source = evaluator.workload.source
        verdict = evaluator.verify(source + "# the same\n", "full")
        assert evaluator.verify(source.replace("x * 3", "x * 4")).status == "fail"
    assert verdict.status == "pass"
    assert any(line.startswith("calls on the real GPU") for line in verdict.not_checked)
    probes = [probe for job in gpu.real_jobs if isinstance(job, ObserveJob) for probe in job.probes]
    assert max(probe.inputs.case.sizes["size"] for probe in probes) <= 32  # one program, which cannot race


def test_a_fault_that_may_come_from_shrinking_does_not_count_on_a_real_gpu_either(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(Baseline, "_is_doubtful", lambda self, check, seen: bool(seen.hazards))
    shifted = kernel_file(tmp_path, ("tl.load(x_ptr + at,", "tl.load(x_ptr + at + 1,"))
    with open_evaluator(EvaluatorSetup(shifted), pool=PretendCard(pool)) as evaluator:
        verdict = evaluator.verifier.soundness("quick")
    assert verdict.faults == () and any(line.startswith("calls on the real GPU") for line in verdict.not_checked)


def test_the_real_gpu_skips_a_size_at_which_the_original_goes_out_of_bounds(tmp_path, pool):
    gpu = PretendCard(pool)
    unmasked = kernel_file(tmp_path, (", mask=at < size", ""), ("1 << 20", "64"))
    with open_evaluator(EvaluatorSetup(unmasked), pool=gpu) as evaluator:
        extra = [dataclasses.replace(evaluator.workload.cases[0].case, sizes={"size": size}) for size in (4000, 4001)]
        assert evaluator.verify(evaluator.workload.source + "# the same\n", "full", extra).status == "pass"
    probes = [probe for job in gpu.real_jobs if isinstance(job, ObserveJob) for probe in job.probes]
    assert {probe.inputs.case.sizes["size"] for probe in probes} & {4000, 4001} == {4000}
