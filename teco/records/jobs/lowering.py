"""What Inductor wrote for PyTorch code, and how that code's arguments and results map to the target's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VaryingSize:
    """One symbol of the generated code."""

    name: str
    keys: tuple[str, ...]  # of Call.sizes(), which are always equal
    multiple_of: int = 1


@dataclass(frozen=True)
class SizeSymbol:
    symbol: str  # as Inductor has it: "s26"
    name: str
    key: str  # the expression that computes it from the target's arguments


@dataclass(frozen=True)
class LoweredGraph:
    """Its inputs are the sizes, then the tensors, and in a backward pass then the gradients of the results."""

    code: str
    sizes: tuple[SizeSymbol, ...]


@dataclass(frozen=True)
class Lowering:
    forward: LoweredGraph
    tensors: tuple[str, ...]  # paths of the target's arguments
    result: str  # the target's, with {0}, {1}, ... for the forward graph's outputs
    tests: tuple[str, ...]  # what the code assumes, as in a DOMAIN
    backward: LoweredGraph | None = None  # gives a gradient, or None, for each of `tensors`
    differentiable: tuple[int, ...] = ()  # the outputs whose gradients it takes
