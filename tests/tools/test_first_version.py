"""Inductor's Triton for PyTorch code. Each must pass the full checks against that code in float64."""

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.tools.first_version import first_versions
from teco.tools.knobs import find_knobs
from teco.workload.domain import read_domain
from tests.torch_problems import definition, problem, workload

IMAGES = dict(sizes="rows = 32\ncols = 64\nheight, width = 96, 128", shape="rows, cols, height, width")
CONVOLUTION = "self.body = nn.Sequential(nn.Conv2d(cols, cols, 3), nn.GroupNorm(8, cols), nn.MaxPool2d(2))"
VOLUME_NORM = "self.body = nn.Sequential(nn.Conv3d(cols, 16, 3), nn.InstanceNorm3d(16))"
VOLUMES = "rows = 16\ncols = 8\ndepth, height, width = 24, 32, 40"
MOSTLY_ZEROS = "self.body = nn.Sequential(nn.Conv2d(cols, cols, 3), nn.ReLU(), nn.Hardswish())"

SPEC = """\
import torch
from torch import nn
{code}
cases = {cases}

def inputs(rows, cols, dtype=torch.float32):
    return {arguments}
"""


@pytest.fixture
def lowered(pool, virtual_gpu):
    def versions(file):
        with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
            found = first_versions(evaluator)
            for source in found.sources:
                verdict = evaluator.verify(source, "full")
                assert verdict.status == "pass", verdict.faults
                assert find_knobs(source, evaluator.profile([source])[0], evaluator.workload.target.name, ()).knobs
            return found

    return versions


@pytest.mark.parametrize(
    ("result", "options"),
    [
        ("x.softmax(1).tanh() + F.elu(x - 0.5) * F.softplus(x)", {}),
        ("(x.cumsum(1), x.argmax(0), (x - 1).square().mean(), x.min(1))", {}),
        ("(x / (x.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8)", {}),
        pytest.param("self.norm(x)", dict(members="self.norm = nn.BatchNorm1d(cols)"), marks=pytest.mark.slow),
        ("self.linear(x)", dict(members="self.linear = nn.Linear(cols, 512)")),
        pytest.param("self.body(x)", dict(members=CONVOLUTION, **IMAGES), marks=pytest.mark.slow),
        pytest.param(
            "self.body(x)",
            dict(members=VOLUME_NORM, sizes=VOLUMES, shape="rows, cols, depth, height, width"),
            marks=pytest.mark.slow,
        ),
        pytest.param("self.body(x)", dict(members=MOSTLY_ZEROS, **IMAGES), marks=pytest.mark.slow),
        ("x * x.shape[1] ** 0.5", {}),
    ],
    ids=[
        "pointwise and softmax",
        "scan and reductions",
        "rounding",
        "running statistics",
        "a product alone",
        "after a convolution",
        "windows that leave little room",
        "rows that a ReLU nearly empties",
        "the root of a size",
    ],
)
def test_it_is_plain_triton_with_its_sizes_as_arguments(tmp_path, lowered, result, options):
    [source] = lowered(problem(tmp_path, result, **options)).sources
    assert not any(word in source for word in ("_inductor", "libdevice", "tmp0", "in_ptr0", "ks0"))
    assert all(rule.max is None for rule in read_domain(source).sizes)
    assert ("torch.convolution(" in source) == ("body" in result) and "torch.addmm" not in source


@pytest.mark.parametrize(
    "result", ["(x * w).sigmoid() * x", pytest.param("nn.functional.relu6(x * w) / x.std()", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_gradients_come_from_triton_too(tmp_path, lowered, result):
    code = f"def gate(x, w):\n    return {result}\ntarget = gate"
    arguments = "torch.randn(rows, cols, requires_grad=True), torch.randn(cols, requires_grad=True)"
    (file := tmp_path / "k.py").write_text(
        SPEC.format(code=code, cases=[dict(rows=4096, cols=512)], arguments=arguments)
    )
    [source] = lowered(file).sources
    assert "def backward" in source


@pytest.mark.slow
def test_each_dtype_gets_a_version_whose_domain_holds_its_layout_and_options(tmp_path, lowered):
    code = "def scaled(x, by=0.5, unused=2.0):\n    return x.exp() * by\ntarget = scaled"
    cases = "[dict(rows=4096, cols=512), dict(rows=4096, cols=512, dtype=torch.float16)]"
    arguments = "(torch.randn(cols, rows, dtype=dtype).t(),)"
    (file := tmp_path / "k.py").write_text(SPEC.format(code=code, cases=cases, arguments=arguments))
    tests = [{test.code for test in read_domain(source).tests} for source in lowered(file).sources]
    assert ["x.dtype == torch.float32" in each for each in tests] == [True, False]
    assert {"by == 0.5", "x.stride(0) == 1"} <= tests[0] and not any("unused" in code for code in tests[0])


def test_a_branch_on_a_size_stays_in_the_domain(tmp_path, lowered):
    [source] = lowered(problem(tmp_path, "x + 1 if x.shape[0] > 40 else x * 3")).sources
    assert "x.shape[0] > 40" in [test.code for test in read_domain(source).tests]


def flat_file(folder, code):
    arguments = "torch.randn(rows * cols), torch.randn(rows * cols)"
    (file := folder / "k.py").write_text(
        SPEC.format(code=f"{code}\ntarget = f", cases="[dict(rows=2**22)]", arguments=arguments).replace(
            "rows, cols, dtype=torch.float32", "rows, cols=1"
        )
    )
    return file


def test_options_are_fixed_even_where_a_nearby_value_gives_the_same_code(tmp_path, lowered):
    code = "def f(x, y, limit=1.0, a=False, b=False, top=float('inf')):\n"
    code += "    return x if limit > 1 or (a and b) else (x * y).clamp(max=top)"
    [source] = lowered(flat_file(tmp_path, code)).sources
    assert {"limit == 1.0", "not a", "top > 1e+308"} <= {test.code for test in read_domain(source).tests}


def test_an_integer_that_steers_a_branch_is_fixed(tmp_path, lowered):
    code = "def f(x, y, k=2):\n    return (x * y).clamp(-k, k) if k > 0 else x * y"
    [source] = lowered(flat_file(tmp_path, code)).sources
    assert "k == 2" in {test.code for test in read_domain(source).tests}


def test_an_argument_that_is_changed_and_returned_stays_itself(tmp_path, lowered):
    [source] = lowered(flat_file(tmp_path, "def f(x, y):\n    return x.add_(y).relu_()")).sources
    assert "return x\n" in source and read_domain(source).sizes[0].max == 2**31 - 1


def test_a_global_that_the_file_changes_is_not_compiled_in(tmp_path, lowered):
    code = "SCALE = 2.0\ndef rescale(by):\n    global SCALE\n    SCALE = by\ndef f(x, y):\n    return x * y * SCALE"
    found = lowered(flat_file(tmp_path, code))
    assert not found.sources and "SCALE" in found.failures[0]


def test_workloads_with_another_float_get_a_version_too(tmp_path, lowered):
    found = lowered(definition(tmp_path / "rows", [workload(7, 0.25), workload(2048)]))
    tests = {test.code for source in found.sources for test in read_domain(source).tests}
    assert {"scale == 0.25", "scale == 0.5"} <= tests
