"""The manual's commands and links. Those that need a GPU, a key or the reader's own files are only parsed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from teco.cli.app import app
from tests.rewrites import ROOT
from tests.small_kernel import kernel_file

pytestmark = pytest.mark.usefixtures("quickly_checked")

PAGES = [ROOT / "README.md", ROOT / "PLAN.md", ROOT / "CLAUDE.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
NEEDS_MORE = re.compile(
    r"--model|--cluster|--python|--ncu-report|--resume|TritonBench|liger|fla\.|tutorials|\b[A-Z]{3,}\b"
    r"|^(confirm|capture|inductor|mcp|notebook)"
)


def shell_commands(text):
    """From fenced and indented blocks, each as the words after `teco`."""
    blocks = re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S) + re.findall(r"^    (\S.*)", text, re.M)
    lines = [part for block in blocks for part in re.split(r"\n|&&|;", block.replace("\\\n", " "))]
    found = (re.match(r"\s*(?:\w+=\S+ )*(?:uv run )?teco (.*?)(?: [>|] .*)?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def parse(words):
    command = COMMANDS[words[0]]
    command.make_context(words[0], words[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_flags_and_links_exist(page):
    text = page.read_text(encoding="utf-8")
    for words in shell_commands(text):
        parse(words)
    for name, rest in re.findall(r"`teco ([a-z][a-z-]+)([^`]*)`", text):
        flags = {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags | {"--help"}
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "code", text)):
        target = page.parent / (file or page.name)
        assert target.exists(), f"{page.name} links to {file}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_parses(name):
    parse(shlex.split(re.search(rf"teco ({name}\b.*)", COMMANDS[name].help.partition("Example")[2])[1]))


@pytest.mark.slow
def test_the_commands_that_need_nothing_more_run(tmp_path, pool, virtual_gpu, monkeypatch):
    """A small kernel and a small budget stand in for the examples, which other tests run."""
    (tmp_path / "examples").mkdir()
    for name in ("kernel.py", "candidate.py", "examples/softmax.py"):
        kernel_file(tmp_path, name=name)
    shutil.copytree(tmp_path / "examples", tmp_path / "kernels")
    monkeypatch.chdir(tmp_path)
    for module in ("evaluation.opening", "evaluation.runner.cluster", "commands.doctor"):
        monkeypatch.setattr(f"teco.{module}.WorkerPool", lambda python: pool.lend())
    for name, value in dict(KNOWLEDGE="store", GPU=virtual_gpu, ITERATIONS="1", BEAM="1", TRIALS="1").items():
        monkeypatch.setenv(f"TECO_{name}", value)

    documented = [words for page in PAGES for words in shell_commands(page.read_text(encoding="utf-8"))]
    runnable = dict.fromkeys(
        tuple(words)
        for words in documented
        if not NEEDS_MORE.search(" ".join(words)) and all(Path(word).exists() for word in words if word.endswith(".py"))
    )
    for words in runnable:
        done = CliRunner().invoke(app, list(words))
        assert done.exit_code == 0, f"teco {' '.join(words)}: {done.exception!r}\n{done.output}"
    assert {"optimize", "report", "check", "profile", "bench", "query"} <= {words[0] for words in runnable}
    assert (tmp_path / "report.html").is_file()
