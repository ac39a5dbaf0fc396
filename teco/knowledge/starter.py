"""Built-in advice for an empty store, from starter.toml: one untested entry for each strategy family."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StarterEntry:
    tags: tuple[str, ...]  # kernels with any of these are worth a try
    text: str


@functools.cache
def starter_entries() -> dict[str, StarterEntry]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {family: StarterEntry(tuple(each["tags"]), each["text"].strip()) for family, each in entries.items()}
