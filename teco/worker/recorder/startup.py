"""Sets the recorder up in one of a command's processes, from a RecordingPlan (`records/jobs/recording.py`)."""

import filecmp
import importlib.abc
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .call_log import CallLog
from .hooking import watch_entries, watch_function
from .triton_hooks import install_triton_hooks


def start(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_text(encoding="utf-8"))
    log, file = CallLog(folder, is_output_hidden=plan["skips_timing"]), plan["file"]
    log.write()  # shows that the recorder has been loaded
    if plan["entries"]:
        watch_entries(lambda path: _is_the_file(path, file, log), plan["entries"], log, in_torch=plan["in_torch"])
    else:
        stem = os.sep + plan["module"].replace(".", os.sep)
        endings = (f"{stem}.py", f"{stem}{os.sep}__init__.py")
        watch_function(
            lambda path: os.path.realpath(path) == file if file else (os.sep + path).endswith(endings),
            plan["name"],
            plan["module"],
            log,
        )
    _after_import("triton", lambda: install_triton_hooks(log, skips_timing=plan["skips_timing"]))
    if plan["virtual_gpu"] and os.environ.get("TRITON_INTERPRET") != "1":
        _after_import("torch", lambda: _start_virtual_gpu(plan["virtual_gpu"], plan["boot_file"], log))


def _is_the_file(path: str, file: str, log: CallLog) -> bool:
    """An installed copy counts too, if its contents are the same."""
    real, wanted = Path(os.path.realpath(path)), Path(file)
    if real == wanted or real.name != wanted.name or not real.is_file():
        return real == wanted
    if real.parent.name == wanted.parent.name and not filecmp.cmp(real, wanted, shallow=False):
        log.write(namesake=str(real))
    return filecmp.cmp(real, wanted, shallow=False)


def _start_virtual_gpu(gpu: str, boot_file: str, log: CallLog) -> None:
    if sys.modules["torch"].cuda.device_count():  # unlike `is_available`, it leaves the program free to fork
        return
    try:
        if "teco" not in sys.modules:
            runpy.run_path(boot_file)["import_teco_from_here"]()
        importlib.import_module("teco.worker.virtual.recording").record_until_exit(gpu, log)
    except Exception as error:
        log.write(problem=f"the virtual GPU cannot start in {sys.executable}: {error}")
        raise


def _after_import(name: str, act: Callable[[], None]) -> None:
    class Finder(importlib.abc.MetaPathFinder):
        is_looking = False

        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != name or self.is_looking:
                return None
            self.is_looking = True
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                self.is_looking = False
            if spec and spec.loader:
                run = spec.loader.exec_module

                def run_and_act(module: Any) -> None:
                    run(module)
                    sys.meta_path.remove(self)
                    act()

                spec.loader.exec_module = run_and_act
            return spec

    sys.meta_path.insert(0, Finder())
