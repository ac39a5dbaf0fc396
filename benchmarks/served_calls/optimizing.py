"""Runs `teco optimize` on one kernel, as a black box from any checkout."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import vllm_kernels
from benchmarks.vllm_kernels.__main__ import KERNELS as VLLM_FILES
from benchmarks.vllm_kernels.__main__ import lay_out

ROOT = Path(__file__).resolve().parents[2]
GPU = "h100"
FILES = {
    path.stem: path
    for path in (
        *(ROOT / "examples" / f"{name}.py" for name in ("softmax", "matmul", "rms_norm")),
        *(ROOT / "tests" / "kernels" / f"{name}.py" for name in ("paged", "cross_entropy", "head_gate")),
        *sorted(Path(__file__).with_name("kernels").glob("*.py")),
    )
}
VLLM_KERNEL = "unified_attention"


@dataclass(frozen=True)
class KernelFiles:
    """A kernel's copy in the output folder, where no project's settings reach it."""

    folder: Path
    file: Path
    spec: Path | None = None

    @property
    def log(self) -> Path:
        return self.folder / "stderr.log"


@dataclass(frozen=True)
class Optimized:
    speedup: float
    seconds: float
    module: Path
    lines_added: int
    numbers_only: bool


def copy_own(name: str, folder: Path) -> KernelFiles:
    folder.mkdir(parents=True, exist_ok=True)
    return KernelFiles(folder, Path(shutil.copy(FILES[name], folder)))


def copy_vllm(wheel: Path, folder: Path) -> KernelFiles:
    lay_out(wheel / "vllm", folder / "vllm", tables=False)
    spec = Path(vllm_kernels.__file__).with_name("specs") / f"{VLLM_KERNEL}.py"
    return KernelFiles(folder, folder / "vllm" / VLLM_FILES[VLLM_KERNEL], Path(shutil.copy(spec, folder / "spec.py")))


def optimize(
    kernel: KernelFiles, checkout: Path, options: Sequence[str], gpu: str = GPU, knowledge: Path | None = None
) -> Optimized:
    """Raises CalledProcessError if TECO fails. A finished run is read back, and any other starts afresh."""
    saved, out = kernel.folder / "optimize.json", kernel.folder / "run"
    if not saved.exists():
        shutil.rmtree(out, ignore_errors=True)
        shutil.rmtree(store := kernel.folder / "store", ignore_errors=True)
        if knowledge:
            shutil.copytree(knowledge, store)
        places = ["--out", out, "--knowledge", store, *(["--spec", kernel.spec] if kernel.spec else [])]
        arguments = ["optimize", kernel.file, "--gpu", gpu, "--json", *places, *options]
        saved.write_text(run_module("teco", arguments, checkout, kernel.folder, kernel.log))
    result = json.loads(saved.read_text())
    patch = Path(result["patch"]).read_text().splitlines() if result["patch"] else []
    added = sum(line.startswith("+") and not line.startswith("+++ ") for line in patch)
    return Optimized(result["speedup"], result["seconds"], Path(result["module"]), added, bool(result.get("configs")))


def run_module(module: str, arguments: Sequence[str | Path], checkout: Path, folder: Path, log: Path) -> str:
    """Its stdout. It runs in `folder`, so that it imports from `checkout` and no other."""
    # The user's TECO_ variables could name a model, which would change the search.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TECO_")}
    with log.open("a") as stderr:
        return subprocess.check_output(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=folder,
            env=environment | {"PYTHONPATH": str(checkout)},
            stderr=stderr,
            text=True,
        )
