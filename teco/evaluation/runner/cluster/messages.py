"""What travels between the driver and a node, which share no files.

A node keeps the driver's file /a/b as MIRROR/a/b. It answers with a zip archive of JSON and raw files, so the driver
unpickles nothing that a job has made.
"""

import dataclasses
import hashlib
import io
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from teco.records.jobs.probe import Effect
from teco.records.jobs.protocol import CaptureJob, Code, InstalledGpu, Job, Reply
from teco.records.verdict import Fault

T = TypeVar("T")

ANSWER_FILE = "answer.json"
_PATH_FIELDS: dict[type, str] = {Code: "file", Effect: "file", CaptureJob: "folder"}


@dataclass(frozen=True)
class NodeRequest:
    job: Job
    card: InstalledGpu | None
    directory: str  # where the driver will keep the tensors that the job leaves
    tensors: bytes  # an archive, for this job alone
    outputs: tuple[str, ...] = ()  # folders whose new files the driver wants
    patience: float = 1.0
    wrapper: tuple[str, ...] | None = None
    seconds: float = 0.0  # for a wrapped job


@dataclass(frozen=True)
class NodeReply:
    replies: tuple[Reply, ...] = ()
    fault: Fault | None = None
    status: int = 0  # of a wrapper
    output: str = ""
    error: str | None = None  # why the node can run no job


def with_paths(value: T, change: Callable[[Any, str], str]) -> T:
    """A copy of a job in which `change(record, path)` has replaced each path."""
    record: Any = value
    if isinstance(value, tuple):
        record = tuple(with_paths(item, change) for item in value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: with_paths(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        if (name := _PATH_FIELDS.get(type(value))) and fields[name]:
            fields[name] = change(value, fields[name])
        record = dataclasses.replace(record, **fields)
    return record  # type: ignore[no-any-return]


def paths_in(value: object, kind: type) -> list[Path]:
    """Those that records of one kind name."""
    found: dict[Path, None] = {}

    def note(record: object, path: str) -> str:
        if isinstance(record, kind):
            found[Path(path)] = None
        return path

    with_paths(value, note)
    return list(found)


def pack(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # with no date, so equal files give equal bytes
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
