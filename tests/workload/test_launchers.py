import pytest

from teco.workload.launchers import with_launchers
from tests.small_kernel import KERNEL

BARE = KERNEL[: KERNEL.index("def scale(")]
TEST = """# Größe
def test_scale(n=64):
    x = out = torch.ones(n)
    BLOCK = 16
    if n:
        scale_kernel[(triton.cdiv(n, BLOCK),)](
            x, out, n, BLOCK=BLOCK)  # é
    scale_kernel[(1,)](x, out, n, BLOCK=64)
"""
EXPECTED = """def launch_scale_kernel(x, out, n):
    BLOCK = 16
    scale_kernel[triton.cdiv(n, BLOCK),](x, out, n, BLOCK=BLOCK)


# Größe
def test_scale(n=64):
    x = out = torch.ones(n)
    BLOCK = 16
    if n:
        launch_scale_kernel(x, out, n)  # é
    scale_kernel[(1,)](x, out, n, BLOCK=64)
"""


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_the_first_launch_of_a_test_moves_into_a_function_with_its_block_size(saved):
    assert with_launchers(saved(BARE + TEST)) == saved(BARE + EXPECTED)


@pytest.mark.parametrize("text", [KERNEL + TEST, BARE, ""])
def test_a_file_with_a_launcher_or_without_a_launch_stays_as_it_is(text):
    assert with_launchers(text) == text
