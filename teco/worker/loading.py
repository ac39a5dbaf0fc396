"""Loads source text as a module, as if it were the file that it claims to be."""

import functools
import hashlib
import sys
import types
from pathlib import Path
from typing import Any

from teco.records.errors import InputError
from teco.records.jobs.protocol import Code, InputSource
from teco.records.packages import place_of, project_root
from teco.worker.operator_registry import isolate_operators

_USER_FILE_OF: dict[str, str] = {}  # by scratch copy
_WORKER = str(Path(__file__).parent)
_LIBRARIES = ("/torch/", "/triton/", "/contextlib.py", "/functools.py", "/sitecustomize/")


def load_module(code: Code, *, name: str | None = None) -> types.ModuleType:
    """A fresh module each time, so that nothing carries over between probes."""
    package = _make_importable(Path(code.file), code.source)
    # Not the file's own name, which may be that of a module that is in use, such as `random`.
    module = types.ModuleType(name or "teco_subject")
    module.__file__, module.__package__ = code.file, package
    if name is None:
        sys.modules[module.__name__] = module  # dataclasses look their module up
        isolate_operators(module)
    execute(code, module)
    return module


def execute(code: Code, module: types.ModuleType) -> None:
    exec(_compiled(code), vars(module))


def load_spec(source: InputSource, kernel: types.ModuleType | None = None) -> dict[str, Any]:
    """The spec's names. It sees the kernel file's names, and may also import that file."""
    assert source.kernel is not None and source.spec is not None
    kernel = kernel or load_module(source.kernel)
    file = Path(source.kernel.file)
    if not _has_init(file):  # a package imports its own module, and this one may hold only a part of it
        sys.modules.setdefault(file.stem, kernel)
    spec = load_module(Code(source.spec.file, ""), name="teco_spec")
    vars(spec).update({name: value for name, value in vars(kernel).items() if not name.startswith("__")})
    execute(source.spec, spec)
    return vars(spec)


def resolve(module: types.ModuleType, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"the module does not define `{name}`, the function that callers use") from None


def shown_file(filename: str) -> str:
    return _USER_FILE_OF.get(filename, filename)


def is_user_file(filename: str) -> bool:
    if filename in _USER_FILE_OF:
        return True
    return not filename.startswith((_WORKER, "<")) and not any(part in filename for part in _LIBRARIES)


@functools.cache
def _compiled(code: Code) -> types.CodeType:
    return compile(code.source, scratch_copy(code), "exec", dont_inherit=True)


def scratch_copy(code: Code) -> str:
    """Triton reads a kernel's text back from its file, so the text gets one in the job's folder."""
    digest = hashlib.sha256(f"{code.file}\n{code.source}".encode()).hexdigest()[:12]
    copy = Path.cwd() / f"source_{digest}.py"
    copy.write_text(code.source, encoding="utf-8")
    _USER_FILE_OF[str(copy)] = code.file
    return str(copy)


def _make_importable(file: Path, source: str) -> str:
    """Lets the file import its neighbours. Gives the name of its package."""
    place = place_of(file, source)
    if place.package and str(place.root) not in sys.path:
        sys.path.insert(0, str(place.root))  # ahead of an installed copy of the same package
    beside = None if _has_init(file) else file.parent
    for folder in (beside, project_root(file)):
        if folder and str(folder) not in sys.path:
            sys.path.append(str(folder))
    return place.package


def _has_init(file: Path) -> bool:
    return file.with_name("__init__.py").is_file()
