"""The working copy must mean what the files meant. Plain functions stand in for kernels, so it can be run."""

import json
import subprocess
import sys

import pytest

from teco.records.kernel import Location
from teco.records.workload import Target, Workload
from teco.tools.gathering import gather
from teco.workload.files import read_source
from tests.small_package import write_files

TRACING = """
import importlib, json, sys, types
module, frames = importlib.import_module("pkg.entry"), []
def note(frame, event, argument):
    if "pkg" in frame.f_code.co_filename and frame.f_code.co_name.startswith("kernel"):
        while frame:
            frames.append([frame.f_code.co_filename, frame.f_lineno])
            frame = frame.f_back
sys.setprofile(note)
print(json.dumps([module.run(), [each for each in frames if "pkg" in each[0]]]))
"""
RUNNING_THE_COPY = """
import sys
names = {"__package__": "pkg", "__name__": "copy"}
exec(sys.stdin.read(), names)
print(names["run"]())
"""


def python(code, folder, text=""):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def gathered(folder, **files):
    write_files(folder / "pkg", {"__init__.py": "", **{f"{name}.py": text for name, text in files.items()}})
    value, frames = python(TRACING, folder)
    entry = folder / "pkg" / "entry.py"
    workload = Workload(str(entry), read_source(entry), Target("run", ()), "spec", ())
    workload = gather(workload, [Location(*frame) for frame in frames])
    assert python(RUNNING_THE_COPY, folder, workload.source) == value
    return workload


def taken(workload):
    return sorted(f"{item.module}.{item.own_name}" for item in workload.borrowed)


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("from .a import kernel", "kernel"),
        ("from pkg.a import kernel as other, spare", "other"),
        ("from . import a", "a.kernel"),
        ("import pkg.a", "pkg.a.kernel"),
        ("import pkg.a as é", "é.kernel"),
        ("from .a import *", "kernel"),
        ("from .again import kernel", "kernel"),
        ("from .again import alias", "alias"),
    ],
)
def test_any_way_of_importing_is_followed(tmp_path, imports, call):
    workload = gathered(
        tmp_path,
        entry=f"{imports}\ndef run():\n    return {call}() + 1",
        a="def kernel():\n    return 41\ndef spare(): ...",
        again="from .a import kernel\nalias = kernel",
    )
    assert "pkg.a.kernel" in taken(workload) and "def spare" not in workload.source
    assert python(RUNNING_THE_COPY, tmp_path, workload.source.replace("41", "1")) == 2
    assert workload.host_source == read_source(tmp_path / "pkg" / "entry.py")


def test_equal_names_in_several_files_keep_their_own_meanings(tmp_path):
    workload = gathered(
        tmp_path,
        entry="""
            from .a import first
            from .b import second
            SIZE = 1
            def run(): return [SIZE, first(), second(), max(1, 2)]
        """,
        a="from math import floor as cut\nSIZE = 20\ndef kernel(): return cut(SIZE + .5)\ndef first(): return kernel()",
        b="""
            from math import ceil as cut
            SIZE = 300
            def max(*_): return 0
            def kernel(): return cut(SIZE + .5) + max(1, 2)
            def second():
                first = kernel()
                return first
        """,
    )
    assert taken(workload) == [
        f"pkg.{name}" for name in ("a.SIZE", "a.first", "a.kernel", "b.SIZE", "b.kernel", "b.second")
    ]


def test_decorators_and_helpers_stay_imports(tmp_path):
    workload = gathered(
        tmp_path,
        entry="from .a import launch\ndef run(): return launch(1)",
        a="""
            from __future__ import annotations
            from typing import TYPE_CHECKING
            if TYPE_CHECKING:
                from nowhere import Tensor
            def twice(function):
                return lambda x: function(function(x))
            def helper(): return 5
            def kernel(x): return x + helper()
            class Op:
                @staticmethod
                @twice
                def apply(x): return kernel(x)
            @twice
            def launch(x: Tensor) -> list[Tensor]:
                from .b import offset
                return Op.apply(x) + offset
        """,
        b="offset = 100",
    )
    assert taken(workload) == ["pkg.a.Op", "pkg.a.kernel", "pkg.a.launch"]


def test_code_that_reads_a_setting_of_its_module_stays_there(tmp_path):
    """A copy would keep the value that the setting had on import."""
    workload = gathered(
        tmp_path,
        entry="from .a import kernel\ndef run(): return kernel()",
        a="MODE = 1\ndef choose(mode):\n    global MODE\n    MODE = mode\ndef kernel(): return MODE",
    )
    assert not workload.borrowed and workload.host is None


def test_a_cache_comes_along_with_the_code_that_fills_it(tmp_path):
    workload = gathered(
        tmp_path,
        entry="from .a import kernel\ndef run(): return kernel()",
        a="known = {}\ndef kernel(): return known.setdefault('size', 4)",
    )
    assert taken(workload) == ["pkg.a.kernel", "pkg.a.known"]


def test_files_may_have_a_bom_and_windows_line_ends(tmp_path):
    workload = gathered(
        tmp_path / "my project",
        entry="\ufefffrom .a import kernel\r\ndef run():\r\n    return kernel()\r",
        a="\ufeffdef kernel():\r\n    return len('größe')\r",
    )
    assert taken(workload) == ["pkg.a.kernel"] and "\r" not in workload.source
