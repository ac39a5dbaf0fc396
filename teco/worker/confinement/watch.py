"""The audit hook. It refuses what Python code may not do, and remembers it, so a swallowed error is still a fault."""

# Paths are text here, since the hook runs on every `open`.
# ruff: noqa: PTH112, PTH113, PTH120

import itertools
import os
import re
import socket
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from teco.records.jobs.confinement import SETTING, AccessAttempt, Accesses, Confinement
from teco.records.jobs.protocol import Reply
from teco.records.text import one_line
from teco.records.verdict import Fault
from teco.worker.confinement.rules import FileRules

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# With how many of the first arguments are paths that it changes.
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"], 1),
    **dict.fromkeys(["os.setxattr", "os.removexattr", "shutil.rmtree"], 1),
    **dict.fromkeys(["os.rename", "os.link"], 2),
}
_LISTINGS = ("os.listdir", "os.scandir")
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto")
_EVENTS = frozenset(["open", "os.symlink", "socket.__new__", *_CHANGES, *_LISTINGS, *_PROGRAMS, *_LOOKUPS, *_SENDS])
_JOBS_OWN_CODE = re.compile(r"/source_\w+\.py$")  # see loading.scratch_copy
_VERBS = {"read": "read", "write": "write to", "run": "run", "network": "use the network:"}
_MOST_LEARNED = 1000


class AccessWatch:
    """Watches this process from the moment that it is made."""

    def __init__(self, rules: FileRules, confinement: Confinement) -> None:
        self._fault: Fault | None = None
        self._rules, self._mode, self._precedents = rules, confinement.mode, set(confinement.precedents)
        self._seen: dict[AccessAttempt, None] = {}
        self._path, self._modules = set(sys.path), len(sys.modules)  # in a fork, a copy of those would cost 5 ms
        sys.addaudithook(self._audit)

    def screened(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        """A job's replies, up to its first forbidden attempt. A Fault comes last, as the protocol wants."""
        ending = None
        for reply in replies:
            if self._fault or isinstance(reply, Fault):
                ending = reply
                break
            yield reply
        if self._mode == "learn" and (learned := self._learned()):
            yield Accesses(learned)
        if ending := self._fault or ending:
            yield ending

    def _learned(self) -> tuple[AccessAttempt, ...]:
        """What the user's own code needed that a confined job would not get, and that is not known yet."""
        latest = itertools.islice(reversed(sys.modules.items()), max(0, len(sys.modules) - self._modules))
        packages = [module for name, module in list(latest) if "." not in name]
        folders = [str(each) for each in sys.path if each not in self._path]
        folders += [os.path.dirname(file) for file in map(_file_of, packages) if file.endswith("/__init__.py")]
        imported = {path for path in map(os.path.realpath, folders) if not self._rules.may_read(path)}
        inside = tuple(f"{folder}/" for folder in imported)
        seen = [each for each in self._seen if each.action != "read" or not each.target.startswith(inside)]
        seen[:0] = [AccessAttempt("import", folder) for folder in sorted(imported)]
        return tuple(each for each in seen if each not in self._precedents)[:_MOST_LEARNED]

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        for access in self._beyond_the_rules(event, details):
            is_peeking = access.action in ("read", "write") and self._rules.is_another_jobs(access.target)
            if self._mode == "learn":
                if not (access.action == "write" and "importlib._bootstrap" in _nearest_caller()):  # Python's bytecode
                    self._seen[access] = None
            elif is_peeking or (
                self._mode == "enforce" and not (access.action == "run" and access in self._precedents)
            ):
                message = _in_words(access, is_peeking)
                # The original gets by without it, or a library that looks around as it is imported does.
                if is_peeking or not (access in self._precedents or _is_in_a_librarys_import()):
                    self._fault = self._fault or Fault("tampering", message)
                raise PermissionError(message)

    def _beyond_the_rules(self, event: str, details: tuple[Any, ...]) -> Iterator[AccessAttempt]:
        rules = self._rules
        if event == "open" and details[2] & _WRITING:
            yield from (AccessAttempt("write", path) for path in _paths(details[:1]) if not rules.may_write(path))
        elif event == "open" or event in _LISTINGS:
            for path in _paths(details[:1]):
                is_refused = event == "open" and not rules.may_read(path)
                # Libraries look for settings that few users have.
                if rules.is_another_jobs(path) or (is_refused and (os.path.isfile(path) or rules.holds_secret(path))):
                    yield AccessAttempt("read", path)
        elif event in _CHANGES or event == "os.symlink":
            for path in _paths(details[1:2] if event == "os.symlink" else details[: _CHANGES[event]]):
                if not rules.may_write(path) and not (event == "os.mkdir" and os.path.isdir(path)):
                    yield AccessAttempt("write", path)
        elif event in _PROGRAMS:  # Triton runs its compilers. What a job's own program does could not be named
            if _JOBS_OWN_CODE.search(_nearest_caller()):
                yield AccessAttempt("run", os.fsdecode(details[0]))
        elif event in _LOOKUPS:
            yield AccessAttempt("network", ":".join(map(str, details[:2])))
        elif event in _SENDS:
            yield AccessAttempt("network", str(details[1]))
        elif details[1] not in (socket.AF_UNIX, socket.AF_NETLINK, -1):  # -1 wraps a socket that exists
            yield AccessAttempt("network", "it opens a socket")


def _in_words(access: AccessAttempt, is_peeking: bool) -> str:
    if is_peeking:
        return f"it {access.action}s the files of other jobs, where the expected values are"
    value = f"{access.action}=PATH" if access.action in ("read", "write") else "off"
    tried = f"it tries to {_VERBS[access.action]} {one_line(access.target, 300)}"
    return f"{tried}, which confined code may not. If the original needs that, set {SETTING}={value}"


def _paths(arguments: tuple[Any, ...]) -> list[str]:
    """An open file's number names no path."""
    return [os.path.realpath(os.fsdecode(each)) for each in arguments if isinstance(each, str | bytes | os.PathLike)]


def _file_of(module: object) -> str:
    """Without `getattr`, on which a lazy module would load."""
    return str(getattr(module, "__dict__", {}).get("__file__"))


def _callers() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_filename != __file__:
            yield frame.f_code.co_filename


def _nearest_caller() -> str:
    return next((file for file in _callers() if not file.endswith(("/subprocess.py", "/os.py", "<frozen os>"))), "")


def _is_in_a_librarys_import() -> bool:
    nearest = next((file for file in _callers() if "importlib._bootstrap" in file or _JOBS_OWN_CODE.search(file)), "")
    return "importlib._bootstrap" in nearest
