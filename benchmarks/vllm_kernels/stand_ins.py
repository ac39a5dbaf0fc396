"""Becomes `vllm/__init__.py`, and stands in for the modules that need vLLM's build or its other dependencies.

Only the paths that the specs take are provided. Any other name can be imported, and raises when it is called.
"""

import importlib
import logging
import sys
import types

import torch
import triton

_LAYERS = "model_executor.layers"
_operators = torch.library.Library("vllm", "FRAGMENT")
_extension = torch.library.Library("_C", "FRAGMENT")


class _Missing:
    def __init__(self, *args, **kwargs):
        raise NotImplementedError(f"{type(self).__name__} has no stand-in")


class _StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (_Missing,), {})


def _provide(name, **names):
    module = _StandIn(f"{__name__}.{name}")
    vars(module).update(names)
    parent, _, last = module.__name__.rpartition(".")
    setattr(importlib.import_module(parent), last, module)
    sys.modules[module.__name__] = module


def _register(op_name, op_func, mutates_args, fake_impl=None, dispatch_key="CUDA", tags=()):
    _operators.define(op_name + torch.library.infer_schema(op_func, mutates_args=mutates_args), tags=tags)
    _operators.impl(op_name, op_func, dispatch_key=dispatch_key)
    if fake_impl is not None:
        _operators._register_fake(op_name, fake_impl)


def _align(topk_ids, experts, block, sorted_ids, expert_ids, padded_total):
    """Lists the tokens by expert, and pads each expert's share to whole blocks with an index past the last token."""
    owners, tokens = topk_ids.flatten().long().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts, device=owners.device), right=True)
    counts = ends.diff(prepend=ends.new_zeros(1))
    padding = -counts % block
    padded_ends = (counts + padding).cumsum(0)
    places = torch.arange(len(tokens), device=owners.device) + (padding.cumsum(0) - padding)[owners]
    sorted_ids.fill_(len(tokens))
    sorted_ids[places] = tokens.to(sorted_ids.dtype)
    starts = torch.arange(len(expert_ids), device=owners.device) * block
    expert_ids.copy_(torch.searchsorted(padded_ends, starts, right=True).clamp(max=experts - 1))
    padded_total.copy_(padded_ends[-1:])


def _silu_and_mul(out, both):
    gate, up = both.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


def _unquantised(A, A_scale, quant_dtype, **options):
    assert quant_dtype is None, "quantised experts have no stand-in"
    return A, A_scale


def _quant_dtype(**schemes):
    assert not any(schemes.values()), "quantised experts have no stand-in"


_extension.define("silu_and_mul(Tensor(a!) out, Tensor both) -> ()")
_extension.impl("silu_and_mul", _silu_and_mul, "CompositeImplicitAutograd")

_platform = types.SimpleNamespace(
    is_cuda=lambda: True,
    is_cpu=lambda: False,
    is_rocm=lambda: False,
    get_device_name=lambda: torch.cuda.get_device_name(),
    dispatch_key="CUDA",
    simple_compile_backend="eager",
)
_provide("_custom_ops", moe_align_block_size=_align, moe_sum=lambda parts, out: torch.sum(parts, dim=1, out=out))
_provide("envs", VLLM_FUSED_MOE_CHUNK_SIZE=32_768, VLLM_TUNED_CONFIG_FOLDER=None)
_provide("logger", init_logger=logging.getLogger)
_provide("platforms", current_platform=_platform)
_provide("triton_utils", triton=triton, tl=triton.language)
_provide("utils", cdiv=triton.cdiv, direct_register_custom_op=_register, is_torch_equal_or_newer=lambda version: True)
_provide("utils.deep_gemm")
_provide(f"{_LAYERS}.fused_moe.config", get_config_quant_dtype=_quant_dtype)
_provide(f"{_LAYERS}.fused_moe.utils", moe_kernel_quantize_input=_unquantised)
_provide(f"{_LAYERS}.quantization.utils.w8a8_utils", CUTLASS_BLOCK_FP8_SUPPORTED=False)
for _name in (
    "fused_moe.cutlass_moe",
    "fused_moe.deep_gemm_moe",
    "fused_moe.modular_kernel",
    "fused_moe.prepare_finalize",
    "fused_moe.rocm_aiter_fused_moe",
    "fused_moe.topk_weight_and_reduce",
    "quantization.utils.flashinfer_utils",
    "quantization.utils.mxfp4_utils",
    "quantization.utils.quant_utils",
):
    _provide(f"{_LAYERS}.{_name}")
