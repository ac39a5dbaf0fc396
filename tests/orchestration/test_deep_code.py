"""Generated code has ladders of conditions that nest deeper than Python recurses by default."""

import sys

import pytest

from teco.commands.check_and_profile import check, profile
from teco.evaluation.opening import EvaluatorSetup
from teco.records.errors import InputError
from teco.tools.knobs import find_knobs
from tests.dispatch.builders import SOFTMAX, emit_winner
from tests.small_kernel import kernel_file


@pytest.fixture(autouse=True)
def _default_recursion_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


def ladder(branches, action):
    return "".join(f"    {'el' * (n > 0)}if size == {-n - 1}:\n        {action}\n" for n in range(branches))


def test_ladders_of_400_branches_in_the_host_and_in_a_helper_are_profiled_and_tuned(tmp_path, pool, virtual_gpu):
    helper = f"def pick(size):\n{ladder(400, 'return 64')}    return 32\n\n\ndef scale(x):\n"
    host = f"    size = x.numel()\n{ladder(400, 'return out')}    BLOCK = pick(size)\n"
    file = kernel_file(tmp_path, ("def scale(x):\n", helper), ("    BLOCK = 32\n", host))
    assert profile(EvaluatorSetup(file, gpu=virtual_gpu), pool=pool).cases[0].launches[0].constants == {"BLOCK": 32}
    assert "    BLOCK = 512\n" in find_knobs(file.read_text()).apply({"BLOCK": 512})


def test_a_variant_with_a_ladder_of_400_branches_is_emitted():
    source = SOFTMAX.replace("    x = x.contiguous()\n", f"    size = len(x)\n{ladder(400, 'pass')}")
    module = emit_winner(source, source.replace("num_warps=4", "num_warps=1"), name="softmax")
    assert module.count("elif size == -400:") == 2 and "num_warps=1" in module


@pytest.mark.parametrize("branches", [1100, 7000])
def test_a_ladder_beyond_the_limit_is_refused_in_words(branches, tmp_path, pool):
    file = kernel_file(tmp_path, ("    BLOCK = 32\n", ladder(branches, "pass")))
    with pytest.raises(InputError, match=r"cannot read .*kernel\.py: its code nests more than 1,000 levels deep"):
        check(EvaluatorSetup(file), pool=pool)
