"""Depthwise convolution against TensorFlow's results and a float64 reference."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern import testing
from polykern.core.dtypes import FLOATS, as_dtype, bf16, f16, f32, f64
from polykern.ops.depthwise import reference
from tests.conftest import get_engine
from tests.support import paths
from tests.support.depthwise_families import sharing
from tests.support.depthwise_layers import (
    LAYOUTS,
    ORDERS,
    assert_close,
    check_layer,
    check_transposed,
    laid_out,
)
from tests.support.processes import LONG

DATA = paths.DATA / "depthwise"
CASES = json.loads((DATA / "cases.json").read_text())


@pytest.mark.standalone
@pytest.mark.parametrize(("name", "case"), sharing(CASES, 7, lambda case: case["id"][-4:]))
def test_tensorflow_cases(name, case):
    engine = get_engine(name)
    dtype, params = as_dtype(case["dtype"]), case["params"]
    with np.load(DATA / "arrays.npz") as arrays:
        inputs = {role: arrays[key].astype(dtype.numpy) for role, key in case["inputs"].items()}
        expected = {role: arrays[key] for role, key in case["expected"].items()}
    first = params["data_format"] == "NCHW"

    def our_filter(array):
        return array.transpose(2, 3, 0, 1).reshape(-1, 1, *array.shape[:2]) if first else array

    x, weight = inputs["x"], our_filter(inputs["filter"])
    options = {
        "stride": params["strides"],
        "padding": params["padding"],
        "dilation": params["dilations"],
        "data_format": "channels_first" if first else "channels_last",
    }
    if "error" in case:
        with pytest.raises(ValueError, match="depthwise_conv"):
            engine(pk.depthwise_conv, x, weight, **options)
        return
    dy = inputs["dy"]
    assert_close(engine(pk.depthwise_conv, x, weight, **options), expected["y"], dtype)
    dx = engine(pk.depthwise_conv_grad_input, dy, weight, x.shape, **options)
    assert_close(dx, expected["dx"], dtype)
    dw = engine(pk.depthwise_conv_grad_weight, x, dy, weight.shape, **options)
    assert_close(dw, our_filter(expected.get("dfilter", np.zeros(inputs["filter"].shape))), dtype)


@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize(("dtype", "total"), [(f16, 3000), (bf16, 3008)], ids=str)
def test_16_bit_weight_gradients_are_summed_in_float32(engine, dtype, total, layout):
    x = laid_out(np.ones((3000, 8, 3, 3), dtype.numpy), layout)
    dw = engine(pk.depthwise_conv_grad_weight, x, np.ones((3000, 8, 1, 1), x.dtype), (8, 1, 3, 3))
    assert set(dw.ravel().tolist()) == {total}


@pytest.mark.parametrize(("stride", "layout"), [(1, "planes"), (1, "channels"), (9, "planes")])
def test_long_sums_are_blocked(stride, layout):
    """One running float32 sum of these would be off by a per cent."""
    x = laid_out(np.full((2, 2, 600, 1500), 0.1, np.float32), layout)
    x = np.broadcast_to(x[:, :, :1], (2, 2, 600 * stride, 1500)) if stride > 1 else x
    dy = np.broadcast_to(np.float32(1), (2, 2, 600, 1500))
    dw = pk.depthwise_conv_grad_weight(x, dy, (2, 1, 1, 1), stride=(stride, 1))
    np.testing.assert_allclose(dw, 180_000, rtol=3e-5)


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5, 5), (2, 3, 0, 5), (2, 3, 5, 0)])
def test_empty_arrays(engine, shape):
    check_layer(engine, shape, (3, 3), padding=2)


def test_huge_options_do_not_overflow(engine):
    x, weight = np.arange(1.0, 10).reshape(1, 1, 3, 3), np.array([[[[2.0, 3, 5]]]])
    far = 2**31 - 1
    y = engine(pk.depthwise_conv, x, weight, stride=(1, far), dilation=(1, far), padding=(0, far))
    assert y.ravel().tolist() == [3, 12, 21]


REAL_LAYERS = {
    "3x3": ((2, 16, 28, 28), (3, 3), {}),
    "stride 2, uneven padding": ((2, 24, 17, 17), (5, 5), {"stride": 2}),
    "stride 2": ((1, 8, 16, 16), (3, 3), {"stride": 2}),
    "odd channels": ((2, 58, 14, 14), (3, 3), {}),
    "1x9": ((2, 10, 14, 14), (1, 9), {}),
    "9x1": ((2, 10, 14, 14), (9, 1), {}),
    "1x1": ((2, 12, 7, 7), (1, 1), {}),
    "9x9 on a 7x7 map": ((2, 42, 7, 7), (9, 9), {}),
    "11x11, stride 2": ((1, 6, 14, 14), (11, 11), {"stride": 2}),
    "8x8, stride 8": ((2, 8, 24, 24), (8, 8), {"stride": 8}),
    "multiplier 2": ((2, 8, 14, 14), (7, 7), {"stride": 2, "multiplier": 2}),
    "dilation 4": ((2, 8, 14, 14), (3, 3), {"dilation": 4}),
    "5x5, dilation 2": ((2, 8, 14, 14), (5, 5), {"dilation": 2}),
    "Mamba": ((2, 16, 40), (4,), {"padding": "causal", "activation": "silu"}),
    "Conformer": ((2, 16, 50), (31,), {}),
    "X3D": ((1, 8, 4, 8, 8), (3, 3, 3), {"stride": (1, 2, 2)}),
    "X3D's stem": ((1, 8, 6, 4, 4), (5, 1, 1), {}),
    "MedNeXt": ((1, 8, 6, 6, 6), (5, 5, 5), {}),
    "several blocks of columns": ((1, 2, 130, 530), (3, 3), {}),
    "several blocks of channels": ((40, 300, 4, 4), (3, 3), {}),
    "31x31": ((1, 8, 20, 20), (31, 31), {}),
}
SLICES = list(itertools.product(REAL_LAYERS, ["plane slice", "channel slice"]))


@pytest.mark.standalone
@pytest.mark.parametrize(("name", "case"), sharing(SLICES, 7, "-".join))
def test_real_layers_run_on_tuned_kernels(name, case):
    """A slice of channels has strides that no vector divides."""
    (shape, kernel, options), layouts = REAL_LAYERS[case[0]], case[1:] * 2
    choices = check_layer(
        get_engine(name), shape, kernel, bf16, layouts, **{"padding": "same"} | options
    )
    assert not any(choice.general for choice in choices)


@st.composite
def layers(draw):
    """The arguments of `check_layer`."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))

    def per_axis(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * rank))

    sizes = per_axis(*{1: range(70, 0, -1), 2: range(20, 0, -1), 3: range(9, 0, -1)}[rank])
    sides = tuple(zip(per_axis(0, 1, 2, 4), per_axis(0, 1, 2, 4), strict=True))
    layouts = st.sampled_from([*ORDERS, *ORDERS, *LAYOUTS])
    return {
        "shape": (draw(st.integers(1, 3)), draw(st.integers(1, 18)), *sizes),
        "kernel": per_axis(3, 1, 2, 4, *[5, 7] * (rank < 3)),
        "dtype": draw(st.sampled_from(FLOATS)),
        "layouts": (draw(layouts), draw(layouts)),
        "multiplier": draw(st.sampled_from([1, 1, 2, 3, 9])),
        "stride": per_axis(1, 1, 2, 2, 3, *[5, 9] * (rank < 3)),
        "dilation": per_axis(1, 1, 1, 2, 3),
        "padding": draw(st.sampled_from(["same", "causal", "valid", sides, sides])),
    }


def fits(layer):
    spans = (np.array(layer["kernel"]) - 1) * layer["dilation"] + 1
    return layer["padding"] in ("same", "causal") or (spans <= layer["shape"][2:]).all()


def examples(count):
    """Each example compiles for a second on a CPU, so that gets a sixth of them."""
    gpu = pytest.param("gpu", count, marks=pytest.mark.gpu)
    engines = [("cpu", count if LONG else count // 6), ("interpreter:sm_90", count), gpu]
    return pytest.mark.parametrize(("name", "count"), engines)


@pytest.mark.standalone
@examples(36)
def test_any_layer_matches_the_reference(name, count):
    @settings(max_examples=count)
    @given(layer=layers(), activation=st.sampled_from([None, None, None, "silu", "gelu"]))
    def check(layer, activation):
        assume(fits(layer))
        check_layer(get_engine(name), activation=activation, **layer)

    check()


@pytest.mark.standalone
@examples(12)
def test_any_transposed_layer_matches_the_reference(name, count):
    @settings(max_examples=count)
    @given(layer=layers(), extra=st.integers(0, 2))
    def check(layer, extra):
        assume(isinstance(layer["padding"], str) or min(layer["shape"][2:]) > 8)
        extras = extra % np.maximum(layer["stride"], layer["dilation"])
        check_transposed(get_engine(name), output_padding=tuple(extras.tolist()), **layer)

    check()


def _planes(draw, size):
    return testing.Case(draw(1, 2, 3, size + 1), draw(4, 1, 2, 3), draw(4), padding=1)


def _volumes(draw, size):
    return testing.Case(draw(1, 2, 2, 2, size + 1), draw(2, 1, 2, 2, 2), draw(2), padding="causal")


def _activated(draw, size):
    arrays = draw(2, 2, size + 1), draw(2, 2, size + 1), draw(2, 1, 3), draw(2)
    return testing.Case(*arrays, padding="same", activation="hardswish")


def _transposed(draw, size):
    return testing.Case(draw(1, 2, size + 1), draw(2, 2, 3), draw(4), stride=2, padding=1)


# The function, its reference, its samples and the dtype.
CONFORMING = {
    "planes": (pk.depthwise_conv, reference.convolve, _planes, f64),
    "volumes": (pk.depthwise_conv, reference.convolve, _volumes, f32),
    "activated": (pk.depthwise_conv_backward, reference.gradients, _activated, bf16),
    "transposed": (pk.depthwise_conv_transpose, reference.transpose, _transposed, f16),
}


@pytest.mark.parametrize("name", CONFORMING)
def test_conforms(engine, name):
    *functions, dtype = CONFORMING[name]
    options = {"sizes": (0, 1, 7, 17, 33, 64), "gradients": name != "activated"}
    testing.check(*functions, engines=engine, dtypes=[dtype], **options)
