"""Rebuilds the starter store, the worked examples that TECO ships with. All its times are estimates for the A100.

    uv run python -m benchmarks.starter_store out [KERNEL...]

The runs are kept in `out`. A kernel that has a finished run there is run again only if you name it.
"""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.starter_store.running import KERNELS, run_kernel
from teco.knowledge.examples import sheets_of
from teco.knowledge.schema import RunRecord
from teco.knowledge.starter import STARTER_STORE
from teco.knowledge.storage.formats import run_bytes
from teco.orchestration.experience import run_record
from teco.records.run.journal import JOURNAL_SUFFIX, read_journal
from teco.records.run.state import RunState


def finished_run(folder: Path) -> RunState | None:
    states = (RunState(read_journal(journal)) for journal in folder.glob(f"*/*{JOURNAL_SUFFIX}"))
    return next((state for state in states if state.finished), None)


def shipped_record(kernel: str, state: RunState) -> RunRecord:
    """Without the paths of this machine, and without the winners, which no user's kernel could recall."""
    return replace(run_record(state, Path()), run_id=kernel, journal="", file=f"{kernel}.py", winners=())


def write_store(runs: list[RunRecord], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("runs", "examples"):
        (folder / name).mkdir(parents=True)
    for run in runs:
        (folder / "runs" / f"{run.run_id}.json").write_bytes(run_bytes(run))
        for sheet in sheets_of(run):
            (folder / sheet.path).write_text(sheet.page(), encoding="utf-8")
            print(f"{run.run_id:30}{sheet.technique:34}{sheet.result[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that keeps each kernel's run")
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="run these again")
    parser.add_argument("--side-by-side", type=int, choices=range(1, 17), default=1, metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.kernels) - KERNELS.keys():
        parser.error(f"there is no kernel {min(unknown)}; choose from {', '.join(KERNELS)}")
    out = arguments.out.resolve()
    missing = [name for name in KERNELS if name in arguments.kernels or not finished_run(out / name)]
    with ProcessPoolExecutor(arguments.side_by_side) as processes:
        for name, _ in zip(missing, processes.map(run_kernel, missing, [out / name for name in missing]), strict=True):
            print(f"ran {name}", flush=True)
    write_store([shipped_record(name, finished_run(out / name)) for name in KERNELS], STARTER_STORE)


if __name__ == "__main__":
    main()
