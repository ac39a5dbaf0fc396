"""Turns a traced LaunchEvent into a Launch record, with its resources and its work."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

from teco.records.calls import Scalar
from teco.records.kernel import binary_of
from teco.records.profile import Launch, StoredShare
from teco.records.work import Access, KernelWork, Resources
from teco.worker.analysis import analyse_launch
from teco.worker.inputs.arguments import dtype_name, storage_key, tensors_in, walk
from teco.worker.tracing.buffers import ir_arguments
from teco.worker.tracing.launches import kernel_location, tensor_of
from teco.worker.tracing.operator_costs import distinct_bytes
from teco.worker.tracing.trace import LaunchEvent, Trace


def describe_launch(event: LaunchEvent) -> Launch:
    constexprs = {parameter.name for parameter in event.compiled.src.fn.params if parameter.is_constexpr}
    tensors = {name: tensor for name, value in event.passed if (tensor := tensor_of(value)) is not None}
    others = {name: _scalar(value) for name, value in event.values.items() if name not in tensors}
    return Launch(
        kernel=kernel_location(event.compiled),
        chain=event.chain,
        grid=event.grid,
        constants={name: value for name, value in others.items() if name in constexprs},
        scalars={name: value for name, value in others.items() if name not in constexprs},
        pointers={name: dtype_name(tensor.dtype) for name, tensor in tensors.items()},
        resources=resources_of(event.compiled),
        binary=binary_of(event.compiled.asm["ptx"]),
        work=work_of(event),
        autotuned=event.config is not None,
        config=event.config,
        cache=getattr(get_cache_manager(event.compiled.hash), "cache_dir", ""),  # a remote cache has no folder
    )


def stored_shares(
    recorded: Trace, launches: Sequence[Launch], arguments: dict[str, torch.Tensor], result: Any
) -> dict[str, StoredShare]:
    """Not of arguments that are updated in place, where a rewrite may skip the stores that change nothing."""
    writes, given = _writes(recorded, launches), {storage_key(tensor) for tensor in arguments.values()}
    shares: dict[str, StoredShare] = {}
    for name, tensor in (arguments | tensors_in(dict(walk("result", result)))).items():
        if (key := storage_key(tensor)) in recorded.written_by_torch:
            shares |= {} if key in given else {name: StoredShare(1.0, None)}
        elif key in writes and key not in given & recorded.read and (size := distinct_bytes(tensor)):
            limits = [each.most_bytes for each in writes[key] if each.most_bytes is not None]
            most = sum(limits) / size if limits and len(limits) == len(writes[key]) else None
            shares[name] = StoredShare(sum(each.bytes for each in writes[key]) / size, most)
    return shares


def _writes(recorded: Trace, launches: Sequence[Launch]) -> dict[int, list[Access]]:
    """By storage, unless that takes a guess. `launches` describe those of the trace."""
    found, unknown = {key: list[Access]() for key in recorded.written}, set[int]()
    for event, launch in zip(recorded.launches, launches, strict=True):
        keys = {name: storage_key(tensor) for name, value in event.passed if (tensor := tensor_of(value)) is not None}
        writes = [access for access in launch.work.accesses if access.kind != "load"]
        if launch.work.guesses or not writes or any(keys.get(access.argument) not in found for access in writes):
            unknown.update(keys.values())
            continue
        for access in writes:
            found[keys[access.argument]].append(access)
    return {} if recorded.writes_indirectly else {key: each for key, each in found.items() if key not in unknown}


def resources_of(compiled: Any) -> Resources:
    metadata = compiled.metadata
    # Triton counts local memory in words.
    return Resources(compiled.n_regs, compiled.n_spills * 4, metadata.shared, metadata.num_warps, metadata.num_stages)


def work_of(event: LaunchEvent) -> KernelWork:
    # The virtual GPU does not run a timed kernel, so what it should have written is unknown.
    code, arguments = event.compiled.asm, ir_arguments(event, event.from_kernels)
    return analyse_launch(code["ttir"], code["ttgir"], code["ptx"], event.grid, arguments, resources_of(event.compiled))


def _scalar(value: Any) -> Scalar:
    value = getattr(value, "value", value)  # a tl.constexpr
    return value if value is None or type(value) in (bool, int, float, str) else str(value)[:80]
