"""fewer_atomics: Sum a run of rows in registers and add the result to the shared output once, instead of once for
each row. Far fewer atomics then queue on the same addresses."""

import torch
import triton
import triton.language as tl


@triton.jit
def _feature_mse(pred_ptr, true_ptr, loss_ptr, rows, features, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * ROWS
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < features
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(first, tl.minimum(first + ROWS, rows)):
        pred = tl.load(pred_ptr + row * features + cols, mask=mask, other=0.0).to(tl.float32)
        true = tl.load(true_ptr + row * features + cols, mask=mask, other=0.0).to(tl.float32)
        error = pred - true
        total += error * error
    tl.atomic_add(loss_ptr + cols, total / rows, mask=mask, sem="relaxed")


def feature_mse_loss(pred, true):
    assert pred.is_contiguous() and true.is_contiguous() and pred.shape == true.shape
    rows, features = pred.shape
    loss = torch.zeros(features, dtype=torch.float32, device=pred.device)
    BLOCK = 512
    ROWS = 32
    grid = (triton.cdiv(rows, ROWS), triton.cdiv(features, BLOCK))
    _feature_mse[grid](pred, true, loss, rows, features, ROWS=ROWS, BLOCK=BLOCK, num_warps=4)
    return loss
