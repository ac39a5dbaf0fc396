"""How far a candidate's values may be from the original's.

The limit is a few units in the output's last place, plus a multiple of how much the original's own result
moves when its inputs move by its working precision. With a reference, errors are measured against that,
and twice the original's own error is added.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from teco.records.jobs.probe import Comparison, RelativeErrors
from teco.records.kernel import LossyStep

# Per element, per row and per tensor.
_UNITS = RelativeErrors(4.0, 2.0, 1.0)
_SENSITIVITIES = RelativeErrors(6.0, 4.0, 3.0)
_OWN_ERRORS = 2.0
_LEAST_BIAS = 0.02  # a few roundings of one shared factor to bfloat16
_SCOPES = ("one element", "one row", "the whole tensor")

_MANTISSA_BITS = {"float64": 52, "float32": 23, "tf32": 10, "float16": 10, "bfloat16": 7}
_MANTISSA_BITS |= {"tf32x2": 21, "float16x2": 21, "bfloat16x2": 15}  # a high and a low part
_MOST_ON_EDGE = 0.01  # of values that are rounded to integers
_WIDE_SLACK = 32  # 32- and 64-bit results pass through approximate exp, and sums of many like terms


def epsilon(number_format: str) -> float:
    """The relative size of one unit in the last place. Zero for integers."""
    number_format = {"complex64": "float32", "complex128": "float64"}.get(number_format, number_format)
    if number_format.startswith("float8"):
        return 2.0 ** -(2 if "e5" in number_format else 3)
    return 2.0 ** -_MANTISSA_BITS[number_format] if number_format in _MANTISSA_BITS else 0.0


def working_precision(steps: Iterable[LossyStep]) -> float:
    return max((epsilon(step.format) for step in steps), default=epsilon("float64"))


@dataclass(frozen=True)
class Tolerance:
    """The error that is allowed in one tensor."""

    dtype: str
    working: float  # the coarsest precision in which the computation may be done
    sensitivity_scale: float  # that precision over the size of the perturbation
    may_round_apart: bool = False  # on a real GPU, which cannot show which floats were on the edge

    def limits(self, comparison: Comparison) -> RelativeErrors:
        unit = epsilon(self.dtype) * (_WIDE_SLACK if epsilon(self.dtype) < 1e-6 else 1)
        unit = max(unit, self.working)
        own = astuple(comparison.own_error or RelativeErrors())
        terms = zip(astuple(_UNITS), astuple(_SENSITIVITIES), astuple(comparison.sensitivity), own, strict=True)
        return RelativeErrors(
            *(
                units * unit + factor * self.sensitivity_scale * sensitivity + _OWN_ERRORS * error
                for units, factor, sensitivity, error in terms
            )
        )

    def violation(self, comparison: Comparison) -> str | None:
        """What is wrong, in words, or None."""
        if comparison.custom is not None:
            return None if comparison.custom else f"the spec's `compare` refuses it; {comparison.worst}"
        on_edge = self.may_round_apart and comparison.off_by_one <= max(2, _MOST_ON_EDGE * comparison.compared)
        if comparison.mismatches > comparison.off_by_one * on_edge:
            what = "have NaN or Inf in other places" if epsilon(self.dtype) else "differ"
            return f"{comparison.mismatches} of {comparison.elements} elements {what}; {comparison.worst}"
        for scope, error, limit in zip(
            _SCOPES, astuple(comparison.error), astuple(self.limits(comparison)), strict=True
        ):
            if not error <= limit:
                return f"relative error {error:.2g} in {scope}, where {limit:.2g} is allowed; {comparison.worst}"
        if comparison.bias > (limit := self._bias_limit(comparison)):
            return f"all values are scaled by {comparison.bias:.1%}, where {limit:.1%} is allowed; {comparison.worst}"
        return None

    def _bias_limit(self, comparison: Comparison) -> float:
        """bfloat16's noise can hide a wrong factor, but noise averages out over many values and a factor does not."""
        noise = self.limits(comparison).tensor
        return max(noise / 3, _LEAST_BIAS) + 2 * noise / math.sqrt(max(comparison.compared, 1))
