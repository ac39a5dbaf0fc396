"""Numbers go into one table, wherever the code sets them, and a later run can take the table out again."""

import ast
from dataclasses import replace

import pytest

from teco.dispatch.codegen.branches import TunedGpu
from teco.dispatch.conditions import Within
from teco.dispatch.plan import CallStructure, DispatchPlan, Leaf, Split, Variant, Widening
from teco.records.errors import InputError
from teco.source.transplanting import transplanted
from teco.tools.knobs import find_knobs
from teco.tools.knobs.tables.tabling import tabled, without_earlier_change
from tests.dispatch.builders import call, tensor, workload

A100, H100 = TunedGpu("a100", (8, 0), "estimated"), TunedGpu("h100", (9, 0), "measured")
KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def mark(out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, BLOCK, mask=at < size)


"""
LAUNCH = 'mark[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), {})'
AUTOGRAD = f"""\
class Mark(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, x):
        x = x.clone()
        {LAUNCH.format("BLOCK=32")}
        return x


def f(x):
    x.requires_grad_()
    y = Mark.apply(x)
    return torch.autograd.grad(y, x, y)[0]
"""
FORMS = {
    "a literal": f"def f(x):\n    {LAUNCH.format('BLOCK=32')}\n    return x\n",
    "a variable": f"def f(x):\n    block = 32\n    {LAUNCH.format('BLOCK=block')}\n    return x\n",
    "a positional variable": f"def f(x):\n    block = 32\n    {LAUNCH.format('block')}\n    return x\n",
    "a constant": f"TILE = 32\n\n\ndef f(x):\n    {LAUNCH.format('BLOCK=TILE')}\n    return x\n",
    "a dict": f"def f(x):\n    config = {{'BLOCK': 32}}\n    {LAUNCH.format('**config')}\n    return x\n",
    "a helper": f"def _run(x):\n    {LAUNCH.format('BLOCK=32')}\n\n\ndef f(x):\n    _run(x.view(-1))\n    return x\n",
    "a backward pass": AUTOGRAD,
}
BLOCKS = "result = [m.f(torch.zeros(size))[0].item() for size in (100, 300)]"


def with_table(source, block, gpu=A100, patched=None, threshold=200):
    """Calls with more elements than the threshold get the block size."""
    work = replace(workload([call(x=tensor(300))], source), patched=patched, host=patched)
    variant = Variant("wide", "", (CallStructure((), (), "x"),), widening=Widening(free=frozenset([("one kind", "x")])))
    plan = DispatchPlan(Split(Within(("x.shape[0]",), max=threshold), Leaf(), Leaf("wide"), 0, 0), (variant,))
    return tabled(work, plan, find_knobs(source, None, "f"), {"wide": {"BLOCK": block}}, gpu).source


def plain(source):
    statements = ast.parse(source).body
    return [ast.unparse(node) for node in statements if not isinstance(node, ast.Import)]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_calls_of_a_row_get_its_numbers_and_the_table_comes_out_again(child, form):
    source = KERNEL + FORMS[form]
    edited = with_table(source, 128)
    assert child.run(edited, BLOCKS) == [32, 128]
    assert edited.count("@triton.jit") == edited.count("mark[") == 1
    assert plain(without_earlier_change(edited, workload([]).target)) == plain(source)


def test_a_file_that_imports_torch_only_for_its_tests_gets_the_import_above_the_table(child):
    source = KERNEL.replace("import torch\n", "") + FORMS["a literal"] + "\n\nimport torch\n"
    edited = with_table(source, 128)
    assert child.run(edited, BLOCKS) == child.run(transplanted(source, source, edited, "f"), BLOCKS) == [32, 128]


def test_another_gpu_adds_a_branch_and_the_same_gpu_replaces_its_own(child):
    source = KERNEL + FORMS["a variable"]
    both = with_table(source, 64, H100, with_table(source, 128))
    assert both.count("def _f_config") == 1 and "# a100, estimated" in both and "# h100, measured" in both
    assert child.run(both, BLOCKS) == [32, 64]
    assert with_table(source, 64, H100, both) == both
    again = with_table(source, 256, A100, both)
    assert "128" not in again and '"BLOCK": 64' in again and child.run(again, BLOCKS) == [32, 256]


def test_a_table_compiles_once_with_dynamic_sizes_and_logs_only_when_asked(child):
    script = """
import logging.handlers
graphs, logger, handler = [], logging.getLogger(m.__name__), logging.handlers.BufferingHandler(9)
logger.addHandler(handler)
block = lambda t: t + m._f_config(t)["BLOCK"]
compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
fixed = torch.compile(lambda t: block(t), fullgraph=True, dynamic=False, backend="eager")
result = [[f(torch.zeros(size))[0].item() for size in (100, 300)] for f in (block, fixed, compiled)]
logger.setLevel(logging.DEBUG)
[m._f_config(torch.zeros(size)) for size in (100, 300)]
result += [len(graphs), [record.getMessage() for record in handler.buffer]]
"""
    logged = ["no gain is expected from other settings: ['cpu', torch.float32, torch.Size([100])]"]
    assert child.run(with_table(KERNEL + FORMS["a literal"], 128), script) == [
        [32, 128],
        [32, 128],
        [32, 32],
        1,
        logged,
    ]


def test_a_table_reads_no_values_so_a_cuda_graph_can_capture_it(child):
    script = "result = m._f_config(torch.empty(300, device='meta'))"
    assert child.run(with_table(KERNEL + FORMS["a literal"], 128), script) == {"BLOCK": 128}


def test_a_number_that_a_heuristic_sets_is_refused():
    kernel = KERNEL.replace("@triton.jit", '@triton.heuristics({"BLOCK": lambda args: 32})\n@triton.jit')
    with pytest.raises(InputError, match="heuristic"):
        with_table(kernel + f"def f(x):\n    {LAUNCH.format('')}\n    return x\n", 128)
