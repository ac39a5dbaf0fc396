import collections
import dataclasses
import itertools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from teco.evaluation.harness import Harness
from teco.evaluation.machine import choose_device, read_environment
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.gpus import GpuLost, GpuScheduler, cards_named, turn_on_gpu
from teco.evaluation.runner.pool import JobOutcome, WorkerPool
from teco.records.errors import TecoError
from teco.records.jobs.protocol import Code, DeviceChoice, Environment, InstalledGpu, ProfileJob
from teco.records.profile import CaseProfile
from teco.records.timing import Duration
from teco.records.verdict import Fault
from teco.records.workload import Case
from tests.evaluation.runner.test_pool import running
from tests.orchestration.pretend_gpu import A100, PretendCards
from tests.small_kernel import KERNEL, kernel_file

CASE = Case("cases", 0, "n=1", {"n": 1})
H100 = dataclasses.replace(A100, name="NVIDIA H100 80GB HBM3", capability=(9, 0), sm_count=132)


def new_gpus(count):
    return [InstalledGpu(f"test-{uuid.uuid4().hex}", A100, str(index)) for index in range(count)]


class Clocks:
    """A pool without workers. A source is its own time in ms, which each GPU stretches."""

    def __init__(self, stretches):
        self.gpus = new_gpus(len(stretches))
        self.stretches, self.timed, self.before = stretches, [], lambda index, source: None
        self.harness = Harness(
            self, Code("k.py", "8"), Mock(), DeviceChoice("a100", True), cards=GpuScheduler(self.gpus)
        )

    def on(self, gpu):
        def run(job, patience):
            index, source = int(gpu.visible_as), job.subject.code.source
            fault = self.before(index, source)
            self.timed.append((index, source))
            time = None if fault else Duration(float(source) * self.stretches[index], "measured")
            return JobOutcome((CaseProfile(CASE.label, time=time, fault=fault),), None, Path())

        return Mock(run=run)

    def profile(self, source):
        return self.harness.profile(source, [CASE], "forward", real=True)[0]

    def ms(self, source):
        return self.profile(source).time.ms


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_all_gpus_work_at_once_with_one_job_each():
    clocks, together, inside = Clocks([1, 1, 1]), threading.Barrier(3, timeout=60), collections.Counter()

    def before(index, source):
        inside[index] += 1
        if source != "8":
            together.wait()
        assert inside[index] == 1
        inside[index] -= 1

    clocks.before = before
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(clocks.ms, ["4"] * 9)) == [4] * 9
    assert collections.Counter(clocks.timed) == {(i, s): n for i in range(3) for s, n in (("8", 1), ("4", 3))}


def test_a_faster_gpu_is_no_gain():
    clocks = Clocks([1, 0.5])
    assert clocks.ms(None) == 8
    with turn_on_gpu(clocks.gpus[0].id):
        assert [clocks.ms("8.0"), clocks.ms("2")] == [8, 2]
    assert clocks.timed == [(0, "8"), (1, "8"), (1, "8.0"), (1, "2")]


def test_a_resumed_run_compares_with_the_baseline_of_its_journal():
    clocks = Clocks([0.5])
    assert clocks.ms(None) == 4
    clocks.harness.yardstick.fix(CASE, Duration(8, "measured"))
    assert clocks.ms("2") == 2


def test_a_time_without_the_originals_on_that_gpu_is_dropped():
    clocks = Clocks([1, 0.5])
    clocks.ms(None)
    clocks.before = lambda index, source: Fault("out_of_memory", "") if source == "8" else None
    with turn_on_gpu(clocks.gpus[0].id):
        profile = clocks.profile("2")
    assert profile.time is None and "same GPU" in profile.fault.message


def test_a_lost_gpu_takes_the_original_along_to_the_next():
    def before(index, source):
        if index in lost:
            raise GpuLost

    clocks, lost = Clocks([1, 2]), {0}
    clocks.ms(None)
    clocks.before = before
    assert clocks.ms("2") == 2
    assert clocks.timed == [(0, "8"), (1, "8"), (1, "2")]
    lost.add(1)
    with pytest.raises(TecoError, match="every GPU"):
        clocks.ms("2")


def test_gpus_of_another_model_are_not_mixed_in():
    gpus = (InstalledGpu("a", A100), InstalledGpu("b", H100), InstalledGpu("c", A100))
    environment = Environment("", "", "", A100, "a", gpus)
    found = {name: "".join(gpu.id for gpu in cards_named(name, environment)) for name in (None, "H100", "l40s")}
    assert found == {None: "ac", "H100": "b", "l40s": ""}
    assert choose_device("H100", environment)[1] == DeviceChoice("h100-sxm5-80gb", True, H100)


def test_a_job_and_a_command_see_only_their_gpu(pool):
    bound = pool.on(InstalledGpu("id", visible_as="GPU-7"))
    outcome = bound.run(running("import os; open('seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])"))
    assert (outcome.directory / "seen").read_text() == "GPU-7"
    assert bound.run_command(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], pool.scratch, seconds=60) == (0, "GPU-7")


def test_an_evaluator_uses_whichever_gpu_is_free(tmp_path, pool):
    gpus = new_gpus(2)
    pretend = PretendCards(pool, dict(zip(gpus, (1.0, 0.5), strict=True)))
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path)), pool=pretend) as evaluator, turn_on_gpu(gpus[0].id):
        [[same]] = evaluator.profile([KERNEL + "# the same\n"])
        assert same.time == evaluator.baseline[0].time
    assert [gpu for gpu, job in pretend.turns if isinstance(job, ProfileJob)] == [gpus[0], gpus[1], gpus[1]]


@pytest.mark.gpu
def test_each_installed_gpu_is_cuda_0_to_its_jobs(pool):
    gpus = read_environment(pool).cards
    seen = [read_environment(pool.on(gpu)).cards for gpu in gpus]
    assert [[each.id for each in visible] for visible in seen] == [[gpu.id] for gpu in gpus]
    assert len({gpu.id for gpu in gpus}) == len(gpus) > 0


@pytest.mark.gpu
def test_cuda_visible_devices_is_honoured(pool, monkeypatch):
    gpus = read_environment(pool).cards[::-1][:2]
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpu.visible_as for gpu in gpus))
    with WorkerPool() as narrowed:
        assert read_environment(narrowed).cards == gpus


@pytest.mark.gpu
def test_real_gpus_agree_on_an_unchanged_kernel(tmp_path, pool):
    gpus = cards_named(None, read_environment(pool))
    if len(gpus) < 2:
        pytest.skip("needs two GPUs of one model")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, ("1 << 20", "1 << 26"))), pool=pool) as evaluator:
        sources = [f"{KERNEL}# {number}\n" for number in range(2 * len(gpus))]
        for profile in itertools.chain(*evaluator.profile(sources)):
            assert profile.time / evaluator.baseline[0].time == pytest.approx(1, rel=0.1)
