"""Activations and their slopes against PyTorch's, exact and approximate."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polykern import lang as kl
from polykern.lang.formulas.derivatives import differentiate
from polykern.ops.stages.activations import NAMED
from polykern.ops.stages.op import apply
from polykern.ops.stages.recording import applied
from polykern.ops.stages.stage import Result
from tests.support.stage_calls import run_stage, stage_of

PYTORCH = {name: getattr(F, name, None) for name in NAMED}
PYTORCH["gelu_tanh"] = functools.partial(F.gelu, approximate="tanh")
# PyTorch's own GELUs cancel in the negative tail, even in float64.
PRECISE = {
    "gelu": lambda z: z * torch.erfc(-z / 2**0.5) / 2,
    "gelu_tanh": lambda z: z * torch.sigmoid((8 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
}


def ours(engine, function, x, approximate=False):
    result = (Result(kl.f32 if approximate else getattr(kl, f"f{8 * x.itemsize}")),)
    formula = stage_of(function, [x], result).formula
    stage = stage_of(
        lambda x, one: [applied(formula, x), applied(differentiate(formula, (1,), (0,)), x, one)],
        [x, x],
        result * 2,
        approximate,
    )
    return engine(apply, x, np.ones_like(x), stage=stage, shape=x.shape)


def theirs(function, x):
    z = torch.from_numpy(x).double().requires_grad_()
    function(z).sum().backward()
    return function(z).detach().numpy(), z.grad.numpy()


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, np.float32) for name in NAMED), ("gelu", np.float64)]
)
def test_values_and_slopes_are_pytorchs(name, dtype):
    tolerance = 3e-6 if dtype is np.float32 else 1e-13
    x = np.concatenate([np.arange(-30, 30, 1 / 16), [-1e4, -100, 100, 1e4]]).astype(dtype)
    call = lambda function, *arguments, **options: function(*arguments, **options)  # noqa: E731
    for found, expected in zip(ours(call, NAMED[name], x), theirs(PYTORCH[name], x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    assert np.isnan(ours(call, NAMED[name], np.full(3, np.nan, dtype))[0]).all()


def every_value(dtype):
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy).astype(np.float32)


def assert_within_half_a_unit(found, exact, dtype, floor=0.0):
    """So that it is within one after rounding."""
    digits, least = (8, 2.0**-133) if dtype is kl.bf16 else (11, 2.0**-24)
    with np.errstate(all="ignore"):
        unit = np.maximum(np.ldexp(1.0, np.frexp(exact)[1] - digits) * (exact != 0), least)
        right = (abs(found - exact) <= unit / 2 + floor) | (found == exact.astype(np.float32))
    wrong = np.flatnonzero(~right & ~(np.isnan(found) & np.isnan(exact)))
    assert not wrong.size, (wrong[:5], found[wrong[:5]], exact[wrong[:5]])


@pytest.mark.parametrize("dtype", [kl.f16, kl.bf16])
@pytest.mark.parametrize("name", PRECISE)
def test_approximations_are_within_one_unit_of_16_bits(engine, name, dtype):
    x = every_value(dtype)
    found, exact = ours(engine, NAMED.get(name, kl.exp), x, True), theirs(PRECISE[name], x)
    assert_within_half_a_unit(found[0], exact[0], dtype)
    # A slope cancels where it crosses zero, or where it comes from a value close to 1.
    for inside, floor in (((x > -80) & (x < -2) & (name != "tanh"), 0), (abs(x) < 80, 6e-6)):
        assert_within_half_a_unit(found[1][inside], exact[1][inside], dtype, floor)


def test_approximate_division_covers_the_whole_range(engine):
    a = every_value(kl.bf16)
    b = np.random.default_rng(0).permutation(a)
    found = run_stage(engine, lambda a, b: (a / b, a / 6), [a, b], [Result(kl.f32)] * 2, True)
    with np.errstate(all="ignore"):
        for result, divisor in zip(found, (b, 6), strict=True):
            assert_within_half_a_unit(result, a.astype(np.float64) / divisor, kl.bf16)


def test_clamps_keep_nan_and_the_sign_of_zero(engine):
    def clamps(x, where=kl.where):
        limits = 0.0, -0.0, 6.0, np.nan
        return [where(test, c, x) for c in limits for test in (x <= c, x >= c)]

    x = np.array([0, -0.0, 6, 7, -1, np.inf, -np.inf, np.nan], np.float32)
    found = run_stage(engine, clamps, [x], [Result(kl.f32)] * 8)
    assert repr([each.tolist() for each in found]) == repr(
        [e.tolist() for e in clamps(x, np.where)]
    )
