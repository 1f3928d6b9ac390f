"""The sliding GPU kernels: every schedule on offer, which kernels run, and their registers."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.ops.depthwise import reference
from polykern.ops.depthwise.gpu.sliding import planner as simt_plans
from polykern.ops.depthwise.gpu.sliding import rules as simt_rules
from polykern.runtime import frontend
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    assert_close,
    check_layer,
    choices_for,
    kernels_of,
    make_layer,
    on_gpu,
)

ORDERS = ["planes", "channels"]
ON_A_GPU = ["interpreter:sm_90", GPU]


@pytest.fixture(autouse=True)
def _forget_plans():
    yield
    frontend.forget_calls()


@pytest.mark.parametrize("name", ON_A_GPU)
@settings(max_examples=20)
@given(
    batch=st.sampled_from([5, 1, 37]),
    channels=st.sampled_from([8, 20, 3]),
    size=st.tuples(st.sampled_from([9, 7, 16, 2]), st.sampled_from([14, 16, 7, 11, 28])),
    taps=st.sampled_from([3, 5, 2]),
    stride=st.sampled_from([1, 2]),
    dtype=st.sampled_from([bf16, f32]),
    layout=st.sampled_from(ORDERS),
    offer=st.integers(0, 8),
    turns=st.integers(1, 4),
)
def test_every_schedule_on_offer_is_right(
    name, batch, channels, size, taps, stride, dtype, layout, offer, turns
):
    def another(job, target):
        schedules = list(itertools.islice(simt_rules.schedules(job, target), offer + 1))
        repeats = turns if job.correlation else 1
        return (last._replace(turns=last.turns * repeats) for last in schedules[-1:])

    frontend.forget_calls()
    with (
        mock.patch.object(simt_plans, "schedules", another),
        mock.patch.object(simt_rules, "_FEWEST_WORTH_BUFFERING", 0),
    ):
        layer = (batch, channels, *size), (taps, taps), dtype, (layout,) * 2
        check_layer(get_engine(name), *layer, stride=stride, padding="same")


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 200, 7, 7), {}),
        ((5, 24, 14, 14), {}),
        ((5, 24, 9, 14), {"stride": 2}),
        ((70, 8, 3, 5), {"activation": "silu"}),
        ((3, 24, 13, 9), {"multiplier": 2, "stride": 2}),
        ((2, 8, 9, 11), {"padding": 0}),
    ],
    ids=["many channels", "whole rows", "stride 2", "many images", "multiplier", "no padding"],
)
def test_small_planes_are_buffered(name, shape, options, monkeypatch):
    monkeypatch.setattr(simt_rules, "_FEWEST_WORTH_BUFFERING", 0)
    choices = check_layer(get_engine(name), shape, (3, 3), bf16, **{"padding": 1} | options)
    assert kernels_of(choices) - {"stage_finish_simt"} == {
        "sliding_buffered_convolve",
        "sliding_buffered_grad_weight",
    }


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("batch", "length", "options"),
    [
        (1, 1304, {"padding": "causal", "activation": "silu"}),
        (2, 1304, {"padding": 3}),
        (3, 701, {"padding": 1, "stride": 3}),
        (5, 272, {"padding": "causal"}),
    ],
)
def test_long_sequences_are_folded_and_many_are_stacked(name, batch, length, options):
    choices = check_layer(get_engine(name), (batch, 6, length), (4,), bf16, **options)
    assert not any(choice.general for choice in choices)


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("shape", "kernel", "layout", "options"),
    [
        ((1, 2, 5, 6, 6), (7, 7, 7), "channels", {}),
        ((1, 2, 5, 6, 8), (7, 7, 7), "planes", {"stride": 2}),
        ((2, 2, 9, 8), (7, 7), "planes", {"stride": 2, "multiplier": 4}),
        ((4, 3, 200), (101,), "planes", {"dilation": 2}),
    ],
    ids=["7x7x7", "stride 2", "multiplier 4", "101 taps"],
)
def test_filters_too_large_for_the_registers(name, shape, kernel, layout, options):
    layer = shape, kernel, bf16, (layout,) * 2
    choices = check_layer(get_engine(name), *layer, padding="same", **options)
    assert not any(choice.general for choice in choices)


def test_a_gpu_without_background_copies_slides_in_place():
    choices = check_layer(get_engine("interpreter:sm_75"), (2, 8, 7, 7), (3, 3), f16, padding=1)
    assert kernels_of(choices) - {"stage_finish_simt"} == {
        "sliding_convolve",
        "sliding_grad_weight",
    }


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(("layout", "width"), [("planes", 16), ("planes", 12), ("channels", 14)])
def test_one_kernel_gives_all_gradients_and_keeps_infinities_apart(name, layout, width):
    dy, x, weight, bias = make_layer((2, 8, 17, width), (3, 3), f32, (layout,) * 2, padding=1)
    x[0, 0, -1, -1], x[1, 1, 0, 0], x[0, 2, 4, -1] = np.inf, -np.inf, np.nan
    for channel, (row, column) in enumerate([(3, 3), (4, 7), (7, 6), (8, 8), (15, 4)], 3):
        dy[1, channel, row, column] = np.inf
    engine, arrays = get_engine(name), (dy, x, weight, bias)
    choices = engine(pk.explain, pk.depthwise_conv_backward, *arrays, padding=1).choices
    assert {choice.planner for choice in choices} == {"sliding_gradients"}
    results = engine(pk.depthwise_conv_backward, *arrays, padding=1)
    for actual, wanted in zip(results, reference.gradients(*arrays, padding=1), strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("batch", "step"), [(2, 0), (5, 0), (5, 1)], ids=["few", "many", "overlapping windows"]
)
def test_sequences_whose_gradient_has_another_memory_order(name, batch, step):
    """x has adjacent channels and repeats along its length, so dx is laid out in planes."""
    dy, x, weight, bias = make_layer((batch, 8, 16), (3,), padding=1)
    x = np.lib.stride_tricks.as_strided(x, strides=(x.strides[0], x.itemsize, step * x.itemsize))
    results = get_engine(name)(pk.depthwise_conv_backward, dy, x, weight, bias, padding=1)
    for pair in zip(results, reference.gradients(dy, x, weight, bias, padding=1), strict=True):
        assert_close(*pair, f32)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_padding_that_spans_more_than_32_bits_of_memory(name):
    """Only the last tap meets the image, from 65535 columns of 33000 elements away."""
    _, wide, weight, _ = make_layer((1, 33000, 1, 2), (1, 2), f32, ("channels",) * 2)
    x, weight, geometry = wide[:, :4], weight[:4], {"dilation": (1, 65535), "padding": "causal"}
    y = get_engine(name)(pk.depthwise_conv, x, weight, **geometry)
    assert_close(y, reference.convolve(x, weight, **geometry), f32)


def test_a_dilation_far_beyond_the_image_fits_in_a_grid():
    for choice in choices_for((64, 2048, 16, 16), (1, 3), "planes", dilation=(1 << 22, 1)):
        assert max(launch.tasks for launch in choice.plan.launches) < 1 << 31


@pytest.mark.gpu
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "dtype"),
    [((48, 144, 56, 56), 3, 1, bf16), ((33, 672, 14, 14), 5, 1, f32), ((9, 96, 57, 57), 3, 2, f64)],
    ids=str,
)
def test_layers_that_fill_a_gpu_are_right_and_repeat(shape, taps, stride, dtype, layout, tuned):
    run, expected = on_gpu(shape, (taps, taps), dtype, layout, stride=stride, padding=taps // 2)
    pk.set_autotune(tuned)
    try:
        results, again = run(), run()
    finally:
        pk.set_autotune(None)
    for first, second, wanted in zip(results, again, expected, strict=True):
        assert first.equal(second)
        error = (first.double() - wanted).abs().max() / wanted.abs().max()
        assert error < {bf16: 4e-3, f32: 2e-6, f64: 1e-14}[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "size"), [("planes", 14), ("planes", 64), ("channels", 64)])
def test_arrays_past_two_billion_elements(layout, size):
    import torch

    batch = 2**31 // (64 * size * size) + 2
    order = torch.channels_last if layout == "channels" else torch.contiguous_format
    x = torch.empty(batch, 64, size, size, dtype=torch.bfloat16, device="cuda", memory_format=order)
    x.zero_()[-1].normal_()
    weight, geometry = torch.randn(64, 1, 3, 3).to(x), {"padding": 1}
    last = pk.depthwise_conv(x[-1:], weight, **geometry)
    assert pk.depthwise_conv(x, weight, **geometry)[-1:].equal(last)
    whole, alone = (
        pk.depthwise_conv_grad_weight(part, part, weight.shape, dtype="float32", **geometry)
        for part in (x, x[-1:])
    )
    torch.testing.assert_close(whole, alone, rtol=1e-5, atol=1e-3)
