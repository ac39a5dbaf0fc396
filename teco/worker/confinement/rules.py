"""Which files a confined job may read and write.

Landlock only allows, and a rule covers a whole folder. So a folder with a secret somewhere below it is split: each of
its other entries gets a rule. The search for secrets is cached, and the server does it before it forks.
"""

# Paths are text here, since pathlib would cost every job milliseconds.
# ruff: noqa: PTH103, PTH111, PTH113

import contextlib
import functools
import getpass
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from teco.records.jobs.confinement import Confinement, is_secret

_SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/etc", "/proc", "/sys", "/nix", "/gnu", "/snap",
    "/cvmfs", "/run/nvidia", "/run/opengl-driver", "/dev/random", "/dev/urandom",
)  # fmt: skip
# Only root can read these. To split /etc for them would double the cost of the rules, so just the hook refuses them.
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private")
# dxg is WSL's GPU, and the last three are Tegra's.
_DEVICE = re.compile(r"null|zero|full|nvidia.*|dri|dxg|nvmap|nvgpu|nvhost.*")
# Where the compiler, CUDA, and the libraries that ncu and compute-sanitizer inject may be.
_TOOL_VARIABLE = re.compile(r"(C|C_INCLUDE_|LIBRARY_)?PATH|CONDA_PREFIX|(LD|NV|NVIDIA|CUDA|TRITON)_.*")
_NAMED_OUTPUTS = ("TRITON_DUMP_DIR", "CUDA_MPS_PIPE_DIRECTORY")
_POOL_FOLDER = re.compile(r"teco-\w{8}")
_OTHER_PROCESS = re.compile(r"/proc/(\d+)/(task/\d+/)?(environ|mem|cmdline)")
_INSTALLED = ("site-packages", "dist-packages", "node_modules", "__pycache__")
_MOST_SEARCHED = 20_000  # entries of one project, nearest first
_SEARCH_LASTS_SECONDS = 60


class FileRules:
    """The rules for one job. All paths are real ones."""

    def __init__(self, own: Path, projects: Iterable[str], confinement: Confinement, given: Iterable[str] = ()) -> None:
        """`given` are files of other jobs that this one is meant to read."""
        self._own, self._home = _real(own), _real("~")
        self._scratch = next((f for f in _upwards(self._own) if _POOL_FOLDER.fullmatch(_name(f))), _parent(self._own))
        self._writable = {self._own, *_outputs(), *map(_real, confinement.writable)}
        libraries, on_path = _environment()
        self._data: set[str] = set()
        self._named = set(map(_real, confinement.readable))
        self._libraries = libraries | self._named
        imported = [each.target for each in confinement.precedents if each.action == "import"]
        folders = {*on_path, *map(_real, [*projects, *imported])}
        self._libraries |= {folder for folder in folders if _is_installed(folder)}
        self._projects = folders - self._libraries
        read = (each.target for each in confinement.precedents if each.action == "read")
        self._data |= {path for path in read if not self.holds_secret(path) and os.path.isfile(path)}
        self._data.update(map(_real, given))

    def may_write(self, path: str) -> bool:
        return not self.is_another_jobs(path) and not self._writable.isdisjoint(_upwards(path))

    def may_read(self, path: str) -> bool:
        if path in self._data or self.may_write(path):
            return True
        if (process := _OTHER_PROCESS.fullmatch(path)) and int(process[1]) != os.getpid():
            return False
        has_secret_name = False
        for each in _upwards(path):
            if each in self._libraries or each in self._projects:
                return each in self._libraries or not has_secret_name
            if self._is_private(each):
                return False
            has_secret_name |= is_secret(_name(each))
        return False

    def holds_secret(self, path: str) -> bool:
        return any(is_secret(_name(each)) for each in _upwards(path)) or self.is_another_jobs(path)

    def is_another_jobs(self, path: str) -> bool:
        is_a_jobs = f"{path}/".startswith(f"{_parent(self._own)}/")
        return is_a_jobs and not f"{path}/".startswith(f"{self._own}/") and path not in self._data

    def writable(self) -> set[str]:
        return self._writable

    def readable(self) -> Iterator[str]:
        """Files and whole folders, which between them hold no secret."""
        hidden = [self._scratch, f"{self._home}/.ssh"]
        hidden += [path for project in self._projects for path in self._secrets_in(project)]
        split = {folder for path in hidden for folder in _upwards(_parent(path))}
        split -= self._named.difference(_upwards(self._scratch))  # the user has allowed their secrets too
        waiting = list({*self._libraries, *self._projects, *self._data})
        seen = set(waiting)
        for path in waiting:
            if path not in split:
                yield path
                continue
            inner = {e.path for e in _entries(path) if not e.is_symlink() and not self._is_hidden(e.path)} - seen
            waiting += inner
            seen |= inner

    def _secrets_in(self, project: str) -> Iterator[str]:
        yield from _search(project, int(time.monotonic() / _SEARCH_LASTS_SECONDS))
        yield from (entry.path for entry in _entries(project) if self._is_hidden(entry.path))  # however new

    def _is_hidden(self, path: str) -> bool:
        return is_secret(_name(path)) or self._is_private(path)

    def _is_private(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        is_a_pools = path == self._scratch or (folder == _parent(self._scratch) and _POOL_FOLDER.fullmatch(name))
        return bool(is_a_pools) or path in _SYSTEM_SECRETS or (folder == self._home and name.startswith("."))


def prepare(projects: Iterable[str]) -> None:
    """Fills the caches, for forks to inherit."""
    libraries, on_path = _environment()
    for folder in {*on_path, *map(_real, projects)} - libraries:
        if not _is_installed(folder):
            _search(folder, int(time.monotonic() / _SEARCH_LASTS_SECONDS))


def make_caches() -> None:
    """A rule needs a folder that exists. Call it before TMPDIR changes, which would move Inductor's cache."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", _inductor_cache())
    has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    for folder in [*_compile_caches(), *(_gpu_caches() if has_gpu else ())]:
        with contextlib.suppress(OSError):  # whoever needs it will say so
            os.makedirs(_real(folder), exist_ok=True)


@functools.lru_cache(maxsize=64)
def _search(project: str, period: int) -> tuple[str, ...]:
    """The secrets below a folder. The answer serves for one `period`."""
    found, folders, left = [], [project], _MOST_SEARCHED
    for folder in folders:
        entries = _entries(folder)
        for entry in entries:
            if is_secret(entry.name):
                found.append(entry.path)
            elif entry.is_dir(follow_symlinks=False) and not _is_skipped(entry):
                folders.append(entry.path)
        if (left := left - len(entries)) <= 0:
            break
    return tuple(found)


def _is_skipped(folder: os.DirEntry[str]) -> bool:
    return folder.name in _INSTALLED or folder.path in _SYSTEM or _POOL_FOLDER.fullmatch(folder.name) is not None


@functools.cache
def _environment() -> tuple[set[str], set[str]]:
    """The folders of installed software, and others that code comes from, which may be the user's projects."""
    prefixes, teco = (sys.prefix, sys.base_prefix, sys.exec_prefix), str(Path(__file__).parents[2])
    python = set(map(_real, prefixes))
    # Without its bytecode, torch takes several times as long to import under ncu or compute-sanitizer.
    bytecode = [sys.pycache_prefix + folder for folder in (*prefixes, teco)] if sys.pycache_prefix else []
    libraries = {*python, *_existing([*_SYSTEM, teco, *bytecode])}
    # An editable install in /opt or /usr/src is still a project.
    on_path = {path for path in _existing(filter(None, sys.path)) if python.isdisjoint(_upwards(path))}
    tools = {path for path in _existing(_tool_folders()) if libraries.isdisjoint(_upwards(path))}
    return libraries, on_path | (tools - _outputs())


def _tool_folders() -> Iterator[str]:
    for name in filter(_TOOL_VARIABLE.fullmatch, os.environ):
        paths = [path for path in os.environ[name].split(":") if path.startswith("/")]
        yield from (_parent(path) if os.path.isfile(path) else path for path in paths)
    for compiler in filter(None, map(shutil.which, (os.environ.get("CC", "gcc"), os.environ.get("CXX", "g++")))):
        prefix = _parent(_parent(_real(compiler)))
        yield from (f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "libexec", "include"))
    with contextlib.suppress(OSError):  # a library may have been found by its run path
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        yield from set(re.findall(r" (/.*)/[^/\n]+\.so[.\d]*$", mapped, re.MULTILINE))


def _outputs() -> set[str]:
    devices = [entry.path for entry in _entries("/dev") if _DEVICE.fullmatch(entry.name)]
    named = [os.environ[name] for name in _NAMED_OUTPUTS if os.environ.get(name)]
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR") or f"{_user_cache()}/torch_extensions"
    # From driver 570, CUDA fails to start unless it can name its threads in /proc/self/task.
    cuda = ["/proc/self/task", "/tmp/nvidia-mps", *_gpu_caches()]
    return {*devices, *map(_real, ["/dev/shm", *named, extensions, *cuda, *_compile_caches()])}


def _compile_caches() -> list[str]:
    triton = os.environ.get("TRITON_CACHE_DIR") or f"{os.environ.get('TRITON_HOME') or '~'}/.triton/cache"
    return [triton, os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _inductor_cache()]


def _gpu_caches() -> list[str]:
    """Those of the driver's compiler, and of the operators that torch compiles on first use."""
    return [
        os.environ.get("CUDA_CACHE_PATH") or "~/.nv/ComputeCache",
        os.environ.get("PYTORCH_KERNEL_CACHE_PATH") or f"{_user_cache()}/torch/kernels",
    ]


def _inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return f"{tempfile.gettempdir()}/torchinductor_{user}"


def _user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def _is_installed(folder: str) -> bool:
    return any(part in _INSTALLED for part in folder.split("/"))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _existing(paths: Iterable[str]) -> Iterator[str]:
    return filter(os.path.exists, map(_real, paths))


def _real(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _upwards(path: str) -> Iterator[str]:
    """The path, and each folder above it."""
    while path != "/":
        yield path
        path = _parent(path)
    yield "/"


def _parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def _name(path: str) -> str:
    return path.rpartition("/")[2]
