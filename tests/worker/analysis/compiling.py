"""Compiles a kernel for a named GPU and analyses one launch of it, with no driver."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from teco.hardware.cost import estimate_launch
from teco.hardware.gpus import find_gpu
from teco.records.work import Resources
from teco.worker.analysis import analyse_launch
from teco.worker.interpreter import Buffer, Pointer


@dataclass
class Tensor:
    elements: int
    dtype: str = "fp32"
    contents: list | None = None

    def pointer(self, name, address):
        size = int(re.search(r"\d+", self.dtype)[0]) // 8
        data = None if self.contents is None else np.array(self.contents, dtype=f"i{size}").view(np.uint8)
        return Pointer(Buffer(name, address, self.elements * size, data), 0)


def compile_launch(kernel, grid, *arguments, gpu="a100", num_warps=4, num_stages=3, **constants):
    """The arguments of analyse_launch. Integers are specialised as the JIT does it."""
    signature, hints, passed = {}, {}, []
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if value == 1:
            constants[name] = 1
            continue
        is_tensor = isinstance(value, Tensor)
        signature[name] = f"*{value.dtype}" if is_tensor else "i32"
        passed.append(value.pointer(name, (index + 1) << 40) if is_tensor else value)
        if is_tensor or value % 16 == 0:
            hints[(index,)] = [["tt.divisibility", 16]]
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    major, minor = find_gpu(gpu).capability
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints),
        GPUTarget("cuda", 10 * major + minor, 32),
        {"num_warps": num_warps, "num_stages": num_stages},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    resources = Resources(registers, stack, compiled.metadata.shared, num_warps, num_stages)
    code = [compiled.asm[stage] for stage in ("ttir", "ttgir", "ptx")]
    return (*code, (*grid, 1, 1)[:3], passed, resources)


def work_of(*arguments, **options):
    work = analyse_launch(*compile_launch(*arguments, **options))
    assert not any("could not be analysed" in guess for guess in work.guesses), work.guesses
    return work


def estimate_of(*arguments, gpu="a100", **options):
    launch = compile_launch(*arguments, gpu=gpu, **options)
    return estimate_launch(find_gpu(gpu), launch[-1], analyse_launch(*launch))
