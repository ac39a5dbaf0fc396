"""Where the runs of a file's entry points are. The others lie in the first one's folder, and are named after it."""

import re
from pathlib import Path

from teco.records.run.journal import JOURNAL_SUFFIX


def entry_folder(first: Path, name: str) -> Path:
    """`first` is the first run's journal."""
    return first.with_name(re.sub(r"\W", "_", name) + f"-{_mark(first)}")


def journals_with(journal: Path) -> list[Path]:
    """Those that may be of the same command, the first run's first. The journal itself is among them."""
    above = sorted(journal.parent.parent.glob(f"*{JOURNAL_SUFFIX}"))
    first = next((each for each in above if journal.parent.name.endswith(f"-{_mark(each)}")), journal)
    below = sorted(first.parent.glob(f"*/*{JOURNAL_SUFFIX}"))
    return [first, *(each for each in below if each.parent.name.endswith(f"-{_mark(first)}"))]


def _mark(journal: Path) -> str:
    """The random end of its run's id."""
    return journal.name.removesuffix(JOURNAL_SUFFIX)[-4:]
