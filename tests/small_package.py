"""A package whose one call runs through three files, as real kernels do."""

import subprocess
import textwrap

FILES = {
    "src/toolbox/__init__.py": "from toolbox.ops.scale import scale\n",
    "src/toolbox/util.py": """
        import functools

        STEP = 32


        def contiguous(function):
            @functools.wraps(function)
            def wrapper(x):
                return function(x.contiguous())

            return wrapper


        def count(x):
            return x.numel()
    """,
    "src/toolbox/kernels/__init__.py": "from .times import launch\n",
    "src/toolbox/kernels/times.py": """
        import triton
        import triton.language as tl

        from ..util import STEP, count


        @triton.jit
        def triple(x):
            return x * 3


        @triton.jit
        def times_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out_ptr + at, triple(tl.load(x_ptr + at, mask=at < size)), mask=at < size)


        def launch(x, out):
            times_kernel[(triton.cdiv(count(x), STEP),)](x, out, count(x), BLOCK=STEP)


        def unrelated():
            raise NotImplementedError
    """,
    "src/toolbox/ops/__init__.py": "",
    "src/toolbox/ops/scale.py": """
        import torch

        from ..kernels import launch
        from ..util import contiguous


        @contiguous
        def scale(x):
            out = torch.empty_like(x)
            launch(x, out)
            return out
    """,
    "spec.py": """
        import torch
        from toolbox import scale

        target = scale
        cases = [dict(size=1 << 20)]


        def inputs(size):
            return (torch.randn(size),)
    """,
}
ENTRY = "src/toolbox/ops/scale.py"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).strip("\n ") + "\n", encoding="utf-8")


def repository(folder, **changes):
    """`changes` are by a file's stem: text to append, or an (old, new) pair."""
    write_files(folder, FILES)
    for stem, change in changes.items():
        [path] = folder.rglob(f"{stem}.py")
        text = path.read_text()
        assert isinstance(change, str) or change[0] in text
        path.write_text(text + change if isinstance(change, str) else text.replace(*change))
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return folder / ENTRY
