"""Calls an answer to a KernelBench problem, which has a constructor of its own but the problem's state_dict."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from teco.records.errors import InputError
from teco.records.workload import CONSTRUCTOR_ARGUMENTS, Parameter
from teco.worker.tracing import trace


def through_own_module(cls: type, parameters: Sequence[Parameter]) -> Callable[..., Any]:
    """A `forward` for the problem's module, which runs an instance of `cls` on that module's parameters and buffers."""
    answers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def forward(module: Any, *inputs: Any) -> Any:
        with trace.recording(None):
            given = module.state_dict(keep_vars=True)
            if module not in answers:
                answers[module] = _built(cls, getattr(module, CONSTRUCTOR_ARGUMENTS), given)
        state = dict(given)
        with torch.no_grad():
            result = torch.func.functional_call(answers[module], state, inputs, tie_weights=False)
        for name, tensor in state.items():
            if tensor is not given[name]:  # it put a new tensor in a buffer's place
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, tensor)
        return result

    kinds = {item.name: getattr(inspect.Parameter, item.kind.upper()) for item in parameters}
    defaults = {item.name: None for item in parameters if item.default is not None}
    forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, kind, default=defaults.get(name, inspect.Parameter.empty))
            for name, kind in kinds.items()
        ]
    )
    return forward


def _built(cls: type, arguments: Sequence[Any], given: dict[str, torch.Tensor]) -> Any:
    with torch.device("cuda"):
        answer = cls(*arguments)
    ours, theirs = ({name: list(item.shape) for name, item in each.items()} for each in (answer.state_dict(), given))
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            shapes = [
                f"has {name} of shape {each[name]}" if name in each else f"lacks {name}" for each in (ours, theirs)
            ]
            raise InputError(f"the state_dict of {cls.__name__} {shapes[0]}, where the problem's {shapes[1]}")
    return answer
