"""Each maths function is within 4 ulp over its whole range, on every device."""

import functools
import math
import operator

import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import CpuBackend, machines
from polykern.core.targets import CPU_TARGETS
from polykern.testing import Engine
from tests.conftest import GPU

# The oldest level is the one without a fused multiply-add.
ENGINES = ["cpu", f"cpu:{machines.host_levels()[0]}", "interpreter:sm_90", GPU]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, -3.0, 0.75, np.inf, -np.inf, np.nan]


def precise_erf(x):
    if x.dtype == np.float64:
        return torch.erf(torch.from_numpy(x)).numpy()
    result = torch.erf(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)
    hard = (abs(x) > 1e-3) & (abs(x) < 6)
    with mpmath.workprec(80):
        result[hard] = [x.dtype.type(str(mpmath.erf(float(value)))) for value in x[hard]]
    return result


REFERENCES = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("tanh", "sin", "cos", "sqrt")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": precise_erf,
}
EXACT = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "trunc", "round", "sign")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite")},
}


@pytest.fixture(params=ENGINES)
def anywhere(request):
    return Engine(request.param)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@functools.cache
def arguments(dtype):
    """Any bit patterns, the ranges where the functions change, and their hardest points."""
    rng, facts = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([facts.max, facts.tiny, facts.smallest_subnormal])
    parts = [
        SPECIAL,
        rng.integers(0, 256, 8000 * facts.bits // 8, np.uint8).view(dtype),
        *(rng.standard_normal(2000) * scale for scale in (0.01, 0.5, 3, 40, 400, 1e4, 2e6)),
        *(edge + rng.uniform(-1, 1, 200) for edge in (*edges, *edges / math.log(2), -1, 1)),
        np.arange(1, 4200) * (np.pi / 2),
        # The float64 and the float32 that lie nearest to a multiple of pi / 2.
        [6381956970095103 * 2.0**797, 16367173 * 2.0**72, facts.max, facts.smallest_subnormal],
    ]
    return np.concatenate([np.asarray(part).astype(dtype) for part in parts])


def wider(x):
    return x.astype(np.longdouble if x.dtype == np.float64 else np.float64)


@functools.cache
def expected(name, dtype):
    return REFERENCES[name](wider(arguments(dtype)))


def assert_within(ulps, actual, exact, *inputs):
    """Infinities, NaN and the sign of zero must be exact."""
    facts, rounded = ml_dtypes.finfo(actual.dtype), exact.astype(actual.dtype).astype(exact.dtype)
    actual = actual.astype(exact.dtype)
    spacing = np.ldexp(exact.dtype.type(facts.eps), np.frexp(exact)[1] - 1)
    spacing = np.where(abs(exact) < float(facts.tiny), float(facts.smallest_subnormal), spacing)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(exact))
    right = same | (abs(actual - exact) <= ulps * spacing)
    right &= (np.signbit(actual) == np.signbit(exact)) | (exact != 0)
    worst = np.argmin(right)
    assert right.all(), f"{[x[worst] for x in inputs]} gives {actual[worst]}, not {exact[worst]}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_is_within_four_ulp(anywhere, name, dtype):
    x = arguments(dtype)
    assert_within(4, anywhere(pk.elementwise(getattr(kl, name)), x), expected(name, dtype), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", [*REFERENCES, "exact"])
def test_every_sixteen_bit_value_is_rounded_once(engine, name, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    if name == "exact":
        check_exact_functions(engine, x)
        return
    result = engine(pk.elementwise(getattr(kl, name)), x)
    assert result.dtype == dtype
    assert_within(0.501, result, REFERENCES[name](wider(x)), x)


def check_exact_functions(engine, x):
    results = engine(pk.elementwise(lambda x: [getattr(kl, name)(x) for name in EXACT]), x)
    for (name, reference), result in zip(EXACT.items(), results, strict=True):
        assert result.dtype == (bool if name.startswith("is") else x.dtype)
        wanted = reference(x.astype(np.float64))
        np.testing.assert_array_equal(result.astype(wanted.dtype), wanted, name)
        if name in ("abs", "floor", "ceil", "trunc", "round"):
            assert_within(0, result, wanted, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_and_tests_are_exact(anywhere, dtype):
    halves = np.arange(-8, 8) / 2
    limit = 1 / np.finfo(dtype).eps
    extra = [*halves, *(limit + halves), *(halves - limit), np.nextafter(dtype(0.5), dtype(0))]
    check_exact_functions(anywhere, np.concatenate([arguments(dtype), np.array(extra, dtype)]))


def pairs(dtype):
    """Each special value with each other, then exponents that spread powers over the range."""
    x, rng = arguments(dtype), np.random.default_rng(1)
    y = rng.uniform(-1.2, 1.05, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    y[::3] = y[::3].round()
    grid = np.meshgrid(SPECIAL, SPECIAL)
    return [np.concatenate([a.ravel(), b]).astype(dtype) for a, b in zip(grid, (x, y), strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow_is_within_four_ulp(anywhere, dtype):
    x, y = pairs(dtype)
    result = anywhere(pk.elementwise(lambda x, y: x**y), x, y)
    assert_within(4, result, wider(x) ** wider(y), x, y)


def test_one_special_power_among_ordinary_ones_is_found():
    power, places = pk.elementwise(lambda x, y: x**y), np.arange(0, 64 * 65, 65)
    for special in (-2, 3), (-2, 0.5), (0, -1), (-0.0, 3), (np.inf, 0), (1, np.nan), (np.nan, 2):
        x, y = np.full((2, 64 * 64), 2, np.float32)
        x[places], y[places] = special
        assert_within(4, power(x, y), wider(x) ** wider(y), x, y)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_constant_powers_agree_with_the_general_one(engine, dtype):
    exponents = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.5)
    is_half = np.dtype(dtype).itemsize == 2
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype) if is_half else arguments(dtype)
    results = engine(pk.elementwise(lambda x: [x**exponent for exponent in exponents]), x)
    for exponent, result in zip(exponents, results, strict=True):
        exact = np.power(wider(x) * 1, np.full(len(x), exponent))  # * 1 quiets signalling NaNs
        assert_within(0.501 if is_half else 4, result, exact, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binary_functions_are_numpys(engine, dtype):
    x, y = (np.concatenate([side[: len(SPECIAL) ** 2], side[::40]]) for side in pairs(dtype))
    ours = (operator.floordiv, operator.mod, kl.copysign, kl.minimum, kl.maximum)
    theirs = (np.floor_divide, np.mod, np.copysign, np.minimum, np.maximum)
    results = engine(pk.elementwise(lambda x, y: [function(x, y) for function in ours]), x, y)
    for result, reference in zip(results, theirs, strict=True):
        np.testing.assert_array_equal(result, reference(x, y), reference.__name__, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_choice_between_merged_bits_and_one_of_their_sources(engine, dtype):
    """LLVM makes one masked AVX-512 instruction of this, and has got its table wrong."""

    def merged(where, a, b):
        return where(a < b, b, (a & 0x0F0F1234) | (b & ~0x0F0F1234))

    a, b = np.random.default_rng(0).integers(-(2**30), 2**30, (2, 1000)).astype(dtype)
    found = engine(pk.elementwise(lambda a, b: merged(kl.where, a, b)), a, b)
    np.testing.assert_array_equal(found, merged(np.where, a, b))


def test_integer_powers_wrap_and_truncate(engine):
    x, y = (side.ravel() for side in np.meshgrid([-3, -1, 0, 1, 2, 7], [-3, -2, 0, 1, 5, 63, 200]))
    x, y = x.astype(np.int32), y.astype(np.int32)
    power, cube = engine(pk.elementwise(lambda x, y: (x**y, x**3)), x, y)
    np.testing.assert_array_equal(power, torch.from_numpy(x) ** torch.from_numpy(y))
    np.testing.assert_array_equal(cube, x**3)


def test_division_by_zero_and_wild_casts_have_their_stated_results(engine):
    least = np.iinfo(np.int64).min
    a, b = np.array([7, -7, least, least]), np.array([0, 2, -1, 0])
    quotient, remainder = engine(pk.elementwise(divmod), a, b)
    assert (quotient.tolist(), remainder.tolist()) == ([0, -4, least, 0], [0, 1, 0, 0])
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1.9, 300.0], np.float32)
    signed, unsigned = engine(pk.elementwise(lambda x: (x.to(kl.i8), x.to(kl.u8))), x)
    assert signed.tolist() == [0, 127, -128, 127, -1, 127]
    assert unsigned.tolist() == [0, 255, 0, 255, 0, 255]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_target_calls_a_maths_library(assemble, dtype):
    """On the host, the linker would refuse such a call in any other test."""
    everything = pk.elementwise(
        lambda x: sum(getattr(kl, name)(x) for name in (*REFERENCES, *EXACT)) + x**x + x % 3
    )
    for name in ("neon", "sm_75"):
        with Engine(f"interpreter:{name}").running():
            (choice,) = pk.explain(everything, np.ones(1, dtype)).choices
        function = choice.plan.launches[0].trace(choice.target).function
        if name in CPU_TARGETS:
            lines = CpuBackend(choice.target).assembly(function).splitlines()
            assert [line.split()[1] for line in lines if line.split()[:1] == ["bl"]] == [".Lwork"]
        else:
            report = assemble(function, choice.target)  # it fails on an unresolved function
            assert "registers" in report
