"""What one of torch's operators moves and computes on a GPU. A composite one is modelled from its decomposition.

Where the model is unsure it errs low, as a gain over torch is then understated.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from teco.records.work import OperatorRole, TorchOp
from teco.worker.inputs.arguments import dtype_name, map_leaves, storage_key, walk

ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_NO_WORK = {"lift_fresh", "_unsafe_view", "_local_scalar_dense", "resize_", "set_", "record_stream"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_scaled_mm", "_int_mm"}
_COPIES = re.compile(
    r"_to_copy|copy|clone|cat|stack|repeat|roll|flip|\w*pad\w*|fill|zero|arange|scalar_tensor|\w+_backward_copy"
    r"|(new_)?(zeros|ones|full)(_like)?|(select|slice)_backward"
)
_GATHERS = re.compile(r"index|index_select|gather|embedding|take|nll_loss(2d)?_forward")
_SCATTERS = re.compile(r"_?index_(put|add|copy|fill)(_impl)?_|scatter(_add|_reduce)?_")
_REDUCTIONS = re.compile(r"(nan)?sum|mean|prod|a?(min|max)|aminmax|arg(min|max)|any|all|(var|std)(_mean)?|\w*norm")
_ONE_PASS = re.compile(r"cum(sum|prod)|\w*(max|avg)_pool\w*|upsample\w+|tri[lu]|masked_fill|where|scatter\w*|index_\w+")
_CACHED_ROW_BYTES = 2**16  # a shorter row is still in a cache when it is read again

_Arguments = tuple[Any, ...]


def operator_name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def tensors_among(*values: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in walk("", values) if isinstance(leaf, torch.Tensor)]


def distinct_bytes(tensor: torch.Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return int(math.prod(sizes) * tensor.element_size())


def without_contents(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.device.type != "meta":
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def read_operands(operator: Any, args: _Arguments, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    name = operator_name(operator)
    template_first = name in _OVERWRITES or name.endswith("_like") or name.startswith("new_")
    return tensors_among(args[1:] if template_first else args, {k: v for k, v in kwargs.items() if k != "out"})


def device_work(operator: Any, args: _Arguments, kwargs: dict[str, Any], result: Any) -> TorchOp | None:
    """None for operators that launch nothing, such as views and bare allocations."""
    name = operator_name(operator)
    outputs = tensors_among(result[0] if name == "log_sigmoid_forward" else result)  # only a CPU fills its second
    if operator.is_view or name in ALLOCATORS | _NO_WORK or torch.Tag.inplace_view in operator.tags or not outputs:
        return None
    operands = read_operands(operator, args, kwargs)
    read, written = _bytes(operands), _bytes(outputs)
    if _GATHERS.fullmatch(name):  # most of the table is not read
        read = min(read, 2 * _bytes(operands[1:]) + written)
    elif _SCATTERS.fullmatch(name):
        read = written = min(written, _bytes(operands[1:]))
    work = TorchOp(f"aten.{name}", read, written, _flops(name, args, operands, outputs), dtype_name(outputs[0].dtype))
    if role := _plain_role(operator):
        return dataclasses.replace(work, role=role)
    if (steps := _decomposed(operator, args, kwargs)) is None or any(s.work.role == "unmodelled" for s in steps):
        return dataclasses.replace(work, role="unmodelled")
    if _has_no_kernel_of_its_own(operator):
        parts = [step.work for step in steps]
        read, written = sum(part.bytes_read for part in parts), sum(part.bytes_written for part in parts)
        work = dataclasses.replace(work, bytes_read=read, bytes_written=written, launches=max(len(parts), 1))
    elif operands:
        largest = max(operands, key=distinct_bytes)
        work = dataclasses.replace(work, bytes_read=read + (_passes(steps, largest) - 1) * distinct_bytes(largest))
    flops = sum(step.work.flops for step in steps)
    return dataclasses.replace(work, flops=flops, role="library" if flops else "arithmetic")


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(map(distinct_bytes, tensors))


def _flops(name: str, args: _Arguments, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
    if name == "convolution":
        return _convolution_flops(args[0] if args[6] else outputs[0], args[1])
    if name == "convolution_backward":  # as much again for each of the two gradients that is wanted
        return _convolution_flops(args[1] if args[7] else args[0], args[2]) * sum(map(int, args[10][:2]))
    left = operands[0 if name == "_scaled_mm" else -2] if name in _MATMULS and len(operands) > 1 else None
    return 2.0 * int(left.shape[-1] * outputs[0].numel()) if left is not None and left.dim() else 0.0


def _convolution_flops(narrow_side: torch.Tensor, weight: torch.Tensor) -> float:
    return 2.0 * int(narrow_side.numel() * math.prod(weight.shape[1:]))


def _plain_role(operator: Any) -> OperatorRole | None:
    """None for an operator that is more than one pass over its tensors."""
    name = operator_name(operator)
    if name in _MATMULS or name in ("convolution", "convolution_backward"):
        return "library"
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
        return "random"
    if _COPIES.fullmatch(name.removesuffix("_")):
        return "copy"
    is_plain = any(kind.fullmatch(name.removesuffix("_")) for kind in (_GATHERS, _ONE_PASS)) or _is_reduction(name)
    return "arithmetic" if is_plain or torch.Tag.pointwise in operator.tags or operator.namespace == "prims" else None


def _is_reduction(name: str) -> bool:
    return bool(_REDUCTIONS.fullmatch(name)) and not re.search("(layer|batch|group|rms|weight)_norm", name)


def _has_no_kernel_of_its_own(operator: Any) -> bool:
    """It calls other operators, each of which is a launch."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has(operator.name(), "CompositeExplicitAutograd")) and not has(operator.name(), "CPU")


@dataclasses.dataclass(frozen=True)
class _DecomposedStep:
    work: TorchOp
    operands: list[torch.Tensor]
    outputs: list[torch.Tensor]


class _StepLog(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_DecomposedStep] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: _Arguments = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        if work := device_work(operator, args, kwargs, result):
            self.steps.append(_DecomposedStep(work, read_operands(operator, args, kwargs), tensors_among(result)))
        return result


def _decomposed(operator: Any, args: _Arguments, kwargs: dict[str, Any]) -> list[_DecomposedStep] | None:
    """None if torch has no decomposition for it, or only one that needs values."""
    if operator not in decomposition_table:
        return None
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        args, kwargs = map_leaves((args, kwargs), without_contents)
        try:
            with _StepLog() as log:
                result = decomposition_table[operator](*args, **kwargs)
        except Exception:  # torch's own code, on tensors that it was not written for
            return None
    steps: list[_DecomposedStep] = log.steps
    return None if result is NotImplemented else steps


def _passes(steps: Sequence[_DecomposedStep], largest: torch.Tensor) -> int:
    """How often a fused kernel reads its largest operand: once for each reduction that needs another's result."""
    waited: dict[int, int] = {}  # by storage, the reductions that its values have waited for
    passes = 1
    for step in steps:
        before = max((waited.get(storage_key(each), 0) for each in step.operands), default=0)
        elements = max((each.numel() for each in step.operands), default=0)
        row_bytes = elements // max(step.outputs[0].numel(), 1) * largest.element_size()
        is_whole = 2 * elements > largest.numel()
        is_long = is_whole and row_bytes > _CACHED_ROW_BYTES and _is_reduction(step.work.name.removeprefix("aten."))
        waited |= {storage_key(each): before + is_long for each in step.outputs}
        passes = max(passes, before + 1) if is_whole else passes
    return passes
