"""Generated code has ladders of conditions that nest deeper than Python recurses by default."""

import dataclasses
import sys

import pytest

from teco.evaluation.opening import Setup
from teco.orchestration.examine import check
from teco.orchestration.optimize import optimize
from teco.records.errors import InputError
from tests.small_kernel import kernel_file


@pytest.fixture(autouse=True)
def _default_recursion_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


def ladder(branches, action):
    return "".join(f"    {'el' * (n > 0)}if size == {-n - 1}:\n        {action}\n" for n in range(branches))


def test_ladders_of_400_branches_in_the_host_and_in_a_helper_are_optimised(tmp_path, around, small):
    helper = f"def pick(size):\n{ladder(400, 'return 64')}    return 32\n\n\ndef scale(x):\n"
    host = f"    size = x.numel()\n{ladder(400, 'return out')}    BLOCK = pick(size)\n"
    file = kernel_file(tmp_path, ("def scale(x):\n", helper), ("    BLOCK = 32\n", host))
    result = optimize(file, dataclasses.replace(small, trials=1), around)
    assert result.speedup > 1 and result.patch


@pytest.mark.parametrize("branches", [1100, 7000])
def test_a_ladder_beyond_the_limit_is_refused_in_words(branches, tmp_path, pool):
    file = kernel_file(tmp_path, ("    BLOCK = 32\n", ladder(branches, "pass")))
    with pytest.raises(InputError, match=r"cannot read .*kernel\.py: its code nests more than 1,000 levels deep"):
        check(Setup(file), pool=pool)
