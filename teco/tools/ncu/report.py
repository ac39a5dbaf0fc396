"""Reads Nsight Compute counters from a .ncu-rep file, which needs ncu, or from a CSV export of its raw page."""

import csv
import io
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import webencodings

from teco.records.errors import InputError, UncheckableError
from teco.records.text import one_line
from teco.tools.ncu.counters import CaseCounters, KernelCounters, Metric
from teco.tools.ncu.program import complaint, find_ncu

MAX_CSV_BYTES = 64 * 2**20
_IMPORT_SECONDS = 120
_REPORT_MAGIC = b"NVR\0"
_EXPORT = "ncu --import REPORT --csv --page raw --print-units base"
_HEADER = re.compile(r'^"?ID"?([,;\t])', re.M)
_PREFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_NANOSECONDS = {"us": 1e3, "usecond": 1e3, "ms": 1e6, "msecond": 1e6, "s": 1e9, "second": 1e9}
_SPACES = re.compile(r"[\s'\u2019\ufffd]")  # some locales group digits with these


def read_report(path: Path) -> CaseCounters:
    try:
        with path.open("rb") as file:
            data = file.read(len(_REPORT_MAGIC))
            is_report = data == _REPORT_MAGIC or path.suffix.casefold() in (".ncu-rep", ".ncu-repz")
            data += b"" if is_report else file.read(MAX_CSV_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if is_report:
        data = export_csv(path)
    if len(data) > MAX_CSV_BYTES:
        raise InputError(f"{path} holds more than {MAX_CSV_BYTES // 2**20} MB of counters. Profile fewer launches.")
    text, _ = webencodings.decode(data, "utf-8")
    try:
        return _parse(text)
    except (csv.Error, ValueError) as error:
        raise InputError(f"{path} cannot be diagnosed: {one_line(str(error), 300)}") from error


def export_csv(path: Path) -> bytes:
    """The raw page, with the same numbers under any locale."""
    try:
        ncu = find_ncu()
    except UncheckableError as error:
        raise UncheckableError(f"{error} Or pass what `{_EXPORT}` prints on a machine that has it.") from error
    command = [ncu, "--import", str(path.absolute()), "--csv", "--page", "raw", "--print-units", "base"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"LC_ALL": "C"},  # ncu prints numbers by the locale
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise InputError(f"ncu did not read {path} within {_IMPORT_SECONDS} s. Profile fewer launches.") from error
    except OSError as error:
        raise UncheckableError(f"{ncu} cannot be started: {error.strerror}") from error
    if done.returncode:
        raise InputError(f"ncu cannot read {path}: {complaint((done.stdout + done.stderr).decode(errors='replace'))}")
    return done.stdout


def _parse(text: str) -> CaseCounters:
    """A header, a row of units, and a row for each launch. A live run prints its progress before them."""
    if not (header := _HEADER.search(text)):
        raise ValueError(f"it is neither a .ncu-rep with a kernel in it nor the output of `{_EXPORT}`")
    names, *rest = csv.reader(io.StringIO(text[header.start() :], newline=None), delimiter=header[1])
    if "Metric Name" in names:
        raise ValueError(f"it is ncu's details page. Export the raw page with `{_EXPORT}`")
    rows = [row for row in rest if row and (not row[0] or row[0].isdecimal())]
    if any(len(row) < len(names) for row in rows):
        raise ValueError("a row is cut short")
    table = [dict(zip(names, row, strict=False)) for row in rows]
    units = next((row for row in table if not row["ID"]), None)
    launches = [row for row in table if row["ID"]]
    if units is None or not launches:
        raise ValueError("it lacks the row of units" if launches else "it holds no kernel")
    point = _decimal_point(cell for row in launches for name, cell in row.items() if "_" in name)
    gpu = launches[0].get("device__attribute_display_name") or "unknown GPU"
    return CaseCounters(one_line(gpu), tuple(_kernel(row, units, point) for row in launches))


def _decimal_point(cells: Iterable[str]) -> str:
    """89.856 could be either, so other cells decide: a group has three digits, and only groups repeat."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if decimal := re.fullmatch(r"[^a-z]*\d([.,])(?:\d\d?|\d{4,})", cell):
            votes[decimal[1]] += 1
        elif grouped := re.fullmatch(r"\d{1,3}(?:([.,])\d{3}){2,}", cell):
            votes[grouped[1]] -= 1
    return max(".,", key=votes.__getitem__)


def _kernel(row: dict[str, str], units: dict[str, str], point: str) -> KernelCounters:
    values = {}
    for metric in Metric:
        # Ada GPUs have a second version of some counters, which ncu collects instead of the first.
        for column in (metric.value, metric.value.replace(".", "_v2.", 1)):
            if (value := _number(row.get(column, ""), point)) is not None:
                values[metric] = value * _scale(units[column])
    if not values.get(Metric.DURATION_NS):
        raise ValueError(f"launch {row['ID']} has no duration. Profile with `ncu --set full`")
    name = row.get("Kernel Name", "").removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"[<(]", name.replace("<unnamed>::", ""))[0]
    return KernelCounters(one_line(name, 80) or "a kernel", values[Metric.DURATION_NS] / 1e6, values)


def _number(cell: str, point: str) -> float | None:
    """None for an empty cell and for "n/a". A total may be followed by its instances in brackets."""
    digits = _SPACES.sub("", cell.partition("(")[0]).replace("," if point == "." else ".", "").replace(point, ".")
    return float(digits) if re.fullmatch(r"\d{1,30}(\.\d+)?([eE][+-]?\d\d?)?", digits) else None


def _scale(unit: str) -> float:
    """Without `--print-units base`, ncu picks a unit for each column."""
    return _NANOSECONDS.get(unit) or (_PREFIXES.get(unit[0], 1.0) if unit[1:].startswith("byte") else 1.0)
