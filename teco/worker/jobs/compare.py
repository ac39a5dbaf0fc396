"""Compares tensors and reports error statistics. This process never loads a candidate, and gives no verdict.

An element's error is relative to its own size, or to its row's typical size if that is larger. So a
wide softmax's tiny values count as much as a matmul's, and a value near zero is not held to a
precision that its neighbours lack.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from teco.records.jobs.probe import POISON_LARGE, Comparison, Corruption, Effect, Pairing, RelativeErrors
from teco.records.jobs.protocol import CompareJob
from teco.records.workload import SuiteTolerance
from teco.worker.jobs.tensor_files import read_tensor
from teco.worker.loading import load_spec
from teco.worker.shortcuts import keep_freed_memory, take_shortcuts

_SHORTEST_ROW = 8  # shorter rows say too little about their typical size
_UNDEFINED_BEYOND = 0.25  # two runs of the original that differ by this much read garbage


def compare(job: CompareJob) -> Iterator[Comparison]:
    take_shortcuts()
    keep_freed_memory()
    custom = load_spec(job.custom)["compare"] if job.custom else None
    for pairing in job.pairings:
        yield compare_pairing(pairing, custom)


def compare_pairing(pairing: Pairing, custom: Callable[..., Any] | None = None) -> Comparison:
    stored, given = read_tensor(pairing.expected), read_tensor(pairing.actual)
    given = _corrupted(given, pairing.corruption)
    if not stored.numel():
        return Comparison(identical=True)
    exact = not (stored.is_floating_point() or stored.is_complex())
    expected, actual = _rows(stored), _rows(given)
    control = _rows(read_tensor(pairing.control)) if pairing.control else expected
    if pairing.nudged:
        actual = _as_if_rounded_alike(actual, expected, [_rows(read_tensor(effect)) for effect in pairing.nudged])
    if pairing.is_planted:
        actual = torch.where(expected.isnan() | (expected.isinf() & pairing.ignores_inf), expected, actual)
    if exact:
        defined = expected == control
        differs, step = (expected != actual) & defined, (expected - actual).abs()
        comparison = Comparison(
            compared=int(defined.sum()),
            mismatches=int(differs.sum()),
            off_by_one=int((differs & (step & (step - 1) == 0)).sum()),
        )
        badness = differs.double()
    else:
        defined, badness, comparison = _compare_floats(pairing, stored.dtype, expected, actual, control)
    as_bytes = given.reshape(-1).view(torch.uint8).view(expected.numel(), -1)
    poisoned = (as_bytes == POISON_LARGE).all(1).view(expected.shape) & defined & (expected != actual)
    if given.element_size() == 1:  # one byte of poison is an ordinary value too, so it must explain most errors
        far_off = defined & ((expected - actual).abs() > (1 if exact else expected.abs() / 4))
        poisoned = poisoned & far_off & (2 * (poisoned & far_off).sum() >= far_off.sum())
    return dataclasses.replace(
        comparison,
        elements=expected.numel(),
        undefined=int((~defined).sum()),
        identical=bool((_same(expected, actual) | ~defined).all()),
        poisoned=int(poisoned.sum()),
        worst=_worst(badness, expected, actual, stored),
        custom=_custom_verdict(custom, given, stored) if custom else None,
        meets_suite_tolerance=_meets(suite, actual, expected) if (suite := pairing.suite_tolerance) else None,
    )


def _meets(tolerance: SuiteTolerance, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    errors = torch.where(actual == expected, 0, actual - expected).abs()
    share = (errors <= tolerance.atol + tolerance.rtol * expected.abs()).double().mean()
    is_capped = bool((errors < math.inf if tolerance.error_cap is None else errors <= tolerance.error_cap).all())
    return bool(share >= tolerance.matched_share) and is_capped


def _compare_floats(
    pairing: Pairing, dtype: torch.dtype, expected: torch.Tensor, actual: torch.Tensor, control: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, Comparison]:
    limits = torch.finfo(dtype)
    # Below this, spacing no longer shrinks with size. 32-bit GPU math may also flush such values to zero.
    floor = limits.tiny if limits.tiny > 1e-10 else limits.tiny / limits.eps
    alike = _same(expected, control)
    scale = _scale(expected, expected.isfinite() & alike, floor)
    defined = alike | (
        (expected - control).abs() <= _UNDEFINED_BEYOND * torch.minimum(scale, _scale(control, alike, floor))
    )
    finite = defined & expected.isfinite()
    if pairing.is_planted:
        scale = torch.where(_is_small_constant(expected, scale, floor), expected.abs(), scale)
    # At the edge of a dtype's range, the last bit decides between a number and Inf.
    on_edge = (expected * actual > 0) & (torch.minimum(expected.abs(), actual.abs()) > 0.98 * limits.max)
    misplaced = defined & ~on_edge & torch.where(finite, ~actual.isfinite(), ~_same(expected, actual))

    def errors(one: torch.Tensor, other: torch.Tensor) -> RelativeErrors:
        return _errors((one - other).abs() / scale, finite & one.isfinite() & other.isfinite())

    def bias(other: torch.Tensor) -> float:
        return _bias(actual / scale, other / scale, finite & actual.isfinite())

    reference, perturbed = _optional(pairing.reference, expected), _optional(pairing.perturbed, expected)
    truth = expected if reference is None else torch.where(reference.isfinite(), reference, expected)
    spreads = [errors(control, expected)] + ([] if perturbed is None else [errors(perturbed, expected)])
    comparison = Comparison(
        compared=int(finite.sum()),
        non_finite=int((defined & ~finite).sum()),
        nans=int((defined & expected.isnan()).sum()),
        mismatches=int(misplaced.sum()),
        error=errors(actual, truth),
        own_error=None if reference is None else errors(expected, truth),
        sensitivity=RelativeErrors(*map(max, zip(*map(dataclasses.astuple, spreads), strict=True))),
        bias=min(bias(expected), bias(truth)),
    )
    badness = torch.where(misplaced, torch.inf, ((actual - truth).abs() / scale).nan_to_num(0.0) * finite)
    return defined, badness, comparison


def _as_if_rounded_alike(actual: torch.Tensor, expected: torch.Tensor, nudged: list[torch.Tensor]) -> torch.Tensor:
    """Where the original could as well have rounded the other way, that answer counts as its own."""
    if actual.is_floating_point():
        for other in nudged:
            actual = torch.where((actual - other).abs() < (actual - expected).abs(), actual - other + expected, actual)
        return actual
    # Several roundings may meet in one integer, as a sum or as packed fields, and each may go its own way.
    answers = torch.stack([expected, *nudged])
    is_between = (answers.amin(0) <= actual) & (actual <= answers.amax(0))
    open_bits = functools.reduce(torch.bitwise_or, (other ^ expected for other in nudged))
    return torch.where(is_between | ((actual ^ expected) & ~open_bits == 0), expected, actual)


def _is_small_constant(values: torch.Tensor, scale: torch.Tensor, floor: float) -> torch.Tensor:
    """A tiny value that recurs is an epsilon, such as the least scale of a row of zeros. It counts at its own size."""
    is_small = (values.abs() < 1e-6 * scale) & (values.abs() > floor)
    found, counts = values[is_small].unique(return_counts=True)
    return torch.isin(values, found[counts >= max(2, int(is_small.sum()) // 2)])


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor).flatten(-2) if tensor.dim() else torch.view_as_real(tensor)
    wide = tensor.double() if tensor.is_floating_point() else tensor.to(torch.int64)
    width = wide.shape[-1] if wide.dim() else 1
    return wide.reshape(-1, width) if width >= _SHORTEST_ROW else wide.reshape(1, -1)


def _optional(effect: Effect | None, like: torch.Tensor) -> torch.Tensor | None:
    return None if effect is None else _rows(read_tensor(effect)).double().reshape(like.shape)


def _same(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one == other) | (one.isnan() & other.isnan())


def _scale(values: torch.Tensor, usable: torch.Tensor, floor: float) -> torch.Tensor:
    size = values.abs().nan_to_num(0.0, posinf=0.0)
    counted = torch.where(usable & (size > 0), size, torch.nan)
    typical = counted.nanmedian(dim=1, keepdim=True).values
    # What a ReLU leaves of a row may be a few values near zero, whose rounding would set the limit for every row.
    if (says_little := (~counted.isnan()).sum(1, keepdim=True) < _SHORTEST_ROW).any():
        typical = torch.where(says_little, torch.fmax(typical, counted.nanmedian()).nan_to_num(0.0), typical)
    return torch.maximum(size, typical).clamp(min=floor)


def _errors(relative: torch.Tensor, usable: torch.Tensor) -> RelativeErrors:
    relative = torch.where(usable, relative, 0.0).clamp(max=1e30)
    squares, counts = relative.square().sum(1), usable.sum(1)
    return RelativeErrors(
        element=float(relative.max()),
        row=float((squares / counts.clamp(min=1)).max().sqrt()),
        tensor=float((squares.sum() / counts.sum().clamp(min=1)).sqrt()),
    )


def _bias(values: torch.Tensor, truth: torch.Tensor, usable: torch.Tensor) -> float:
    """How far the least-squares factor between the two is from 1."""
    values, truth = (torch.where(usable, each, 0.0).clamp(-1e30, 1e30) for each in (values, truth))
    return float(((values - truth) * truth).sum().abs() / truth.square().sum().clamp(min=1.0))


def _worst(badness: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor, stored: torch.Tensor) -> str:
    position = int(badness.argmax())
    index = list(map(int, np.unravel_index(position // (2 if stored.is_complex() else 1), stored.shape)))
    got, wanted = actual.reshape(-1)[position].item(), expected.reshape(-1)[position].item()
    return f"element {index} is {got:.7g} where the original has {wanted:.7g}"


def _corrupted(tensor: torch.Tensor, corruption: Corruption | None) -> torch.Tensor:
    if corruption == "zeros":
        return torch.zeros_like(tensor)
    if corruption == "last row lost" and tensor.numel():
        damaged = tensor.clone()
        rows = damaged.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
        is_one_float = tensor.is_floating_point() and rows.shape[1] == 1
        filled = rows[:, 0].float().nan_to_num().abs() if is_one_float else (rows != 0).sum(1)
        rows[int((filled >= filled.median()).nonzero()[-1])].zero_()  # one that is nearly all zeros has little to lose
        return damaged
    if corruption == "5% scale" and tensor.is_floating_point():
        return (tensor.double() * 1.05).to(tensor.dtype)
    return tensor


def _custom_verdict(custom: Callable[..., Any], actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """The spec's `compare` may return a truth value, or assert and return nothing."""
    try:
        answer = custom(actual, expected)
    except AssertionError:
        return False
    return answer is None or bool(answer)
