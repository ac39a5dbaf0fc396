"""Describes arguments as `records/recording.py` does. It changes no tensor, and draws no random number."""

import array
import dataclasses
import enum
import inspect
import math
import numbers
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

_MOST_VALUES = 512
_MOST_INTEGERS = 2**20  # kept of one tensor
_FEWEST_INTEGERS = 4096  # kept once a process has used up its room
_ROOM_BYTES = 2**28
_SAMPLE = 4096


class Unrecordable(Exception):
    """A call that no spec can make."""


class Describer:
    """For one call. What every call pays for reads only metadata, and never waits for the GPU."""

    _bytes_kept = 0

    def __init__(self) -> None:
        self.form: list[object] = []  # all that tells calls apart, but for their integers
        self.integers: list[int] = []
        self._torch: Any = sys.modules["torch"]
        self._tensors: list[tuple[Any, dict[str, Any]]] = []

    def call(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = signature.bind(*args, **kwargs)
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        leading = [item for item in signature.parameters.values() if item.kind in kinds][: len(bound.args)]
        by_keyword = bool(bound.kwargs)
        if by_keyword and (len(leading) < len(bound.args) or any(item.kind == kinds[0] for item in leading)):
            raise Unrecordable("it passes arguments both by position only and by keyword, which a spec cannot")
        names = [item.name for item in leading] + [f"arg{index}" for index in range(len(leading), len(bound.args))]
        with self._torch._C.DisableTorchFunction():
            arguments = [self._value(*pair) for pair in [*zip(names, bound.args, strict=True), *bound.kwargs.items()]]
        if self._tensors and 0 in self._tensors[0][1]["shape"]:
            raise Unrecordable("its first tensor is empty, so there is nothing to time")
        return {"arguments": arguments, "by_keyword": by_keyword, "autocast": self._torch.is_autocast_enabled()}

    def read_contents(self, folder: Path) -> None:
        torch = self._torch
        if any(tensor.is_cuda for tensor, _ in self._tensors) and torch.cuda.is_current_stream_capturing():
            return  # a read would break the CUDA graph
        # Hidden from the program's own modes: selective checkpointing, for one, counts operators.
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
            for tensor, seen in self._tensors:
                if tensor.numel() and not tensor.is_complex():
                    seen.update(_statistics(tensor) if tensor.is_floating_point() else self._integers(tensor, folder))

    def _value(self, key: Any, value: Any) -> dict[str, Any]:
        if len(self.form) > 2 * _MOST_VALUES:
            raise Unrecordable(f"its arguments hold more than {_MOST_VALUES} values")
        self.form.append(key)
        described = self._described(value)
        if described["kind"] != "scalar" or type(described["value"]) not in (int, float):
            self.form.append((described["kind"], described.get("value"), str(described.get("tensor"))))
        elif isinstance(described["value"], int):
            self.form.append(int)
            self.integers += [] if "seed" in str(key).lower() else [described["value"]]
        else:  # a rate that changes with every step is no new case, but these values often switch something off
            self.form.append(float(value) if value in (0, 1) else float)
        return {"key": key, **described}

    def _described(self, value: Any) -> dict[str, Any]:
        torch, kind = self._torch, type(value)
        name = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, enum.Enum):
            return {"kind": "member", "value": f"{name}.{value.name}"}
        if value is None or kind in (bool, str):
            return {"kind": "scalar", "value": value}
        if isinstance(value, numbers.Real):
            return {"kind": "scalar", "value": int(value) if isinstance(value, numbers.Integral) else float(value)}
        if kind is torch.dtype:
            return {"kind": "torch", "value": str(value)}
        if kind is torch.device:
            return {"kind": "torch", "value": "torch.device('cuda')"}
        if dataclasses.is_dataclass(kind):
            fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(kind) if field.init]
            return {"kind": "record", "value": name, "items": [self._value(*field) for field in fields]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"kind": "record", "value": name, "items": list(map(self._value, value._fields, value))}
        if isinstance(value, tuple | list):
            items = [self._value(*item) for item in enumerate(value)]
            return {"kind": "tuple" if isinstance(value, tuple) else "list", "items": items}
        if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
            return {"kind": "dict", "items": [self._value(*item) for item in value.items()]}
        return {"kind": "opaque", "value": name}

    def _tensor(self, tensor: Any) -> dict[str, Any]:
        torch = self._torch
        for number, (other, _) in enumerate(self._tensors):
            if other is tensor:
                return {"kind": "same", "value": number}
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_meta:
            raise Unrecordable(f"it passes a {type(tensor).__name__} that holds no plain memory")
        seen = {
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),
            "on_cpu": tensor.device.type == "cpu",
            "aligned": tensor.storage_offset() * tensor.element_size() % 16 == 0,
        }
        self._tensors.append((tensor, seen))
        return {"kind": "tensor", "tensor": seen}

    def _integers(self, tensor: Any, folder: Path) -> dict[str, Any]:
        most = _MOST_INTEGERS if Describer._bytes_kept < _ROOM_BYTES else _FEWEST_INTEGERS
        head = tensor.detach()
        while head.dim() > 1 and head.numel() > most:  # flattening all of a strided tensor would copy it
            rows = most * len(head) // head.numel()
            head = head[:rows] if rows else head[0]
        values = array.array("q", head.reshape(-1)[:most].cpu().long().tolist())
        low, high = min(values), max(values)
        if len(values) < tensor.numel() and tensor.dtype in (self._torch.int32, self._torch.int64):
            low, high = int(tensor.min()), int(tensor.max())
        descriptor, path = tempfile.mkstemp(".bin", dir=folder)
        with os.fdopen(descriptor, "wb") as file:
            values.tofile(file)
        Describer._bytes_kept += 8 * len(values)
        return {"low": low, "high": high, "contents": Path(path).name}


def _statistics(tensor: Any) -> dict[str, Any]:
    sample = tensor.detach()
    while sample.numel() > _SAMPLE:
        longest = max(range(sample.dim()), key=sample.size)
        sample = sample[(slice(None),) * longest + (slice(None, None, 3),)]
    # Beyond this lie a mask's infinities, and whatever an uninitialised output holds.
    values = [value for value in sample.cpu().double().reshape(-1).tolist() if abs(value) < 1e9]
    if not values:
        return {}
    mean = math.fsum(values) / len(values)
    deviation = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))
    return {"low": min(values), "high": max(values), "mean": mean, "deviation": deviation}
