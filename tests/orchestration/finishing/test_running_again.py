"""A file that TECO has patched keeps its one table."""

import dataclasses

import pytest

from teco.orchestration.finishing.file_change import apply_result
from teco.orchestration.optimize import optimize
from tests.small_kernel import kernel_file


@pytest.mark.slow
def test_a_second_gpu_joins_the_table_and_a_repeated_run_changes_nothing(tmp_path, around, small):
    file = kernel_file(tmp_path)
    lines = file.read_text().count("\n")
    first = apply_result(optimize(file, small, around))
    assert first.configs and first.served[0].endswith(": every call")
    assert file.read_text().count("\n") - lines <= 25 and "_choose_" not in file.read_text()

    hopper = dataclasses.replace(small, gpu="h100-pcie-80gb")
    assert apply_result(optimize(file, hopper, around)).speedup > 1
    both = file.read_text()
    assert both.count("def _scale_config") == both.count("= _scale_config(") == 1
    assert f"# {small.gpu}, estimated" in both and f"# {hopper.gpu}, estimated" in both

    again = optimize(file, hopper, around)
    assert (again.patch, again.speedup) == (None, 1.0) and "already tuned" in again.reason
