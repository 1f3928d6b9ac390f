"""Depthwise convolution in one and three axes, transposed, and with a fused activation."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.core.dtypes import f32, f64
from polykern.ops.depthwise import reference
from tests.support.depthwise_layers import (
    assert_close,
    check_layer,
    check_transposed,
    laid_out,
    make_layer,
)

ORDERS = ["planes", "channels"]
NAMES = [name for name in reference.ACTIVATIONS if name]


# One and three axes.


@pytest.mark.parametrize(("size", "layout"), [((3,), "planes"), ((3, 3, 3), "channels")])
def test_16_bit_gradients_are_summed_in_float32_at_any_rank(engine, layout, size):
    """A running float16 sum of ones stops at 2048."""
    x, weight = laid_out(np.ones((2100, 2, *size), "f2"), layout), np.ones((2, 1, *size), "f2")
    one, bias = np.ones((2100, 2, *[1] * len(size)), "f2"), np.ones(2, "f2")
    _, dw, db = engine(pk.depthwise_conv_backward, one, x, weight, bias)
    assert {*dw.ravel().tolist(), *db.tolist()} == {2100}
    _, dw, db = engine(pk.depthwise_conv_transpose_backward, x[:1024], one[:1024], weight, bias)
    assert ({*dw.ravel().tolist()}, {*db.tolist()}) == ({1024}, {1024 * weight[0].size})


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0), (2, 3, 4, 0, 4)])
def test_empty_arrays_of_other_ranks(engine, shape):
    check_layer(engine, shape, (3,) * (len(shape) - 2), padding=2, activation="relu")


@pytest.mark.parametrize("size", [(9,), (4, 5, 6)])
def test_channels_last_axes_at_any_rank(size):
    dy, x, weight, bias = make_layer((2, 3, *size), (3,) * len(size), f64, multiplier=2)

    def last(array):
        return np.moveaxis(array, 1, -1)

    def filters_last(array):
        return np.moveaxis(array.reshape(3, 2, *array.shape[2:]), (0, 1), (-2, -1))

    arguments, options = (last(x), filters_last(weight), bias), {"data_format": "channels_last"}
    y = pk.depthwise_conv(*arguments, **options)
    assert_close(y, last(reference.convolve(x, weight, bias)), f64)
    dx, dw, db = reference.gradients(dy, x, weight)
    results = pk.depthwise_conv_backward(last(dy), *arguments, **options)
    for pair in zip(results, (last(dx), filters_last(dw), db), strict=True):
        assert_close(*pair, f64)


# Activations.


@pytest.mark.parametrize("name", NAMES)
def test_an_activation_and_its_slope_at_the_corners_and_far_out(engine, name):
    z = np.array([-90, -20, -3.5, -3, -1, -1e-3, 0, 1e-3, 1, 3, 3.5, 6, 7, 20, 90, np.nan], "f4")
    x, weight = z.reshape(1, 1, 1, -1), np.ones((1, 1, 1, 1), z.dtype)
    y = engine(pk.depthwise_conv, x, weight, activation=name.upper())
    dx = engine(pk.depthwise_conv_backward, np.ones_like(x), x, weight, activation=name)[0]
    function, slope = reference.ACTIVATIONS[name]
    assert np.isnan(y.flat[-1])
    np.testing.assert_allclose(y.flat[:-1], function(z[:-1].astype(float)), 1e-6, 2e-7)
    np.testing.assert_allclose(dx.flat[:-1], slope(z[:-1].astype(float)), 1e-6, 2e-7)


@pk.elementwise
def leaky(z, slope=0.25):
    return kl.where(z > 0, z, slope * z)


def test_an_elementwise_function_is_an_activation(engine):
    dy, x, weight, bias = make_layer((2, 3, 11), (3,))
    z = reference.convolve(x, weight, bias)
    scale = np.where(z > 0, 1, 0.25)
    assert_close(engine(pk.depthwise_conv, x, weight, bias, activation=leaky), z * scale, f32)
    gradients = engine(pk.depthwise_conv_backward, dy, x, weight, bias, activation=leaky)
    for pair in zip(gradients, reference.gradients(dy * scale, x, weight), strict=True):
        assert_close(*pair, f32)


@pytest.mark.parametrize("body", [lambda z: z > 0, lambda z: 1.0], ids=["bool", "constant"])
def test_a_flat_activation_has_no_gradient(body):
    dy, x, weight, _ = make_layer((1, 2, 11), (3,))
    flat, z = pk.elementwise(body), reference.convolve(x, weight)
    assert_close(pk.depthwise_conv(x, weight, activation=flat), body(z) + 0 * z, f32)
    assert not pk.depthwise_conv_backward(dy, x, weight, activation=flat)[0].any()


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("swish", ValueError, "one of 'relu', .* got 'swish'"),
        (np.tanh, TypeError, "pk.elementwise function of one argument, got <ufunc"),
        (pk.logical_and, TypeError, "function of one argument, got .*logical_and"),
        (pk.elementwise(lambda z: (z, z)), TypeError, "must return one value"),
    ],
)
def test_a_bad_activation(activation, error, message):
    dy, x, weight, _ = make_layer((1, 2, 5), (3,))
    with pytest.raises(error, match=f"depthwise_conv: activation .*{message}"):
        pk.depthwise_conv(x, weight, activation=activation)
    with pytest.raises(error, match=f"depthwise_conv_backward: activation .*{message}"):
        pk.depthwise_conv_backward(dy, x, weight, activation=activation)


# Transposed convolution.


def test_transposed_output_padding_past_the_stride(engine):
    check_transposed(engine, (1, 2, 5, 6), (2, 3), dilation=3, output_padding=(2, 1))


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_transposed_empty_arrays(engine, shape):
    check_transposed(engine, shape, (3,), multiplier=2)


def test_transposed_named_paddings():
    x, weight = np.array([[[1.0, 10, 100]]]), np.array([[[1.0, 2, 3, 4]]])
    for padding, expected in {
        "valid": [1, 2, 13, 24, 130, 240, 300, 400],
        "same": [2, 13, 24, 130, 240, 300],
        "causal": [1, 2, 13, 24, 130, 240],
    }.items():
        y = pk.depthwise_conv_transpose(x, weight, stride=2, padding=padding)
        assert y.ravel().tolist() == expected
    y = pk.depthwise_conv_transpose(x, weight[..., :1], np.ones(1), stride=2, padding="same")
    assert y.ravel().tolist() == [2, 1, 11, 1, 101, 1]


@pytest.mark.parametrize("order", ["C", "F"])
def test_transposed_channels_last_axes(order):
    draw, how = testing.Draw(f64, 0), {"stride": 2, "padding": "same"}
    dy, x, weight, bias = draw(2, 8, 10, 6), draw(2, 4, 5, 3), draw(3, 2, 3, 2), draw(6)
    weight = np.array(weight, order=order)
    first = np.moveaxis(x, 3, 1), weight.transpose(2, 3, 0, 1), bias
    y = pk.depthwise_conv_transpose(x, weight, bias, data_format="channels_last", **how)
    assert y.flags.c_contiguous
    assert_close(np.moveaxis(y, 3, 1), reference.transpose(*first, **how), f64)
    dx, dw, db = pk.depthwise_conv_transpose_backward(
        dy, x, weight, bias, data_format="channels_last", **how
    )
    assert dw.strides == weight.strides
    expected = reference.transpose_gradients(np.moveaxis(dy, 3, 1), *first, **how)
    for pair in zip((np.moveaxis(dx, 3, 1), dw.transpose(2, 3, 0, 1), db), expected, strict=True):
        assert_close(*pair, f64)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((6, 1, 3), {}, r"weight must have shape \(3, M, KL\), got \(6, 1, 3\)"),
        ((3, 1, 3, 3), {}, r"x must have shape \(N, C, H, W\), got \(2, 3, 5\)"),
        ((3, 1, 3), {"stride": 2, "output_padding": 2}, "less than the stride .* got 2"),
        ((3, 1, 3), {"output_padding": -1}, "output_padding must be at least 0, got -1"),
        ((3, 1, 3), {"padding": 4}, "it removes 8 of 7"),
    ],
)
def test_bad_transposed_calls(weight, options, message):
    with pytest.raises(ValueError, match=f"depthwise_conv_transpose: .*{message}"):
        pk.depthwise_conv_transpose(np.ones((2, 3, 5)), np.ones(weight), **options)


def test_a_chained_call_is_explained_pass_by_pass():
    dy, x, weight, bias = make_layer((1, 2, 20, 20), (3, 3), stride=9)
    report = pk.explain(
        pk.depthwise_conv_backward, dy, x, weight, bias, stride=9, activation="relu"
    )
    assert [(choice.operator, choice.planner) for choice in report.choices] == [
        (f"depthwise_conv{name}", "general") for name in ("", "_grad_weight", "_grad_input")
    ]
