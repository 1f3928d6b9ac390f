"""Stages alone, against NumPy in float64."""

import pickle
import warnings

import numpy as np
import pytest

from polykern import lang as kl
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Result
from tests.support.stage_calls import in_float64, mean, run_stage, stage_of, total, variance

pytestmark = pytest.mark.standalone

CHANNELS_LAST = (0, 2, 3, 1)


def laid_out(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def normal(shape, dtype=kl.f32, order=None, seed=0):
    values = np.random.default_rng(seed).normal(1, 2, shape).astype(dtype.numpy)
    return laid_out(values, order) if order else values


@pytest.mark.parametrize(
    ("shape", "order", "axes", "dtype"),
    [
        ((3, 24, 9, 7), CHANNELS_LAST, (0, 2, 3), kl.bf16),
        ((2, 3, 40, 37), CHANNELS_LAST, (0, 2, 3), kl.f32),
        ((3, 58, 3, 3), CHANNELS_LAST, (2, 3), kl.f16),
        ((2, 40, 5, 3), CHANNELS_LAST, (1,), kl.f32),
        ((3, 5, 7, 7), None, (0, 2, 3), kl.f64),
        ((2, 3, 64, 72), None, (2, 3), kl.f32),
        ((2, 8, 30, 20), CHANNELS_LAST, (0, 1, 2, 3), kl.f32),
        ((2, 3, 4, 5), None, (1, 3), kl.f32),
    ],
)
def test_stored_and_reduced_results(engine, shape, order, axes, dtype):
    def function(x, other, scale, gate, shift):
        y = x * (scale * scale + shift) * gate + other
        return y, total(y * x, axes), mean(other, axes) + shift, variance(x, axes), mean(x, axes)

    real = kl.compute_dtype(dtype)
    x, other = normal(shape, dtype, order), normal(shape, real, order, 1)
    operands = x, other, normal((1, shape[1], 1, 1), real), normal((*shape[:2], 1, 1), dtype), 0.5
    found = run_stage(engine, function, operands, [Result(real, order), *[Result(real)] * 4])
    assert found[0].strides == other.strides
    tolerance = 1e-12 if dtype is kl.f64 else 3e-6
    for result, expected in zip(found, in_float64(function, operands), strict=True):
        np.testing.assert_allclose(result, expected, atol=tolerance * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("order", [CHANNELS_LAST, None])
def test_variance_survives_a_large_mean_and_an_outlying_first_element(engine, order):
    x = normal((4, 4, 40, 40), order=order)
    x[:, 0] += 30000
    x[0, 1, 0, 0] = 1e6
    x[:, 2] = 100
    axes = (0, 2, 3)
    function = lambda x: (mean(x, axes), variance(x, axes))  # noqa: E731
    means, variances = run_stage(engine, function, [x], [Result(kl.f32)] * 2)
    expected = in_float64(function, [x])
    np.testing.assert_allclose(means, expected[0], rtol=1e-5)
    np.testing.assert_allclose(variances, expected[1], rtol=1e-4)
    assert means[0, 2] == 100 and variances[0, 2] == 0


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("pixels", [2, 3000])
def test_every_read_of_an_overwritten_operand_sees_the_old_value(engine, cumulative, pixels):
    def function(x, running, counter):
        share = 1 / (counter + 1) if cumulative else 0.25
        return running + (mean(x, (0,)) - running) * share, counter + 1, x - running

    operands = normal((pixels, 4)), normal((1, 4)), np.full((1, 1), 4)
    expected = in_float64(function, operands)
    results = Result(kl.f32, into=1), Result(kl.i64, into=2), Result(kl.f32, into=0)
    for found, wanted in zip(run_stage(engine, function, operands, results), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_empty_and_single_elements(engine, shape):
    function = lambda x: (x + 1, total(x, (0,)), mean(x, (0,)), variance(x, (0,)))  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        expected = in_float64(function, [normal(shape)])
    found = run_stage(engine, function, [normal(shape)], [Result(kl.f32)] * 4)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6)


def test_no_axes(engine):
    function = lambda x, k: (x * k, total(x, ()))  # noqa: E731
    found = run_stage(engine, function, [np.array(3, np.float32), 2.0], [Result(kl.f32)] * 2)
    assert found == (6, 3)


def test_bad_stages_and_calls_are_refused():
    x, one = normal((2, 3)), [Result(kl.f32)]
    with pytest.raises(ValueError, match="same axes"):
        stage_of(lambda x: total(x, (0,)) + total(x, (1,)), [x], one)
    with pytest.raises(ValueError, match="depend on another"):
        stage_of(lambda x: total(x - mean(x, (0,)), (0,)), [x], one)
    with pytest.raises(ValueError, match=r"shape \(1, 3\) reads operands\[0\]"):
        apply(x, stage=stage_of(lambda x: x - mean(x, (0,)), [x], one), shape=(2, 3))
    with pytest.raises(ValueError, match="does not broadcast"):
        apply(x, stage=stage_of(lambda x: x + 1, [x], one), shape=(2, 4))


def test_a_pickled_stage_is_equal():
    stage = stage_of(lambda x: mean(x, (0,)), [normal(2)], [Result(kl.f32)])
    assert {stage: 1}[pickle.loads(pickle.dumps(stage))]
