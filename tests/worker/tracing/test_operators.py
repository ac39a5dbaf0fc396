"""Torch's operators give their usual results while they are watched."""

import pytest
import torch

from teco.worker.tracing.operators import OperatorWatch
from teco.worker.tracing.trace import Trace, recording

PRODUCTS = {
    "mm": lambda x, w: x[0] @ w[0].T,
    "addmm": lambda x, w: torch.addmm(x[1, 0, :8], x[0], w[0].T, beta=0.5, alpha=2),
    "bmm": lambda x, w: x @ w.mT,
    "baddbmm": lambda x, w: torch.baddbmm(x[:, :, :8], x, w.mT, beta=0.5, alpha=2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_16_bit_floats_is_rounded_once_and_recorded_as_it_was_called(name, dtype):
    x, w = (torch.randint(0, 8, (2, 8, 4096), generator=torch.manual_seed(seed)).to(dtype) / 2 for seed in (0, 1))
    with OperatorWatch(), recording(recorded := Trace()):
        result = PRODUCTS[name](x, w)
    assert result.dtype == dtype and torch.equal(result, PRODUCTS[name](x.double(), w.double()).to(dtype))
    [operator] = recorded.torch_ops
    assert (operator.name, operator.bytes_written) == (f"aten.{name}", 2 * result.numel())


def test_a_product_of_two_dtypes_is_still_refused():
    with OperatorWatch(), pytest.raises(RuntimeError, match="same dtype"):
        torch.ones(2, 2, dtype=torch.float16) @ torch.ones(2, 2)
