"""Puts the spec together from a recording."""

import io
import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from importlib import resources

import numpy as np

from teco.records.text import one_line
from teco.workload.recorded.builder import Builder, NumberedCall, form_of
from teco.workload.recorded.session import Recording
from teco.workload.recorded.sizes import Freedom
from teco.workload.recorded.tensors import Integers

SIDE_SUFFIX = ".npz"

_MOST_INLINE = 24  # integers of one tensor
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


def write_spec(recording: Recording, most_cases: int, freedom: Freedom, side_name: str) -> WrittenSpec:
    assert recording.definition is not None
    counts, notes = _chosen(recording, most_cases)
    groups: dict[object, list[NumberedCall]] = {}
    for number, key in enumerate(counts, 1):
        groups.setdefault(form_of(recording.calls[key], freedom), []).append(NumberedCall(number, recording.calls[key]))

    def read(name: str) -> Integers:
        return np.fromfile(recording.folder / name, np.int64)

    builders = [Builder(group, freedom, recording.definition.module, read) for group in groups.values()]
    cases, functions = {}, []
    for place, (group, builder) in enumerate(zip(groups.values(), builders, strict=True), 1):
        form = [f'form="{place}"'] * (len(builders) > 1)
        for row, item in enumerate(group):
            cases[item.number] = ", ".join(
                form + [f"{name}={values[row]}" for name, values in builder.keywords.items()]
            )
        functions.append(builder.function(f"form_{place}" if form else "inputs"))
        notes += builder.notes
    if len(builders) > 1:
        table = ", ".join(f'"{place}": form_{place}' for place in range(1, len(builders) + 1))
        functions.insert(0, f"def inputs(form, **case):\n    return {{{table}}}[form](**case)\n")
    notes += [_RESIZING[freedom]] * (freedom == "fixed")
    settings = f"target = {recording.definition.name}\ncases = [\n"
    settings += "".join(f"    dict({cases[number]}),\n" for number in sorted(cases))
    settings += f"]\nweights = {list(counts.values())}  # how often each was called\n"
    if len(builders) > 1 or any("fixed" in builder.keywords for builder in builders):
        settings += "checks = cases  # they differ in more than their sizes\n"
    contents = {name: values for builder in builders for name, values in builder.contents.items()}
    storage, side_file = _storage(contents, side_name)
    body = "\n\n".join([settings, *functions, *_helpers("".join(functions)), *storage])
    modules = [name for name in ("math", "pathlib", "numpy", "torch") if f"{name}." in body]
    imports = [f"import {name}" for name in modules] + sorted({line for each in builders for line in each.imports})
    remarks = ["Recorded by `teco capture`. Floats are random, with the sign and scale that were seen.", *notes]
    remarks[1:1] = [_RESIZING[freedom]]
    lines = [line for text in dict.fromkeys(remarks) for line in textwrap.wrap(one_line(text, 500), 118)]
    source = "".join(f"# {line}\n" for line in lines) + "\n".join(imports) + "\n\n" + body
    return WrittenSpec(source, side_file, tuple(counts.values()), tuple(dict.fromkeys(notes)))


def _chosen(recording: Recording, most: int) -> tuple[dict[str, int], list[str]]:
    """The most frequent calls with their counts. Equally frequent ones are spread over the recording."""
    counts: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for key, count in recording.counts.items():
        family = recording.calls[key].family
        counts[firsts.setdefault(family, key) if recording.crowded else key] += count
    ranked = counts.most_common()
    least = ranked[:most][-1][1]
    kept, tied = [key for key, count in ranked if count > least], [key for key, count in ranked if count == least]
    room = min(most - len(kept), len(tied))
    kept += [tied[round(step * (len(tied) - 1) / max(room - 1, 1))] for step in range(room)]
    notes = []
    if len(kept) < len(counts):
        share = sum(counts[key] for key in kept) / counts.total()
        notes.append(f"{len(kept)} of {len(counts)} distinct calls are kept (--max-cases), {share:.0%} of all calls")
    if recording.crowded:
        notes.append("an integer argument kept changing, as a seed or a step does; the spec has its first value")
    if any(recording.calls[key].autocast for key in kept):
        notes.append("calls were made under autocast, and the spec's are not")
    notes += [f"{count:,} calls were left out: {problem}" for problem, count in recording.problems.most_common(3)]
    return {key: counts[key] for key in kept}, notes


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
