"""Programs written against 4b3a18d still import. names.txt lists its modules, each with its public names."""

import subprocess
import sys
from pathlib import Path

from tests.rewrites import ROOT

NAMES = Path(__file__).with_name("names.txt")


def run(code):
    """In a process of its own, since old names stay on the modules that were imported under them."""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_every_released_module_and_name_imports():
    lines = [line.split() for line in NAMES.read_text().splitlines()]
    assert len(lines) > 300
    run(
        "\n".join(
            f"from {module} import {', '.join(names)}" if names else f"import {module}" for module, *names in lines
        )
    )


def test_an_old_path_gives_the_same_objects_as_the_new_one():
    run("""
import teco.evaluation.cards, teco.evaluation.runner.gpus, teco.worker.ir.nodes, teco.worker.interpreter.parsing.nodes
from teco.orchestration.optimize import Surroundings
from teco.orchestration.run import Services
assert teco.evaluation.cards is teco.evaluation.runner.gpus
assert teco.evaluation.cards.Cards is teco.evaluation.runner.gpus.GpuScheduler
assert teco.worker.ir.nodes.Module is teco.worker.interpreter.parsing.nodes.IrModule
assert Surroundings is Services
from teco.orchestration.search import *
from teco.records.run import *
assert (Search.__name__, RunState.__name__) == ("BeamSearch", "RunState")
assert not hasattr(teco.evaluation.cards, "Nothing")
""")


def test_a_module_that_became_a_package_loads_its_successor_only_for_an_old_name():
    run("""
import sys
from teco.agents.optimizer import strategist
assert "smolagents" not in sys.modules
from teco.agents.optimizer import OptimizerAgent
assert OptimizerAgent.__module__ == "teco.agents.optimizer.agent"
""")
