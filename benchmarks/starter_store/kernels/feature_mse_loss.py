"""Mean squared reconstruction error of each feature over a batch."""

import torch
import triton
import triton.language as tl


@triton.jit
def _feature_mse(pred_ptr, true_ptr, loss_ptr, rows, features, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < features
    pred = tl.load(pred_ptr + row * features + cols, mask=mask, other=0.0).to(tl.float32)
    true = tl.load(true_ptr + row * features + cols, mask=mask, other=0.0).to(tl.float32)
    error = pred - true
    tl.atomic_add(loss_ptr + cols, error * error / rows, mask=mask, sem="relaxed")


def feature_mse_loss(pred, true):
    assert pred.is_contiguous() and true.is_contiguous() and pred.shape == true.shape
    rows, features = pred.shape
    loss = torch.zeros(features, dtype=torch.float32, device=pred.device)
    BLOCK = 512
    _feature_mse[(rows, triton.cdiv(features, BLOCK))](pred, true, loss, rows, features, BLOCK=BLOCK, num_warps=4)
    return loss


target = feature_mse_loss
cases = [dict(rows=65536, features=512), dict(rows=8192, features=4096), dict(rows=1024, features=12288)]


def inputs(rows, features):
    return torch.randn(rows, features, dtype=torch.bfloat16), torch.randn(rows, features, dtype=torch.bfloat16)
