"""Wraps a function as soon as its file has defined it, before anyone can import, register or call it.

An import hook would miss scripts, `python -m` and pytest's own loader. All of them raise the audit event "exec", upon
which that one file's top level is traced as far as the definitions.
"""

import contextlib
import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from .call_log import CallLog, WatchedFunction
from .values import CONSTRUCTED

Namespace = dict[str, Any]


def watch_function(is_the_file: Callable[[str], bool], name: str, module: str, log: CallLog) -> None:
    """Records every call of one function. `module` is the name of its module, if it was named by that."""

    def wrap(namespace: Namespace, first: str) -> None:
        names = (namespace.get("__name__"), getattr(namespace.get("__spec__"), "name", None))
        # The path alone does not settle it, as many packages have an `ops.py`.
        if module and module not in names and names[0] not in ("__main__", "__mp_main__"):
            return
        try:
            if first not in namespace:
                raise LookupError(f"{namespace.get('__file__')} defines no {first}")
            home, own_name = _defining_namespace(namespace, first)
            own_target = own_name + name.removeprefix(first)
            _wrap(home, own_target, log, must_launch=False)
            namespace[first] = home[own_name]
            _log_definition(home, own_target, log)
        except Exception as error:
            log.write(problem=str(error))

    _on_exec(is_the_file, lambda code: _after_definitions(code, _last_stores(code, [name], -1), wrap))


def watch_entries(
    is_the_file: Callable[[str], bool], entries: Sequence[str], log: CallLog, *, in_torch: bool = False
) -> None:
    """Records the outermost calls of these functions that launch a kernel, or `in_torch` that take a tensor."""

    def wrap(namespace: Namespace, first: str) -> None:
        _log_definition(namespace, "", log)
        for name in (name for name in entries if name.partition(".")[0] == first and first in namespace):
            with contextlib.suppress(TypeError):  # the source can only suggest what is a function
                _wrap(namespace, name, log, must_launch=True, in_torch=in_torch)

    _on_exec(is_the_file, lambda code: _after_definitions(code, _last_stores(code, entries), wrap))


def _on_exec(is_the_file: Callable[[str], bool], act: Callable[[types.CodeType], None]) -> None:
    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event == "exec" and (path := getattr(details[0], "co_filename", "<"))[:1] != "<" and is_the_file(path):
            act(details[0])

    sys.addaudithook(on_event)


def _last_stores(code: types.CodeType, targets: Sequence[str], default: int | None = None) -> dict[str, int]:
    """Where the code last binds each target's first name. One that it never binds gets `default`, or is left out."""
    wanted = {target.partition(".")[0] for target in targets}
    stores = {op.argval: op.offset for op in dis.get_instructions(code) if op.opname.startswith("STORE_")}
    found = {name: offset for name, offset in stores.items() if name in wanted}
    return found if default is None else dict.fromkeys(wanted, default) | found


def _after_definitions(code: types.CodeType, stores: dict[str, int], act: Callable[[Namespace, str], None]) -> None:
    previous = sys.gettrace()

    def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code is code else None

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        for name, offset in list(stores.items()):
            if event == "return" or (frame.f_lasti > offset and name in frame.f_globals):
                del stores[name]
                act(frame.f_globals, name)
        if stores:
            return on_line
        frame.f_trace = None
        if sys.gettrace() is on_call:
            sys.settrace(previous)
        return None

    if stores:
        sys.settrace(on_call)


def _log_definition(namespace: Namespace, name: str, log: CallLog) -> None:
    file = os.path.realpath(namespace["__file__"])
    log.write(name=name, file=file, module=namespace["__name__"], python=sys.executable)


def _defining_namespace(namespace: Namespace, name: str) -> tuple[Namespace, str]:
    """The namespace that defines it and its name there, for a function that a package only re-exports."""
    found = namespace[name]
    home = getattr(sys.modules.get(getattr(found, "__module__", "")), "__dict__", {})
    own_name = getattr(found, "__name__", "")
    return (home, own_name) if home.get(own_name) is found else (namespace, name)


def _wrap(namespace: Namespace, name: str, log: CallLog, *, must_launch: bool, in_torch: bool = False) -> None:
    first, _, attribute = name.partition(".")
    found = namespace[first]

    def recording(function: Any, signature: inspect.Signature | None = None, **details: Any) -> Callable[..., Any]:
        watched = WatchedFunction(name, must_launch, in_torch=in_torch, namespace=namespace, **details)
        return _recording(function, signature or _signature(function), watched, log)

    if attribute:
        _wrap_method(found, attribute, recording)
    elif hasattr(found, "_backend_fns"):
        _wrap_operator(found, recording)
    elif isinstance(found, type):
        raise TypeError(f"{name} is a class; name a function, such as {name}.apply or {name}.forward")
    elif inspect.isfunction(found) or inspect.ismethod(found) or isinstance(found, functools.partial):
        namespace[first] = recording(found)
    else:
        raise TypeError(f"{name} is a {type(found).__name__}; name the Python function that launches the kernel")


def _wrap_operator(operator: Any, recording: Callable[..., Any]) -> None:
    """A `custom_op` is wrapped on the inside, where calls through `torch.ops` arrive too."""
    kinds = {False: inspect.Parameter.POSITIONAL_OR_KEYWORD, True: inspect.Parameter.KEYWORD_ONLY}
    parameters = [
        inspect.Parameter(
            item.name,
            kinds[item.kwarg_only],
            default=item.default_value if item.has_default_value() else inspect.Parameter.empty,
        )
        for item in operator._opoverload._schema.arguments
    ]
    for device, function in operator._backend_fns.items():
        operator._backend_fns[device] = recording(
            function, inspect.Signature(parameters), is_differentiated=lambda: operator._backward_fn is not None
        )


def _wrap_method(owner: Any, attribute: str, recording: Callable[..., Any]) -> None:
    method = inspect.getattr_static(owner, attribute, None)
    is_module = "torch" in sys.modules and sys.modules["torch"].nn.Module in getattr(owner, "__mro__", ())
    if attribute == "forward" and inspect.isfunction(method) and is_module:
        _remember_construction(owner)
        owner.forward = recording(method)
        return
    if not isinstance(owner, type) or not isinstance(method, (staticmethod, classmethod)):
        raise TypeError(
            f"{attribute} is not a static or class method, nor a module's forward, so a spec cannot call it"
        )
    recorded = recording(getattr(owner, attribute))

    @functools.wraps(method.__func__)
    def on_class(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return recorded(*args, **kwargs) if cls is owner else method.__func__(cls, *args, **kwargs)

    setattr(owner, attribute, staticmethod(recorded) if isinstance(method, staticmethod) else classmethod(on_class))


def _remember_construction(owner: Any) -> None:
    construct = owner.__init__

    @functools.wraps(construct)
    def remembered(module: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(module, *args, **kwargs)
        CONSTRUCTED[module] = owner, inspect.signature(construct).bind(module, *args, **kwargs)

    owner.__init__ = remembered


def _signature(function: Any) -> inspect.Signature:
    import torch

    owner: Any = getattr(function, "__self__", None)
    if torch.autograd.Function not in getattr(owner, "__mro__", ()):
        return inspect.signature(function)
    signature = inspect.signature(owner.forward)
    takes_context = owner.setup_context is torch.autograd.Function.setup_context
    return signature.replace(parameters=list(signature.parameters.values())[takes_context:])


def _recording(
    function: Any, signature: inspect.Signature, watched: WatchedFunction, log: CallLog
) -> Callable[..., Any]:
    import torch

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the graph must be the one that the program has without us
            return function(*args, **kwargs)
        with log.call(signature, args, kwargs, watched):
            return function(*args, **kwargs)

    return recorded
