"""Finds the knowledge store's folder."""

import os
from pathlib import Path

from teco.records.errors import InputError


def locate_store(explicit: Path | None) -> Path:
    """`explicit`, else TECO_KNOWLEDGE, else ./knowledge if it is a store, else the user's data folder."""
    if named := explicit or os.environ.get("TECO_KNOWLEDGE"):
        path = Path(named).expanduser().absolute()
        existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not existing.is_dir():
            raise InputError(f"The knowledge store must be a folder, but {existing} is not one.")
        return path
    local = Path.cwd() / "knowledge"
    # Git drops empty folders, so any two will do. One alone could be some other project's.
    marks = ("runs", "patterns", "lessons", "hypotheses", "index.json")
    if sum((local / mark).exists() for mark in marks) >= 2:
        return local
    import platformdirs  # slow to import, and seldom needed

    return platformdirs.user_data_path("teco") / "knowledge"
