"""Workloads, finalists and kernels for the dispatch tests."""

import ast
import math

from teco.dispatch.codegen.emit import emit_module
from teco.dispatch.plan import Finalist
from teco.dispatch.regimes import plan_dispatch
from teco.records.calls import Argument, Call, TensorMeta
from teco.records.domain import Domain
from teco.records.timing import Duration
from teco.records.workload import Case, Parameter, Target, TimedCase, Workload

A100 = {"gpu": "a100-sxm4-80gb", "capability": (8, 0), "timing": "estimated"}


def tensor(*shape, dtype="float32", strides=None, **flags):
    strides = strides or tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))
    return TensorMeta(shape, strides, dtype, **flags)


def call(**values):
    def arguments(path, value):
        if isinstance(value, TensorMeta):
            yield Argument(path, "tensor", value)
        elif isinstance(value, Argument):
            yield value
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from arguments(f"{path}[{key!r}]", item)
        elif isinstance(value, tuple):
            yield Argument(path, "sequence", value=len(value))
            for index, item in enumerate(value):
                yield from arguments(f"{path}[{index}]", item)
        else:
            yield Argument(path, "scalar", value=value)

    return Call(tuple(item for name, value in values.items() for item in arguments(name, value)))


def matrix(rows, cols, **options):
    return call(x=tensor(rows, cols, **options))


def parameters(signature):
    given = ast.parse(f"def f({signature}): pass").body[0].args
    kinds = ["positional_only"] * len(given.posonlyargs) + ["positional_or_keyword"] * len(given.args)
    defaults = [None] * (len(kinds) - len(given.defaults)) + given.defaults
    rows = list(zip(given.posonlyargs + given.args, kinds, defaults, strict=True))
    rows.append((given.vararg, "var_positional", None))
    rows += [(a, "keyword_only", d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    rows.append((given.kwarg, "var_keyword", None))
    return tuple(Parameter(a.arg, kind, d and ast.unparse(d)) for a, kind, d in rows if a)


def workload(calls, source="", name="f", signature="x", aliases=(), weights=None, origin="own_calls"):
    cases = tuple(
        TimedCase(Case(f"case {index}", "cases", index), item, weights[index] if weights else 1.0)
        for index, item in enumerate(calls)
    )
    return Workload("kernel.py", source, Target(name, parameters(signature), aliases), origin, cases)


def ms(*times):
    return tuple(None if time is None else Duration(time, "estimated") for time in times)


SMALL = (matrix(1, 1), matrix(3, 17), matrix(5, 70))


def finalist(name, times, source="", verified=SMALL, domain=None, description=""):
    return Finalist(name, source, domain or Domain(), ms(*times), tuple(verified), description)


def plan_for(work, *finalists, margin=1.03, **options):
    """The original takes 1 ms on every case."""
    return plan_dispatch(work, ms(*[1.0] * len(work.cases)), finalists, margin=margin, **options)


def emit_winner(source, variant, calls=SMALL, **target):
    """The module in which `variant` has won every case."""
    work = workload(calls, source, **target)
    return emit_module(work, plan_for(work, finalist("fast", [0.5] * len(calls), variant, calls)), **A100)


SOFTMAX = '''\
"""Softmax over the last axis."""

import torch
import triton
import triton.language as tl


# One program per row.
@triton.jit
def kernel(out, x, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < cols
    row = tl.load(x + offsets, mask=mask, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + offsets, weights / tl.sum(weights, 0), mask=mask)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Each row sums to one."""
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(x.shape[0],)](out, x, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=4)
    return out


target = softmax
cases = [dict(rows=40, cols=24), dict(rows=2, cols=3000)]


def inputs(rows, cols):
    return (torch.randn(rows, cols),)
'''

FEW_WARPS = SOFTMAX.replace("num_warps=4", "num_warps=1")
BASE_TWO = (
    SOFTMAX.replace("import torch\n", "import math\n\nimport torch\n")
    .replace("# One program", "LOG2E = tl.constexpr(math.log2(math.e))\n\n\n# One program")
    .replace("tl.exp(row - tl.max(row, 0))", "tl.exp2((row - tl.max(row, 0)) * LOG2E)")
)


def softmax_regimes(source=SOFTMAX, wide=BASE_TWO):
    """Two variants that each win one case."""
    work = workload([matrix(40, 24), matrix(2, 3000)], source, "softmax", aliases=("target",), origin="spec")
    return work, plan_for(
        work,
        finalist("few warps", [0.5, 1.2], FEW_WARPS, description="One warp is enough for a short row."),
        finalist("base two", [0.9, 0.4], wide),
    )
