import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from teco.workload.recorded.processes import process_tree
from tests.command_line import command
from tests.small_kernel import kernel_file

STUBBORN = """
import os, pathlib, signal, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
os.setsid()
pathlib.Path("ready").touch()
time.sleep(120)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_second_ctrl_c_leaves_with_json_and_no_process_behind(tmp_path):
    with subprocess.Popen(
        command("check", kernel_file(tmp_path, spec=""), "--json", "--", sys.executable, "-c", STUBBORN),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while not (tmp_path / "ready").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        children = process_tree(process.pid)[1:]
        os.killpg(process.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=30)
    assert (process.returncode, json.loads(output)["exit_code"]) == (130, 130) and "Traceback" not in errors
    assert len(children) >= 2 and not any(map(is_running, children))  # the worker and the command
