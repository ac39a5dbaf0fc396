import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from teco.cli.notebook import notebook
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.store import KnowledgeStore
from teco.notebook import NOTEBOOK, tables
from teco.records.errors import InputError
from teco.records.timing import MixedTimingError
from tests.knowledge.samples import A100, H100, TILES, attempt, header, run

# In a process of its own, as marimo changes the interpreter's state. It fails on any use of the network.
_HEADLESS = """
import json, runpy, sys

def offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, file=sys.stderr)
        sys.modules["os"]._exit(9)

sys.addaudithook(offline)
outputs, names = runpy.run_path(sys.argv[1])["app"].run()
shown = "".join(output.text for output in outputs if output is not None)
print(json.dumps([shown, [run.run_id for run in names["chosen"]], names["patterns"]]))
"""


def tuned(first_ms, timing="estimated"):
    return attempt(trials=[({"B": 1}, first_ms), ({"B": 2}, 1.0), ({"B": 3}, None)], timing=timing)


@pytest.fixture
def store(tmp_path):
    store = KnowledgeStore(tmp_path / "store")
    for each in (
        run("elsewhere", gpu=H100),
        run("guess-1", tuned(4.0), attempt("fusion", None)),
        run("guess-2", tuned(1.0), attempt(speedup=1.0)),
        run("real", tuned(1.25, "measured"), timing="measured"),
    ):
        store.record_run(each)
    evidence = (Evidence("real", timing="measured"), Evidence("guess-1", supports=False, timing="estimated"))
    store.add_lesson(Lesson(text="<b>Tile</b> more.", conditions=Conditions(gpus=(A100,)), evidence=evidence))
    return store


def run_headless(store):
    environment = {**os.environ, "TECO_KNOWLEDGE": str(store), "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    command = [sys.executable, "-c", _HEADLESS, NOTEBOOK]
    done = subprocess.run(command, cwd=store.parent, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_opens_on_the_last_gpus_measurements(store):
    shown, chosen, patterns = run_headless(store.path)
    assert chosen == ["real"]
    assert [(row["family"], row["attempts"]) for row in patterns] == [("tile_sizes", 1)]
    assert "real: 1.25x, measured" in shown
    assert "Tile" in shown
    assert "<b>Tile" not in shown


def test_it_runs_on_a_store_that_is_not_there_yet(tmp_path):
    shown, chosen, _ = run_headless(tmp_path / "none")
    assert "no runs yet" in shown
    assert chosen == []
    assert not (tmp_path / "none").exists()


def test_patterns_agree_with_the_stores_own_files(store):
    (row,) = tables.pattern_rows(tables.select(store.runs(), A100, "estimated"), "tile_sizes")
    tally = header(store.path / TILES)["estimated"]
    assert (row["attempts"], row["wins"]) == (tally["attempts"], tally["wins"]) == (3, 2)
    assert row["median speedup, estimated"] == tally["speedup"]["median"]
    assert [each.run_id for each in tables.select(store.runs(), A100, "estimated", "fusion")] == ["guess-1"]


def test_patterns_count_a_steps_own_gain_and_nothing_that_rests_on_a_guess():
    pipelined = replace(attempt("pipelining", 45.7), gains=(1.3,))
    (row,) = tables.pattern_rows([run("a", pipelined), run("b", pipelined, guesses=("data decide the trips",))])
    assert (row["attempts"], row["wins"], row["median speedup, estimated"]) == (1, 1, 1.3)


def test_measurements_and_estimates_never_meet(store):
    for add_up in (tables.pattern_rows, tables.learning_curves):
        with pytest.raises(MixedTimingError):
            add_up(store.runs())
    (row,) = tables.lesson_rows(store.lessons(), A100, "estimated")
    assert (row["for, estimated"], row["against, estimated"]) == (0, 1)
    assert tables.lesson_rows(store.lessons(), H100, "estimated") == []


def test_the_curve_follows_the_first_trial_from_the_oldest_run(store):
    store.record_run(run("killed", status="interrupted"))
    regret, speedup = tables.learning_curves(tables.select(store.runs(), A100, "estimated"))
    each, mean = regret.series
    assert [point.tip for point in each.points] == ["guess-1: 4.00x", "guess-2: 1.00x"]
    assert mean.points[1].y in [tick.at for tick in regret.y_ticks if tick.label == "2"]
    assert len(speedup.series[0].points) == 2


def test_the_command_copies_the_notebook_once_and_hands_marimo_the_store(tmp_path, monkeypatch):
    started, own = [], tmp_path / "mine.py"
    monkeypatch.setattr(os, "execve", lambda _, command, environment: started.append((command, environment)))
    notebook(edit=own, knowledge=tmp_path)
    assert own.read_bytes() == NOTEBOOK.read_bytes()
    own.write_text("# edited")
    notebook(edit=own, knowledge=tmp_path)
    assert own.read_text() == "# edited"
    command, environment = started[0]
    assert command[-3:] == ["marimo", "edit", str(own)]
    assert (environment["TECO_KNOWLEDGE"], environment["MARIMO_SERVER_SKIP_UPDATE_CHECK"]) == (str(tmp_path), "1")


def test_without_marimo_the_command_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "marimo", None)
    with pytest.raises(InputError, match="`notebook` extra"):
        notebook()
