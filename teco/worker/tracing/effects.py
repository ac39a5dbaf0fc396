"""Records everything that a caller can see after a call."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from teco.records.jobs.probe import Effect
from teco.worker.inputs.arguments import storage_key, tensor_meta, walk
from teco.worker.jobs.tensor_files import write_tensor
from teco.worker.tracing.operators import storage_bytes, unwatched

_COMPARED_BYTES = 2**26  # at a time, as a comparison on a GPU takes as much memory again
_MAX_SHARE_OF_GPU = 1 / 8  # larger snapshots go to the host, since the call itself may need the rest


class Snapshot:
    """A copy of some tensors' whole storages, to detect writes: a Triton store does not bump a tensor's version."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with unwatched():
            self.tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
            storages = {storage_key(tensor): storage_bytes(tensor) for tensor in self.tensors.values()}
            on_gpu = sum(data.numel() for data in storages.values() if data.is_cuda)
            too_big = on_gpu and on_gpu > _MAX_SHARE_OF_GPU * torch.cuda.get_device_properties(0).total_memory
            self._bytes = {key: data.to("cpu" if too_big else data.device, copy=True) for key, data in storages.items()}

    def changed(self) -> dict[str, torch.Tensor]:
        with unwatched():
            return {name: tensor for name, tensor in self.tensors.items() if self._has_changed(tensor)}

    def changed_outside(self, tensor: torch.Tensor) -> bool:
        """Whether bytes changed that none of the tensors covers."""
        with unwatched():
            now, before = storage_bytes(tensor), self._bytes.get(storage_key(tensor))
            if before is None or before.shape != now.shape:
                return True
            differs = torch.empty_like(now, dtype=torch.bool)
            for part, found in zip(differs.split(_COMPARED_BYTES), _differences(now, before), strict=True):
                part.copy_(found)
            for other in self.tensors.values():
                if storage_key(other) == storage_key(tensor):
                    width = other.element_size()
                    shape = [n if stride else min(n, 1) for n, stride in zip(other.shape, other.stride(), strict=True)]
                    strides = [stride * width for stride in other.stride()]
                    differs.as_strided([*shape, width], [*strides, 1], other.storage_offset() * width).fill_(False)
            return bool(differs.any())

    def restore(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Writes the saved bytes into the tensors of the same names, which may be other tensors."""
        with unwatched():
            for name, tensor in tensors.items():
                if name in self.tensors:
                    saved, current = self._bytes[storage_key(self.tensors[name])], storage_bytes(tensor)
                    if saved.shape == current.shape:
                        current.copy_(saved)

    def _has_changed(self, tensor: torch.Tensor) -> bool:
        now, before = storage_bytes(tensor), self._bytes.get(storage_key(tensor))
        return before is None or before.shape != now.shape or any(part.any() for part in _differences(now, before))


class EffectLog:
    """The effects of one call: results, gradients and mutated arguments, with their tensors saved to files."""

    def __init__(self, prefix: Path, arguments: Mapping[str, torch.Tensor]) -> None:
        self.effects: list[Effect] = []
        self.outputs: dict[str, torch.Tensor] = {}  # whatever the call computed, by effect name
        self._prefix = prefix
        self._owners = {storage_key(tensor): f"argument {name}" for name, tensor in reversed([*arguments.items()])}

    def add_result(self, result: Any) -> None:
        for name, value in walk("result", result):
            if isinstance(value, torch.Tensor):
                owner = self._owners.setdefault(storage_key(value), name) if value.numel() else name
                self._add_tensor(name, "result", value, aliases="" if owner == name else owner)
            else:
                self.effects.append(Effect(name, "result", value=_in_words(value)))

    def add_gradient(self, path: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            self.effects.append(Effect(f"gradient of {path}", "gradient", value="None"))
        else:
            self._add_tensor(f"gradient of {path}", "gradient", gradient)

    def add_attributes(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Records the new value of each module's plain attributes, such as a counter."""
        for path, value in before.items():
            owner = before.get(path.rpartition(".")[0])
            if isinstance(owner, torch.nn.Module) and isinstance(value, bool | int | float | str):
                self.effects.append(Effect(f"{path} after the call", "result", value=_in_words(after.get(path))))

    def add_mutations(
        self, snapshot: Snapshot, role: Literal["argument", "cotangent"], now: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """`now` holds what the same paths lead to after the call: a module may put a new tensor in a buffer's place."""
        changed = snapshot.changed()
        for path, tensor in snapshot.tensors.items():
            name = f"{role} {path}"
            if now and now.get(path, tensor) is not tensor:
                self._add_tensor(name, role, now[path], changed=True)
            elif path in changed:
                self._add_tensor(name, role, tensor, changed=True, changed_outside=snapshot.changed_outside(tensor))
            else:
                self.effects.append(Effect(name, role, tensor_meta(tensor)))

    def _add_tensor(self, name: str, role: Any, tensor: torch.Tensor, **details: Any) -> None:
        self.outputs[name] = tensor
        path = self._prefix.with_name(f"{self._prefix.name}-{len(self.effects)}.bin")
        # A subclass could put off its work until it is read, which is after the timer has stopped.
        kind = "" if type(tensor) in (torch.Tensor, torch.nn.Parameter) else type(tensor).__name__
        with unwatched():
            if not tensor.is_meta and not kind:
                shape, digest = write_tensor(tensor, path)
                details |= {"file": str(path), "stored_shape": shape, "digest": digest}
            self.effects.append(Effect(name, role, tensor_meta(tensor), value=kind, **details))


def differentiable(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in walk("result", result):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            yield name, value


def _differences(now: torch.Tensor, before: torch.Tensor) -> Iterator[torch.Tensor]:
    for one, other in zip(now.split(_COMPARED_BYTES), before.split(_COMPARED_BYTES), strict=True):
        yield one != other.to(one.device)


def _in_words(value: Any) -> str:
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, float):
        return f"{value:.4g}"
    if value is None or isinstance(value, bool | int | str | torch.dtype):
        return repr(value)[:200]
    return f"a {type(value).__name__}"
