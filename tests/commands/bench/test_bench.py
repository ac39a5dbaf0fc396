import contextlib
import csv
import dataclasses
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import filelock
import pytest
from rich.console import Console

from teco.commands.bench.file_run import BenchRun
from teco.commands.bench.files import find_kernels
from teco.commands.bench.suite import Bench
from teco.knowledge.store import KnowledgeStore
from teco.llm.settings import Price
from teco.orchestration import optimize as runs
from teco.orchestration.budget import spending_of
from teco.records.errors import DiskFullError, InputError, TecoError, UncheckableError
from teco.records.results import OptimizedCase, OptimizeResult
from teco.records.results.bench import read_bench
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Usage
from teco.report.bench import show_bench
from teco.report.bench_progress import BenchProgress
from tests import scripted_server as scripted
from tests.command_line import command, gpu_flag, teco_json
from tests.orchestration.pretend_gpu import A100, PretendCard
from tests.small_kernel import SPEC, kernel_file

pytestmark = pytest.mark.usefixtures("unwidened")

TRITON = "import triton\n"


def quiet(text=None):
    return BenchProgress(Console(file=text or io.StringIO(), markup=False))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_folders_stand_for_their_kernel_files(tmp_path):
    kernels = ["a b/norm.py", "c/norm.py", "c/Größe.PY", "c/lone_spec.py", "mine_optimized.py"]
    left_out = ["c/__init__.py", "c/GRÖßE_Spec.py", ".hidden/k.py", "teco-out/k.py", "env/k.py", "run/k_optimized.py"]
    left_out += ["env/pyvenv.cfg", "run/test_k_optimized.py", "run/1.journal.jsonl", "o/.bench.json.lock", "o/k.py"]
    left_out += ["run/k_working_copy.py"]
    write(tmp_path, dict.fromkeys(kernels + left_out, TRITON) | {"util.py": "x = 1"})
    (tmp_path / "z.py").symlink_to(tmp_path / "c/norm.py")
    entries, skipped = find_kernels([tmp_path, tmp_path / "c", *(tmp_path / "c").iterdir()])
    assert sorted(entry.file for entry in entries) == sorted(str(tmp_path / name) for name in kernels)
    assert {entry.name for entry in entries} == {
        "a b/norm.py",
        "c/norm.py",
        "Größe.PY",
        "lone_spec.py",
        "mine_optimized.py",
    }
    assert [Path(entry.spec).name for entry in entries if entry.spec] == ["GRÖßE_Spec.py"]
    assert skipped == [str(tmp_path / "util.py")]
    assert [entry.name for entry in find_kernels([tmp_path / "util.py"])[0]] == ["util.py"]


def test_paths_without_kernels_are_refused(tmp_path):
    with pytest.raises(InputError, match="no kernel file"):
        find_kernels([tmp_path])
    with pytest.raises(InputError, match="does not exist"):
        find_kernels([tmp_path / "typo"])


class Rig:
    """A bench whose runs are stand-ins: each file's last line says how it goes."""

    def __init__(self, folder, pool, gpu):
        self.folder, self.pool, self.settings = folder, pool, RunSettings(gpu=gpu)
        self.ran, self.scratches, self.said = [], [], io.StringIO()

    def optimize(self, file, settings, around, *, out):
        self.ran.append(file.name)
        self.scratches.append(around.pool.new_folder())
        match file.read_text().split()[-1]:
            case "#bug":
                raise ZeroDivisionError("oops")
            case "#refused":
                raise UncheckableError("=cmd|\x1b[2J\u202e\nsecond line")
            case last:
                speedup = float(last[1:])
        cases = (OptimizedCase("n=1", speedup, 1.0, "wider"),)
        return OptimizeResult("id", "estimated", speedup, str(out / "k.py"), cases, "", "", "")

    def run(self, out="out", retry_failed=False, **changes):
        self.ran = []
        settings, store = dataclasses.replace(self.settings, **changes), KnowledgeStore(self.folder / "store")
        bench = Bench([self.folder / "k"], settings, self.folder / out, store, self.pool, quiet(self.said))
        return bench.run(jobs=2, retry_failed=retry_failed)


@pytest.fixture
def rig(tmp_path, pool, virtual_gpu, monkeypatch):
    endings = {"fast.py": "import sizes #16", "same.py": "#1", "bug.py": "#bug", "@refused.py": "#refused"}
    write(tmp_path / "k", {name: TRITON + ending for name, ending in endings.items()} | {"sizes.py": "N = 1"})
    rig = Rig(tmp_path, pool, virtual_gpu)
    monkeypatch.setattr(runs, "optimize", rig.optimize)
    return rig


def test_failures_count_as_no_gain_and_stop_nothing(rig):
    result = rig.run()
    assert (result.speedup, result.share_improved, result.failed) == (pytest.approx(2.0), 0.25, 2)
    assert read_bench(rig.folder / "out") == result
    reasons = {entry.name: entry.reason for entry in result.entries}
    assert "ZeroDivisionError('oops')" in reasons["bug.py"]
    assert "raise ZeroDivisionError" in next((rig.folder / "out").glob("bug-*/traceback.txt")).read_text()
    with (rig.folder / "out/bench.csv").open(newline="") as file:
        first, *others = csv.DictReader(file)
    assert (first["name"], first["reason"], first["speedup"]) == ("'@refused.py", "'=cmd|[2J second line", "1.0")
    assert [row["timing"] for row in others] == ["estimated"] * 3
    show_bench(Console(file=rig.said, width=120), result)
    assert "2.00x estimated" in rig.said.getvalue() and "\x1b" not in rig.said.getvalue()
    assert len(rig.scratches) == 4 and not any(folder.exists() for folder in rig.scratches)


@pytest.mark.parametrize("name", ["bench.csv", "bench.json"])
def test_a_file_that_no_bench_wrote_is_not_replaced(rig, name):
    write(rig.folder / "out", {name: "mine"})
    with pytest.raises(InputError, match=name):
        rig.run()
    assert (rig.folder / "out" / name).read_text() == "mine"


def test_a_full_disk_stops_the_bench_and_fails_no_file(rig, monkeypatch):
    def full(*_, **__):
        raise DiskFullError("cannot write to the store") from OSError(errno.ENOSPC, "No space left", "runs/1.json")

    monkeypatch.setattr(runs, "optimize", full)
    monkeypatch.setattr(rig.pool, "close", lambda: None)  # it is shared
    with pytest.raises(DiskFullError, match=r"runs/1\.json: no space left.* teco bench --resume"):
        rig.run()
    assert read_bench(rig.folder / "out").pending == 4


def test_only_what_has_changed_runs_again(rig):
    first = rig.run()
    assert (rig.run(max_cost=1.0).entries, rig.ran) == (first.entries, [])
    rig.run(retry_failed=True)
    assert sorted(rig.ran) == ["@refused.py", "bug.py"]
    write(rig.folder / "k", {"same.py": TRITON + "#16", "sizes.py": "N = 2"})
    assert (rig.run().speedup, sorted(rig.ran)) == (pytest.approx(4.0), ["fast.py", "same.py"])
    rig.run(recall=False)
    assert len(rig.ran) == 4 and "--recall changed" in rig.said.getvalue()
    shutil.move(rig.folder / "out", rig.folder / "moved")
    modules = [Path(entry.module) for entry in rig.run("moved").entries if entry.module]
    assert (rig.ran, {module.parents[1].name for module in modules}) == ([], {"moved"})


def test_the_cost_limit_is_for_all_files_and_all_resumes(rig, monkeypatch):
    paid = []

    def spend_a_dollar(file, settings, around, *, out):
        spending = spending_of(settings, within=around.spending)
        spending.settle(spending.reserve(Price(0, 1e6), 0, 1, lambda: None), Usage(dollars=1.0))
        paid.append(file.name)
        raise UncheckableError("so that it runs again")

    def with_journals(run, entry):
        return dataclasses.replace(entry, usage=Usage(dollars=float(paid.count(entry.name))))

    monkeypatch.setattr(runs, "optimize", spend_a_dollar)
    monkeypatch.setattr(BenchRun, "with_journals", with_journals)
    assert rig.run(max_cost=2.5).usage.dollars == 2
    assert rig.run(max_cost=3.5, retry_failed=True).usage.dollars == 3
    assert rig.run(max_cost=9, max_cost_per_file=0.5, retry_failed=True).usage.dollars == 3


def test_what_would_fail_every_file_blames_none(rig, monkeypatch):
    with pytest.raises(InputError, match="no-such-card"):
        rig.run(gpu="no-such-card")
    (rig.folder / "out").mkdir()
    with filelock.FileLock(rig.folder / "out/.bench.json.lock"), pytest.raises(InputError, match="another bench"):
        rig.run()
    assert rig.ran == []
    monkeypatch.setattr(rig.pool, "close", lambda: None)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with scripted.ScriptedServer(None, key="right") as server, pytest.raises(InputError, match="key"):
        rig.run(model=server.model, base_url=server.url.replace("//", "//me:secret@"))
    assert read_bench(rig.folder / "out").failed == 0
    assert "secret" not in (rig.folder / "out/bench.json").read_text()


def test_estimates_never_join_a_mean_of_measurements(rig, monkeypatch):
    pool, rig.pool = rig.pool, PretendCard(rig.pool)
    rig.pool.close = lambda: None
    rig.pool.lend = lambda borrowers=1: contextlib.nullcontext(rig.pool)
    result = rig.run(gpu=None)
    assert (result.timing, result.speedup, result.failed) == ("measured", 1.0, 4)
    rig.pool.lend = pool.lend  # the pretended card is gone once the files start
    monkeypatch.setattr("tests.orchestration.pretend_gpu.A100", dataclasses.replace(A100, name="another card"))
    with pytest.raises(TecoError, match="GPUs have changed"):
        rig.run(gpu=None)
    assert rig.ran == []


@pytest.mark.slow
def test_a_stopped_bench_goes_on_without_paying_twice(tmp_path, pool, virtual_gpu):
    """Killed while it waits for a reply, and then interrupted while it waits for the same one."""
    waiting, answer = threading.Semaphore(0), threading.Event()

    def script(request):
        if request.task == "propose":
            return scripted.proposes(scripted.strategy("wider"))
        waiting.release()
        answer.wait()
        return scripted.edits(("BLOCK = 32", "BLOCK = 1024"))

    def until_it_waits(*arguments):
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        process = subprocess.Popen(command("bench", "--json", *arguments), cwd=tmp_path, **pipes)
        while not waiting.acquire(timeout=0.1):
            assert process.poll() is None, process.communicate()
        return process

    file = kernel_file(tmp_path, spec="")
    write(tmp_path, {"kernel_spec.py": SPEC})
    with scripted.ScriptedServer(script) as server:
        flags = ["--gpu", virtual_gpu, "--iterations", 1, "--beam", 1, "--trials", 0, "--revisions", 0]
        flags += ["--knowledge", "store"]
        try:
            with until_it_waits(
                ".", "--out", "out", "--model", server.model, "--base-url", server.url, *flags
            ) as first:
                first.kill()
            with until_it_waits("--resume", "out") as second:
                os.kill(second.pid, signal.SIGINT)
                assert any("stopping" in line for line in second.stderr)
                answer.set()
                output, errors = second.communicate()
        finally:
            answer.set()
        assert (second.returncode, json.loads(output)["pending"]) == (130, 1) and "--resume" in errors
        stopped, store = read_bench(tmp_path / "out"), KnowledgeStore(tmp_path / "store")
        result = Bench([file], stopped.settings, tmp_path / "out", store, pool, quiet()).run()
        tasks = [request.task for request in server.requests]
        assert tasks == ["choose", "propose", "write", "write"]  # one was never answered
    [entry] = result.entries
    assert (entry.status, entry.journal) == ("improved", stopped.entries[0].journal)
    assert 3 * 1100 <= stopped.usage.tokens <= result.usage.tokens < 4 * 1100


def test_a_run_that_a_limit_cut_short_goes_on_once_it_is_lifted(tmp_path, pool, virtual_gpu):
    def run(**limits):
        settings = RunSettings(gpu=virtual_gpu, iterations=1, beam=1, trials=0, **limits)
        return Bench([file], settings, tmp_path / "out", KnowledgeStore(tmp_path / "s"), pool, quiet()).run().entries[0]

    sizes = "cases = [dict(size=int(open(__file__ + '.size').read()))]"
    file = kernel_file(tmp_path, ("cases = [dict(size=1 << 20)]", sizes))
    write(tmp_path, {"kernel.py.size": "16"})
    cut = run(max_minutes=0)
    assert cut.stopped and run(max_minutes=0) == cut
    assert run(max_minutes=1e-9).journal == cut.journal
    write(tmp_path, {"kernel.py.size": "17"})  # a change that only running the spec shows
    anew = run()
    assert (anew.status, anew.stopped) == ("unchanged", None) and anew.journal != cut.journal
    assert "limit of 0 minutes" in cut.why_unchanged and cut.reason is None


@pytest.mark.slow
def test_a_file_that_crashes_costs_the_others_nothing(tmp_path, any_gpu):
    large, stray = ("1 << 20", "1 << 24"), ("tl.store(out_ptr + at,", "tl.store(out_ptr + (1 << 42) + at,")
    kernel_file(tmp_path, large, name="slow.py")
    kernel_file(tmp_path, large, stray, name="stray.py")
    kernel_file(tmp_path, large, ("x * 3", "x + 3"), name="slow_too.py")
    search = ("--iterations", 1, "--beam", 1, "--trials", 2, "--knowledge", "store")
    result = teco_json("bench", ".", "--out", "out", *search, *gpu_flag(any_gpu), cwd=tmp_path)
    entries = {entry["name"]: entry for entry in result["entries"]}
    assert result["timing"] == ("estimated" if any_gpu else "measured")
    assert [entries[name]["status"] for name in ("slow.py", "slow_too.py", "stray.py")] == [*["improved"] * 2, "failed"]
    assert "scale_kernel, line 10" in entries["stray.py"]["reason"] and "`out_ptr`" in entries["stray.py"]["reason"]
