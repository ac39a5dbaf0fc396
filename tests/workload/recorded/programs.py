"""Programs to record, and a way to look at what their specs build."""

import sys
import textwrap
from pathlib import Path

from teco.workload.recorded.recording import parse_watch, record
from teco.workload.recorded.spec import write_spec


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")


def recorded(function, *arguments, max_calls=None, launcher=(sys.executable,)):
    """In the current folder."""
    (folder := Path("recording").resolve()).mkdir()
    return record(parse_watch(function), [*launcher, *arguments], folder, max_calls=max_calls, quiet=False)


def spec_names(recording, freedom="free", most_cases=64, **known):
    written = write_spec(recording, most_cases, freedom, "side.npz")
    (recording.folder / "side.npz").write_bytes(written.side_file)
    names = {"__file__": str(recording.folder / "spec.py"), recording.definition.name.split(".")[0]: None, **known}
    exec(written.source, names)
    return names | {"written": written}
