"""The limits that are worked out for a comparison, against running it on every trip."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from teco.tools.knobs.module import KernelModule
from teco.tools.rewrites.analysis.loops import counted_loop
from teco.tools.rewrites.analysis.trips import turns
from teco.tools.rewrites.draft import RewriteDraft

KERNEL = """\
@triton.jit
def kernel(first, n, M: tl.constexpr, N: tl.constexpr):
    rows = (first + tl.arange(0, M)) // 2
    lanes = tl.arange(0, N)
    for j in range(40):
        at = {at}
        mask = {check}


kernel[(1,)](0, 0, 4, 8)
"""
TL = SimpleNamespace(arange=np.arange, min=np.min, max=np.max, cdiv=lambda a, b: int((a + b - 1) / b))
TL.cast, TL.int64 = (lambda value, dtype: dtype(value)), np.int64


@pytest.mark.parametrize("at", ["j + lanes", "lanes + N * j", "j * 4 + lanes + 3", "j - lanes"])
@pytest.mark.parametrize("sides", [("at", "n"), ("rows[:, None] - at[None, :]", "n - 2"), ("-3 + n", "at - first")])
@pytest.mark.parametrize("operator", ["<", "<=", ">", ">="])
def test_the_limits_are_the_first_and_the_last_trip_at_which_a_lane_turns(at, sides, operator):
    check = f" {operator} ".join(sides)
    module = KernelModule(KERNEL.format(at=at, check=check))
    draft, kernel = RewriteDraft(module, module.launched(None)), module.kernels["kernel"]
    [turn] = turns(draft, kernel, counted_loop(kernel.body[-1]))
    for first, n in itertools.product((0, 5, 30), (-4, 0, 1, 8, 13)):
        names = dict(tl=TL, first=first, n=n, M=4, N=8, rows=(first + np.arange(4)) // 2, lanes=np.arange(8))
        turned = [eval(check, names | {"at": eval(at, names | {"j": j})}) != turn.holds_first for j in range(60)]
        expected = [next(j for j, lanes in enumerate(turned) if test(lanes)) for test in (np.any, np.all)]
        assert [max(0, eval(limit, names)) for limit in (turn.begins, turn.ends)] == expected
