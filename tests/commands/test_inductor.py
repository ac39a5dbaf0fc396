import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from teco.commands.inductor import extract, list_kernels
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.records.errors import InputError
from teco.source.parsing import parse
from teco.tools.knobs import find_knobs
from teco.workload.inductor.config import starting_config
from teco.workload.inductor.kernel import InductorKernel
from tests.command_line import teco, teco_json

pytestmark = pytest.mark.xdist_group("inductor")
pinned_torch = pytest.mark.skipif(not torch.__version__.startswith("2.11"), reason="uses private parts of torch 2.11")

# Written after the form of torch 2.4 to 2.6: a nameless kernel, a signature by position, and a grid in the launch.
OLDER = '''
raise SystemExit("this file must never run")
triton_poi_fused_scatter_0 = async_compile.triton('triton_', """
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints=[8192],
    triton_meta={'signature': {0: '*i64', 1: '*fp32', 2: '*fp32', 3: 'i32'}, 'device': DeviceProperties(cc=80)},
)
@triton.jit
def triton_(in_ptr0, in_ptr1, out_ptr0, xnumel, XBLOCK : tl.constexpr):
    xnumel = 8192
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = xindex < xnumel
    x0 = xindex % 64
    x1 = (xindex // 64)
    tmp0 = tl.load(in_ptr0 + (x1), None)
    tl.device_assert((0 <= tmp0) & (tmp0 < 200), "index out of bounds: 0 <= tmp0 < 200")
    tmp1 = tl.load(in_ptr1 + (xindex), None)
    tl.store(out_ptr0 + (x0 + (65*tmp0)), tl_math.log(tmp1), None)
""", device_str='cuda')

def call(args):
    arg0_1, arg1_1 = args
    assert_size_stride(arg1_1, (128, 64), (64, 1))
    with torch.cuda._DeviceGuard(0):
        buf0 = empty_strided_cuda((200, 65), (65, 1), torch.float32)
        buf1 = reinterpret_tensor(buf0, (200, 64), (65, 1), 1); del buf0  # reuse
        triton_poi_fused_scatter_0.run(arg0_1, arg1_1, buf1, 8192, grid=grid(8192), stream=stream0)

def benchmark_compiled_module():
    arg0_1 = rand_strided((128, ), (1, ), device='cuda:0', dtype=torch.int64)
'''


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    settings = dict(TORCH_TRACE=folder / "trace", TORCHINDUCTOR_CACHE_DIR=folder / "cache", TORCH_LOGS="output_code")
    (folder / "code").mkdir()
    with (folder / "stderr.txt").open("w") as log:
        program = [sys.executable, Path(__file__).with_name("inductor_graphs.py"), folder / "code"]
        subprocess.run(program, env=os.environ | settings, stderr=log, check=True)
    return folder


@pytest.fixture
def extracted(tmp_path, pool, virtual_gpu):
    def check(path, reference):
        """The knobs of the first kernel, once it has matched the torch code that it stands for."""
        result = extract(path, "1", tmp_path / "kernel.py", gpu=virtual_gpu, pool=pool)
        assert result.verdict == "pass" and "cases = [dict()]" not in Path(result.spec).read_text()
        with Path(result.spec).open("a") as spec:
            spec.write(f"\ndef reference({reference}\n")
        with open_evaluator(EvaluatorSetup(tmp_path / "kernel.py", gpu=virtual_gpu), pool=pool) as evaluator:
            assert evaluator.verifier.soundness("quick").status == "pass" and evaluator.verifier.uses_reference()
            return {knob.name for knob in find_knobs(evaluator.workload.source, evaluator.baseline, "launch").knobs}

    return check


GRAPHS = {
    "tiled": (
        "in_ptr0, in_ptr1, out_ptr0, ynumel, xnumel): out_ptr0.copy_(in_ptr0 + in_ptr1.t()[:ynumel, :xnumel])",
        {"XBLOCK", "YBLOCK"},
    ),
    "looped": ("in_ptr0, out_ptr0, xnumel, r0_numel): out_ptr0.copy_(in_ptr0.square().sum(1))", {"XBLOCK", "R0_BLOCK"}),
    "in_place": ("in_out_ptr0, xnumel, r0_numel): in_out_ptr0.copy_(in_out_ptr0.softmax(1))", {"XBLOCK"}),
    "lookup": ("in_ptr0, in_ptr1, out_ptr0, ks0, ks1, xnumel): out_ptr0.copy_(in_ptr1[in_ptr0])", {"XBLOCK"}),
    "matmul": ("arg_A, arg_B, out_ptr0, M): out_ptr0.copy_(arg_A @ arg_B)", {"BLOCK_M", "BLOCK_N", "BLOCK_K"}),
}


@pinned_torch
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_kernel_computes_its_graph_and_can_be_tuned(compiled, extracted, graph):
    reference, blocks = GRAPHS[graph]
    assert extracted(compiled / "code" / f"{graph}.py", reference) >= {*blocks, "num_warps"}


def test_the_older_form_with_a_scatter_a_view_and_no_mask(tmp_path, extracted):
    (path := tmp_path / "output code.py").write_bytes(OLDER.replace("\n", "\r\n").encode("utf-8-sig"))
    places = "(in_ptr0[:, None] * 65 + torch.arange(64)).flatten()"
    assert "XBLOCK" in extracted(
        path, f"in_ptr0, in_ptr1, out_ptr0, xnumel): out_ptr0[{places}] = in_ptr1.log().flatten()"
    )
    spec = (tmp_path / "kernel_spec.py").read_text()
    assert "randperm" in spec and "torch.rand(rows, 64" in spec and "[1:]" in spec


@pinned_torch
def test_files_traces_and_logs_list_the_same_kernels(compiled):
    def listed(path):
        return sorted((item.kind, item.sizes, item.bytes) for item in list_kernels(path).kernels)

    kernels = listed(compiled / "code")
    assert len(kernels) == 6 and ("reduction", "x=4096, r0=5000", 4096 * 5001 * 4) in kernels
    assert listed(compiled / "trace") == listed(compiled / "stderr.txt") == listed(compiled) == kernels
    with pytest.raises(InputError, match="cannot become a workload: the size of its workspace"):
        extract(compiled / "trace", "SPL")
    with pytest.raises(InputError, match="fits kernels 1, 2, 3"):
        extract(compiled / "trace", "triton")


def test_the_command_lists_and_refuses_without_harm(tmp_path):
    (tmp_path / "output_code.py").write_text(OLDER)
    (tmp_path / "cut.py").write_text(OLDER[:400])
    (mine := tmp_path / "triton_poi_fused_scatter_0_spec.py").write_text("mine")
    listed = teco_json("inductor", ".", cwd=tmp_path)
    assert [(item["sizes"], item["launches"]) for item in listed["kernels"]] == [("x=8192", 1)]
    assert "cut.py is truncated" in listed["notes"][0]
    assert "pointwise" in teco("inductor", ".", cwd=tmp_path).stdout
    for arguments, words in [((".", "1"), "exists"), ((".", "2"), "none of the 1"), ((mine,), "no Triton kernel")]:
        assert words in teco_json("inductor", *arguments, cwd=tmp_path, exit_code=2)["error"]
    assert mine.read_text() == "mine"


@pinned_torch
@pytest.mark.parametrize("kind", ["pointwise", "reduction", "persistent_reduction"])
def test_the_configuration_is_one_that_inductor_tries(kind, monkeypatch):
    from torch._inductor.runtime import hints, triton_heuristics

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    other = {"pointwise": "y", "reduction": "r0_", "persistent_reduction": "r0_"}[kind]
    lengths = {"pointwise": (None, 8, 512), "reduction": (128, 2048, 16384), "persistent_reduction": (16, 256, 1024)}
    for rows, length, direction in itertools.product(
        (16, 512, 8192, 2**20), lengths[kind], ("INNER", "OUTER", "OUTER_TINY", "DEFAULT")
    ):
        sizes = {"x": rows} | ({other: length} if length else {})
        names = [f"{axis}numel" for axis in sizes] + [f"{axis.upper()}BLOCK: constexpr" for axis in sizes]
        settings = dict(size_hints=sizes, reduction_hint=f"ReductionHint.{direction}")
        kernel = InductorKernel("k", "", parse(f"def k({', '.join(names)}): ...").body[0], (), kind, settings, (), {})
        hint = {} if kind == "pointwise" else {"reduction_hint": hints.ReductionHint[direction]}
        meta = {"signature": {}, "device": None}
        tried = getattr(triton_heuristics, kind)(dict(sizes), triton_meta=meta, return_configs=True, **hint)
        ours = starting_config(kernel)
        blocks = {f"{axis.upper()}BLOCK": size for axis, size in ours.blocks.items()}
        assert any(
            config.kwargs.items() <= blocks.items() and config.num_warps == ours.num_warps for config in tried
        ), (sizes, direction, ours, [*map(str, tried)])


COMPILED_PROGRAM = """
import torch
import torch.nn.functional as F


@torch.compile
def loss(table, tokens, weight):
    hidden = F.layer_norm(F.embedding(tokens, table), table.shape[1:])
    return F.gelu(hidden @ weight).float().logsumexp(-1).mean()


table, weight = (torch.randn(rows, 512, device="cuda").half().requires_grad_() for rows in (1000, 512))
loss(table, torch.randint(1000, (8, 256), device="cuda"), weight).backward()
"""


@pytest.mark.gpu
def test_each_kernel_of_a_real_compilation_is_extracted_and_passes(tmp_path, pool):
    (tmp_path / "train.py").write_text(COMPILED_PROGRAM)
    settings = dict(TORCH_TRACE="trace", TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", TORCHINDUCTOR_COMPILE_THREADS="1")
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=os.environ | settings, check=True)
    kernels = list_kernels(tmp_path / "trace").kernels
    assert {"pointwise", "persistent_reduction"} <= {each.kind for each in kernels}
    results = [
        extract(tmp_path / "trace", str(number), tmp_path / f"kernel_{number}.py", pool=pool)
        for number in range(1, len(kernels) + 1)
    ]
    assert [(each.verdict, each.reasons) for each in results] == [("pass", ())] * len(kernels)
