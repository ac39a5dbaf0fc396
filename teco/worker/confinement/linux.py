"""Has the kernel confine this process and all that it starts: Landlock for files, and seccomp for sockets."""

import ctypes
import errno
import os
import platform
import socket
import stat
import struct
from collections.abc import Iterable

_LIBC = ctypes.CDLL(None, use_errno=True)
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _IO_URING_SETUP = 444, 445, 446, 425  # the same on every processor
# By processor: its number for seccomp, and the numbers of the calls `socket` and `seccomp`.
_PROCESSORS = {"x86_64": (0xC000003E, 41, 317), "aarch64": (0xC00000B7, 198, 277)}
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE, _READ_FILE, _MAKE_DEVICE, _MAKE_LINK, _TRUNCATE = 1 << 1, 1 << 2, 1 << 6 | 1 << 11, 1 << 12, 1 << 14
_CHANGE_FOLDER = (1 << 14) - (1 << 4)  # removing, making and moving entries of any kind
_FIRST_USABLE_ABI = 2  # the first refuses every move between folders, which Triton's cache makes
_CAP_SYS_ADMIN, _CAP_PERFMON = 21, 38


def shortfall() -> str:
    """What this machine cannot enforce, or nothing."""
    missing = []
    if (abi := _landlock_abi()) < _FIRST_USABLE_ABI:
        why = "its Landlock is older than Linux 5.19's" if abi else "it offers no Landlock"
        missing.append(f"the kernel cannot confine files, as {why}")
    if not _has_seccomp():
        missing.append("the kernel cannot block the network, as TECO has no seccomp filter for it")
    return "; ".join(missing)


def restrict(readable: Iterable[str], writable: Iterable[str]) -> None:
    """For good, and as far as this machine can. Call it before any thread starts."""
    _checked(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    if (abi := _landlock_abi()) >= _FIRST_USABLE_ABI:
        _restrict_files(abi, readable, writable)
    if _has_seccomp():
        _restrict_sockets()


def drop_profiling_rights() -> None:
    """With either capability, root may read another process's environment in spite of Landlock."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    if _LIBC.capget(header, sets) == 0:
        for word, bit in (divmod(capability, 32) for capability in (_CAP_SYS_ADMIN, _CAP_PERFMON)):
            for kind in range(3):  # effective, permitted and inheritable
                sets[3 * word + kind] &= ~(1 << bit)
        _LIBC.capset(header, sets)


def _restrict_files(abi: int, readable: Iterable[str], writable: Iterable[str]) -> None:
    on_files = _READ_FILE | _WRITE_FILE | (_TRUNCATE if abi >= 3 else 0)
    # No symbolic links: whoever reads a job's results is not confined, and would follow them.
    everything = on_files | (_CHANGE_FOLDER & ~_MAKE_DEVICE & ~_MAKE_LINK)
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("Q", on_files | _CHANGE_FOLDER), 8, 0))
    for paths, rights in ((readable, _READ_FILE), (writable, everything)):
        for path in paths:
            try:
                opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            except OSError:
                continue
            is_file = rights != _READ_FILE and not stat.S_ISDIR(os.fstat(opened).st_mode)
            _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", on_files if is_file else rights, opened), 0)
            if not path.startswith("/proc/"):  # a rule holds to an inode, and /proc makes new ones unless it is in use
                os.close(opened)
    _checked(_call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _restrict_sockets() -> None:
    """CUDA and NVIDIA's tools need local sockets, so only those can be made."""
    processor, make_socket, seccomp = _PROCESSORS[platform.machine()]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    program = [  # each is an operation, how many to skip if true and if false, and an operand
        (load, 0, 0, 4),
        (if_equal, 0, 7, processor),
        (load, 0, 0, 0),
        (if_at_least, 5, 0, 0x40000000),  # the x32 calls
        (if_equal, 4, 0, _IO_URING_SETUP),  # which can make sockets too
        (if_equal, 0, 4, make_socket),
        (load, 0, 0, 16),
        (if_equal, 2, 0, socket.AF_UNIX),
        (if_equal, 1, 0, socket.AF_NETLINK),
        (give, 0, 0, 0x50000 | errno.EACCES),
        (give, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    keep_speculation = 4  # or older kernels would slow this process, and so a candidate's host time
    _checked(_call(seccomp, 1, keep_speculation, struct.pack("HP", len(program), ctypes.addressof(code))))


def _landlock_abi() -> int:
    return max(0, _call(_CREATE_RULESET, 0, 0, 1))


def _has_seccomp() -> bool:
    """Asks for a filter at address 0, which a kernel that has filters refuses as a bad address."""
    if platform.machine() not in _PROCESSORS:
        return False
    return _call(_PROCESSORS[platform.machine()][2], 1, 4, 0) < 0 and ctypes.get_errno() == errno.EFAULT


def _call(*arguments: int | bytes) -> int:
    return int(_LIBC.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the job cannot be confined: {os.strerror(ctypes.get_errno())}")
    return result
