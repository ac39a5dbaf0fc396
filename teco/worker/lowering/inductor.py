"""Drives Inductor's code generation for a GPU that need not be there, with settings that keep its code plain."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import torch.utils._triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import choices, config, debug, graph, ir, lowering, scheduler
from torch._inductor.virtualized import V
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.printers import PythonPrinter

_SETTINGS = {
    "compile_threads": 1,
    "layout_optimization": False,
    "comprehensive_padding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "assert_indirect_indexing": False,  # torch raises for such an index, so no result is owed
    "graph_partition": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "unroll_reductions_threshold": 28,  # pooling windows up to 3 by 3 by 3
    "triton.coalesce_tiling_analysis": False,
    "triton.mix_order_reduction": False,
}
_PROGRAMS_PER_SM = 4  # of a split reduction. Inductor's own thousands would make every small check slow


def prepare_inductor() -> None:
    """Call it once the virtual GPU is installed, whose properties Inductor then reads."""
    properties = torch.cuda.get_device_properties(0)
    torch.cuda.is_available = lambda: False  # or else fake tensors would start CUDA
    torch.cuda._lazy_init = lambda: None
    torch.backends.cudnn.enabled = False  # its operators exist only where it is installed
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(
        lambda *_: properties
    )
    CudaInterface.get_compute_capability = staticmethod(lambda *_: 10 * properties.major + properties.minor)
    torch.utils._triton.triton_hash_with_backend = lambda: "0"
    scheduler.has_triton = lambda *_: True
    ir.Scan.num_splits = classmethod(lambda *_, **__: (ir.ReductionHint.DEFAULT, 1))  # its programs wait for others

    class FewSplits(choices.InductorChoices):  # type: ignore[misc]
        @staticmethod
        def reduction_split_factor(device: Any, length: int, rows: int, inner_reduction: bool) -> int:
            wanted = choices.InductorChoices.reduction_split_factor(device, length, rows, inner_reduction)
            most = _PROGRAMS_PER_SM * properties.multi_processor_count // rows if inner_reduction else 64
            return int(max(1, min(wanted, most)))

    V.set_choices_handler(FewSplits())
    larger = SymNode.sym_max

    def sym_max(one: Any, other: Any) -> Any:
        """torch keeps strides and lengths from going below 1 or 0. As a guard, that stays out of every address."""
        for size, floor in ((one, other), (other, one)):
            if floor.is_int() and floor.expr in (0, 1) and size.has_hint() and size.hint > floor.hint:
                return size if size.ge(floor).guard_bool("", 0) else floor
        return larger(one, other)

    SymNode.sym_max = sym_max
    # Inductor's own lowering fixes the numbers of channels.
    convolution = torch.ops.aten.convolution.default
    lowering.lowerings[convolution] = lowering.fallback_handler(convolution)
    lowering.add_layout_constraint(convolution, lowering.constrain_to_fx_strides)
    print_sum = PythonPrinter._print_Add

    def print_factored(printer: Any, total: Any, order: Any = None) -> Any:
        """`(h - 2) * (w - 2)` has been multiplied out."""
        is_on_sizes = all(re.fullmatch(r"k?s\d+", symbol.name) for symbol in total.free_symbols)
        product = sympy.factor(total) if is_on_sizes and len(total.args) > 2 and total.is_polynomial() else total
        return printer._print(product) if product.is_Mul else print_sum(printer, total, order)

    PythonPrinter._print_Add = print_factored


def name_convolution_lengths(as_one_symbol: Callable[[Any], Any]) -> None:
    meta = torch._meta_registrations
    shape_of = meta.calc_conv_nd_return_shape
    meta.calc_conv_nd_return_shape = lambda *args, **kwargs: list(map(as_one_symbol, shape_of(*args, **kwargs)))


def generated_code(module: torch.fx.GraphModule, inputs: Sequence[Any], mode: Any) -> str:
    output = next(node for node in module.graph.nodes if node.op == "output")
    results: list[Any] = [getattr(node, "meta", {}).get("val") for node in output.args[0]]
    output.meta["original_output_strides"] = [each.stride() if torch.is_tensor(each) else None for each in results]
    output.meta["user_visible_output_idxs"] = [at for at, each in enumerate(results) if torch.is_tensor(each)]
    known = config.get_config_copy()
    settings = {name: value for name, value in _SETTINGS.items() if name in known}
    with config.patch(settings), V.set_fake_mode(mode), V.set_debug_handler(debug.DebugContext()), torch.no_grad():
        lowered = graph.GraphLowering(module, inputs, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*inputs)
            return str(lowered.codegen()[0].value)
