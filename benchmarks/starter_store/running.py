"""Runs TECO on one starter kernel: the built-in strategies, then each rewrite that a model wrote for it."""

import ast
import shutil
from pathlib import Path

from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.gpus import DEFAULT_GPU
from teco.knowledge.store import KnowledgeStore
from teco.mcp.session import McpSession
from teco.orchestration.context import SilentObserver
from teco.records.run.journal import RunSettings
from teco.records.run.strategy import Strategy

KERNELS = {path.stem: path for path in sorted(Path(__file__).with_name("kernels").glob("*.py"))}
_TRIALS = 6


def rewrites_of(kernel: str) -> list[tuple[Strategy, str]]:
    """Each file is named for its technique, and its docstring reads `family: idea`."""
    found = []
    for path in sorted((Path(__file__).with_name("rewrites") / kernel).glob("*.py")):
        code = path.read_text(encoding="utf-8")
        family, _, idea = " ".join((ast.get_docstring(ast.parse(code)) or "").split()).partition(": ")
        found.append((Strategy(path.stem, family, idea, 0.5), code))
    return found


def run_kernel(kernel: str, folder: Path, gpu: str = DEFAULT_GPU.name) -> Path:
    """Returns the run's journal. The rewrites go in as an outside agent's would, so they are checked and tuned."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    file, quiet = Path(shutil.copy(KERNELS[kernel], folder)), SilentObserver()
    with WorkerPool() as pool:
        session = McpSession(KnowledgeStore(folder / "store"), pool)
        try:
            run = session.inspect(file, RunSettings(gpu=gpu, trials=_TRIALS, recall=False), folder, quiet).run_id
            session.tune(run, None, None, quiet)
            for strategy, code in rewrites_of(kernel):
                session.submit(run, strategy, code, None, None, quiet)
            return Path(session.emit(run, quiet).journal)
        finally:
            session.close()
