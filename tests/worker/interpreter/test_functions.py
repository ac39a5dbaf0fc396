"""Mathematical functions, libdevice and inline assembly against torch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from teco.worker.interpreter import UnsupportedKernel
from tests.worker.interpreter.launching import assert_same, launch, randint, randn

SPECIAL = torch.tensor([0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, 1e-6, -3.0, 30.0, torch.inf, -torch.inf, torch.nan])
ONE_ARGUMENT = {
    **{
        name: getattr(torch, name)
        for name in (
            *(
                "exp",
                "exp2",
                "expm1",
                "log",
                "log2",
                "log10",
                "log1p",
                "sqrt",
                "rsqrt",
                "floor",
                "ceil",
                "trunc",
            ),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
            *("erf", "erfc", "erfinv", "lgamma", "abs", "isnan", "isinf"),
        )
    },
    "rint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "sinpi": lambda x: torch.sin(torch.pi * x),
    "cospi": lambda x: torch.cos(torch.pi * x),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "erfcx": torch.special.erfcx,
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "rcp_rn": torch.reciprocal,
}
TWO_ARGUMENTS = {
    **{name: getattr(torch, name) for name in ("pow", "atan2", "hypot", "fmod", "copysign")},
    "div_rn": torch.div,
    "fdim": lambda x, y: (x - y).clamp(min=0),
}


@triton.jit
def each_function(X, Y, Out, FUNCTIONS: tl.constexpr, ARITY: tl.constexpr):
    lanes = tl.arange(0, 256)
    for row in tl.static_range(len(FUNCTIONS)):
        if ARITY == 1:
            result = FUNCTIONS[row](tl.load(X + lanes))
        else:
            result = FUNCTIONS[row](tl.load(X + lanes), tl.load(Y + lanes))
        tl.store(Out + row * 256 + lanes, result)


def results_of(names, *operands, dtype=None):
    out = torch.empty(len(names), 256, dtype=dtype or operands[0].dtype)
    functions = tl.tuple([tl.constexpr(getattr(libdevice, name)) for name in names])
    launch(each_function, 1, operands[0], operands[-1], out, FUNCTIONS=functions, ARITY=len(operands))
    return dict(zip(names, out, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("references", "arity"), [(ONE_ARGUMENT, 1), (TWO_ARGUMENTS, 2)])
def test_real_functions(references, arity, dtype):
    x = torch.cat([SPECIAL, randn(256 - len(SPECIAL)) * 2]).to(dtype)
    operands = (x, x.flip(0))[:arity]
    tolerance = 1e-6 if dtype == torch.float32 else 1e-10
    for name, actual in results_of(list(references), *operands).items():
        expected = references[name](*(operand.double() for operand in operands)).to(dtype)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-13, equal_nan=True, msg=name)


def test_bit_functions():
    x = randint(-(2**31), 2**31, 256) >> randint(0, 32, 256, seed=1)
    bits = [f"{value % 2**32:032b}" for value in x.tolist()]
    results = results_of(["popc", "clz", "ffs", "brev"], x, dtype=torch.uint32)
    assert results["popc"].tolist() == [word.count("1") for word in bits]
    assert results["clz"].tolist() == [32 - len(word.lstrip("0")) for word in bits]
    assert results["ffs"].tolist() == [word[::-1].find("1") + 1 for word in bits]
    assert results["brev"].tolist() == [int(word[::-1], 2) for word in bits]


def test_directed_rounding():
    x, y = randn(256), randn(256, seed=1)
    results = results_of(["mul_rd", "mul_ru", "mul_rz"], x, y)
    assert (results["mul_rd"] < x.double() * y).all()
    assert_same(results["mul_ru"], results["mul_rd"].nextafter(torch.tensor(torch.inf)))
    assert_same(results["mul_rz"], torch.where(x * y > 0, results["mul_rd"], results["mul_ru"]))
    results = results_of(["float2int_rd", "float2int_rn", "llrint"], x * 9, dtype=torch.float32)
    assert results["float2int_rd"].tolist() == (x * 9).floor().tolist()
    assert results["float2int_rn"].tolist() == results["llrint"].tolist() == (x * 9).round().tolist()


@triton.jit
def gelu_and_friends(X, Out):
    lanes = tl.arange(0, 256)
    x = tl.load(X + lanes)
    gelu = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    tl.store(Out + lanes, tl.fma(gelu, tl.sigmoid(x), tl.clamp(libdevice.fast_expf(x), 0.5, 2.0)))


def test_builtin_functions():
    x, out = randn(256) * 3, torch.empty(256)
    launch(gelu_and_friends, 1, x, out)
    torch.testing.assert_close(out, torch.nn.functional.gelu(x) * x.sigmoid() + x.exp().clamp(0.5, 2))


@triton.jit
def assembly(X, Out, CODE: tl.constexpr, PACK: tl.constexpr):
    lanes = tl.arange(0, 64)
    x = tl.load(X + lanes)
    tl.store(Out + lanes, tl.inline_asm_elementwise(CODE, "=r,r", [x], Out.dtype.element_ty, True, PACK))


WORDS = randint(-(2**31), 2**31, 64)


@pytest.mark.parametrize(
    ("code", "x", "reference"),
    [
        ("ex2.approx.ftz.f32 $0, $1;", randn(64) * 100, lambda x: x.exp2() * (x >= -126)),
        ("{\n tanh.approx.f32 $0, $1; // fast\n}", randn(64), torch.tanh),
        ("tanh.approx.f16x2 $0, $1;", randn(64).half(), torch.tanh),
        ("fma.rn.f32 $0, $1, 0f40000000, 1.0;", randn(64), lambda x: 2 * x + 1),
        ("cvt.rna.tf32.f32 $0, $1;", torch.full((64,), 1 + 2**-11), lambda x: x + 2**-11),
        ("cvt.rni.s32.f32 $0, $1;", randn(64) * 9, lambda x: x.round().int()),
        ("mov.b32 $0, $1;", randn(64), lambda x: x.view(torch.int32)),
        ("lop3.b32 $0, $1, 0x0f0f, 0x6400, 0xea;", WORDS, lambda x: x & 0x0F0F | 0x6400),
        ("bfe.s32 $0, $1, 4, 4;", WORDS, lambda x: x << 24 >> 28),
        ("prmt.b32 $0, $1, 0, 0x4410;", WORDS, lambda x: x & 0xFFFF),
    ],
    ids=lambda value: value.strip("{\n ").split()[0] if isinstance(value, str) else "",
)
def test_one_instruction_of_assembly(code, x, reference):
    out = torch.empty_like(reference(x))
    launch(assembly, 1, x, out, CODE=code, PACK=2 if "x2 " in code and "f16" in code else 1)
    torch.testing.assert_close(out, reference(x), atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "code",
    [
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;",
        "neg.f32 $0, $1; neg.f32 $0, $0;",
        "mov.u32 $0, %smid;",
        "add.f32 $0, $1;",
    ],
)
def test_other_assembly_is_refused(code):
    with pytest.raises(UnsupportedKernel, match="inline assembly"):
        launch(assembly, 1, randn(64), randn(64), CODE=code, PACK=1)


@triton.jit
def fenced(Out):
    tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, False, 1)
    tl.store(Out, 1.0)


def test_assembly_that_only_orders_memory_is_passed_over():
    out = torch.zeros(1)
    launch(fenced, 1, out)
    assert out.item() == 1
