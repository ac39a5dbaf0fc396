import re

import pytest

from teco.worker.analysis.ptx import basic_blocks
from tests.worker.analysis import kernels
from tests.worker.analysis.compiling import Tensor, compile_launch

LOOPING = {
    "one after another": (kernels.normalise, (Tensor(4096), Tensor(4096), 1000)),
    "nested": (kernels.nested_fill, (Tensor(4096), 5, 7)),
}


@pytest.mark.parametrize("name", LOOPING)
def test_loops_are_found_without_the_comments_that_old_tritons_lack(name):
    kernel, arguments = LOOPING[name]
    ptx = compile_launch(kernel, (4,), *arguments, BLOCK=128)[2]
    by_comments, by_jumps = (
        [(each.opcode, block.loop) for block in basic_blocks(text) for each in block.instructions]
        for text in (ptx, re.sub("//.*", "", ptx))
    )
    assert len({loop for _, loop in by_comments if loop}) >= 2
    assert by_jumps == by_comments
