"""The metadata of one call: everything that a dispatcher may look at without reading the GPU."""

import math
import re
from dataclasses import dataclass
from typing import Literal

Scalar = None | bool | int | float | str


@dataclass(frozen=True)
class TensorMeta:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # torch's name, without the prefix: "float16"
    requires_grad: bool = False
    aligned: bool = True  # starts on a 16-byte boundary

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """The size of its distinct elements, so an expanded axis counts once."""
        bits = re.search(r"\d+", self.dtype)
        count = math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return count * max(1, int(bits[0]) // 8 if bits else 1)

    @property
    def contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return self.numel == 0
            expected *= size
        return True


@dataclass(frozen=True)
class Argument:
    """One value of a call, defaults included. A sequence is followed by its items, and an nn.Module by its members."""

    path: str  # a Python expression over the target's parameters: "x", "shape[0]", "kwargs['eps']"
    kind: Literal["tensor", "scalar", "sequence", "object", "module"]
    tensor: TensorMeta | None = None
    value: Scalar = None  # a scalar's value, a sequence's length, an object's repr ("torch.float16"), a module's class


@dataclass(frozen=True)
class Call:
    """The metadata of a call's arguments, flattened."""

    arguments: tuple[Argument, ...]

    def tensors(self) -> dict[str, TensorMeta]:
        return {argument.path: argument.tensor for argument in self.arguments if argument.tensor}

    def telling_first(self) -> list[Argument]:
        """For a description that may be cut short. A module's many options go last."""
        modules = tuple(f"{item.path}." for item in self.arguments if item.kind == "module")
        return sorted(self.arguments, key=lambda item: not item.tensor and item.path.startswith(modules))

    def options(self) -> list[str]:
        """The flags and floats that a check may change: arguments, and the attributes of a module."""
        owners = {"", *(argument.path for argument in self.arguments if argument.kind == "module")}
        parts = {item.path: item.path.rpartition(".") for item in self.arguments if type(item.value) in (bool, float)}
        return [path for path, (owner, _, name) in parts.items() if owner in owners and name.isidentifier()]

    def sizes(self) -> dict[str, int]:
        """Every integer of the call, under the expression that reads it: {"x.shape[1]": 128, "n": 5}."""
        sizes: dict[str, int] = {}
        for argument in self.arguments:
            if argument.tensor:
                sizes |= {f"{argument.path}.shape[{axis}]": n for axis, n in enumerate(argument.tensor.shape)}
            elif argument.kind == "scalar" and type(argument.value) is int:
                sizes[argument.path] = argument.value
        return sizes

    def readable(self) -> dict[str, Scalar]:
        """What a DOMAIN may test, under the expression that reads it. Of a container, only that it is given."""
        values = {item.path: item.value if item.kind in ("scalar", "object") else True for item in self.arguments}
        for path, meta in self.tensors().items():
            values |= {f"{path}.stride({axis})": stride for axis, stride in enumerate(meta.strides)}
            values |= {f"{path}.dtype": f"torch.{meta.dtype}", f"{path}.ndim": len(meta.shape)}
            values[f"{path}.requires_grad"] = meta.requires_grad
        return values | self.sizes()
