import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from teco.evaluation.runner.pool import JobLimits, WorkerPool, worker_environment
from teco.records.errors import InputError
from teco.records.jobs.protocol import Code, DeviceChoice, Environment, EnvironmentJob, SpecJob
from tests.rewrites import ROOT


def running(code):
    """A job that runs `code` as it loads a kernel file."""
    return SpecJob(Code("kernel.py", textwrap.dedent(code)), Code("spec.py", ""), DeviceChoice("a100"))


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("code", "limits", "kind", "words"),
    [
        ("while True: pass", JobLimits(item_seconds=1), "timeout", "stopped after 1 s"),
        ("import time; hog = b'x' * 2**30; time.sleep(60)", JobLimits(memory_bytes=2**30), "out_of_memory", "1.0 GB"),
        ("import os; print('last words', flush=True); os.abort()", JobLimits(), "crash", "last words"),
        ("import os; os._exit(7)", JobLimits(), "crash", "status 7"),
        ("import os, time; os.kill(os.getppid(), 9); time.sleep(60)", JobLimits(), "crash", "server died"),
        ("raise SystemExit(0)", JobLimits(), "exception", "SystemExit"),
    ],
)
def test_a_job_that_dies_costs_only_itself(code, limits, kind, words, pool, monkeypatch):
    pool.run(EnvironmentJob())
    with monkeypatch.context() as patch:
        patch.setattr(pool, "limits", limits)
        fault = pool.run(running(code)).fault
    assert fault.kind == kind
    assert words in fault.message
    assert isinstance(pool.run(EnvironmentJob()).replies[0], Environment)


def test_a_job_runs_in_its_own_folder_and_leaves_no_process(pool):
    outcome = pool.run(
        running("""
            import subprocess
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open("pid", "w").write(str(daemon.pid))
        """)
    )
    assert not alive((outcome.directory / "pid").read_text())


@pytest.mark.parametrize("forged", ["cos\nsystem\n(S'true'\ntR.", json.dumps({"type": "Popen", "args": "true"})])
def test_a_forged_reply_is_only_data(forged, pool):
    outcome = pool.run(
        running(f"import os; open('replies.jsonl', 'w', buffering=1).write({forged!r} + '\\n'); os._exit(0)")
    )
    assert (outcome.replies, outcome.fault.kind) == ((), "crash")


def test_secrets_stay_out_of_the_workers_environment(monkeypatch):
    secrets = {"OPENAI_API_KEY": "a", "HF_TOKEN": "b", "MY_LLM": "sk-123", "INDEX": "https://me:pw@localhost/"}
    for name, value in (secrets | {"CUDA_VISIBLE_DEVICES": "1", "TRITON_INTERPRET": "1"}).items():
        monkeypatch.setenv(name, value)
    environment = worker_environment()
    assert environment.keys().isdisjoint([*secrets, "TRITON_INTERPRET"])
    assert environment["CUDA_VISIBLE_DEVICES"] == "1"


def test_killing_the_parent_leaves_nothing_behind(tmp_path):
    report = tmp_path / "report"
    hang = f"""
        import os, time
        with open({str(report)!r}, "w") as report:
            print(os.getpid(), os.getppid(), os.getcwd(), "sk-secret" in str(os.environ), file=report)
        time.sleep(600)
    """
    script = f"from tests.evaluation.runner.test_pool import *; WorkerPool().run(running({hang!r}))"
    parent = subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"OPENAI_API_KEY": "sk-secret"}, cwd=ROOT
    )
    try:
        assert eventually(lambda: report.exists() and report.read_text())
    finally:
        parent.send_signal(signal.SIGKILL)
        parent.wait()
    job, server, folder, saw_key = report.read_text().split()
    assert saw_key == "False"
    assert eventually(lambda: not alive(job) and not alive(server) and not Path(folder).parent.parent.exists())


def test_a_python_without_torch_is_explained(tmp_path):
    bare = tmp_path / "bare python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    with WorkerPool(str(bare)) as pool, pytest.raises(InputError, match="No module named 'torch'"):
        pool.run(EnvironmentJob())


def test_the_worker_needs_only_torch_numpy_and_triton(pool):
    listing = pool.run(running("import sys; open('modules', 'w').write(' '.join(sys.modules))")).directory / "modules"
    loaded = {name.partition(".")[0] for name in listing.read_text().split()}
    assert "triton" in loaded
    assert loaded.isdisjoint({"smolagents", "openai", "typer", "libcst", "pydantic", "frontmatter", "platformdirs"})
