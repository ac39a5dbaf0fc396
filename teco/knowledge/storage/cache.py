import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from teco.records.errors import TecoError
from teco.records.files import write_atomically


class LocalCache:
    """A folder of texts by key, inside the store. Git ignores it, and deleting it loses no lesson or hypothesis."""

    def __init__(self, store: Path, name: str) -> None:
        self._folder = store / "cache" / name

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def put(self, key: str, text: str = "") -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not (ignore := self._folder.parent / ".gitignore").exists():
                write_atomically(ignore, b"*\n", durable=False)
            write_atomically(self._path(key), text.encode(), durable=False)
        except OSError as error:
            raise TecoError(f"Cannot write to {self._folder}: {error}") from error

    def values(self) -> Iterable[bytes]:
        for path in sorted(self._folder.glob("[!.]*")):
            with contextlib.suppress(OSError):
                yield path.read_bytes()

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:24]
