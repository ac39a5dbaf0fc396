"""What has differed between versions of Triton. All of it goes through `pool`, so WORKER_PYTHON can name any."""

import re

import pytest

from teco.evaluation.machine import read_environment
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.timing.confirmation import confirm_gains
from teco.records.errors import InputError
from tests.rewrites import kernel_path
from tests.small_kernel import KERNEL, kernel_file

CONFIGS = 'configs=[triton.Config({"BLOCK": block}) for block in (32, 1024)], key=["size"]'
AUTOTUNED = [
    ("@triton.jit", f"@triton.autotune({CONFIGS})\n@triton.jit"),
    ("(triton.cdiv(x.numel(), BLOCK),)", 'lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)'),
    (", BLOCK=BLOCK", ""),
    ("1 << 20", "1 << 24"),
]
LOAD = "tl.load(x_ptr + at, mask=at < size)"
DESCRIBED = [
    ("import triton\n", "import triton\nfrom triton.tools.tensor_descriptor import TensorDescriptor\n"),
    (LOAD, "x_ptr.load([tl.program_id(0) * BLOCK])"),
    ("](x, out", "](TensorDescriptor.from_tensor(x, [BLOCK]), out"),
]
BLOCK_POINTER = (
    LOAD,
    "tl.load(tl.make_block_ptr(x_ptr, [size], [1], [tl.program_id(0) * BLOCK], [BLOCK], [0]), boundary_check=[0])",
)
REFERENCE = "def reference(x):\n    return x * 3"


@pytest.fixture(scope="module")
def triton_version(pool):
    return tuple(map(int, re.findall(r"\d+", read_environment(pool).triton)[:2]))


def test_the_autotuner_and_paired_timing_follow_the_virtual_clock(pool, virtual_gpu, tmp_path):
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path, *AUTOTUNED), gpu=virtual_gpu), pool=pool) as evaluator:
        [profile] = evaluator.baseline
        assert profile.launches[0].constants == {"BLOCK": 1024}
        assert 0.05 < profile.time.ms < 0.15  # 134 MB at 1.5 to 2 TB/s
        assert confirm_gains(evaluator, KERNEL)[0].gain.interval[1] < 0.5
        assert evaluator.verify(KERNEL).status == "pass"


def test_a_pipelined_loop_is_counted(pool, virtual_gpu, tmp_path):
    file = tmp_path / "matmul.py"
    file.write_text(re.sub(r"cases = .*", "cases = [dict(m=512, n=512, k=512)]", kernel_path("matmul").read_text()))
    with open_evaluator(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool) as evaluator:
        work = evaluator.baseline[0].launches[0].work
    assert (work.guesses, len(work.phases)) == ((), 2)
    assert work.tensor_flops == 2 * 512**3


@pytest.mark.parametrize("gpu", ["a100-pcie-40gb", "h100-pcie-80gb"])
def test_a_descriptor_from_the_host_gives_the_right_values(gpu, pool, triton_version, tmp_path):
    if triton_version < (3, 4):
        pytest.skip("this Triton has no such descriptors")
    with open_evaluator(
        EvaluatorSetup(kernel_file(tmp_path, *DESCRIBED, then=REFERENCE), gpu=gpu), pool=pool
    ) as evaluator:
        verdict = evaluator.verifier.soundness("quick")
    assert (verdict.status, verdict.faults) == ("pass", ())


def test_block_pointers_work_or_are_reported_as_missing(pool, virtual_gpu, triton_version, tmp_path):
    opening = open_evaluator(
        EvaluatorSetup(kernel_file(tmp_path, BLOCK_POINTER, then=REFERENCE), gpu=virtual_gpu), pool=pool
    )
    if triton_version < (3, 9):
        with opening as evaluator:
            assert evaluator.verifier.soundness("quick").status == "pass"
    else:
        with pytest.raises(InputError, match=r"`tl.make_block_ptr`, which Triton 3.+ does not have"), opening:
            pass
