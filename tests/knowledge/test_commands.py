import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from teco.cli.knowledge import query, rebuild_index
from teco.knowledge.claims import Lesson
from teco.records.errors import InputError
from tests.knowledge.samples import A100, TILES, attempt, run


@pytest.fixture
def teco(store):
    app = typer.Typer()
    app.command()(query)
    app.command()(rebuild_index)
    return lambda *words: CliRunner().invoke(app, [*words, "--knowledge", str(store.path)], catch_exceptions=False)


def test_json_follows_the_contract_and_problems_go_to_stderr(store, teco):
    store.record_run(run("a", attempt("fusion", 1.1), attempt("tile_sizes", 2)))
    (store.path / "runs/bad.json").write_text("{")
    result = teco("query", "A100", "--tags", "attention, softmax,", "--tags", "sofmax", "--json")
    document = json.loads(result.stdout)
    first, second = document["results"]
    assert first["path"] == TILES and first["score"] > second["score"]
    assert (store.path / second["path"]).exists()
    assert document["tags"] == ["attention", "softmax", "sofmax"]
    assert "Skipped runs/bad.json: not JSON" in result.stderr and "Did you mean softmax" in result.stderr


def test_an_empty_store_says_so_and_offers_starter_ideas(store, teco):
    result = teco("query", A100, "--tags", "attention")
    assert result.exit_code == 0 and "The store is empty" in result.stdout and "skip_work" in result.stdout
    assert json.loads(teco("query", A100, "--json").stdout)["results"] == []
    assert not store.path.exists()


def test_the_listing_gives_reasons_and_keeps_text_harmless(store, teco):
    store.record_run(run())
    lesson = store.add_lesson(Lesson(text="A rule."))
    with (store.path / lesson).open("a") as file:
        file.write("[/bold] \x1b[2J :smile:")
    shown = teco("query", A100).stdout
    assert "won 1 of 1 estimated attempts" in shown and "[/bold] [2J :smile:" in shown and "\x1b[2J" not in shown
    assert "1 more" in teco("query", A100, "--limit", "1").stdout


def test_bad_arguments_are_input_errors(teco):
    with pytest.raises(InputError, match="Unknown GPU"):
        teco("query", "potato")
    with pytest.raises(InputError, match="--triton takes a version"):
        teco("query", A100, "--triton", "new")


def test_rebuild_index_counts_and_names_what_it_skips(store, teco):
    store.record_run(run())
    (store.path / "index.json").unlink()
    (store.path / "lessons/bad.md").touch()
    result = teco("rebuild-index")
    assert "Runs: 1, patterns: 1" in result.stdout and "lessons/bad.md" in result.stderr
    assert (store.path / "index.json").exists()
    assert json.loads(teco("rebuild-index", "--json").stdout)["runs"] == 1


def test_a_query_of_a_fresh_index_imports_nothing_slow(store):
    store.record_run(run())
    script = (
        "import pathlib, sys; from teco.knowledge.store import KnowledgeStore\n"
        "assert KnowledgeStore(pathlib.Path(sys.argv[1])).query('a100').results\n"
        "print(*{'filelock', 'frontmatter', 'numpy', 'pydantic', 'yaml', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, store.path], text=True).strip() == ""
