"""The folder that a run's files go to. It may be the user's own, so it lists what TECO wrote there."""

import hashlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from teco.records.errors import TecoError
from teco.records.files import write_atomically

WRITTEN_LIST = ".teco-written"  # a hash and a name on each line, only ever appended to

Files = Mapping[str, bytes | None]  # by name inside the folder; None stands for a file that should not exist


class OutputFolder:
    """Replaces only files that TECO wrote, and that nobody has edited since."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def free_tag(self, files_for: Callable[[str], Files]) -> str:
        """The first of "", "_2", "_3" and so on with which no name is taken. Files that go together share a tag."""
        tags = ("" if number == 1 else f"_{number}" for number in itertools.count(1))
        return next(tag for tag in tags if not self.taken(files_for(tag)))

    def taken(self, files: Files) -> list[str]:
        """The names under which something would be lost."""
        return [name for name, data in files.items() if not self._is_free(name, data)]

    def write(self, files: Files) -> None:
        """Each file is whole or as it was, so a full disk leaves none cut short."""
        saved: list[str] = []
        for name, data in files.items():
            path = self.path / name
            try:
                if data is None:
                    path.unlink(missing_ok=True)
                    continue
                self._add_to_list(name, data)  # first, so that no file of ours is ever unlisted
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, data, durable=False)
            except OSError as error:
                reason = (error.strerror or str(error)).lower()
                so_far = f"Saved before that: {', '.join(saved)}" if saved else "No file was saved before that"
                raise TecoError(f"cannot write {path}: {reason}. {so_far}") from None
            saved.append(str(path))

    def _is_free(self, name: str, data: bytes | None) -> bool:
        path = self.path / name
        if not os.path.lexists(path):
            return path.parent.is_dir() or not os.path.lexists(path.parent)
        try:
            present = None if path.is_symlink() or not path.is_file() else path.read_bytes()
        except OSError:
            return False
        return present is not None and (present == data or _entry(name, present) in self._listed())

    def _add_to_list(self, name: str, data: bytes) -> None:
        if (entry := _entry(name, data)) not in (listed := self._listed()):
            with (self.path / WRITTEN_LIST).open("ab") as file:
                file.write(b"\n" * bool(listed[-1]) + entry + b"\n")  # a full disk may have left half a line

    def _listed(self) -> list[bytes]:
        try:
            return (self.path / WRITTEN_LIST).read_bytes().split(b"\n")
        except OSError:
            return [b""]


def kept_note(taken: Sequence[str]) -> str:
    return f"TECO replaces only its own unedited files, and leaves {', '.join(taken)} alone"


def _entry(name: str, data: bytes) -> bytes:
    return f"{hashlib.sha256(data).hexdigest()}  {name}".encode()
