import importlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

from teco.hardware.gpus import GPUS, find_gpu
from teco.hardware.occupancy import occupancy
from teco.records.work import Resources

ONE_GPU_PER_CAPABILITY = {gpu.capability: gpu for gpu in GPUS.values()}.values()


def resources(registers=32, shared=0, warps=4):
    return Resources(registers, 0, shared, warps, 1)


@pytest.mark.parametrize(
    ("needs", "programs", "limiter"),
    [
        (resources(), 16, "warps"),
        (resources(warps=1), 32, "blocks"),
        (resources(registers=255), 2, "registers"),
        (resources(shared=48 * 1024), 3, "shared_memory"),
        (resources(shared=164 * 1024), 0, "shared_memory"),
        (resources(registers=128, warps=32), 0, "registers"),
    ],
)
def test_names_the_limiter(needs, programs, limiter):
    result = occupancy(find_gpu("a100"), needs)
    assert (result.programs_per_sm, result.limiter) == (programs, limiter)
    assert result.fraction == programs * needs.num_warps / 64


@pytest.fixture
def nvidia(monkeypatch):
    """The calculator that comes with Nsight Compute."""
    ncu = shutil.which(os.environ.get("TECO_NCU") or "ncu")
    if not ncu:
        pytest.skip("NVIDIA's occupancy calculator comes with ncu, which is neither on PATH nor in TECO_NCU")
    folder = Path(ncu).resolve().parent
    modules = [
        *folder.glob("extras/python/ncu_occupancy.py"),
        *folder.parent.glob("nsight-compute*/extras/python/ncu_occupancy.py"),
    ]
    if not modules:
        pytest.skip(f"the installation of {ncu} has no occupancy calculator for Python")
    monkeypatch.syspath_prepend(modules[0].parent)
    return importlib.import_module("ncu_occupancy")


@pytest.mark.parametrize("gpu", ONE_GPU_PER_CAPABILITY, ids=lambda gpu: gpu.name)
def test_agrees_with_nvidias_calculator(nvidia, gpu):
    calculator, limits = nvidia.OccupancyCalculator(*gpu.capability), nvidia.get_gpu_data(*gpu.capability)
    # No size is one byte over a multiple of 128: there the calculator overfills shared memory.
    shared_sizes = [
        0,
        2,
        2048,
        4098,
        9000,
        16384,
        24576,
        33000,
        49152,
        65536,
        82944,
        98304,
        gpu.max_shared_per_block,
    ]
    grid = itertools.product([1, 2, 3, 4, 8, 12, 16, 32], [*range(16, 255, 7), 64, 168, 255], shared_sizes)
    for warps, registers, shared in grid:
        theirs = calculator.get_resource_utilization(
            nvidia.OccupancyParameters(limits["smem_per_sm"], 32 * warps, registers, shared)
        )
        ours = occupancy(gpu, resources(registers, shared, warps))
        assert ours.programs_per_sm == theirs["allocated_blocks"], (warps, registers, shared)
