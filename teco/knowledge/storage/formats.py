"""Converts runs, patterns, lessons and hypotheses to and from their files."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from teco.knowledge.claims import Hypothesis, Lesson
from teco.knowledge.names import normal_gpu, normal_tag
from teco.knowledge.schema import FORMAT_VERSION, RunRecord
from teco.knowledge.starter import starter_entries
from teco.knowledge.storage.files import DamagedFileError, check_format, read_text, readable
from teco.knowledge.storage.markdown import MarkdownFile
from teco.knowledge.storage.patterns import PatternDigest, pattern_key
from teco.records.errors import InputError
from teco.records.run.strategy import FAMILIES

T = TypeVar("T")
ClaimT = TypeVar("ClaimT", bound=Lesson | Hypothesis)

RUN_LIMIT_MB = 64
CLAIM_FOLDERS: dict[str, type[Lesson | Hypothesis]] = {"lessons": Lesson, "hypotheses": Hypothesis}
_PATTERN_CHARACTERS = 2000
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def read_run(path: Path) -> RunRecord:
    text, _ = read_text(path, RUN_LIMIT_MB)
    try:
        data = json.loads(readable(text, "replace"))  # JSON has no \x escapes
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"not JSON: {error}") from error
    if not isinstance(data, dict) or "format_version" not in data:
        raise DamagedFileError("not a run: it has no format_version")
    check_format(path, data["format_version"])
    return _validate(RunRecord, data)


def run_bytes(run: RunRecord) -> bytes:
    data = {"format_version": FORMAT_VERSION, **_adapter(RunRecord).dump_python(run)}
    content = (_layout(data, "") + "\n").encode()
    if len(content) > RUN_LIMIT_MB * 2**20:
        raise InputError(f"Run {run.run_id} is too large to store: the limit is {RUN_LIMIT_MB} MB.")
    return content


def _layout(value: Any, indent: str, key: str = "") -> str:
    """JSON with a line for each case and trial: short enough to read, and to review in a diff."""
    inner = indent + "  "
    if isinstance(value, dict) and key in ("", "attempts", "winners", "examples"):
        lines = [f"{inner}{json.dumps(name)}: {_layout(item, inner, name)}" for name, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, tuple) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _layout(item, inner, key) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def parse_pattern(path: Path, document: MarkdownFile) -> PatternDigest:
    fields = document.fields(strict=False)
    check_format(path, fields.get("format_version", FORMAT_VERSION))
    family, gpu = pattern_key(path.name) or ("", "")
    family, gpu = normal_tag(str(fields.get("family", family))), str(fields.get("gpu", gpu))
    if family not in FAMILIES or not gpu:
        raise DamagedFileError("needs a known `family` and a `gpu`, or a name like tile_sizes--GPU.md")
    if not document.header.strip() and not document.body.strip():
        raise DamagedFileError("is empty; delete it, and TECO writes it again")
    tags = fields.get("tags", [])
    words = map(str, tags) if isinstance(tags, list) else str(tags).split(",")
    text = re.sub(r"\A#+[^\S\n].*\n", "", readable(document.body).strip()).strip()[:_PATTERN_CHARACTERS]
    return PatternDigest(family, normal_gpu(gpu), [tag for tag in map(normal_tag, words) if tag], text)


def new_pattern(family: str, gpu: str) -> MarkdownFile:
    title = family.replace("_", " ").capitalize()
    return MarkdownFile(f"\n# {title} on {gpu}\n\n{starter_entries()[family].text}\n")


def parse_claim(kind: type[ClaimT], path: Path, document: MarkdownFile) -> ClaimT:
    """Accepts what people write by hand: no front matter, any letter case, one word where a list belongs."""
    fields = document.fields()
    check_format(path, fields.get("format_version", FORMAT_VERSION))
    fields["text"] = readable(document.body).strip()
    if not fields["text"]:
        raise DamagedFileError("has no text after its front matter")
    for name in ("kind", "family", "status", "verdict"):
        if isinstance(fields.get(name), str):
            fields[name] = normal_tag(fields[name])
    conditions = fields.setdefault("conditions", {})
    if isinstance(conditions, dict):
        for name in ("tags", "gpus", "triton"):
            value = conditions.get(name, fields.get(name, []))
            conditions[name] = re.findall(r"[^,\s][^,]*", value) if isinstance(value, str) else value
        if isinstance(conditions.get("kernels"), str):
            conditions["kernels"] = normal_tag(conditions["kernels"])
    if isinstance(fields.get("techniques"), str):
        fields["techniques"] = [fields["techniques"]]
    evidence = fields.get("evidence", [])
    items = evidence if isinstance(evidence, list) else [evidence]
    fields["evidence"] = [{"note": item} if isinstance(item, str) else item for item in items]
    return _validate(kind, fields)


def claim_fields(claim: Lesson | Hypothesis) -> dict[str, Any]:
    """The front matter that says everything about a claim but its text."""
    fields = _adapter(type(claim)).dump_python(claim, mode="json", exclude={"text"})
    fields["evidence"] = [
        {name: value for name, value in item.items() if value not in (None, "")} for item in fields["evidence"]
    ]
    # Lines that never change lie between the status and the evidence, so git merges their changes separately.
    status = {name: fields[name] for name in ("status", "verdict", "reason") if name in fields}
    return {**status, **fields, "format_version": FORMAT_VERSION}


def checked_claim(claim: ClaimT) -> ClaimT:
    """Refuses a claim that could not be read back, as one filled in from a model's reply may be."""
    try:
        plain = json.loads(json.dumps(dataclasses.asdict(claim), ensure_ascii=False).encode(errors="replace"))
        return _validate(type(claim), plain)
    except DamagedFileError as error:
        raise InputError(f"Not a valid {type(claim).__name__.lower()}: {error}") from error


def _validate(kind: type[T], data: Any) -> T:
    try:
        record: T = _adapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        value = f", not {first['input'][:40]!r}" if isinstance(first["input"], str) else ""
        raise DamagedFileError(f"{place}: {first['msg']}{value}".removeprefix(": ")) from error
    return record
