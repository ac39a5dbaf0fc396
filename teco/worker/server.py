"""The fork server: a warm process that has not touched CUDA, and forks a fresh child for every job.

So a crash, a hang or a sticky CUDA error costs one job. When stdin closes, which also happens when the
parent is killed, it ends every child and removes the scratch folder.
"""

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from teco.records import codec
from teco.records.jobs.protocol import LOG_FILE, REPLIES_FILE, REQUEST_FILE, Job, JobOrder, JobReceipt, Reply
from teco.records.verdict import Fault
from teco.worker.confinement import rules
from teco.worker.confinement.entering import confine_job

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.05
_MAX_LOG_BYTES = 256 * 2**20


@dataclass
class _Child:
    order: JobOrder
    replied_bytes: int = 0
    last_reply: float = field(default_factory=time.monotonic)
    fault: Fault | None = None


def serve(scratch: Path) -> None:
    receipts = os.dup(1)
    os.dup2(2, 1)  # whatever libraries print must not reach the protocol's pipe
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        from teco.worker.jobs.routing import warm_up

        warm_up()
        codec.prepare(Job | Reply)
        gc.freeze()  # collections would otherwise copy every page into every child
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        with contextlib.suppress(BrokenPipeError):
            _supervise(receipts)
    finally:
        _kill_descendants(spare=set())
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # tearing torch down takes a second


def run_wrapped_job(directory: Path) -> None:
    run_job_here(directory, is_profiled=True)


def run_job_here(directory: Path, *, is_profiled: bool = False) -> None:
    os.chdir(directory)
    job = codec.loads_any(Job, (directory / REQUEST_FILE).read_bytes())
    watch = confine_job(job, directory, is_profiled=is_profiled)
    from teco.worker.jobs.routing import run_job  # only now, as a thread that torch started would be unconfined

    with (directory / REPLIES_FILE).open("w", buffering=1) as replies:
        for reply in watch.screened(run_job(job, directory)) if watch else run_job(job, directory):
            replies.write(codec.dumps(reply, Reply) + "\n")


def _supervise(receipts: int) -> None:
    children: dict[int, _Child] = {}
    wake_read, wake_write = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake_write)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    pending = b""
    while True:
        ready, _, _ = select.select([0, wake_read], [], [], _POLL_SECONDS if children else None)
        if wake_read in ready:
            os.read(wake_read, 4096)
        if 0 in ready:
            if not (data := os.read(0, 65536)):
                return
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                order = codec.loads(JobOrder, line)
                rules.prepare(order.projects)
                if (pid := os.fork()) == 0:
                    _run_child(order, (receipts, wake_read, wake_write))
                children[pid] = _Child(order)
        for pid, child in list(children.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del children[pid]
                _kill_descendants(spare=set(children))
                receipt = JobReceipt(child.order.directory, child.fault or _exit_fault(status))
                os.write(receipts, codec.dumps(receipt).encode() + b"\n")
            elif child.fault is None and (fault := _exceeded_limit(pid, child)):
                child.fault = fault
                os.kill(pid, signal.SIGKILL)


def _run_child(order: JobOrder, private: tuple[int, ...]) -> NoReturn:
    status, directory = 1, Path(order.directory)
    try:
        if order.visible_devices:  # CUDA reads it when it starts, so the job's GPU becomes its cuda:0
            os.environ["CUDA_VISIBLE_DEVICES"] = order.visible_devices
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in private:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(directory / LOG_FILE, os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        run_job_here(directory)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _exceeded_limit(pid: int, child: _Child) -> Fault | None:
    directory, now = Path(child.order.directory), time.monotonic()
    if (size := _size(directory / REPLIES_FILE)) != child.replied_bytes:
        child.replied_bytes, child.last_reply = size, now
    if now - child.last_reply > child.order.item_seconds:
        return Fault("timeout", f"stopped after {child.order.item_seconds:.0f} s of compiling and running")
    # Resident memory, because a limit on address space breaks CUDA.
    if sum(map(_resident_bytes, [pid, *_children_of(pid)])) > child.order.memory_bytes:
        return Fault("out_of_memory", f"used over {child.order.memory_bytes / 2**30:.1f} GB of host memory")
    if _size(directory / LOG_FILE) > _MAX_LOG_BYTES:
        return Fault("crash", f"printed over {_MAX_LOG_BYTES // 2**20} MB")
    return None


def _exit_fault(status: int) -> Fault | None:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        return Fault("crash", f"the process died of signal {-code} ({signal.strsignal(-code)})")
    return Fault("crash", f"the process exited with status {code}") if code else None


def _kill_descendants(spare: set[int]) -> None:
    """Repeats until none is left: this process is a subreaper, so the children of those it kills become its own."""
    while orphans := set(_children_of(os.getpid())) - spare:
        for pid in orphans:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _children_of(pid: int) -> list[int]:
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:  # the process is gone, or this kernel keeps no such list
        return [int(entry.name) for entry in Path("/proc").glob("[0-9]*") if _parent_of(entry.name) == pid]


def _parent_of(pid: str) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def _resident_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
