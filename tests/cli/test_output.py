import io
import json
import os
import re

from rich.console import Console

from teco.cli.output import print_json
from teco.records.calls import Argument
from teco.records.results import OptimizedCase, OptimizeResult
from teco.records.run.model_calls import Usage
from teco.report.terminal import show_optimization
from tests.command_line import teco


def test_an_infinite_argument_is_still_json(capsys):
    print_json(Argument("fill", "scalar", value=float("-inf")))
    assert json.loads(capsys.readouterr().out)["value"] == "-Infinity"


def test_a_models_words_stay_text_and_an_unknown_price_is_said():
    cases = (OptimizedCase("n=1", 2.0, 1.0, "[/b]\x1b[2J\u202ex"),)
    usage = Usage(10, 0, 5, dollars=None)
    result = OptimizeResult("r", "estimated", 2.0, "m.py", cases, "a100", "j", "t", model="m", usage=usage)
    shown = io.StringIO()
    show_optimization(Console(file=shown, width=200), result)
    assert "[/b][2Jx" in shown.getvalue()
    assert "2.00x estimated" in shown.getvalue()
    assert "price unknown" in shown.getvalue()


def test_a_commands_help_loads_nothing_heavy(tmp_path):
    done = teco("optimize", "-h", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and done.stdout.startswith("Usage: teco optimize") and "--max-cost" in done.stdout
    assert "typer" in done.stderr and not re.search(r"\| +(pydantic|numpy|rich|torch)$", done.stderr, re.M)
