"""The command line that fitting and scoring share."""

import argparse
import tempfile
from pathlib import Path

DEFAULT_CACHE = Path(tempfile.gettempdir()) / "teco-cost-model"


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with matmul_shapes_{a100,h100}.csv.gz")
    parser.add_argument("--tritonbench", type=Path, default=Path("TritonBench"))
    parser.add_argument(
        "--cache",
        type=Path,
        default=DEFAULT_CACHE,
        help="keeps the traces; empty it after changing the analysis",
    )
    parser.add_argument("--only-h100", action="store_true", help="needs no TritonBench, and takes far less time")
    parser.add_argument("--write", action="store_true", help="update the file that TECO ships")
    options = parser.parse_args()
    for_a100 = (options.data / "matmul_shapes_a100.csv.gz", options.tritonbench / "performance_metrics")
    for needed in (options.data / "matmul_shapes_h100.csv.gz", *(() if options.only_h100 else for_a100)):
        if not needed.exists():
            parser.error(f"{needed} does not exist")
    return options
