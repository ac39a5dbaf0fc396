"""Arithmetic and casts against torch, over every code of the small formats and seeded random bits."""

import pytest
import torch
import triton
import triton.language as tl

from tests.worker.interpreter import kernels
from tests.worker.interpreter.launching import assert_same, launch, randint, randn

HALVES = [torch.float16, torch.bfloat16]
BYTES = [torch.float8_e4m3fn, torch.float8_e5m2]
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
INTEGERS = [*SIGNED.values(), torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def random_bits(dtype, count=4096, seed=0):
    return randint(0, 256, count * dtype.itemsize, dtype=torch.uint8, seed=seed).view(dtype)


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(SIGNED[dtype.itemsize]).view(dtype)


def around_every_tie(dtype, source=torch.float32):
    """Each value of the format, each midpoint between two, and the nearest neighbours of the midpoints."""
    values = every_value(dtype).double().nan_to_num(0, 0, 0).sort().values
    beyond = 2 * values[-1:] - values[-2:-1]
    ties = torch.cat([values[:-1] + values[1:], values[-1:] + beyond]).div(2).to(source)
    return torch.cat([values.to(source), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])


@triton.jit
def cast(X, Out, ROUNDING: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + offsets, tl.load(X + offsets).to(Out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def converted(x, dtype, rounding=None):
    out = torch.empty(len(x), dtype=dtype)
    block = min(len(x), 256)
    launch(cast, len(x) // block, x, out, ROUNDING=rounding, BLOCK=block)
    return out


@pytest.mark.parametrize("dtype", HALVES + BYTES)
def test_every_narrow_value_widens_exactly(dtype):
    assert_same(converted(every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", HALVES + BYTES)
def test_copies_keep_every_bit(dtype):
    x = every_value(dtype)
    assert torch.equal(converted(x, dtype).view(torch.uint8), x.view(torch.uint8))


@pytest.mark.parametrize("dtype", HALVES + BYTES)
def test_narrowing_rounds_to_nearest_even_and_fp8_saturates(dtype):
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, -1e-30, 1e30, -1e-45, 3.4e38])
    largest = torch.finfo(dtype).max if dtype in BYTES else torch.inf
    for x in (around_every_tie(dtype), random_bits(torch.float32), special, special.repeat(256)):
        assert_same(converted(x, dtype), x.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_toward_zero(dtype):
    x = torch.cat([around_every_tie(dtype), random_bits(torch.float32).nan_to_num(0)])
    levels = every_value(dtype).float().abs().nan_to_num(0, 0).unique()
    expected = levels[torch.searchsorted(levels, x.abs(), right=True) - 1].copysign(x)
    assert_same(converted(x, dtype, "rtz"), expected.to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_float64_narrows_with_one_rounding(dtype):
    step = torch.finfo(dtype).eps
    x = torch.tensor([1 + step / 2 + 1e-12, 1 + 1.5 * step - 1e-12], dtype=torch.float64)
    assert converted(x, dtype).tolist() == [1 + step, 1 + step]


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", [torch.int8, torch.uint16, torch.int64, torch.float32, torch.bool])
def test_integer_casts(source, target):
    x = random_bits(source, 256)
    assert_same(converted(x, target), x.to(target))


@pytest.mark.parametrize("dtype", HALVES)
def test_integers_round_to_narrow_floats(dtype):
    x = randint(-70_000, 70_000, 4096)
    assert_same(converted(x, dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64])
def test_float_to_integer_truncates_and_saturates(dtype):
    x = torch.tensor([1.9, -1.9, torch.nan, torch.inf, -1e30, 2.0**31, -(2.0**31), -0.5])
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    expected = [min(max(value, low), high) for value in (1, -1, 0, high, low, 2**31, -(2**31), 0)]
    assert converted(x, dtype).tolist() == expected


@triton.jit
def float_operators(X, Y, Out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    x, y = tl.load(X + lanes), tl.load(Y + lanes)
    nan_wins = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    results = (
        x + y,
        (x - y) * y,
        x / y,
        tl.maximum(x, y),
        tl.minimum(x, y),
        nan_wins,
        tl.abs(x),
        x != y,
        x <= y,
    )
    for row in tl.static_range(9):
        tl.store(Out + row * N + lanes, results[row].to(tl.float32))


@pytest.mark.parametrize("count", [64, 4096])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_float_operators_round_each_result(dtype, count):
    for x, y in [[f(count, dtype=dtype, seed=seed) for seed in (1, 2)] for f in (randn, _random_floats)]:
        out = torch.empty(9, count)
        launch(float_operators, 1, x, y, out, N=count)
        quotient = x.float() / y.float()  # Triton divides 16-bit floats in float32
        expected = [x + y, (x - y) * y, quotient, x.fmax(y), x.fmin(y), x.maximum(y), x.abs(), x != y, x <= y]
        assert_same(out, torch.stack([row.float() for row in expected]))


def _random_floats(count, dtype, seed):
    values = random_bits(dtype, count, seed)
    return torch.where(values.isnan(), torch.nan, values)  # without signalling NaNs, which arithmetic never gives


@triton.jit
def integer_operators(X, Y, Out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    x, y = tl.load(X + lanes), tl.load(Y + lanes)
    shift = y & 7
    results = (x + y, x - y, x * y, x // y, x % y, x >> shift, x << shift, x ^ ~y, tl.maximum(x, y), x < y)
    for row in tl.static_range(10):
        tl.store(Out + row * N + lanes, results[row])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_wrap_and_divide_toward_zero(dtype):
    x = random_bits(dtype, 128)
    y = torch.tensor([(v >> i % 30) or 1 for i, v in enumerate(random_bits(dtype, 128, 1).tolist())], dtype=dtype)
    out = torch.empty(10, 128, dtype=dtype)
    launch(integer_operators, 1, x, y, out, N=128)
    low, span = torch.iinfo(dtype).min, 256**dtype.itemsize
    for a, b, actual in zip(x.tolist(), y.tolist(), out.T.tolist(), strict=True):
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        exact = [
            a + b,
            a - b,
            a * b,
            quotient,
            a - quotient * b,
            a >> (b & 7),
            a << (b & 7),
            a ^ ~b,
            max(a, b),
        ]
        assert actual == [(value - low) % span + low for value in exact] + [a < b]


@triton.jit
def high_product(a, b):
    return tl.umulhi(a, b)


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint64])
def test_high_half_of_a_product(dtype):
    x, y, out = random_bits(dtype, 64), random_bits(dtype, 64, 1), torch.empty(64, dtype=dtype)
    launch(kernels.binary, 1, x, y, out, F=high_product, BLOCK=64)
    assert out.tolist() == [a * b >> 8 * dtype.itemsize for a, b in zip(x.tolist(), y.tolist(), strict=True)]


@triton.jit
def both_positive(a, b):
    return a > 0 and b > 0


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_and_between_blocks_is_elementwise():
    x, y, out = randn(64), randn(64, seed=1), torch.empty(64, dtype=torch.bool)
    launch(kernels.binary, 1, x, y, out, F=both_positive, BLOCK=64)
    assert_same(out, (x > 0) & (y > 0))


@triton.jit
def typed_scalars(X, Out, Integers, scale, start, keep, N: "tl.constexpr"):
    lanes = tl.arange(0, N)
    tl.store(Out + lanes, tl.load(X + lanes, mask=keep, other=0.0) * scale)
    for i in range(start, start + 1):
        tl.store(Integers, i // 2)
        tl.store(Integers + 1, i * 2**30)
        tl.store(Integers + 2, i.to(tl.int64) * 2**30)


@pytest.mark.parametrize("keep", [True, False])
def test_arguments_and_loop_variables_have_the_compilers_types(keep):
    x, out, integers = randn(8, dtype=torch.float16).abs(), torch.empty(8), torch.empty(3, dtype=torch.int64)
    launch(typed_scalars, 1, x, out, integers, 1e5, -7, keep, N=8)
    assert_same(out, x.float() * 1e5 * keep)
    assert integers.tolist() == [-3, 2**30, -7 * 2**30]


@triton.jit
def product(A, B, C, PRECISION: tl.constexpr, K: tl.constexpr):
    rows, steps = tl.arange(0, 16), tl.arange(0, K)
    batch = tl.arange(0, 2)[:, None, None] * 16
    a = tl.load(A + (batch + rows[None, :, None]) * K + steps[None, None, :])
    b = tl.load(B + batch * K + steps[None, :, None] * 16 + rows[None, None, :])
    c = tl.dot(a, b, input_precision=PRECISION, out_dtype=C.dtype.element_ty)
    tl.store(C + (batch + rows[None, :, None]) * 16 + rows[None, None, :], c)


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16x3", 15), ("tf32x3", 20), ("ieee", 20)])
def test_dot_precision_comes_from_the_ir(precision, bits):
    a, b, c = randn(2, 16, 32), randn(2, 32, 16, seed=1), torch.empty(2, 16, 16)
    launch(product, 1, a, b, c, PRECISION=precision, K=32)
    exact = a.double() @ b.double()
    assert 2.0 ** -(bits + 4) < (c - exact).norm() / exact.norm() < 2.0**-bits


def test_tf32_drops_low_bits_without_rounding():
    a, c = torch.full((2, 16, 16), 1 + 2**-10 - 2**-20), torch.empty(2, 16, 16)
    launch(product, 1, a, a, c, PRECISION="tf32", K=16)
    assert c.unique().tolist() == [16]


def test_half_accumulator_stalls_where_float32_does_not():
    a = torch.full((2, 16, 64), 1 / 32, dtype=torch.float16)
    a[..., 0] = 2048
    for dtype, expected in ((torch.float16, 2048), (torch.float32, 2048 + 63 / 32)):
        c = torch.empty(2, 16, 16, dtype=dtype)
        launch(product, 1, a, torch.ones_like(a), c, PRECISION=None, K=64)
        assert c.unique().tolist() == [expected]


def test_int8_dot_is_exact():
    a, b = randint(100, 128, 2, 16, 2048, dtype=torch.int8), randint(100, 128, 2, 2048, 16, dtype=torch.int8)
    c = torch.empty(2, 16, 16, dtype=torch.int32)
    launch(product, 1, a, b, c, PRECISION=None, K=2048)
    assert_same(c, a.int() @ b.int())


@triton.jit
def random_words(Out, seed):
    words = tl.randint4x(seed, tl.program_id(0) + tl.zeros((1,), tl.int32))
    for i in tl.static_range(4):
        tl.store(Out + tl.program_id(0) * 4 + i + tl.arange(0, 1), words[i])


def test_philox_gives_its_published_answer():
    out = torch.empty(3, 4, dtype=torch.uint32)
    launch(random_words, 3, out, 0)
    assert out[0].tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]  # Random123, zero key and counter
    assert len(set(out.flatten().tolist())) == 12


@triton.jit
def draw(Out, seed):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Out + offsets, tl.randn(seed, offsets))


def test_random_normals_have_the_right_moments():
    out = torch.empty(16 * 1024)
    launch(draw, 16, out, 123_456_789)
    assert abs(out.mean()) < 0.03
    assert abs(out.std() - 1) < 0.03
