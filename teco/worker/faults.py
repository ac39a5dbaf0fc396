"""Turns an exception into a Fault: its kind, and a message that a person or a model can act on."""

import ast
import re
import traceback
from pathlib import Path

import triton

from teco.records.errors import InputError
from teco.records.files import read_tail
from teco.records.jobs.protocol import LOG_FILE
from teco.records.verdict import Fault, FaultKind
from teco.worker.interpreter import InvalidLaunch, UnsupportedKernel
from teco.worker.loading import is_user_file, shown_file
from teco.worker.missing_api import missing_api

_MAX_MESSAGE = 1500
_COMPILER = re.compile(r"/triton/(compiler/code_generator|(compiler|backends/\w+)/compiler)\.py")
_SILENT_FAILURE = re.compile("PassManager::run failed|error encountered during parsing")
_DIAGNOSTIC = re.compile(r"(?m)^(.*?):(\d+):\d+\)?: error: (?!Failures have been)(.*)")

# By name, since Triton's versions keep these classes in different modules.
_KINDS: dict[str, FaultKind] = {
    "OutOfResources": "out_of_resources",
    "CompilationError": "compile_error",
    "PTXASError": "compile_error",
    "UnsupportedKernel": "unsupported",
    "InvalidLaunch": "invalid_launch",
    "TooSlow": "timeout",
    "OutOfMemoryError": "out_of_memory",
    "MemoryError": "out_of_memory",
    "SyntaxError": "invalid_source",
}
_FLOAT8 = {
    "fp8e4nv": "float8_e4m3fn needs an Ada, Hopper or later GPU, such as --gpu h100",
    "fp8e4b8": "float8_e4m3fnuz is AMD's format, and no NVIDIA GPU has it",
}


def fault_from(error: BaseException) -> Fault:
    if isinstance(error, InputError):
        return Fault("invalid_source", str(error))
    if isinstance(error.__cause__, UnsupportedKernel):  # a library wrapped it
        return fault_from(error.__cause__)
    frames = traceback.extract_tb(error.__traceback__)
    kind = next((_KINDS[base.__name__] for base in type(error).__mro__ if base.__name__ in _KINDS), None)
    if kind is None and is_sticky(error):
        kind = "crash"
    if kind is None and any(_COMPILER.search(frame.filename) for frame in frames):
        kind = "compile_error"
    text = _describe(error) + (_compiler_diagnostic() if _SILENT_FAILURE.search(str(error)) else "")
    own = [frame for frame in frames if is_user_file(frame.filename) and frame.filename != ast.__file__]
    place = own[-1] if own else None
    where = f" ({Path(shown_file(place.filename)).name}:{place.lineno}: {place.line})" if place else ""
    where += "".join(f". {hint}" for dtype, hint in _FLOAT8.items() if f"type {dtype} not supported" in text)
    name = missing_api(error)
    missing = name and f"`{name}`, which Triton {triton.__version__} does not have"
    if len(text) > _MAX_MESSAGE:
        text = f"{text[:300]}\n...\n{text[300 - _MAX_MESSAGE :]}"
    return Fault(kind or "exception", text + where, missing_api=missing)


def is_sticky(error: BaseException) -> bool:
    """Whether it is a sticky CUDA error, after which the process cannot use the GPU again."""
    return "CUDA error" in str(error) or "Error [CUDA]" in str(error)


def _describe(error: BaseException) -> str:
    """The compiler wraps the real error once per level of device function."""
    if isinstance(error, InvalidLaunch):
        return str(error)
    text = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    if text.partition(": ")[2].startswith("CUDA error"):  # torch adds the same lines of advice to each
        return text.partition("\n")[0]
    if error.__cause__ is not None and type(error).__name__ == "CompilationError":
        cause = _describe(error.__cause__)
        return text if str(error.__cause__) in text else f"{text}\n{cause}"
    return text


def _compiler_diagnostic() -> str:
    """MLIR prints what is wrong, and its exception says only that it failed. The job's log holds what it printed."""
    found = _DIAGNOSTIC.findall(read_tail(Path(LOG_FILE), 2**20))[-2:]
    return "".join(dict.fromkeys("\n" + f"line {line}: " * is_user_file(file) + text for file, line, text in found))
