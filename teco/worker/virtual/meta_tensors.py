"""Meta tensors, for timing at any size. Small integer tensors stay real, as control flow may depend on them."""

from collections.abc import Callable
from typing import Any

import torch

from teco.records.work import TorchOp
from teco.worker import interpreter
from teco.worker.inputs.arguments import map_leaves
from teco.worker.tracing.buffers import is_small_integers
from teco.worker.tracing.operator_costs import ALLOCATORS, device_work, operator_name, tensors_among, without_contents
from teco.worker.tracing.operators import CustomOpInliningMode

_META = torch.device("meta")


class MetaTensorMode(CustomOpInliningMode):
    """A dispatch mode that runs operators on the meta device, and reports the work of each."""

    def __init__(self, on_work: Callable[[TorchOp], None]) -> None:
        super().__init__()
        self._on_work = on_work

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = _run(operator, args, kwargs)
        if work := device_work(operator, args, kwargs, result):
            self._on_work(work)
        return result


def _run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(tensor.device == _META for tensor in tensors_among(args, kwargs)):
        return run_on_meta(operator, args, kwargs)
    if operator.is_view or operator._schema.is_mutable or operator_name(operator) == "_local_scalar_dense":
        return operator(*args, **kwargs)
    try:
        meta_result = run_on_meta(operator, args, kwargs)
    except (RuntimeError, interpreter.UnsupportedKernel):  # its shape depends on values
        return operator(*args, **kwargs)
    return (
        run_for_real(operator, args, kwargs) if all(map(is_small_integers, tensors_among(meta_result))) else meta_result
    )


def run_for_real(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = operator(*args, **kwargs)
    return result.zero_() if operator_name(operator) in ALLOCATORS and not result.is_meta else result


def run_on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator_name(operator) == "_local_scalar_dense":
        if args[0].is_floating_point():
            return 1.0
        raise interpreter.UnsupportedKernel("the host reads an integer that only a real run would compute")
    if operator_name(operator) in ("equal", "allclose") and args[0].is_floating_point():
        return False  # as for random values, so the host takes its general branch
    meta_args, meta_kwargs = map_leaves((args, kwargs), without_contents)
    if any(argument.name == "device" for argument in operator._schema.arguments):
        meta_kwargs["device"] = _META
    try:
        result = operator(*meta_args, **meta_kwargs)
    except NotImplementedError as error:
        raise interpreter.UnsupportedKernel(f"{operator} needs the contents of a large tensor") from error
    return args[0] if meta_args and result is meta_args[0] else result
