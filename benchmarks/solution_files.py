"""Whether SOL-ExecBench's own schema accepts the solutions that TECO writes for its sample definitions, with no model.

uv run python -m benchmarks.solution_files SOL-ExecBench out
"""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.torch_problems import BUDGET
from teco.records.results.bench import BENCH_FILE, read_bench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="a checkout of SOL-ExecBench")
    parser.add_argument("out", type=Path, help="the folder of the bench")
    arguments = parser.parse_args()
    sys.path.append(str(arguments.suite / "src"))
    schema = importlib.import_module("sol_execbench.core.data.solution").Solution
    samples = sorted(arguments.suite.glob("tests/sol_execbench/samples/*/definition.json"))
    flags = ["--out", arguments.out, "--knowledge", arguments.out / "store", *BUDGET]
    subprocess.run([sys.executable, "-m", "teco", "bench", *samples, *flags], check=True)
    accepted = 0
    for entry in read_bench(arguments.out / BENCH_FILE).entries:
        for solution in Path(entry.module).parent.glob("*_solution.json") if entry.module and entry.correct else ():
            print(f"{entry.name}: accepted as {schema.model_validate_json(solution.read_bytes()).name}")
            accepted += 1
    print(f"{accepted} of {len(samples)} definitions have a checked Triton solution that the schema accepts")


if __name__ == "__main__":
    main()
