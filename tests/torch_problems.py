"""Problems of our own, in the formats of KernelBench and SOL-ExecBench."""

import json
import textwrap

IMPORTS = (
    "import torch\nimport torch.nn.functional as F\nimport triton\nimport triton.language as tl\nfrom torch import nn\n"
)

PROBLEM = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, cols):
        super().__init__()
        {members}

    def forward(self, x):
        return {result}


{sizes}


def get_inputs():
    return [torch.rand({shape})]


def get_init_inputs():
    return [cols]
"""

SCALED_ROWS = {
    "name": "scaled_rows_h4096",
    "axes": {
        "rows": {"type": "var"},
        "hidden": {"type": "const", "value": 4096},
        "half": {"type": "expr", "expression": "hidden // 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "hidden"], "dtype": "bfloat16"},
        "weight": {"shape": ["half"], "dtype": "bfloat16"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "half"], "dtype": "bfloat16"}},
    "reference": textwrap.dedent("""\
        import torch

        @torch.no_grad()
        def run(x, weight, scale):
            a, b = x.float().chunk(2, -1)
            return (a * b.sigmoid() * weight * scale).to(x.dtype)
        """),
}


def problem(folder, result, members="pass", sizes="rows = 4096\ncols = 8192", shape="rows, cols", name="1_Own.py"):
    (file := folder / name).write_text(PROBLEM.format(result=result, members=members, sizes=sizes, shape=shape))
    return file


def workload(rows, scale=0.5, **more):
    inputs = {"x": {"type": "random"}, "weight": {"type": "random"}, "scale": {"type": "scalar", "value": scale}}
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": inputs, **more}


def definition(folder, workloads=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(SCALED_ROWS | changes))
    lines = map(json.dumps, [workload(7), workload(2048)] if workloads is None else workloads)
    (folder / "workload.jsonl").write_text("\n".join(lines))
    return folder
