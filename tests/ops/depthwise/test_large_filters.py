"""Large depthwise filters on a GPU: on tensor cores, and with plain multiply-adds."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.ops.depthwise import op, reference
from polykern.runtime import hooks
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    LAYOUTS,
    ORDERS,
    assert_close,
    check_layer,
    make_layer,
    pairs,
)

both_orders = pytest.mark.parametrize("layout", ORDERS)
# A dtype and a filter for each family of kernels.
both_families = pytest.mark.parametrize(
    ("dtype", "kernel"), [(bf16, (7, 7)), (f32, (13, 11))], ids=str
)


@pytest.fixture(scope="module", params=["interpreter:sm_90", GPU])
def gpu(request):
    return get_engine(request.param)


def families(choices):
    return {choice.planner.partition("_")[0] for choice in choices}


LAYERS = {
    "7x7 on a 7x7 map": ((18, 8, 7, 7), (7, 7), bf16),
    "7x7 on a 14x14 map": ((3, 12, 14, 14), (7, 7), f16),
    "7x7 in several tiles": ((2, 4, 30, 40), (7, 7), bf16),
    "7x7 on a wide image": ((1, 2, 5, 250), (7, 7), f16),
    "odd channels and sizes": ((2, 3, 15, 17), (9, 9), f16),
    "13x13": ((1, 4, 29, 36), (13, 13), bf16),
    "31x31": ((1, 4, 18, 20), (31, 31), bf16),
    "51x5": ((1, 4, 30, 12), (51, 5), f16),
    "5x51": ((1, 4, 12, 36), (5, 51), bf16),
    "sequences": ((5, 4, 150), (31,), bf16),
}


@pytest.mark.standalone
@both_orders
@pytest.mark.parametrize("name", LAYERS)
def test_large_filters_run_on_tensor_cores(gpu, name, layout):
    choices = check_layer(gpu, *LAYERS[name], (layout,) * 2, padding="same")
    assert families(choices) == {"mma"}


@pytest.mark.standalone
@both_orders
@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("interpreter:sm_75", f16, (31, 9)),
        ("interpreter:sm_75", f64, (13, 13)),
        ("interpreter:sm_90", f32, (51, 5)),
        *(
            pytest.param("gpu", dtype, kernel, marks=pytest.mark.gpu)
            for dtype in (f32, f64)
            for kernel in ((13, 13), (31, 31), (51, 5), (5, 51))
        ),
    ],
    ids=str,
)
def test_other_dtypes_and_older_gpus_use_plain_arithmetic(name, dtype, kernel, layout):
    choices = check_layer(
        get_engine(name),
        (2, 5, 18, 20) if name == "gpu" else (1, 5, 9, 18),
        kernel,
        dtype,
        (layout,) * 2,
        padding="same",
    )
    assert families(choices) == {"large"}


@pytest.mark.standalone
@pytest.mark.parametrize(
    ("name", "examples"),
    [("interpreter:sm_90", 12), pytest.param("gpu", 20, marks=pytest.mark.gpu)],
)
def test_any_large_layer_matches_the_reference(name, examples):
    @settings(max_examples=examples)
    @given(
        shape=st.tuples(
            st.integers(1, 5), st.integers(1, 12), st.integers(1, 32), st.integers(1, 44)
        ),
        kernel=pairs([7, 8, 11, 12, 17]),
        dtype=st.sampled_from([bf16, f16, bf16, f32]),
        layouts=pairs(["channels", "planes", *LAYOUTS]),
        padding=st.sampled_from(["same", "causal"]) | st.tuples(pairs(range(20)), pairs(range(20))),
    )
    def check(shape, kernel, dtype, layouts, padding):
        if isinstance(padding, tuple):
            assume(min(np.add(shape[2:], np.sum(padding, 1)) - kernel) >= 0)
        check_layer(get_engine(name), shape, kernel, dtype, layouts, padding=padding)

    check()


@both_orders
def test_autocast_rounds_a_float32_x_as_pytorch_does(gpu, layout):
    # With these channels, x takes the same kernel in either dtype.
    dy, x, weight, bias = make_layer((2, 12, 9, 12), (7, 7), f32, (layout,) * 2, padding=3)
    x[0, 0, 4, 4] = np.inf
    dy, rounded = dy.astype(bf16.numpy), x.astype(bf16.numpy)
    geometry = {"geometry": (1, 3, 1, "channels_first")}
    y = gpu(op.forward, x, weight, bias, autocast=bf16, **geometry)
    gradients = gpu(op.backward, dy, x, weight, bias, needed=(True, True), **geometry)
    expected = (
        gpu(pk.depthwise_conv, rounded, weight, bias, padding=3),
        *gpu(pk.depthwise_conv_backward, dy, rounded, weight, bias, padding=3),
    )
    assert [array.dtype for array in (y, *gradients)] == [bf16.numpy, *[np.float32] * 3]
    # Adjacent channels go forward on the sliding kernels, which read x as it is.
    for actual, wanted in list(zip((y, *gradients), expected, strict=True))[layout == "channels" :]:
        np.testing.assert_array_equal(actual.astype(np.float32), wanted.astype(np.float32))


@both_families
def test_a_block_takes_several_tiles_of_the_weight_gradient(gpu, dtype, kernel):
    """The last tile lacks images, so it must not see those of the one before."""
    dy, x, weight, _ = make_layer((37, 32, 3, 4), kernel, dtype, ("channels",) * 2, padding="same")
    choices = []
    with hooks.observe_calls(choices.append):
        dw = gpu(pk.depthwise_conv_grad_weight, x, dy, weight.shape, padding="same")
    assert families(choices) <= {"mma", "large"}
    assert_close(dw, reference.gradients(dy, x, weight, padding="same")[1], dtype)


@pytest.mark.gpu
@both_orders
def test_arrays_past_2_to_the_31_and_their_long_sums(layout):
    import torch

    shape, order = (
        (8200, 16, 128, 128),
        torch.channels_last if layout == "channels" else torch.contiguous_format,
    )
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=order).fill_(1.3)
    value, counts = float(x[0, 0, 0, 0]), 128.0 - torch.arange(-3, 4).abs()
    dw = pk.depthwise_conv_grad_weight(x, x, (16, 1, 7, 7), padding=3, dtype=torch.float32)
    expected = torch.outer(counts, counts) * len(x) * value**2
    torch.testing.assert_close(dw.cpu(), expected.expand(16, 1, 7, 7), rtol=3e-5, atol=0)
    x[-1].normal_()
    weight = torch.randn(16, 1, 7, 7, dtype=x.dtype, device="cuda")
    expected = torch.conv2d(x[-1:].double(), weight.double(), padding=3, groups=16)
    y = pk.depthwise_conv(x, weight, padding=3)
    torch.testing.assert_close(y[-1:].double(), expected, rtol=4e-3, atol=1e-3)
