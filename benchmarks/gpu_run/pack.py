"""Packs the GPU script for a machine that has Python, numpy, torch and Triton, but no network and no TECO.

python -m benchmarks.gpu_run.pack gpu-run.tar.gz
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.gpu_run.kernels import ROOT, SUITE, TRITONBENCH

_SOURCES = ("teco", "benchmarks", "tests", "examples", "pyproject.toml")
_LEFT_OUT = ("numpy", "torch", "triton")  # the machine has them
_FOR_TESTS = ("pytest", "pytest-xdist")
_PACKAGES = "site-packages"  # by this name, confinement knows it for installed code
_LAUNCHER = f"""#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here:$here/{_PACKAGES}"
exec "${{PYTHON:-python3}}" -P -m benchmarks.gpu_run "$@"
"""


def requirements() -> list[str]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [*(each for each in listed if re.split(r"[^\w-]", each)[0] not in _LEFT_OUT), *_FOR_TESTS]


def copy_sources(folder: Path, suite: Path) -> None:
    """As they are in the working tree, with the launcher and as many of TritonBench's ten kernels as `suite` has."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_SOURCES]
    names = subprocess.run(listing, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.split("\0")
    copies = {ROOT / name: folder / name for name in names}
    copies |= {kernel.file(suite): kernel.file(folder / SUITE.relative_to(ROOT)) for kernel in TRITONBENCH}
    for source, copy in copies.items():
        if source.is_file():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    (folder / "run").write_text(_LAUNCHER)
    (folder / "run").chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_run.pack", description=__doc__)
    parser.add_argument("archive", type=Path, help="ends in .tar.gz, and unpacks to gpu-run/")
    parser.add_argument("--python-version", default="3.12", help="of that machine")
    parser.add_argument("--python-platform", default="x86_64-manylinux_2_28", help="of that machine, as uv names it")
    parser.add_argument("--suite", type=Path, default=SUITE, help="TritonBench-G's folder; without it, the examples")
    options = parser.parse_args()
    if not options.archive.name.endswith(".tar.gz"):
        parser.error("the archive's name must end in .tar.gz")
    if not all(kernel.file(options.suite).is_file() for kernel in TRITONBENCH):
        print(f"{options.suite} lacks TritonBench's kernels, so two examples will stand in", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "gpu-run")
        machine = ("--python-version", options.python_version, "--python-platform", options.python_platform)
        install = ["uv", "pip", "install", "--quiet", "--no-build", "--no-compile-bytecode", "--link-mode=copy"]
        try:
            copy_sources(folder, options.suite)
            # In the checkout, where uv finds the pinned versions.
            subprocess.run([*install, *machine, "--target", folder / _PACKAGES, *requirements()], cwd=ROOT, check=True)
            made = shutil.make_archive(str(options.archive).removesuffix(".tar.gz"), "gztar", scratch, folder.name)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"pack: {error}", file=sys.stderr)
            return 1
    print(f"{made}: {Path(made).stat().st_size / 2**20:.0f} MiB. Unpack it there, and run gpu-run/run OUT")
    return 0


if __name__ == "__main__":
    sys.exit(main())
