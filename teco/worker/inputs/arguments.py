"""A call's arguments: binding them to the target's signature, walking them and describing them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from teco.records.calls import Argument, Call, TensorMeta
from teco.records.errors import InputError
from teco.worker.inputs.nn_modules import copy_of, members
from teco.worker.operator_registry import decorated_function


@dataclasses.dataclass
class Arguments:
    """The positional and keyword arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def replace(self, swaps: Mapping[int, Any]) -> "Arguments":
        """A copy in which each tensor whose id is in `swaps` is replaced."""
        return Arguments(*map_leaves((self.args, self.kwargs), lambda leaf: swaps.get(id(leaf), leaf)))


def same(value: Any, function: Any) -> bool:
    """Like `is`, but also for `Function.apply`, which is a new object each time that it is read."""
    return value is function or (inspect.ismethod(value) and value == function)


def definition_of(function: Any) -> Any:
    """The `def` that gives its signature: a custom op's body, an autograd function's `forward`, or itself."""
    if isinstance(function, CustomOpDef):
        return decorated_function(function)
    owner = _autograd_class(function)
    return owner.forward if owner is not None else function


def signature_of(function: Any) -> inspect.Signature:
    signature = inspect.signature(definition_of(function))
    owner = _autograd_class(function)
    if owner is not None and owner.setup_context is torch.autograd.Function.setup_context:
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def bind(function: Any, arguments: Arguments) -> inspect.BoundArguments:
    try:
        return signature_of(function).bind(*arguments.args, **arguments.kwargs)
    except TypeError as error:
        raise InputError(f"the inputs do not fit the signature {signature_of(function)}: {error}") from None


def named_values(function: Any, arguments: Arguments) -> dict[str, Any]:
    """Every value of the call, defaults and containers included, under the expression that reads it."""
    bound = bind(function, arguments)
    bound.apply_defaults()
    return {path: item for name, value in bound.arguments.items() for path, item in walk(name, value)}


def describe_call(values: Mapping[str, Any]) -> Call:
    return Call(tuple(_describe(path, value) for path, value in values.items()))


def tensors_in(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors among the values, and those behind a table of pointers, which a spec lists in its `pointees`."""
    tensors = {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}
    tables = ((path, getattr(table, "pointees", ())) for path, table in tensors.items())
    return tensors | {f"*{path}[{index}]": item for path, items in tables for index, item in enumerate(items)}


def walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, torch.nn.Module):
        for name, item in members(value, outermost="." not in path):
            yield from walk(f"{path}.{name}", item)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from walk(f"{path}[{index}]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from walk(f"{path}[{key!r}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from walk(f"{path}.{field.name}", getattr(value, field.name))
    elif not isinstance(value, torch.Tensor) and not callable(value):  # a plain holder, such as a batch's metadata
        attributes = getattr(value, "__dict__", {})
        if any(isinstance(item, torch.Tensor) for item in attributes.values()):
            for name, item in attributes.items():
                if item is None or isinstance(item, torch.Tensor | bool | int | float | str):
                    yield f"{path}.{name}", item


def map_leaves(value: Any, change: Callable[[Any], Any], class_for: Callable[[type], type] | None = None) -> Any:
    """Applies `change` to every leaf. An nn.Module is copied, as an instance of `class_for(its class)`."""
    if isinstance(value, torch.nn.Module):
        return copy_of(value, lambda item: map_leaves(item, change, class_for), class_for and class_for(type(value)))
    if isinstance(value, dict):
        return {key: map_leaves(item, change, class_for) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_leaves(item, change, class_for) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value)


def tensor_meta(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(
        shape=tuple(tensor.shape),
        strides=tuple(tensor.stride()),
        dtype=dtype_name(tensor.dtype),
        requires_grad=tensor.requires_grad,
        aligned=tensor.storage_offset() * tensor.element_size() % 16 == 0,
    )


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, with or without contents."""
    return int(tensor.untyped_storage()._cdata)


def _describe(path: str, value: Any) -> Argument:
    if isinstance(value, torch.Tensor):
        return Argument(path, "tensor", tensor=tensor_meta(value))
    if isinstance(value, tuple | list | dict):
        return Argument(path, "sequence", value=len(value))
    if isinstance(value, torch.nn.Module):
        return Argument(path, "module", value=type(value).__name__)
    if value is None or type(value) in (bool, int, float, str):
        return Argument(path, "scalar", value=value)
    if inspect.isroutine(value) and (name := torch.overrides.resolve_name(value)):  # an activation, say
        return Argument(path, "object", value=name)
    # A default repr holds an address, which differs between processes.
    return Argument(path, "object", value=repr(value).split(" at 0x")[0][:200])


def _autograd_class(function: Any) -> Any:
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None
