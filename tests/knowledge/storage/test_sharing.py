"""Parallel writers, kills, people's edits and git."""

import fcntl
import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from teco.knowledge.claims import Evidence, Lesson
from teco.knowledge.storage.files import locked
from teco.knowledge.store import KnowledgeStore
from tests.knowledge.samples import A100, TILES, attempt, header, run, snapshot

NOTE = b"\r\n  Our own words, with no final newline \xe9"


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def record(store, lesson, run_id):
    store.record_run(run(run_id, attempt("tile_sizes"), attempt("fusion")))
    store.add_evidence(lesson, [Evidence(run_id)])


def prepare(store):
    lesson = store.add_lesson(Lesson(text="A rule."))
    record(store, lesson, "first")
    with (store.path / TILES).open("ab") as file:
        file.write(NOTE)
    return lesson


def assert_holds(path, lesson, run_ids):
    """The files themselves hold all of it, and agree with a rebuild from nothing."""
    store = KnowledgeStore(path)
    assert store.problems() == ()
    stored = {each.run_id for each in store.runs()}
    assert stored >= run_ids and {each.run for each in store.lessons()[lesson].evidence} >= run_ids
    for pattern in (TILES, f"patterns/fusion--{A100}.md"):
        assert header(path / pattern)["estimated"]["attempts"] == len(stored)
    assert (path / TILES).read_bytes().endswith(NOTE)
    before, answer = snapshot(path), store.query(A100)
    store.rebuild_index()
    assert snapshot(path) | {"index.json": b""} == before | {"index.json": b""}
    assert store.query(A100) == answer


def test_eight_writers_lose_nothing(store):
    lesson = prepare(store)

    def write(writer):
        own = KnowledgeStore(store.path)
        for number in range(8):
            record(own, lesson, f"run-{writer}-{number}")
            assert KnowledgeStore(store.path).query(A100).problems == ()

    children = [fork(lambda writer=writer: write(writer)) for writer in range(8)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    assert_holds(store.path, lesson, {f"run-{writer}-{number}" for writer in range(8) for number in range(8)})


def test_the_lock_excludes_an_earlier_version_that_calls_flock(tmp_path):
    with (tmp_path / ".lock").open("a") as earlier:
        for _ in range(2):  # a release that deleted the file would show in the second round
            with locked(tmp_path), pytest.raises(BlockingIOError):
                fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.slow
def test_two_hundred_kills_lose_nothing(tmp_path):
    dice = random.Random(0)
    for batch in range(10):  # several small stores keep this quick
        store = KnowledgeStore(tmp_path / str(batch))
        lesson = prepare(store)
        started = time.perf_counter()
        record(store, lesson, "timed")
        one_record = min(time.perf_counter() - started, 0.05)
        finished = {"first", "timed"}
        for kill in range(20):
            reader, writer = os.pipe()

            def write(store=store, lesson=lesson, kill=kill, writer=writer):
                own = KnowledgeStore(store.path)
                os.write(writer, b"\n")
                for number in itertools.count():
                    record(own, lesson, f"run-{kill}-{number}")
                    os.write(writer, f"run-{kill}-{number}\n".encode())

            child = fork(write)
            os.close(writer)
            with os.fdopen(reader) as reports:
                reports.readline()
                time.sleep(dice.uniform(0, 3 * one_record))
                os.kill(child, signal.SIGKILL)
                assert os.waitpid(child, 0)[1] == signal.SIGKILL
                finished |= set(reports.read().split())
            answer = KnowledgeStore(store.path).query(A100)
            assert answer.problems == ()
            assert next(each for each in answer.results if each.path == TILES).attempts >= len(finished)
        store.add_evidence(lesson, [])  # any writer finishes what the last one left
        assert_holds(store.path, lesson, finished)
        assert not list(store.path.rglob("*.partial"))


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_just_before_each_rename_is_made_good(store, renames):
    """The run, two patterns and the index: the moments that a random kill may miss."""
    lesson = prepare(store)

    def write():
        count, replace = itertools.count(), Path.replace
        Path.replace = lambda *paths: os._exit(7) if next(count) == renames else replace(*paths)
        record(KnowledgeStore(store.path), lesson, "cut-short")

    assert os.waitstatus_to_exitcode(os.waitpid(fork(write), 0)[1]) == 7
    assert len(KnowledgeStore(store.path).runs()) == (2 if renames else 1)
    KnowledgeStore(store.path).add_evidence(lesson, [])
    assert_holds(store.path, lesson, {"first"})


PIECES = [
    b"---",
    b"...",
    b"\n",
    b"\r\n",
    b"\r",
    b" ",
    b"\t",
    b"\xef\xbb\xbf",
    b"status: x",
    b"=======",
    b"\x00",
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    body=st.lists(st.sampled_from(PIECES) | st.binary(max_size=20) | st.text().map(str.encode)).map(b"".join),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    newline=st.sampled_from([b"\n", b"\r\n"]),
)
def test_a_patterns_body_survives_byte_for_byte(body, mark, newline):
    assume(b"<<<<<<<" not in body)
    own = b"# checked by us\nowner: 'Zo\xc3\xab'\n".replace(b"\n", newline)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, TILES)
        file.parent.mkdir()
        file.write_bytes(mark + b"---" + newline + own + b"---" + newline + body)
        for run_id in "ab":
            KnowledgeStore(Path(folder)).record_run(run(run_id))
        front, _, kept = file.read_bytes().partition(newline + b"---" + newline)
    assert kept == body
    assert front.startswith(mark + b"---" + newline + own) and b"run_count: 2" + newline in front


def test_copying_one_store_over_another_loses_no_evidence(tmp_path):
    ours, theirs = KnowledgeStore(tmp_path / "ours"), KnowledgeStore(tmp_path / "theirs")
    ours.record_run(run("ours"))
    theirs.record_run(run("theirs"))
    shutil.copytree(theirs.path, ours.path, dirs_exist_ok=True)
    assert KnowledgeStore(ours.path).query(A100).results[0].attempts == 2
    ours.rebuild_index()
    assert header(ours.path / TILES)["run_count"] == 2


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_two_branches_merge_in_git_without_loss(store):
    def git(*words):
        options = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        command = ["git", *options, *words]
        return subprocess.run(command, cwd=store.path, env=environment, check=True, capture_output=True).stdout

    def work(name):
        trials = [({"BLOCK": len(name)}, 1.0)]
        store.record_run(run(name, attempt(trials=trials), attempt("fusion"), attempt("persistent", len(name))))
        store.add_evidence(lesson, [Evidence(name)])
        store.add_lesson(Lesson(text="Learned on both sides.", evidence=(Evidence(name),)))
        with (store.path / f"patterns/persistent--{A100}.md").open("a") as file:
            file.write(f"A note of {name}.\n")
        git("add", ".")
        git("commit", "-m", name)

    lesson = prepare(store)
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "start")
    git("branch", "side")
    work("ours")
    git("checkout", "side")
    store.mark_lesson(lesson, "contradicted", "It lost.")
    work("theirs")
    git("merge", "main", "-m", "merge")

    assert b"index.json" not in git("ls-files") and git("status", "--porcelain") == b""
    assert store.problems() == ()
    store.add_evidence(lesson, [])
    assert_holds(store.path, lesson, {"first", "ours", "theirs"})
    assert store.lessons()[lesson].status == "contradicted"
    assert sorted(len(each.evidence) for each in store.lessons().values()) == [2, 3]
    _, front, body = (store.path / f"patterns/persistent--{A100}.md").read_text().split("---\n")
    assert front.count("\nestimated: ") == 1 and "run_count: 2" in front
    assert "A note of ours." in body and "A note of theirs." in body
