"""Writes a spec file from a recording."""

import hashlib
import io
import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from teco.records.text import one_line
from teco.records.workload import MAX_CASES
from teco.workload.discovery import spec_beside
from teco.workload.recorded.choosing import choose_calls
from teco.workload.recorded.inputs_writer import InputsWriter, NumberedCall, changing_integers, form_of
from teco.workload.recorded.recording import Recording
from teco.workload.recorded.sizes import Freedom
from teco.workload.recorded.tensors import Integers
from teco.workload.saving import free_name, save

SIDE_SUFFIX = ".npz"

_MOST_INLINE = 24  # integers of one tensor
_TITLE = "Recorded by TECO. Floats are random, with the sign and scale that were seen."
_RESIZING: dict[Freedom, str] = {
    "free": "Checks change the integers in `cases`. Dimensions that were equal in every call are taken for one size.",
    "tied": "Checks change the integers in `cases`. Sizes could not change alone, so multiples are tied.",
    "fixed": "The original failed on resized calls, so the sizes are fixed. Name them in `cases` for stronger checks.",
}
_FROM_SIDE_FILE = """\
def contents(name):
    {first}with numpy.load(pathlib.Path(__file__).with_name({file!r}), allow_pickle=False) as saved:
        return saved[name].astype("int64")
"""


@dataclass(frozen=True)
class WrittenSpec:
    source: str
    side_file: bytes  # empty if none is needed
    counts: tuple[int, ...]  # of each case
    notes: tuple[str, ...]
    keys: tuple[str, ...] = ()  # of each case's call in the recording
    unrecordable: tuple[str, ...] = ()  # those of the notes that name an argument which is left as FILL_IN

    @property
    def code(self) -> str:
        """The source without its header comment."""
        return re.sub(r"\A(#.*\n)*", "", self.source)


@dataclass(frozen=True)
class RecordedWorkload:
    """A recording, and the spec that was written from it for one entry point."""

    recording: Recording
    spec: WrittenSpec

    def keep(self, file: Path, under: Path) -> Path:
        """Saves the spec in a folder of its own, named by its contents. An earlier one is never replaced."""
        digest = hashlib.sha256(self.spec.source.encode()).hexdigest()[:8]
        path = under / f"recorded-{digest}" / spec_beside(file).name
        own = {path: self.spec.source.encode(), path.with_suffix(SIDE_SUFFIX): self.spec.side_file}
        if any(each.is_file() and each.read_bytes() != contents for each, contents in own.items()):
            path = free_name(path.parent) / path.name
        return save_spec(self.spec, path)


def save_spec(written: WrittenSpec, path: Path) -> Path:
    if written.side_file:
        save(path.with_suffix(SIDE_SUFFIX), written.side_file)
    save(path, written.source)
    return path


def write_spec(
    recording: Recording, most_cases: int, freedom: Freedom, side_name: str, excluded: Collection[str] = ()
) -> WrittenSpec:
    """The spec for a recording. `excluded` are the keys of calls that must not be timed."""
    assert recording.definition is not None
    chosen = choose_calls(recording, most_cases, excluded)
    counts, notes = chosen.timed, list(chosen.notes)
    groups: dict[object, list[NumberedCall]] = {}
    for number, key in enumerate([*counts, *chosen.checked], 1):
        groups.setdefault(form_of(recording.calls[key], freedom), []).append(NumberedCall(number, recording.calls[key]))

    def read(name: str) -> Integers:
        return np.fromfile(recording.folder / name, np.int64)

    module, changing = recording.definition.module, changing_integers(recording.calls.values())
    writers = [InputsWriter(group, freedom, module, read, changing) for group in groups.values()]
    cases, functions = {}, []
    for place, (group, writer) in enumerate(zip(groups.values(), writers, strict=True), 1):
        form = [f'form="{place}"'] * (len(writers) > 1)
        for row, item in enumerate(group):
            keywords = [f"{name}={values[row]}" for name, values in writer.keywords.items()]
            cases[item.number] = ", ".join(form + keywords)
        functions.append(writer.function(f"form_{place}" if form else "inputs"))
        notes += writer.notes
    if len(writers) > 1:
        table = ", ".join(f'"{place}": form_{place}' for place in range(1, len(writers) + 1))
        functions.insert(0, f"def inputs(form, **case):\n    return {{{table}}}[form](**case)\n")
    notes += [_RESIZING[freedom]] * (freedom == "fixed")
    rows = [f"    dict({cases[number]}),\n" for number in sorted(cases)]
    settings = f"target = {recording.definition.name}\ncases = [\n{''.join(rows[: len(counts)])}]\n"
    checks = [] if chosen.from_benchmark or len(rows) > MAX_CASES else ["cases"]
    checks += [f"[\n{''.join(rows[len(counts) :])}]"] * bool(chosen.checked)
    settings += f"checks = {' + '.join(checks)}\n" * bool(checks)
    settings += f"weights = {list(counts.values())}  # how often each was called\n" * (not chosen.from_benchmark)
    settings += "guessed_sizes = True  # so a fault that only a resized call shows is reported as a doubt\n"
    contents = {name: values for writer in writers for name, values in writer.contents.items()}
    storage, side_file = _storage(contents, side_name)
    body = "\n\n".join([settings, *functions, *_helpers("".join(functions)), *storage])
    modules = [name for name in ("math", "pathlib", "types", "numpy", "torch") if re.search(rf"\b{name}\.", body)]
    imports = [f"import {name}" for name in modules] + sorted({line for each in writers for line in each.imports})
    remarks = [_TITLE, _RESIZING[freedom], *notes]
    lines = [line for text in dict.fromkeys(remarks) for line in textwrap.wrap(one_line(text, 500), 118)]
    source = "".join(f"# {line}\n" for line in lines) + "\n".join(imports) + "\n\n" + body
    distinct_notes = tuple(dict.fromkeys(notes))
    unrecordable = tuple(dict.fromkeys(note for writer in writers for note in writer.unrecordable))
    return WrittenSpec(source, side_file, tuple(counts.values()), distinct_notes, tuple(counts), unrecordable)


def _helpers(code: str) -> list[str]:
    text = resources.files(__package__).joinpath("helpers.py.txt").read_text(encoding="utf-8")
    functions = (part.strip() + "\n" for part in text.split("\n\n\n"))
    return [function for function in functions if re.search(rf"\b{function[4:].partition('(')[0]}\(", code)]


def _storage(contents: dict[str, Integers], side_name: str) -> tuple[list[str], bytes]:
    """The code that gives the contents, and the side file for the large ones."""
    large = {name: values for name, values in contents.items() if len(values) > _MOST_INLINE}
    rows = "".join(f'    "{name}": {values.tolist()},\n' for name, values in contents.items() if name not in large)
    table = [f"CONTENTS = {{\n{rows}}}\n"] * bool(rows)
    if not large:
        return [*table, "def contents(name):\n    return CONTENTS[name]\n"] if rows else [], b""
    first = "if name in CONTENTS:\n        return CONTENTS[name]\n    " * bool(rows)
    packed = io.BytesIO()
    np.savez_compressed(packed, **large)  # type: ignore[arg-type]
    return [*table, _FROM_SIDE_FILE.format(first=first, file=side_name)], packed.getvalue()
