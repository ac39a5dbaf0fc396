"""Ray nodes that stay on loopback. Run as a script, it is one node, which lasts until its input closes.

`ray start` will not do. Even with statistics and the dashboard off, its head starts a dashboard process that asks three
clouds' metadata services where it is. Ray also finds its own address by connecting a socket to a public one.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes every address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a worker
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
}


def environment(**more):
    own = {name: value for name, value in os.environ.items() if not name.upper().startswith("RAY_")}
    return {name: value for name, value in own.items() if not name.lower().endswith("_proxy")} | LOOPBACK_ONLY | more


class RayNode:
    def __init__(self, folder, name, head=""):
        """Sockets go in `folder`, so its path must be short."""
        self.scratch = Path(folder, name)
        self.scratch.mkdir()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, folder, head],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.scratch,
            env=environment(TMPDIR=str(self.scratch), NODE_NAME=name),
            start_new_session=True,
        )
        self.address = self._process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def close(self):
        """As if its power had failed: every process of its session dies at once."""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_bytes().rpartition(b")")[2].split()[3]) == self._process.pid:
                    os.kill(int(stat.parent.name), signal.SIGKILL)
        self._process.__exit__(None, None, None)


def _be_node(folder, head):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class WithoutDashboard(Node):
        def start_api_server(self, **options):
            pass

    assert hasattr(Node, "start_api_server"), "this Ray starts its dashboard elsewhere; read how before running it"
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head or None,
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # finding one would ask Google's metadata service about it
        object_store_memory=80 * 2**20,
        plasma_directory=folder,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
    )
    print(WithoutDashboard(parameters, head=not head).gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _be_node(*sys.argv[1:])
