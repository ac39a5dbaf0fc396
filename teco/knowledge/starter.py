"""What TECO knows before its first run: a store of worked examples, and a text for each strategy family."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

from teco.knowledge.schema import RunRecord
from teco.records import codec

STARTER_STORE = Path(__file__).with_name("starter_store")  # benchmarks/starter_store builds it


@dataclass(frozen=True)
class StarterEntry:
    tags: tuple[str, ...]  # kernels with any of these are worth a try
    text: str


@functools.cache
def starter_entries() -> dict[str, StarterEntry]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {family: StarterEntry(tuple(each["tags"]), each["text"].strip()) for family, each in entries.items()}


@functools.cache
def starter_runs() -> tuple[RunRecord, ...]:
    """TECO wrote these files, so they need none of the slow checks of a user's store."""
    return tuple(codec.loads(RunRecord, path.read_bytes()) for path in sorted(STARTER_STORE.glob("runs/*.json")))
