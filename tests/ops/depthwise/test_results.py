"""Depthwise convolution against TensorFlow's results and a float64 reference."""

import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern import testing
from polykern.core.dtypes import FLOATS, as_dtype, bf16, f16, f32
from polykern.core.targets import CPU_TARGETS
from polykern.lang import kernels
from polykern.ops.depthwise import reference
from polykern.runtime import frontend
from tests.conftest import get_engine
from tests.support import paths
from tests.support.depthwise_layers import (
    LAYOUTS,
    assert_close,
    check_layer,
    laid_out,
    make_layer,
    pairs,
)

DATA = paths.DATA / "depthwise"
CASES = json.loads((DATA / "cases.json").read_text())


@pytest.mark.standalone
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"][-4:])
def test_tensorflow_cases(engine, case):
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


@pytest.mark.standalone
@settings(max_examples=50)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(1, 36)),
    kernel=pairs([3, 1, 2, 4, 5, 7]),
    dtype=st.sampled_from(FLOATS),
    layouts=pairs(["channels", "planes", *LAYOUTS]),
    multiplier=st.sampled_from([1, 1, 2, 3, 9]),
    stride=pairs([1, 1, 2, 2, 3, 5, 9]),
    dilation=pairs([1, 1, 1, 2, 3]),
    padding=st.sampled_from(["same", "valid", "causal"])
    | st.tuples(pairs(range(6)), pairs(range(6))),
)
def test_any_layer_matches_the_reference(
    engine, shape, kernel, dtype, layouts, multiplier, stride, dilation, padding
):
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    assume(padding in ("same", "causal") or min(np.subtract(shape[2:], spans)) >= 0)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    check_layer(engine, shape, kernel, dtype, layouts, multiplier, **geometry)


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
}


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ["plane slice", "channel slice"])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_real_layers_run_on_tuned_kernels(engine, name, layout):
    shape, kernel, options = REAL_LAYERS[name]
    choices = check_layer(engine, shape, kernel, bf16, (layout,) * 2, padding="same", **options)
    assert [choice.general for choice in choices] == [False] * 3


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((1, 2, 130, 530), (3, 3)), ((40, 300, 4, 4), (3, 3)), ((1, 8, 20, 20), (31, 31))],
)
def test_sizes_that_need_several_blocks(engine, shape, kernel, layout):
    check_layer(engine, shape, kernel, f32, (layout,) * 2, padding="same")


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_cpu_level_runs(cpu_level, dtype, layout):
    check_layer(cpu_level, (2, 19, 15, 19), (3, 3), dtype, (layout,) * 2, stride=(1, 2), padding=1)


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("level", CPU_TARGETS)
def test_every_cpu_level_stays_in_bounds(level, stride, layout):
    interpreter = get_engine(f"interpreter:{level}")
    shape = (1, 2, 15, 17) if layout == "planes" else (1, 17, 3, 17)
    check_layer(interpreter, shape, (3, 3), f32, (layout,) * 2, stride=stride, padding=1)


@pytest.mark.parametrize("layout", ["planes", "channels"])
def test_gpu_kernels_also_run_with_64_bit_indices(monkeypatch, layout):
    monkeypatch.setattr(kernels, "NARROW_INDEX_LIMIT", 0)
    frontend.forget_calls()
    check_layer(
        get_engine("interpreter:sm_90"), (2, 6, 9, 8), (3, 3), bf16, (layout,) * 2, padding=1
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_conforms(engine, dtype):
    def sample(draw, size):
        return testing.Case(draw(1, 2, 3, size + 1), draw(4, 1, 2, 3), draw(4), padding=1)

    testing.check(
        pk.depthwise_conv,
        reference.convolve,
        sample,
        engines=engine,
        dtypes=[dtype],
        gradients=True,
    )


@pytest.mark.standalone
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize(("size", "stride"), [(9, 1), (14, 1), (10, 2)])
def test_an_infinity_reaches_only_what_depends_on_it(engine, size, stride, layout):
    geometry = {"stride": stride, "padding": 2}
    dy, x, weight, bias = make_layer((2, 4, size, size), (5, 5), f32, (layout,) * 2, **geometry)
    x[0, 0, -1, -1], x[1, 1, 0, 0], x[0, 2, 4, -1] = np.inf, -np.inf, np.nan
    dy[1, 3, 2, 2] = np.inf
    y = engine(pk.depthwise_conv, x, weight, bias, **geometry)
    results = y, *engine(pk.depthwise_conv_backward, dy, x, weight, bias, **geometry)
    expected = (
        reference.convolve(x, weight, bias, **geometry),
        *reference.gradients(dy, x, weight, **geometry),
    )
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize(("dtype", "total"), [(f16, 3000), (bf16, 3008)], ids=str)
def test_16_bit_weight_gradients_are_summed_in_float32(engine, dtype, total, layout):
    x = laid_out(np.ones((3000, 8, 3, 3), dtype.numpy), layout)
    dw = engine(pk.depthwise_conv_grad_weight, x, np.ones((3000, 8, 1, 1), x.dtype), (8, 1, 3, 3))
    assert set(dw.ravel().tolist()) == {total}


@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("stride", [1, 9])
def test_long_sums_are_blocked(stride, layout):
    """One running float32 sum of these would be off by a per cent."""
    x = laid_out(np.full((2, 2, 600 * stride, 1500), 0.1, np.float32), layout)
    dy = np.broadcast_to(np.float32(1), (2, 2, 600, 1500))
    dw = pk.depthwise_conv_grad_weight(x, dy, (2, 1, 1, 1), stride=(stride, 1))
    np.testing.assert_allclose(dw, 180_000, rtol=3e-5)


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_float32_parameters_are_rounded_as_they_load(engine, dtype, layout):
    dy, x, *_ = make_layer((2, 8, 9, 9), (3, 3), dtype, (layout,) * 2)
    *_, weight, bias = make_layer((2, 8, 9, 9), (3, 3), f32)
    rounded = weight.astype(x.dtype), bias.astype(x.dtype)
    y = engine(pk.depthwise_conv, x, weight, bias)
    assert y.tobytes() == engine(pk.depthwise_conv, x, *rounded).tobytes()
    dx, dw, db = engine(pk.depthwise_conv_backward, dy, x, weight, bias)
    assert dx.tobytes() == engine(pk.depthwise_conv_backward, dy, x, *rounded)[0].tobytes()
    for pair in zip((dw, db), reference.gradients(dy, x, weight)[1:], strict=True):
        assert_close(*pair, f32)


@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_subnormals_are_kept(engine, dtype, layout):
    tiny = np.arange(1, 129, dtype=f"u{dtype.itemsize}").view(dtype.numpy).reshape(1, 8, 4, 4)
    y = engine(pk.depthwise_conv, laid_out(tiny, layout), np.ones((8, 1, 1, 1), tiny.dtype))
    assert y.tobytes() == tiny.tobytes()


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5, 5), (2, 3, 0, 5), (2, 3, 5, 0)])
def test_empty_arrays(engine, shape):
    check_layer(engine, shape, (3, 3), padding=2)


def test_huge_options_do_not_overflow(engine):
    x, weight = np.arange(1.0, 10).reshape(1, 1, 3, 3), np.array([[[[2.0, 3, 5]]]])
    far = 2**31 - 1
    y = engine(pk.depthwise_conv, x, weight, stride=(1, far), dilation=(1, far), padding=(0, far))
    assert y.ravel().tolist() == [3, 12, 21]
