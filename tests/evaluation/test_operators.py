"""Registered operators: each version of a file runs its own, and the checks see inside them."""

import pytest

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.confirmation import confirm_gains
from teco.records.errors import InputError
from tests.small_kernel import SPEC, kernel_file

THROUGH_OPS = "\n\ndef call(x):\n    return torch.ops.small.scale(x)\n" + SPEC.replace("= scale", "= call")
IN_THE_FILE = """
library = torch.library.Library("small", "DEF")
library.define("scale(Tensor x) -> Tensor")
library.impl("scale", lambda x: x, "CPU")
library.impl("scale", scale, "CUDA")
"""
DEFINED_ELSEWHERE = """
import schemas
torch.library.impl("small::scale", "cuda", scale)
torch.library.register_fake("small::scale", torch.empty_like)
"""


@pytest.fixture
def opened(pool, any_gpu):
    return lambda file: open_evaluator(EvaluatorSetup(file, gpu=any_gpu), pool=pool)


@pytest.mark.parametrize("registration", [IN_THE_FILE, DEFINED_ELSEWHERE], ids=["in the file", "defined elsewhere"])
def test_two_versions_side_by_side_each_run_their_own_code(registration, tmp_path, opened):
    (tmp_path / "schemas.py").write_text('import torch\ntorch.library.define("small::scale", "(Tensor x) -> Tensor")')
    on_gpu = ("    BLOCK = 32", "    assert x.is_cuda\n    BLOCK = 32")
    with opened(kernel_file(tmp_path, on_gpu, spec=registration + THROUGH_OPS)) as evaluator:
        source = evaluator.workload.source
        assert evaluator.verify(source.replace("x * 3", "x * 4")).faults[0].kind == "wrong_values"
        assert confirm_gains(evaluator, source.replace("BLOCK = 32", "BLOCK = 1024"))[0].gain.clears(1.25)


def test_a_candidate_may_give_its_operator_another_schema(tmp_path, opened):
    with opened(kernel_file(tmp_path, spec=IN_THE_FILE + THROUGH_OPS)) as evaluator:
        source = evaluator.workload.source.replace("    BLOCK = 32\n", "").replace("scale(x):", "scale(x, BLOCK):")
        source = source.replace("(Tensor x)", "(Tensor x, int block)").replace("small.scale(x)", "small.scale(x, 1024)")
        assert confirm_gains(evaluator, source)[0].gain.clears(1.25)


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", ""])
def test_an_operator_may_call_one_that_has_no_function_for_cuda(key, tmp_path, opened):
    composite = """
library.define("allocate(Tensor x) -> Tensor")
library.impl("allocate", lambda x: x.new_empty(x.shape), KEY)
""".replace("KEY", repr(key))
    edit = ("torch.empty_like(x)", "torch.ops.small.allocate(x)")
    with opened(kernel_file(tmp_path, edit, spec=IN_THE_FILE + composite + THROUGH_OPS)) as evaluator:
        assert len(evaluator.baseline[0].launches) == 1


def test_an_operator_may_call_one_for_the_cpu(tmp_path, opened):
    on_host = """
library.define("block(Tensor sizes) -> int")
library.impl("block", lambda sizes: int(sizes[0]), "CPU")
"""
    edit = ("BLOCK = 32", "BLOCK = torch.ops.small.block(torch.tensor([64]))")
    with opened(kernel_file(tmp_path, edit, spec=IN_THE_FILE + on_host + THROUGH_OPS)) as evaluator:
        assert evaluator.baseline[0].launches[0].constants["BLOCK"] == 64


def test_a_triton_op_must_keep_wrapping_its_kernel(evaluator_for, any_gpu):
    evaluator = evaluator_for("registered/triton_op", any_gpu)
    source = evaluator.workload.source
    assert evaluator.verify(source.replace("* 2", "* 2.0")).status == "pass"
    bare = source.replace("torch.library.wrap_triton(double_kernel)", "double_kernel")
    assert "torch.compile could no longer trace it" in evaluator.verify(bare).faults[0].message


def test_the_checks_see_inside_an_operator_and_its_backward(evaluator_for, any_gpu):
    evaluator = evaluator_for("registered/square", any_gpu)
    workload, source = evaluator.workload, evaluator.workload.source
    assert (workload.target.kind, workload.target.operator) == ("operator", "demo::square")
    assert len(evaluator.baseline[0].launches) == 2
    assert evaluator.verify(source.replace("out, 2.0,", "out, 1.0,")).faults[0].kind == "wrong_gradient"
    short = source.replace("out, 1.0, x.numel()", "out, 1.0, x.numel() - 1")
    assert evaluator.verify(short).faults[0].kind == "unwritten_output"
    direct = source.replace("torch.ops.demo.square_backward(", "square_backward._init_fn(")
    assert "torch.compile could no longer trace it" in evaluator.verify(direct).faults[0].message
    dropped = evaluator.verify(source.replace('demo::square"', 'demo::other"'))
    assert "does not register `square` as the operator demo::square" in dropped.faults[0].message


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SPEC.replace("= scale", "= torch.ops.aten.relu"), "aten::relu, which the kernel file does not define"),
        (
            IN_THE_FILE.replace('scale, "CUDA"', 'lambda x: scale(x), "CUDA"')
            + SPEC.replace("= scale", "= torch.ops.small.scale.default"),
            "must be a top-level `def`",
        ),
    ],
)
def test_an_operator_that_cannot_be_patched_is_refused(spec, message, tmp_path, opened):
    with pytest.raises(InputError, match=message), opened(kernel_file(tmp_path, spec=spec)):
        pass
