"""Wraps the function as soon as its file has defined it, before anyone can import or call it.

An import hook would miss scripts, `python -m` and pytest's own loader. All of them raise the audit event "exec", upon
which that one file's top level is traced as far as the definition.
"""

import dis
import functools
import inspect
import json
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .logbook import Logbook


def watch(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_text(encoding="utf-8"))
    name, module, file = plan["name"], plan["module"], plan["file"]
    stem = module.replace(".", os.sep)
    endings = (f"{os.sep}{stem}.py", f"{os.sep}{stem}{os.sep}__init__.py")
    last_parts = (Path(file).name,) if file else (f"{module.rpartition('.')[2]}.py", "__init__.py")
    log = Logbook(folder)

    def on_definition(namespace: dict[str, Any]) -> None:
        names = (namespace.get("__name__"), getattr(namespace.get("__spec__"), "name", None))
        # The path alone does not settle it, as many packages have an `ops.py`.
        if file or module in names or names[0] in ("__main__", "__mp_main__"):
            _wrap(namespace, name, log)

    def on_event(event: str, details: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(details[0], "co_filename", "").endswith(last_parts):
            path = details[0].co_filename
            if os.path.realpath(path) == file if file else (os.sep + path).endswith(endings):
                _after_definition(details[0], name.split(".")[0], on_definition)

    sys.addaudithook(on_event)


def _after_definition(code: types.CodeType, name: str, act: Callable[[dict[str, Any]], None]) -> None:
    stores = [op.offset for op in dis.get_instructions(code) if op.opname.startswith("STORE_") and op.argval == name]
    previous = sys.gettrace()

    def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code is code else None

    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        if event != "return" and (frame.f_lasti <= max(stores, default=0) or name not in frame.f_globals):
            return on_line
        frame.f_trace = None
        if sys.gettrace() is on_call:
            sys.settrace(previous)
        act(frame.f_globals)
        return None

    sys.settrace(on_call)


def _wrap(namespace: dict[str, Any], name: str, log: Logbook) -> None:
    try:
        first, _, attribute = name.partition(".")
        if first not in namespace:
            raise LookupError(f"{namespace.get('__file__')} defines no {first}")
        found = namespace[first]
        home, own_name = _home_of(found, namespace, first)
        if attribute:
            _wrap_method(found, attribute, log)
        elif inspect.isfunction(found) or inspect.ismethod(found) or isinstance(found, functools.partial):
            namespace[first] = home[own_name] = _recording(found, _signature(found), log)
        elif isinstance(found, type):
            raise TypeError(f"{name} is a class; name a function, such as {name}.apply")
        else:
            raise TypeError(f"{name} is a {type(found).__name__}; name the Python function that launches the kernel")
        where = dict(file=os.path.realpath(home["__file__"]), module=home["__name__"], python=sys.executable)
        log.write(name=".".join(filter(None, [own_name, attribute])), **where)
    except Exception as error:
        log.write(problem=str(error))


def _home_of(found: Any, namespace: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
    """The namespace that defines it and its name there, for a function that a package only passes on."""
    home = getattr(sys.modules.get(getattr(found, "__module__", "")), "__dict__", {})
    own_name = getattr(found, "__name__", "")
    return (home, own_name) if home.get(own_name) is found else (namespace, name)


def _wrap_method(owner: Any, attribute: str, log: Logbook) -> None:
    method = inspect.getattr_static(owner, attribute, None)
    if not isinstance(owner, type) or not isinstance(method, (staticmethod, classmethod)):
        raise TypeError(f"{attribute} is no static or class method, and a spec cannot call any other kind")
    bound = getattr(owner, attribute)
    recording = _recording(bound, _signature(bound), log)

    @functools.wraps(method.__func__)
    def on_class(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return recording(*args, **kwargs) if cls is owner else method.__func__(cls, *args, **kwargs)

    setattr(owner, attribute, staticmethod(recording) if isinstance(method, staticmethod) else classmethod(on_class))


def _signature(function: Any) -> inspect.Signature:
    import torch

    owner: Any = getattr(function, "__self__", None)
    if torch.autograd.Function not in getattr(owner, "__mro__", ()):
        return inspect.signature(function)
    signature = inspect.signature(owner.forward)
    takes_context = owner.setup_context is torch.autograd.Function.setup_context
    return signature.replace(parameters=list(signature.parameters.values())[takes_context:])


def _recording(function: Any, signature: inspect.Signature, log: Logbook) -> Callable[..., Any]:
    import torch

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the graph must be the one that the program has without us
            return function(*args, **kwargs)
        with log.call(signature, args, kwargs):
            return function(*args, **kwargs)

    return recorded
