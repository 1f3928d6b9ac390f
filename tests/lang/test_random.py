"""The generator, and the maths that sampling needs to be the same everywhere."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.ops.sampling import exact
from polykern.runtime.operators import Operator
from tests.support.fit import assert_fits

# The known answers for philox4x32-10 that come with Random123: counter, key and result.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""
WORDS = np.array([int(word, 16) for word in KNOWN_ANSWERS.split()], np.uint32).reshape(3, 10)


def mapped(function):
    """An operator that applies a function to 1-D arrays, and gives a row for each result."""

    @kl.kernel
    def apply(arrays, out):
        for i in kl.each(out.shape[1]):
            for row, value in enumerate(function(*(array.load(i) for array in arrays))):
                out.store(row, i, value.to(out.dtype))

    def declare(*arrays, results):
        out = pk.View.dense("out", arrays[0].dtype, [results, arrays[0].size])
        return pk.Call(out, arrays=arrays)

    operator = Operator(declare, listed=False)

    @operator.planner()
    def plan(call, target):
        kernel = apply(call.arrays, call.outputs)
        return pk.Plan([pk.Launch.over(call.arrays[0].size, kernel, target)])

    return operator


def test_philox_gives_its_published_answers(engine):
    generate = mapped(lambda a, b, c, d, e, f: kl.philox([a, b, c, d], [e, f]))
    np.testing.assert_array_equal(engine(generate, *WORDS[:, :6].T, results=4), WORDS[:, 6:].T)


def test_random_bits_are_philox_in_64_bit_words(engine):
    index, stream, seed, *expected = WORDS.view(np.int64).T
    generate = mapped(kl.random_bits)
    found = engine(generate, seed, index, stream, results=2)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("dtype", "digits"), [(kl.f32, 24), (kl.f64, 53)])
def test_uniform_is_even_and_excludes_its_ends(dtype, digits):
    convert = mapped(lambda bits: [kl.uniform(bits, dtype) * 2.0**digits])
    assert convert(np.uint64([0, 2**64 - 1]), results=1).tolist() == [[1, 2**digits - 1]]
    bins = mapped(lambda index: [kl.uniform(kl.random_bits(7, index)[1], dtype) * 10])
    assert_fits(np.bincount(bins(np.arange(1_000_000), results=1)[0]), np.ones(10))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_maths_is_accurate_and_the_same_everywhere(engine, cpu_level, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    powers = -rng.uniform(0, 120, 2000).astype(dtype)
    numbers = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 2000)).astype(dtype)
    numbers[:1000] = rng.uniform(0.5, 2, 1000)
    small = (rng.uniform(-0.5, 1, 2000) * np.exp2(powers / 2)).astype(dtype)
    found = engine(_maths, powers, numbers, small, results=3)
    np.testing.assert_array_equal(found, cpu_level(_maths, powers, numbers, small, results=3))
    wide = [array.astype(np.longdouble) for array in (powers, numbers, small)]
    expected = np.exp2(wide[0]), np.log2(wide[1]), np.log1p(wide[2]) / np.log(np.longdouble(2))
    np.testing.assert_allclose(found, expected, rtol=4 * info.eps)


@mapped
def _maths(power, number, small):
    return exact.exp2(power), exact.log2(number), exact.log2_of_one_plus(small)
