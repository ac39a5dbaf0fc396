"""The GPU's time is told apart from the host's. The virtual GPU has a clock for each."""

import dataclasses

import pytest

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.confirmation import Confirmation, confirm_gain
from teco.evaluation.timing.statistics import Gain
from teco.orchestration.finishing import finisher
from teco.orchestration.optimize import optimize
from teco.records.errors import TecoError
from teco.records.verdict import Fault, Verdict
from tests import scripted_server as scripted
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

# A launch takes the host 300 us, and the GPU 100 us with the original's block size, or 50 us with any other.
SLOW_HOST = """
from teco.worker.virtual import device

device._LAUNCH_HOST_MS = 0.3
device.VirtualDevice._estimate = lambda self, event: self.streams.add_work(0.1 if event.grid[0] == 1 << 15 else 0.05)
"""
WITH_BACKWARD = """
class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: scale(x))
    backward = staticmethod(lambda ctx, gradient: scale(gradient.contiguous()))


def scaled(x):
    y = Scale.apply(x)
    marks = y.grad_fn.next_functions[0][0].metadata
    assert not marks, "its stream is that of an earlier call"
    marks["seen"] = True
    return y


target = scaled
"""
COSTS = "0.006 if event.passed[2][1] == 1 << 20 else 0.001"  # the whole, or a third
THREE_LAUNCHES = (
    "    BLOCK = 32\n    scale_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), BLOCK=BLOCK)",
    "    for a, b in zip(x.view(-1).tensor_split(3), out.view(-1).tensor_split(3)):\n"
    "        scale_kernel[(triton.cdiv(a.numel(), 1024),)](a, b, a.numel(), BLOCK=1024)",
)


def test_a_slow_host_hides_no_gain_and_is_reported(tmp_path, around, small):
    result = optimize(kernel_file(tmp_path, then=SLOW_HOST), dataclasses.replace(small, trials=1), around)
    [case] = result.cases
    assert case.baseline_ms - case.ms == pytest.approx(0.05) and result.speedup == pytest.approx(2, rel=0.05)
    assert case.host_bound and "300 us, estimated. It is host-bound in eager use" in case.host_line(result.timing)


@pytest.mark.parametrize(
    ("device_us", "host_us", "is_taken_back"),
    [
        ((12, 9), (12, 36), True),
        ((40, 30), (20, 40), True),
        ((100, 10), (20, 60), False),
        ((100, 50), (300, 302), False),
    ],
)
def test_added_host_time_counts_only_where_it_sets_the_pace(device_us, host_us, is_taken_back):
    gain = Gain(device_us[0] / 1e3, device_us[1] / 1e3, (1.3, 1.3), 1.0)
    assert Confirmation(gain, host_us).is_taken_back == is_taken_back


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_two_more_launches_are_worth_three_microseconds_only_in_a_graph(
    tmp_path, around, small, monkeypatch, cuda_graph
):
    if not cuda_graph:
        monkeypatch.setattr(finisher, "widening_of", lambda *_, **__: pytest.fail("its guard is not needed"))
    costs = SLOW_HOST.replace("= 0.3", "= 0.012").replace("0.1 if event.grid[0] == 1 << 15 else 0.05", COSTS)

    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("thirds"))
        return scripted.edits(THREE_LAUNCHES) if request.task == "write" else scripted.decides(scripted.prune("n1"))

    with scripted.ScriptedServer(script) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url, trials=0, cuda_graph=cuda_graph)
        result = optimize(kernel_file(tmp_path, then=costs), settings, around)
    assert result.cuda_graph == cuda_graph
    if cuda_graph:
        assert (
            result.cases[0].baseline_ms - result.cases[0].ms == pytest.approx(0.003) and not result.cases[0].host_bound
        )
    else:
        assert result.speedup == 1 and "saves 3.0 us on the GPU" in result.reason and "--cuda-graph" in result.reason
        assert sum("takes that back" in note for note in result.notes) == 1


@pytest.mark.parametrize(
    ("tuned_ms", "is_tuning_right", "winner"),
    [(0.03, True, "tile sizes"), (0.09, True, "thirds"), (0.03, False, "thirds")],
)
def test_more_launches_must_also_beat_plain_tuning_in_eager_use(
    tmp_path, around, small, monkeypatch, tuned_ms, is_tuning_right, winner
):
    """The original takes 500 us. Three launches take the GPU 9 us, and the host 60 us."""

    def verify(self, source, tier="quick", extra=(), real=Evaluator.verify):
        is_wrong = not is_tuning_right and tier == "full" and "tensor_split" not in source
        return Verdict("fail", (Fault("wrong_values", "wrong"),)) if is_wrong else real(self, source, tier, extra)

    monkeypatch.setattr(Evaluator, "verify", verify)
    times = f"0.003 if event.passed[2][1] < 1 << 20 else 0.5 if event.grid[0] == 1 << 15 else {tuned_ms}"
    costs = SLOW_HOST.replace("= 0.3", "= 0.02").replace("0.1 if event.grid[0] == 1 << 15 else 0.05", times)

    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("thirds"))
        return scripted.edits(THREE_LAUNCHES) if request.task == "write" else scripted.decides()

    with scripted.ScriptedServer(script) as server:
        settings = dataclasses.replace(small, model=server.model, base_url=server.url, trials=1)
        result = optimize(kernel_file(tmp_path, then=costs), settings, around)
    assert result.cases[0].strategy == winner
    assert any("saves 21.0 us over tile sizes" in note for note in result.notes) == (winner != "thirds")


def test_host_time_that_no_launch_shows_takes_a_gain_back_too(tmp_path, around, small):
    slow_launch = "lambda self, event: self.streams.add_work(*((0.1, 0) if event.grid[0] == 1 << 15 else (0.05, 0.3)))"
    costs = f"from teco.worker.virtual import device\n\ndevice.VirtualDevice._estimate = {slow_launch}"
    result = optimize(kernel_file(tmp_path, then=costs), dataclasses.replace(small, trials=1), around)
    assert result.speedup == 1 and "saves 50.0 us on the GPU, but its host time of 320 us" in result.reason


def test_a_module_must_be_capturable_where_the_original_is(tmp_path, pool, virtual_gpu):
    waiting = ("    return out", "    torch.cuda.synchronize()\n    return out")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path), gpu=virtual_gpu), pool=pool) as evaluator:
        fault = confirm_gain(evaluator, evaluator.workload.source.replace(*waiting), evaluator.workload.cases[0].case)
    assert fault.kind == "host_sync" and "cannot be captured in a CUDA graph" in fault.message
    setup = EvaluatorSetup(kernel_file(tmp_path, waiting), gpu=virtual_gpu, cuda_graph=True)
    with pytest.raises(TecoError, match="cannot be captured"), open_evaluator(setup, pool=pool):
        pass


def test_a_call_that_waits_for_the_gpu_is_not_called_host_bound(tmp_path, pool, virtual_gpu):
    file = kernel_file(tmp_path, ("    return out", "    torch.cuda.synchronize()\n    return out"), then=SLOW_HOST)
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        confirmed = confirm_gain(evaluator, evaluator.workload.source, evaluator.workload.cases[0].case)
    assert not confirmed.is_host_bound and dataclasses.replace(confirmed, is_capturable=True).is_host_bound


def test_no_call_finds_an_earlier_ones_autograd_graph_so_a_backward_pass_is_captured(tmp_path, pool, any_gpu):
    file = kernel_file(tmp_path, ("randn(size)", "randn(size, requires_grad=True)"), then=WITH_BACKWARD)
    with open_evaluator(EvaluatorSetup(file, gpu=any_gpu, cuda_graph=True), pool=pool) as evaluator:
        assert len(evaluator.baseline[0].launches) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_real_gpu_does_not_time_a_sleeping_host(tmp_path, pool, cuda_graph):
    sleeping = ("    BLOCK = 32", "    __import__('time').sleep(0.002)\n    BLOCK = 1024")
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, sleeping), cuda_graph=cuda_graph), pool=pool) as evaluator:
        assert evaluator.baseline[0].time.ms < 0.5
