"""The one conversion of flags into RunSettings, for the command line, the Python API and the MCP server."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from teco.records.run.journal import RunSettings, given_settings


def settings_from_flags(flags: Mapping[str, Any], base: RunSettings | None = None) -> RunSettings:
    """A flag that is missing or None keeps its value in `base`, such as a resumed run's settings, or its default."""
    spec, target, command = flags.get("spec"), flags.get("target"), flags.get("command")
    converted = {
        "spec": str(Path(spec).resolve()) if spec and not command else None,  # a command overrides TECO_SPEC
        "targets": (target,) if isinstance(target, str) else tuple(target) if target else None,
        "command": tuple(command) if command else None,
    }
    return dataclasses.replace(base or RunSettings(), **given_settings({**flags, **converted}))
