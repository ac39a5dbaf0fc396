"""An original that was written for another Triton is reported as that, and nothing else is."""

import pytest

from teco.evaluation.machine import read_environment
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.errors import InputError
from tests.small_kernel import KERNEL, SPEC, kernel_file

OWN_CALL = '\nif __name__ == "__main__":\n    scale(torch.randn(100, device="cuda"))\n'
HELPER = "@triton.jit\ndef cube(x):\n    return tl.math.no_such_pow(x, 3)\n\n\n@triton.jit\n"
IMPORT = "import triton\n"

MISSING = {
    "triton.no_such_ops": [(IMPORT, f"{IMPORT}from triton.no_such_ops.matmul import prune\n")],
    "tl.math.no_such_name": [(IMPORT, f"{IMPORT}from triton.language.math import no_such_name\n")],
    "tl.no_such_libdevice": [("x * 3", "tl.no_such_libdevice.pow(x, 3)")],
    "tl.math.no_such_pow": [("@triton.jit\n", HELPER), ("x * 3", "cube(x)")],
    "tl.load(no_such_hint=)": [("mask=at < size)\n    tl", "mask=at < size, no_such_hint=1)\n    tl")],
    "tl.sum(no_such_order=)": [("x * 3", "tl.sum(x, 0, no_such_order=1)")],
    "triton.Config(no_such_groups=)": [("BLOCK = 32", "BLOCK = triton.Config(\n{},\nno_such_groups=2,\n)")],
}
OTHER_MISTAKES = {
    "another library": [(IMPORT, f"{IMPORT}import triton_no_such_kernels\n")],
    "a keyword of its own function": [("BLOCK = 32", "BLOCK = triton.cdiv(scale(x, twice=True), 2)")],
    "an undefined name": [("x * 3", "x * y")],
}


def refusal(path, pool):
    with pytest.raises(InputError) as raised, open_evaluator(EvaluatorSetup(path), pool=pool):
        pass
    return str(raised.value)


@pytest.mark.parametrize(("name", "own_call"), [*((name, False) for name in MISSING), ("tl.no_such_libdevice", True)])
def test_one_line_names_the_api_the_version_and_the_way_out(name, own_call, pool, tmp_path):
    message = refusal(kernel_file(tmp_path, *MISSING[name], spec=OWN_CALL if own_call else SPEC), pool)
    assert f"it uses `{name}`, which Triton {read_environment(pool).triton} does not have" in message
    assert "--python" in message and "\n" not in message and "--spec" not in message


@pytest.mark.parametrize("mistake", OTHER_MISTAKES)
def test_other_mistakes_are_not_blamed_on_the_version(mistake, pool, tmp_path):
    assert "--python" not in refusal(kernel_file(tmp_path, *OTHER_MISTAKES[mistake]), pool)


def test_a_candidate_is_shown_its_line_and_not_sent_to_another_triton(pool, tmp_path):
    with open_evaluator(EvaluatorSetup(kernel_file(tmp_path)), pool=pool) as evaluator:
        [fault] = evaluator.verify(KERNEL.replace("x * 3", "tl.no_such_libdevice.pow(x, 3)"), "quick").faults
    assert "no_such_libdevice" in str(fault) and "--python" not in str(fault)
