"""Has the installed Inductor generate code for a GPU that is not there, and log it as a real compilation does.

A program of its own, since it patches torch: python inductor_graphs.py FOLDER
"""

import sys
import types
from pathlib import Path

import torch
import torch.nn.functional as F
import torch.utils._triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import codecache, config, debug, decomposition, graph, scheduler, select_algorithm, utils
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

A100 = types.SimpleNamespace(
    name="NVIDIA A100",
    major=8,
    minor=0,
    multi_processor_count=108,
    total_memory=80 << 30,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=166912,
    warp_size=32,
)


def pretend_to_have_a_gpu():
    torch.cuda.get_device_properties = lambda *_: A100
    torch.cuda.get_device_capability = lambda *_: (8, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda._lazy_init = lambda: None
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: A100)
    CudaInterface.get_compute_capability = staticmethod(lambda *_: 80)
    torch.utils._triton.triton_hash_with_backend = lambda: "0"
    scheduler.has_triton = utils.is_big_gpu = lambda *_: True
    select_algorithm.AlgorithmSelectorCache.__call__ = lambda _, name, choices, *__, **___: choices[0].output_node()


def generated(function, *examples, dynamic=False, **options):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    tensors = [mode.from_tensor(example, static_shapes=not dynamic) for example in examples]
    for tensor in tensors:
        tensor.fake_device = torch.device("cuda", 0)
    sizes = list({str(size): size for tensor in tensors for size in tensor.shape if type(size) is not int}.values())
    with mode:
        table = decomposition.select_decomp_table()
        traced = make_fx(lambda *given: (function(*given[len(sizes) :]),), table)(*sizes, *tensors)
    traced.graph.eliminate_dead_code()
    with config.patch(compile_threads=1, **options), V.set_fake_mode(mode), V.set_debug_handler(debug.DebugContext()):
        lowering = graph.GraphLowering(traced, [*sizes, *tensors], shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*sizes, *tensors)
            return lowering.codegen()[0].value


def like(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def graphs():
    half, templates = dict(dtype=torch.float16), dict(max_autotune=True, max_autotune_gemm_backends="TRITON")
    yield "tiled", generated(lambda x, y: x + y.t(), like(500, 300), like(300, 500))
    yield "looped", generated(lambda x: (x * x).sum(1), like(4096, 5000))
    yield "in_place", generated(lambda x, w: (x @ w).softmax(1), like(8192, 64), like(64, 100))
    yield "lookup", generated(F.embedding, like(8, 128, dtype=torch.int64), like(1000, 256), dynamic=True)
    yield "matmul", generated(torch.mm, like(4096, 512, **half), like(512, 96, **half), **templates)
    yield "scan", generated(lambda x: x.cumsum(0), like(100_000))


if __name__ == "__main__":
    pretend_to_have_a_gpu()
    for name, code in graphs():
        Path(sys.argv[1], f"{name}.py").write_text(code, encoding="utf-8")
        torch._logging.trace_structured("inductor_output_code", payload_fn=lambda code=code: code)
        codecache.output_code_log.debug("Output code: \n%s", code)
