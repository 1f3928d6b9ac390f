"""What a depthwise call promises besides its values: layouts, options and errors."""

import numpy as np
import pytest

import polykern as pk
from polykern.core.dtypes import bf16, f32
from polykern.ops.depthwise import reference
from tests.conftest import get_engine
from tests.support.depthwise_layers import ORDERS, check_layer, laid_out, make_layer


@pytest.mark.parametrize("layout", ORDERS)
def test_results_keep_the_memory_order_of_their_arrays(layout):
    other = "planes" if layout == "channels" else "channels"
    dy, x, weight, _ = make_layer((2, 4, 6, 5), (3, 3), f32, (layout, other), padding=1)
    assert pk.depthwise_conv(x, weight, padding=1).strides == x.strides
    dx, _, db = pk.depthwise_conv_backward(dy, x, weight, padding=1)
    assert (dx.strides, db) == (x.strides, None)
    assert pk.depthwise_conv_grad_input(dy, weight, x.shape, padding=1).strides == dy.strides


def test_awkward_numpy_arrays_and_options():
    _, x, weight, _ = make_layer((2, 3, 6, 6), (3, 3))
    expected = pk.depthwise_conv(x, weight, stride=2, padding="same")
    records = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    off_grid = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    off_grid[...] = x
    for array in (x.astype(">f4"), records["value"], off_grid, np.broadcast_to(x, x.shape)):
        for stride in ([2, 2], np.int8(2), np.array([2, 2]), (2,)):
            y = pk.depthwise_conv(
                array, weight, stride=stride, padding="SAME", data_format="Channels_First"
            )
            np.testing.assert_array_equal(y, expected)


def test_padding_forms():
    _, x, weight, _ = make_layer((1, 2, 6, 7), (3, 2))
    for padding, (rows, columns) in {
        (1, 2): ((1, 1), (2, 2)),
        ((0, 3), 1): ((0, 3), (1, 1)),
        "causal": ((4, 0), (2, 0)),
        "same": ((1, 2), (1, 1)),
    }.items():
        padded = np.pad(x, [(0, 0), (0, 0), rows, columns])
        y = pk.depthwise_conv(x, weight, stride=2, dilation=2, padding=padding)
        np.testing.assert_allclose(
            y, reference.convolve(padded, weight, stride=2, dilation=2), atol=1e-5
        )


X, W = np.ones((2, 4, 8, 8), np.float32), np.ones((4, 1, 3, 3), np.float32)
DY = np.ones((2, 4, 6, 6), np.float32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X[0], W), {}, ValueError, r"\(N, C, H, W\), got \(4, 8, 8\)"),
        ((X, W[:3]), {}, ValueError, r"\(4 \* M, 1, KH, KW\), got \(3, 1, 3, 3\)"),
        ((X, W), {"data_format": "channels_last"}, ValueError, r"\(KH, KW, 8, M\)"),
        ((X, W[..., :0]), {}, ValueError, "a tap on every axis"),
        ((X, W, W[:3, 0, 0, 0]), {}, ValueError, r"bias must have shape \(4,\), got \(3,\)"),
        ((X.astype(np.int32), W), {}, TypeError, "dtype of x .* got int32"),
        ((X, W.astype(np.float64)), {}, TypeError, "weight must be float32 like x, got float64"),
        ((X.astype(np.float16), W.astype(bf16.numpy)), {}, TypeError, "or float32, got bfloat16"),
        ((X, W.tolist()), {}, TypeError, "weight must be a NumPy array.*got list"),
        ((X, None), {}, TypeError, "weight must be an array, got None"),
        ((X, W, 1.0), {}, TypeError, "bias must be an array"),
        ((np.ma.array(X), W), {}, TypeError, "masked"),
        ((X, W), {"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ((X, W), {"stride": 1.0}, TypeError, "stride must be an integer, got 1.0"),
        ((X, W), {"stride": (1.0, 1)}, TypeError, "stride must be an integer, got 1.0"),
        ((X, W), {"stride": {1}}, TypeError, "a sequence of them, got .1."),
        ((X, W), {"dilation": (1, 1, 1)}, ValueError, "dilation needs one value or 2"),
        ((X, W), {"dilation": 9}, ValueError, "spans 19 and the padded input 8"),
        ((X, W), {"padding": -1}, ValueError, "padding must be at least 0, got -1"),
        ((X, W), {"padding": "full"}, ValueError, "'valid', 'same', 'causal', got 'full'"),
        ((X[:, :, 0], W[:, :, 0]), {"padding": (3, 0)}, ValueError, r"write \[\(3, 0\)\]"),
        ((X, W), {"padding": 2**30}, ValueError, "too large to allocate"),
        ((X, W), {"data_format": "NHWC"}, ValueError, "data_format .* got 'NHWC'"),
        ((X, W), {"activation": "swish"}, ValueError, "activation"),
    ],
)
def test_bad_calls_name_the_rule_and_the_value(arguments, options, error, message):
    for stride in (1, (1, 1)):  # an equal call that is already prepared must not let one through
        pk.depthwise_conv(X, W, stride=stride)
    with pytest.raises(error, match=f"depthwise_conv: .*{message}"):
        pk.depthwise_conv(*arguments, **options)


def test_bad_gradient_calls():
    with pytest.raises(ValueError, match=r"grad_input: dy must have .* \(2, 4, 7, 6\)"):
        pk.depthwise_conv_grad_input(DY, W, (2, 4, 9, 8))
    with pytest.raises(TypeError, match="grad_weight: weight_shape must be a sequence"):
        pk.depthwise_conv_grad_weight(X, DY, 3)
    with pytest.raises(TypeError, match=r"grad_weight: dtype must be one of .* got 'int8'"):
        pk.depthwise_conv_grad_weight(X, DY, W.shape, dtype="int8")
    with pytest.raises(TypeError, match="backward: dy must be float32 like x"):
        pk.depthwise_conv_backward(DY.astype(np.float64), X, W)
    assert pk.depthwise_conv_grad_weight(X, DY, W.shape, dtype=np.float64).dtype == np.float64


def test_explain_names_the_choice_and_the_refusals():
    report = str(pk.explain(pk.depthwise_conv, X, W, padding=1))
    assert "row_vectors" in report
    assert "channel_vectors declined: needs adjacent channels" in report
    choices = check_layer(get_engine("cpu"), (1, 2, 20, 20), (3, 3), stride=9)
    assert all(choice.general and "strides up to 8" in str(choice) for choice in choices)
    assert not pk.explain(pk.depthwise_conv, laid_out(X, "channels"), W).choices[0].declined
