"""The similarity of two kernels' characteristics."""

import math

from teco.knowledge.schema import KernelCharacteristics, Weights

SIMILAR = 0.5  # from this similarity up, one kernel's results are recalled for the other
_SHARES = {"operation": 0.55, "bottleneck": 0.2, "access": 0.15, "dtype": 0.1}


def similarity(one: KernelCharacteristics, other: KernelCharacteristics) -> float:
    """0 to 1. An aspect that is unknown for both kernels is left out.

    Kernels with no operation in common stay below SIMILAR, however alike they are in all else.
    """
    total = known = 0.0
    for aspect, share in _SHARES.items():
        first, second = getattr(one, aspect), getattr(other, aspect)
        if first or second:
            total += share * _cosine(first, second)
            known += share
    return total / known if known else 0.0


def _cosine(first: Weights, second: Weights) -> float:
    shared = sum(weight * second[name] for name, weight in first.items() if name in second)
    return shared / (math.hypot(*first.values()) * math.hypot(*second.values())) if shared > 0 else 0.0
