"""Evaluations on a Ray cluster. Ray is optional, so only `open_pool` is imported from here."""

import importlib.util
import os
import re
import socket

from teco.evaluation.runner.pool import WorkerPool
from teco.records.errors import InputError
from teco.records.text import one_line

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})")
_CONNECT_SECONDS = 10


def open_pool(python: str | None = None, cluster: str | None = None) -> WorkerPool:
    """On this machine, or on the cluster whose head is at HOST:PORT. TECO never starts one."""
    if cluster is None:
        return WorkerPool(python)
    address = _ADDRESS.fullmatch(cluster.strip())
    if not address or int(address["port"]) > 65535:
        raise InputError("--cluster needs the HOST:PORT of Ray's head, such as 10.0.0.5:6379")
    if not importlib.util.find_spec("ray"):
        raise InputError("--cluster needs Ray: pip install ray, in the version that the cluster runs")
    try:  # Ray would try for many minutes
        socket.create_connection((address["ipv6"] or address["host"], int(address["port"])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray cluster answers at {address[0]}: {one_line(str(error)).lower()}") from None
    # Under `uv run`, Ray would upload the current folder, with any keys in it.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    from teco.evaluation.runner.cluster.driver import ClusterPool

    return ClusterPool(address[0], python)
