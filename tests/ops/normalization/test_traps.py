"""Inputs that other libraries' norms have got wrong, and bad calls."""

import numpy as np
import pytest

import polykern as pk

pytestmark = pytest.mark.standalone

SELF_NORMALISING = {
    "batch": lambda x, **options: pk.batch_norm(x.reshape(-1, 1), training=True, **options),
    "layer": pk.layer_norm,
    "group": lambda x, **options: pk.group_norm(x.reshape(1, 1, -1), 1, **options),
}


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def column(*values):
    return floats(*values)[:, None]


@pytest.mark.parametrize("kind", SELF_NORMALISING)
def test_large_means_constants_and_large_halves(engine, kind):
    def normalised(x, **options):
        return engine(SELF_NORMALISING[kind], x, **options).ravel()

    expected = [-1.34164, -0.44721, 0.44721, 1.34164]
    np.testing.assert_allclose(normalised(30000 + floats(0, 1, 2, 3)), expected, atol=2e-5)
    assert not normalised(np.full(9, 100, np.float32)).any()
    assert not normalised(np.full(700, 30000.1, np.float32)).any()
    assert not normalised(np.zeros(8, np.float16), eps=1e-12).any()
    assert normalised(floats(*[30000, -30000] * 4, dtype=np.float16)).tolist() == [1, -1] * 4


def step(engine, x, *running, **options):
    return engine(pk.batch_norm, x, *running, training=True, return_statistics=True, **options)


def test_the_running_variance_is_unbiased_and_the_batchs_is_not(engine):
    y, mean, variance = step(engine, column(1, 2, 3, 6), floats(0), floats(1), eps=0)
    np.testing.assert_allclose(y, (column(1, 2, 3, 6) - 3) / 3.5**0.5, rtol=1e-6)
    np.testing.assert_allclose([mean[0], variance[0]], [0.3, 1.366667], rtol=1e-6)
    halves = column(*[30000, -30000] * 4).astype(np.float16)
    np.testing.assert_allclose(step(engine, halves, floats(0), floats(1))[2], 1.02857e8, rtol=1e-5)


def test_no_momentum_averages_the_batches_in_place():
    mean, variance, batches = floats(0), floats(1), np.array(0)
    for x in (column(0, 2), column(2, 6), column(7, 13)):
        pk.batch_norm(x, mean, variance, training=True, momentum=None, num_batches_tracked=batches)
    np.testing.assert_allclose([mean[0], variance[0], batches], [5, 9.333333, 3], rtol=1e-6)


def test_statistics_are_left_alone_unless_a_training_step_writes_them():
    mean, variance = floats(2), floats(3)
    with pytest.raises(ValueError, match="more than one value a channel"):
        pk.batch_norm(column(1), mean, variance, training=True)
    pk.batch_norm(column(1, 5), mean, variance)
    pk.batch_norm(column(), mean, variance, training=True)
    pk.batch_norm(column(1, 5), mean, variance, training=True, return_statistics=True)
    pk.batch_norm_backward(column(1, 1), column(1, 5), mean, variance, training=True)
    assert (mean, variance) == (2, 3)


def test_a_frozen_norm_has_gradients(engine):
    arguments = column(1, 3), floats(0), floats(0), floats(1)
    np.testing.assert_allclose(engine(pk.batch_norm, *arguments, eps=0.01), column(10, 30))
    dx, dweight, _ = engine(pk.batch_norm_backward, column(1, 1), *arguments, eps=0.01)
    np.testing.assert_allclose([*dx.ravel(), *dweight], [10, 10, 40])


def test_a_weight_that_is_negative_or_zero_has_its_gradient(engine):
    x, dy = column(0, 2).repeat(2, 1), column(1, 3).repeat(2, 1)
    arguments = dy, x, None, None, floats(-1, 0), floats(0.5, 0.5)
    found = engine(pk.batch_norm_backward, *arguments, training=True, activation="relu", eps=0)
    assert found[1].tolist() == [-1, 2]


def test_a_nan_stays_in_its_row_or_channel(engine):
    x = np.arange(40, dtype=np.float32).reshape(5, 8)
    x[1, 2] = np.nan
    rows, columns = np.indices(x.shape)
    assert (np.isnan(engine(pk.layer_norm, x)) == (rows == 1)).all()
    assert (np.isnan(engine(pk.batch_norm, x, training=True)) == (columns == 2)).all()


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 4, 0)])
def test_an_empty_batch_has_gradients_of_zero(engine, shape):
    x, weight = np.ones(shape, np.float32), np.ones(4, np.float32)
    for function, arguments, options in (
        (pk.batch_norm, (x, None, None, weight), {"training": True}),
        (pk.layer_norm, (x, weight), {"axis": 1}),
        (pk.group_norm, (x, 2, weight), {}),
    ):
        assert engine(function, *arguments, **options).shape == shape
        backward = getattr(pk, f"{function.__name__}_backward")
        assert engine(backward, x, *arguments, **options)[1].tolist() == [0] * 4


X, FOUR = np.ones((2, 4, 3), np.float32), np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.layer_norm(X, FOUR), r"weight must have the shape \(3,\), got \(4,\)"),
        (lambda: pk.layer_norm(X, axis=3), "axis must be at most 2"),
        (lambda: pk.layer_norm(X, axis=(2, 1)), "distinct and in order"),
        (lambda: pk.layer_norm(X, 1e-5), "weight must be an array"),
        (lambda: pk.rms_norm(X, eps=-1), "eps must be at least 0"),
        (lambda: pk.rms_norm(X, residual=X[0]), "residual must have the shape"),
        (lambda: pk.rms_norm(X.astype(int)), "dtype of x must be one of"),
        (lambda: pk.rms_norm(X, activation="swish"), "activation must be one of"),
        (lambda: pk.rms_norm_backward(X[0], X), "dy must have the shape"),
        (lambda: pk.group_norm(X, 3), "groups must divide the 4 channels"),
        (lambda: pk.group_norm(FOUR, 1), "a batch axis and a channel axis"),
        (lambda: pk.batch_norm(X), "needs running_mean and running_var"),
        (lambda: pk.batch_norm(X, FOUR, training=True), "both running_mean and running_var"),
        (lambda: pk.batch_norm(X, FOUR, FOUR, training=True, momentum=None), "num_batches_tracked"),
        (lambda: pk.batch_norm(X, training=True, num_batches_tracked=0), "one integer"),
    ],
)
def test_a_bad_call_names_the_rule(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
