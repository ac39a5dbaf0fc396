"""Compiles real @triton.jit kernels as far as TTIR, and runs them on CPU tensors."""

import numpy as np
import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.compiler import make_backend
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from teco.worker.interpreter import Buffer, Pointer, check_addresses, load_kernel, run_kernel

_compiled = {}


def compile_ir(function, *arguments, stage="ttir", capability=90, debug=False, **constants):
    signature = dict(zip(function.arg_names, map(_type_of, arguments), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    key = (function.fn, str(signature), str(constants), stage, capability, debug)
    if key not in _compiled:
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        options = backend.parse_options({"debug": debug, "sanitize_overflow": False})
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(arguments))} if stage == "ttgir" else {}
        module = ASTSource(function, signature, constants, aligned).make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        module = backend.make_ttir(module, {}, options, capability)
        if stage == "ttgir":
            module = backend.make_ttgir(module, {}, options, capability)
        _compiled[key] = str(module)
    return _compiled[key]


def _type_of(argument):
    if isinstance(argument, torch.Tensor):
        argument = torch.empty(0, dtype=argument.dtype)
    return mangle_type(argument)


def kernel_of(function, *arguments, **constants):
    return load_kernel(compile_ir(function, *arguments, **constants))


def buffer_of(tensor):
    storage = tensor.untyped_storage()
    if tensor.is_meta:
        return Buffer("meta", 1 << 40, storage.nbytes(), None)
    data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return Buffer("tensor", storage.data_ptr(), storage.nbytes(), data)


def bind(arguments):
    buffers, bound = {}, []
    for argument in arguments:
        sizes = []
        if isinstance(argument, TensorDescriptor):
            argument, sizes = argument.base, [*argument.shape, *argument.strides]
        if isinstance(argument, torch.Tensor):
            buffer = buffers.setdefault(argument.untyped_storage()._cdata, buffer_of(argument))
            argument = Pointer(buffer, argument.storage_offset() * argument.element_size())
        bound += [argument, *sizes]
    return bound


def _three(grid):
    return (*np.atleast_1d(grid).tolist(), 1, 1)[:3]


def hazards_of(function, grid, *arguments, masked_fill="zero", find_buffer=None, deadline=None, **constants):
    kernel = kernel_of(function, *arguments, **constants)
    return run_kernel(
        kernel,
        _three(grid),
        bind(arguments),
        masked_fill=masked_fill,
        find_buffer=find_buffer,
        deadline=deadline,
    )


def launch(function, grid, *arguments, **options):
    """Runs a kernel that is meant to be sound."""
    assert hazards_of(function, grid, *arguments, **options) == ()


def address_hazards_of(function, grid, *arguments, **constants):
    return check_addresses(kernel_of(function, *arguments, **constants), _three(grid), bind(arguments))


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def randint(low, high, *shape, dtype=torch.int32, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(actual, expected):
    """Equal values, NaNs in the same places, and zeros of the same sign."""
    assert actual.dtype == expected.dtype
    if actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
        zeros = expected == 0
        assert torch.equal(actual.signbit()[zeros], expected.signbit()[zeros])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
