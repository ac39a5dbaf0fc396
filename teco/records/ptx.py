"""Identifies a compiled kernel by its PTX."""

import hashlib
import re

_LINE_INFORMATION = re.compile(r"^\s*(\.loc|\.file|\$L__tmp|//).*\n|\.section\s+\.debug[\s\S]*", re.MULTILINE)


def bare_ptx(ptx: str) -> str:
    """The PTX without comments and source line information."""
    return _LINE_INFORMATION.sub("", ptx)


def binary_of(ptx: str) -> str:
    """The value of `Launch.binary`."""
    return hashlib.sha256(bare_ptx(ptx).encode()).hexdigest()[:16]
