"""Python numbers in an elementwise function keep the value that Python gives them."""

import operator

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl

BF16 = ml_dtypes.bfloat16


def test_settings_that_are_equal_but_not_the_same_are_traced_apart():
    scaled = pk.elementwise(lambda x, *, by: x * by[0])
    x = np.ones(1, np.int8)
    assert [scaled(x, by=(by,)).dtype for by in (1, 1.0)] == [np.int8, np.float32]
    assert [np.signbit(scaled(x, by=(by,))[0]) for by in (0.0, -0.0)] == [False, True]


def test_a_power_of_integers_is_pythons_beside_a_float(engine):
    powers = pk.elementwise(lambda x, n=-1: (x * 2**n, x * (10**n - 1)))
    x = np.ones(1)
    np.testing.assert_allclose(engine(powers, x), [[0.5], [-0.9]], rtol=1e-15)
    for n in (-1, 3, 70):
        np.testing.assert_allclose(engine(powers, x, n), [[2.0**n], [10.0**n - 1]], rtol=1e-15)
    assert engine(powers, np.ones(1, np.int64), 18)[1].tolist() == [10**18 - 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_divisor_exponent_or_shift_does_not_wrap(engine, dtype):
    operators = (operator.floordiv, operator.mod, operator.pow, operator.lshift, operator.rshift)
    x = np.array([1, 2, 3, 100, -56]).astype(dtype)
    passed = pk.elementwise(lambda x, n: [each(x, n) for each in operators])
    for n in (3, 200, 256):
        written = pk.elementwise(lambda x, n=n: [each(x, n) for each in operators])
        wanted = np.array([[each(int(v), n) % 256 for v in x] for each in operators]).astype(dtype)
        np.testing.assert_array_equal(np.array(engine(passed, x, n)), wanted, strict=True)
        np.testing.assert_array_equal(np.array(engine(written, x)), wanted, strict=True)


def test_a_float_that_no_array_narrowed_keeps_float64s_digits(engine):
    leaky = pk.elementwise(lambda x: (x * kl.where(x > 0, 1, 0.01), x + (x < 0) * 0.1))
    x = np.array([-1.0])
    assert [y[0] for y in engine(leaky, x)] == [-0.01, -1 + 0.1]
    assert engine(leaky.backward, (-x, None), x)[0] == 0.01
    assert engine(leaky, x.astype(np.float32))[0].dtype == np.float32


def test_one_function_may_call_another_on_numbers():
    exp = pk.elementwise(kl.exp)
    exp(np.ones(1))
    scaled = pk.elementwise(lambda x: x * exp(1.0) * BF16(2) * pk.logical_not(0))
    np.testing.assert_allclose(scaled(np.ones(1)), 2 * np.e, rtol=1e-15)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_bitcast_keeps_the_bits_of_a_nan(engine, dtype):
    bits = np.array([0x7F81, 0x7C01, 0x3F80], np.uint16)
    both = pk.elementwise(lambda x, bits: (x.bitcast(kl.u16), bits.bitcast(x.dtype)))
    for result in engine(both, bits.view(dtype), bits):
        assert result.tobytes() == bits.tobytes()


def test_a_numpy_scalar_counts_as_a_number_and_a_product_of_numbers_does_not_wrap():
    scaled = pk.elementwise(lambda x, n: x * (n * n))
    x = np.ones(1, np.uint8)
    assert scaled(x, np.float64(0.5)).dtype == scaled(x, n=BF16(2)).dtype == np.float32
    assert scaled(np.ones(1), 2**32)[0] == 2.0**64


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_division_by_a_run_time_value_is_exact_at_every_edge(dtype):
    both, info = pk.elementwise(lambda x, y: (x // y, x % y)), np.iinfo(dtype)
    sizes = [0, 1, 2, 7, 49, 2**15, 2**31, 2**32, 2**47 - 2, 2**47, 2**53, 2**63, 2**64]
    near = {sign * size + step for size in sizes for sign in (1, -1) for step in (-1, 0, 1)}
    edges = np.array(sorted((n for n in near if info.min <= n <= info.max), key=abs), dtype)
    x, y = np.repeat(edges, 64), np.resize(edges, 64 * len(edges))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(both(x, y), np.divmod(x, y))
        for divisor in edges[edges < 2**63] if dtype is np.int32 else ():
            np.testing.assert_array_equal(both(x, int(divisor)), np.divmod(x, divisor))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_every_narrow_integer_is_divided_exactly_by_any_number(dtype):
    both, info = pk.elementwise(lambda x, n: (x // n, x % n)), np.iinfo(dtype)
    x = np.arange(info.min, info.max + 1)
    sizes = [*range(12), 127, 128, 255, 256, 32767, 32768, 65535, 65536, 2**17 + 1, 2**63 - 1]
    for divisor in (sign * size for size in sizes for sign in (1, -1)):
        with np.errstate(all="ignore"):
            wanted = np.array(np.divmod(x, divisor)).astype(dtype)
        np.testing.assert_array_equal(np.array(both(x.astype(dtype), divisor)), wanted, strict=True)


def test_a_run_time_exponent_has_pows_special_cases(engine):
    power = pk.elementwise(operator.pow)
    x = np.float32([0, -0.0, 1, -1, 0.3, -2.5, 1e30, 1e-30, np.inf, -np.inf, np.nan])
    for n in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 12, 64, 65, 2.5, np.nan):
        with np.errstate(all="ignore"):
            wanted = np.float_power(x, np.full(len(x), n)).astype(np.float32)
        found = engine(power, x, float(n))
        np.testing.assert_allclose(found, wanted, rtol=5e-7)
        assert (np.signbit(found) == np.signbit(wanted))[wanted == wanted].all()


def test_constants_and_outs_that_are_inputs_keep_their_places(engine):
    mixed = pk.elementwise(lambda a, b: (b * 0.25, a + 7.5))
    found = engine(lambda a, b: mixed(a, b, out=(a, b)), np.full(70, 1.0), np.full(70, 8.0))
    assert [set(each) for each in found] == [{2}, {8.5}]
