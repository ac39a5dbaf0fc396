import pytest
import torch
import torch.nn.functional as F

from teco.worker.virtual.meta_tensors import MetaTensorMode


def work_of(function, *shapes):
    """The last operator's, and the bytes of the first tensor."""
    found = []
    with MetaTensorMode(found.append):
        function(*map(torch.randn, shapes))
    return found[-1], 4 * torch.Size(shapes[0]).numel()


@pytest.mark.parametrize(
    ("function", "shape", "reads"),
    [
        (lambda x: x.softmax(1), (4096, 1024), 1),
        (lambda x: x.softmax(1), (64, 100_000), 3),
        (lambda x: F.group_norm(x, 4), (8, 16, 256, 256), 2),
        (F.hardswish, (4096, 1024), 1),
    ],
)
def test_a_fused_operator_reads_a_long_row_once_for_each_step_that_waits_for_it(function, shape, reads):
    work, size = work_of(function, shape)
    assert (work.bytes_read, work.launches, work.role) == (reads * size, 1, "arithmetic")


def test_an_operator_without_a_kernel_of_its_own_costs_as_much_as_its_parts():
    work, size = work_of(lambda x: x.logsumexp(1), (4096, 1024))
    assert work.launches > 4 and work.bytes_read >= 4 * size and work.bytes_written >= 2 * size


def test_a_convolution_counts_its_flops():
    work, _ = work_of(F.conv2d, (8, 16, 34, 34), (32, 16, 3, 3))
    assert (work.role, work.flops) == ("library", 2 * 8 * 32 * 32 * 32 * 16 * 9)


def test_a_lookup_does_not_read_its_whole_table():
    work, size = work_of(lambda table: F.embedding(torch.zeros(8, dtype=torch.int64), table), (50_000, 1024))
    assert work.bytes_read < size / 1000


@pytest.mark.parametrize("function", [torch.sort, torch.fft.rfft, torch.median])
def test_other_operators_are_marked_as_not_modelled(function):
    assert work_of(function, (64, 1024))[0].role == "unmodelled"
