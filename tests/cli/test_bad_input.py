import os
import socket
import subprocess
import sys

import pytest

from tests import scripted_server as scripted
from tests.command_line import teco, teco_json
from tests.small_kernel import kernel_file


def assert_refused(done, words, folder, exit_code=2):
    assert done.returncode == exit_code
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not (folder / "teco-out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optimize", "missing.py"], "cannot read missing.py: no such file"),
        (["optimize", "."], "is a folder"),
        (["optimize"], "name a kernel file"),
        (["optimize", "kernel.py", "--gpu", "a1000000"], "a1000000"),
        (["optimize", "kernel.py", "--python", "no-such-python"], "no such executable"),
        (["optimize", "kernel.py", "--spec", "missing.py"], "missing.py"),
        (["optimize", "kernel.py", "--beam", "0"], "--beam"),
        (["optimize", "--resume", "nothing", "--knowledge", "store"], "no run 'nothing'"),
        (["check", "kernel.py", "missing.py"], "cannot read missing.py"),
        (["profile"], "name a kernel file"),
    ],
)
def test_bad_usage(arguments, words, tmp_path):
    kernel_file(tmp_path)
    assert_refused(teco(*arguments, cwd=tmp_path), words, tmp_path)


def test_a_dead_endpoint_is_found_before_the_search(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        done = teco("optimize", kernel_file(tmp_path), "--model", "m", "--base-url", url, cwd=tmp_path)
    assert_refused(done, "Check --base-url", tmp_path)


def test_a_wrong_key_is_found_before_the_search(tmp_path):
    with scripted.ScriptedServer(lambda request: scripted.gives_up(), key="right") as server:
        environment = os.environ | {
            "OPENAI_API_KEY": "sk-wrong",
            "OPENAI_BASE_URL": server.url,
            "TECO_MODEL": server.model,
        }
        done = teco("optimize", kernel_file(tmp_path), cwd=tmp_path, env=environment)
    assert_refused(done, "refused the key", tmp_path)
    assert "sk-wrong" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "missing.py"], "missing.py"),
        (["check", "--no-such-flag"], "--no-such-flag"),
        (["confirm"], "Missing argument"),
        (["runs", "--limit", "many"], "--limit"),
    ],
)
def test_an_error_under_json_is_a_json_document(arguments, words, tmp_path):
    document = teco_json(*arguments, cwd=tmp_path, exit_code=2)
    assert words in document["error"] and document["exit_code"] == 2


def test_a_flag_beats_a_variable_which_beats_the_project_file(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(
        b'\xef\xbb\xbf[tool.teco]\r\nknowledge = "from-file"\r\nmax-cost = 0.5\r\n'
    )
    below = tmp_path / "below"
    below.mkdir()
    variable = os.environ | {"TECO_KNOWLEDGE": "from-variable"}
    assert str(tmp_path / "from-file") in teco("query", "a100", cwd=below).stdout
    assert "from-variable" in teco("query", "a100", cwd=below, env=variable).stdout
    assert "from-flag" in teco("query", "a100", "--knowledge", "from-flag", cwd=below, env=variable).stdout


@pytest.mark.parametrize(
    ("table", "words"), [("beams = 2", "did you mean beam?"), ("beam = ", "cannot read"), ("beam = 0", "beam")]
)
def test_a_bad_project_file_is_named(table, words, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.teco]\n{table}\n")
    assert_refused(teco("optimize", "kernel.py", cwd=tmp_path), words, tmp_path)


def test_the_parent_never_imports_torch_or_triton():
    modules = "teco.cli, teco.orchestration.optimize, teco.commands.check_and_profile, teco.agents.optimizer.agent"
    code = f"import sys, {modules}; assert not {{'torch', 'triton'}} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
