"""Whole runs that start from PyTorch code."""

import dataclasses
import io
import json
import sys
from pathlib import Path

import pytest
from rich.console import Console

from teco.commands.bench.suite import Bench
from teco.evaluation.runner.pool import JobOutcome
from teco.orchestration.optimize import optimize, resume
from teco.records.errors import InputError
from teco.records.jobs.protocol import ProfileJob
from teco.records.profile import CaseProfile
from teco.records.timing import Duration
from teco.report.bench_progress import BenchProgress
from tests.orchestration.pretend_gpu import PretendCard
from tests.torch_problems import definition, problem

pytestmark = pytest.mark.usefixtures("unwidened")

COUNTING = """
from triton.runtime.interpreter import InterpretedFunction
launches, run = [], InterpretedFunction.run
InterpretedFunction.run = lambda *args, **kwargs: launches.append(1) or run(*args, **kwargs)
try:
{calls}
finally:
    InterpretedFunction.run = run
"""

AS_THE_SUITE_CALLS_IT = """\
    old, new, x = m.Model(24), m.ModelNew(24).eval(), torch.rand(5, 24)
    new.load_state_dict(old.state_dict())
    result = [torch.allclose(new(x), old(x), atol=1e-5), len(launches)]
    torch.set_autocast_enabled(True)
    new(x)
    torch.set_autocast_enabled(False)
    result.append(len(launches))
"""


@pytest.fixture
def once(small):
    return dataclasses.replace(small, iterations=0)


def test_a_problem_gets_a_model_new_that_launches_triton_even_without_a_gain(tmp_path, around, once, child):
    file = problem(tmp_path, "self.linear(x).relu()", "self.linear = nn.Linear(cols, cols)")
    result = optimize(file, once, around)
    assert (result.speedup, result.patch, result.suite.met) == (1.0, None, True)
    assert result.torch.launches_triton and result.torch.baselines == ("eager",) and "eager torch" in result.reason
    assert 0 < result.cases[0].triton_share < 0.1
    assert child.run(Path(result.module).read_text(), COUNTING.format(calls=AS_THE_SUITE_CALLS_IT)) == [True, 1, 1]
    assert resume(result.run_id, lambda settings: settings, around).cases[0].ms == pytest.approx(result.cases[0].ms)


@pytest.mark.slow
def test_a_definition_gets_a_solution_file(tmp_path, around, small, child):
    result = optimize(definition(tmp_path / "scaled rows"), small, around)
    assert result.speedup > 1.5 and result.suite.met and Path(result.module).name == "scaled_rows_optimized.py"
    solution = json.loads(Path(result.solution).read_text())
    [source] = solution["sources"]
    assert (solution["definition"], solution["spec"]["entry_point"]) == ("scaled_rows_h4096", f"{source['path']}::run")
    calls = "    y = m.run(torch.ones(7, 4096).bfloat16(), torch.ones(2048).bfloat16(), 0.5)\n"
    calls += "    result = [list(y.shape), len(launches)]"
    assert child.run(source["content"], COUNTING.format(calls=calls)) == [[7, 2048], 1]


@pytest.mark.slow
def test_a_commands_calls_of_a_torch_module_give_a_patch(tmp_path, around, once):
    (file := tmp_path / "layer.py").write_text(
        "import torch\n\n\ndef swish(x):\n    return x * x.sigmoid()\n\n\n"
        "class Layer(torch.nn.Module):\n    def forward(self, x):\n        return swish(x) + 1\n"
    )
    call = "import torch, layer; layer.Layer()(torch.randn(4096, 2048, device='cuda'))"
    result = optimize(file, dataclasses.replace(once, command=(sys.executable, "-c", call)), around)
    assert result.target == "Layer.forward" and result.speedup > 2
    assert not any(line.startswith("-") for line in Path(result.patch).read_text().splitlines()[2:])


TRANSFORMED = """\
    x = torch.rand(5, 24, requires_grad=True)
    m.f(x).sum().backward()
    result = [len(launches)]
    from torch.autograd import forward_ad
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(m.f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    gradients = torch.vmap(torch.func.grad(lambda x: m.f(x).sum()))(x[None])[0]
    result += [torch.allclose(each, x.grad, atol=1e-5) for each in (tangent, gradients)] + [len(launches)]
    try:
        torch.autograd.grad(m.f(x).sum(), x, create_graph=True)
    except NotImplementedError as error:
        result.append("second derivative" in str(error))
"""


@pytest.mark.slow
def test_torchs_transforms_get_the_torch_code_and_a_second_derivative_is_refused(tmp_path, around, once, child):
    (file := tmp_path / "k.py").write_text(
        "import torch\n\ndef f(x):\n    return (x * 2).sigmoid() * x\n\n"
        "target, cases = f, [dict(rows=4096, cols=4096)]\n"
        "def inputs(rows, cols):\n    return torch.randn(rows, cols, requires_grad=True)\n"
    )
    module = Path(optimize(file, once, around).module).read_text()
    assert child.run(module, COUNTING.format(calls=TRANSFORMED)) == [2, True, True, 2, True]


@pytest.mark.slow
def test_a_guard_knows_torchs_functions_and_names_one_that_it_cannot_know(tmp_path, around, once, child):
    result = optimize(problem(tmp_path, "self.act(x) * 2 + 1", "self.act = F.mish"), once, around)
    calls = "    new = m.ModelNew(24)\n    new(x)\n    new.act = torch.tanh\n    new(x)\n    result = len(launches)"
    assert child.run(Path(result.module).read_text(), COUNTING.format(calls=calls)) == 1
    result = optimize(problem(tmp_path, "self.act(x) * 2 + 1", "self.act = lambda x: x.exp()"), once, around)
    assert "no guard can recognise the value of self.act" in result.reason


@pytest.mark.slow
def test_no_gain_is_estimated_over_an_operator_that_is_not_modelled(tmp_path, around, once):
    result = optimize(problem(tmp_path, "(x * 2 + 1).exp().sin().topk(4).values"), once, around)
    assert result.torch.launches_triton and result.speedup == 1.0 and "aten.topk" in result.reason
    assert result.cases[0].ms >= result.cases[0].baseline_ms


def test_an_operator_without_a_lowering_is_named_in_one_line(tmp_path, around, once):
    with pytest.raises(InputError, match=r"^[^\n]*no Triton for aten\.sort[^\n]*$"):
        optimize(problem(tmp_path, "x.sort(1).values"), once, around)
    assert not (tmp_path / "teco-out").exists()


class FastCompiler(PretendCard):
    def run(self, job, **options):
        if isinstance(job, ProfileJob) and job.compiled:
            return JobOutcome((CaseProfile("", Duration(1e-3, "measured")),), None, self.scratch)
        return super().run(job, **options)


@pytest.mark.slow
def test_on_a_gpu_a_gain_must_hold_over_torch_compile_too(tmp_path, around, once, pool):
    around = dataclasses.replace(around, pool=FastCompiler(pool))
    file = problem(tmp_path, "x * x.sigmoid() + 1", sizes="rows, cols = 512, 1024")
    result = optimize(file, dataclasses.replace(once, gpu=None), around)
    [case] = result.cases
    assert case.eager_ms > 2 * case.ms and case.baseline_ms == case.compiled_ms == 1e-3
    assert result.speedup == 1.0 and result.torch.baselines == ("eager", "torch.compile")


@pytest.mark.gpu
def test_torch_compile_is_timed_on_a_real_gpu(tmp_path, around, once):
    result = optimize(problem(tmp_path, "x * x.sigmoid() + 1"), dataclasses.replace(once, gpu=None), around)
    assert result.torch.launches_triton and result.cases[0].compiled_ms < result.cases[0].eager_ms


@pytest.mark.slow
def test_a_bench_takes_problems_of_both_suites_and_gives_their_shares(tmp_path, around, once):
    (folder := tmp_path / "problems").mkdir()
    problem(folder, "x + 1")
    problem(folder, "x.sort(1).values", name="2_Sort.py")
    (definition(folder / "rows") / "kernel.py").write_text("import triton\n")
    progress = BenchProgress(Console(file=io.StringIO()))
    result = Bench([folder], once, tmp_path / "out", around.store, around.pool, progress).run()
    outcomes = {entry.name: entry.correct for entry in result.entries}
    assert outcomes == {"1_Own.py": True, "2_Sort.py": False, "rows/definition.json": True}
    assert (result.share_correct, result.share_faster) == pytest.approx((2 / 3, 1 / 3))
