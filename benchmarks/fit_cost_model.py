"""Fits the cost model's constants on the training halves of the recorded times."""

import json

from benchmarks.cost_model.fitting import fit
from benchmarks.cost_model.h100 import h100_points
from benchmarks.cost_model.matmul import A100, H100, matmul_points
from benchmarks.cost_model.options import parse_options
from benchmarks.cost_model.tritonbench import tritonbench_points
from teco.hardware.calibration import CONSTANTS_FILE, Constants, constants_for
from teco.records import codec


def main() -> None:
    options = parse_options(__doc__)
    ampere = constants_for(A100)
    if not options.only_h100:
        kernels = [each for each in tritonbench_points(options.tritonbench, "train", options.cache) if not each.failure]
        ampere = fit(Constants(), A100, matmul_points(options.data, A100, "train", options.cache), kernels)
    # Hopper has fewer times, so whatever they do not show stays as it is on Ampere.
    hopper = fit(ampere, H100, matmul_points(options.data, H100, "train", options.cache), h100_points("train"))
    text = json.dumps(codec.encode({A100.name: ampere, H100.name: hopper}), indent=2) + "\n"
    print(text)
    if options.write:
        CONSTANTS_FILE.write_text(text)


if __name__ == "__main__":
    main()
