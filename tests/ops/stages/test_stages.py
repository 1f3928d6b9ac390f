"""Stages alone, against NumPy in float64."""

import pickle
import warnings

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Result
from tests.support.processes import seeds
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


@pytest.mark.parametrize("axes", [(2,), (0, 2), (1,)])
def test_a_reduction_of_numbers_alone(engine, axes):
    stage = stage_of(lambda k: (total(k, axes),), [0.5], [Result(kl.f64)])
    found = engine(apply, 0.5, np.zeros((1, 1, 1)), stage=stage, shape=(3, 70, 4))[0]
    np.testing.assert_array_equal(found, np.full((3, 70, 4), 0.5).sum(axes, keepdims=True))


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


@pytest.mark.parametrize("seed", seeds(8, 400))
def test_random_layouts(engine, seed):
    """Any order, slice, reversal and broadcast of each operand, and any axes."""
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.choice([1, 2, 3, 8, 10, 16], rng.integers(1, 5))]
    shape[rng.integers(len(shape))] = int(rng.choice([1, 6, 58, 300, 1100][: 7 - len(shape)]))
    order = tuple(map(int, rng.permutation(len(shape))))
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)

    def operand(number, own):
        kind = rng.choice(["dense", "sliced", "stepped", "turned"], p=[0.7, 0.1, 0.1, 0.1])
        own_order = order[::-1] if kind == "turned" else order
        if kind in ("dense", "turned"):
            return normal(own, kl.f32, own_order, number)
        whole = normal([2 * n for n in own], kl.f32, own_order, number)
        return whole[tuple(slice(n) if kind == "sliced" else slice(None, None, -2) for n in own)]

    def function(x, other, scale, late):
        y = x * (scale * 2) + other
        return (y, variance(y, axes) + late, total(other, axes))[: 3 if seed % 4 else 1]

    shapes = [shape, *([n if rng.random() < p else 1 for n in shape] for p in (0.9, 0.4))]
    shapes.append([1 if at in axes or rng.random() < 0.3 else n for at, n in enumerate(shape)])
    operands = [operand(*each) for each in enumerate(shapes)]
    whole = np.broadcast_arrays(*operands[:3])
    expected = in_float64(function, [*whole, operands[3]])
    found = run_stage(engine, function, operands, [Result(kl.f32, order)] * len(expected))
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=3e-6 * max(8, abs(wanted).max()), rtol=0)


def test_long_sums_are_accurate_and_the_same_at_any_thread_count(cpu_level):
    x = np.full((1 << 17, 24), 0.1, np.float32) + normal((1 << 17, 24)) / 1000
    for axes in ((0,), (0, 1)):
        function = lambda x: (total(x, axes), variance(x * 2, axes))  # noqa: B023, E731
        found = []
        for count in (1, 3):
            pk.set_num_threads(count)
            found.append(run_stage(cpu_level, function, [x], [Result(kl.f32)] * 2))
        np.testing.assert_array_equal(*found)
        np.testing.assert_allclose(found[0], in_float64(function, [x]), rtol=5e-7)


def test_a_sum_that_reads_no_array(engine):
    """As in the gradient of a norm that a squeeze-excite gate follows directly."""
    unread = normal((3, 4, 5, 5))
    stage = stage_of(lambda x, n: [total(n.to(kl.f32), (2, 3))], [unread, 0.5], [Result(kl.f32)])
    (sums,) = engine(apply, unread, 0.5, stage=stage, shape=unread.shape)
    np.testing.assert_array_equal(sums, np.full((3, 4, 1, 1), 12.5))
