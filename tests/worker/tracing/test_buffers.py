"""The analysis reads lengths and indices, wherever they are."""

import numpy as np
import torch

from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.worker.inputs.arguments import storage_key
from teco.worker.tracing import buffers
from teco.worker.tracing.trace import LaunchEvent
from tests.rewrites import kernel_path


def test_only_small_integers_are_copied_from_a_device(monkeypatch):
    monkeypatch.setattr(buffers, "_HOST", "elsewhere")
    tensors = dict(
        lengths=torch.arange(8, dtype=torch.int32)[2:],
        floats=torch.ones(8),
        large=torch.zeros(2**20 + 1, dtype=torch.int8),
        part_of_a_large_one=torch.zeros(2**24, dtype=torch.int8)[:4],
        meta=torch.empty(8, dtype=torch.int32, device="meta"),
        written=torch.arange(8),
    )
    event = LaunchEvent(None, (1, 1, 1), tensors, tuple(tensors.items()))
    lengths, *others = buffers.ir_arguments(event, {storage_key(tensors["written"])})
    assert lengths.buffer.data[lengths.offset_bytes :].view(np.int32).tolist() == [2, 3, 4, 5, 6, 7]
    assert [each.buffer.data for each in others] == [None] * 5


def test_the_work_of_a_kernel_with_lengths_is_not_guessed(pool, any_gpu):
    with open_evaluator(EvaluatorSetup(kernel_path("ragged_quantise"), gpu=any_gpu), pool=pool) as evaluator:
        [launch] = evaluator.baseline[0].launches
    assert launch.work.guesses == ()
