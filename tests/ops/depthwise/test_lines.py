"""Sequences under filters of more than 64 taps, on a GPU."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.lang import kernels
from polykern.ops.depthwise import reference
from polykern.ops.depthwise.gpu.long_filters import planner as line_plans
from polykern.runtime import frontend
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    check_layer,
    check_transposed,
    choices_for,
    kernels_of,
    last_alternatives,
    make_layer,
)

ALL = {"long_filters_convolve", "long_filters_grad_weight", "stage_finish_simt"}
ON_A_GPU = ["interpreter:sm_90", GPU]


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("shape", "taps", "dtype", "layout", "options"),
    [
        ((2, 3, 900), 401, bf16, "planes", {"padding": "causal", "activation": "silu"}),
        ((5, 4, 50), 127, f16, "channels", {"padding": "same"}),
        ((1, 2, 300), 128, f64, "planes", {"padding": 0}),
    ],
    ids=["several segments", "longer than the sequence", "whole pieces"],
)
def test_every_pass_runs_in_lines(name, shape, taps, dtype, layout, options):
    choices = check_layer(get_engine(name), shape, (taps,), dtype, (layout,) * 2, **options)
    assert kernels_of(choices) == ALL


@pytest.mark.parametrize("name", ON_A_GPU)
@settings(max_examples=15)
@given(
    shape=st.tuples(st.integers(1, 3), st.just(2), st.integers(1, 700)),
    taps=st.integers(65, 300),
    steps=st.sampled_from([(2, 1), (1, 2), (3, 1), (8, 1), (1, 5), (2, 3), (1, 1)]),
    padding=st.tuples(st.integers(0, 700), st.integers(0, 700)),
)
def test_any_stride_dilation_and_padding_match_the_reference(name, shape, taps, steps, padding):
    assume(shape[2] + sum(padding) > (taps - 1) * steps[1])
    geometry = {"stride": steps[0], "dilation": steps[1], "padding": [padding]}
    with mock.patch.multiple(line_plans, _SLIDING_COST=np.inf, _GENERAL_COST=np.inf):
        assert kernels_of(check_layer(get_engine(name), shape, (taps,), f32, **geometry)) >= ALL


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ON_A_GPU)
def test_an_infinity_reaches_only_its_own_window(name):
    engine = get_engine(name)
    arrays = dy, x, _, _ = make_layer((2, 4, 400), (67,))
    x[0, 0, -1], x[1, 1, 0], x[0, 2, 200], dy[1, 3, 100] = np.inf, -np.inf, np.nan, np.inf
    y = engine(pk.depthwise_conv, *arrays[1:])
    np.testing.assert_allclose(y, reference.convolve(*arrays[1:]), 1e-4, 1e-4)
    results = engine(pk.depthwise_conv_backward, *arrays)
    for actual, wanted in zip(results, reference.gradients(*arrays), strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_transposed_layer_adds_its_bias_in_every_phase(name):
    choices = check_transposed(get_engine(name), (2, 3, 120), (260,), f32, stride=3, padding=9)
    assert kernels_of(choices) >= ALL


@pytest.mark.parametrize("name", ON_A_GPU)
def test_64_bit_indices(monkeypatch, name):
    monkeypatch.setattr(kernels, "NARROW_INDEX_LIMIT", 0)
    frontend.forget_calls()
    assert kernels_of(check_layer(get_engine(name), (1, 2, 190), (65,), f32, padding=7)) == ALL
    frontend.forget_calls()


@pytest.mark.parametrize("dtype", [bf16, f64], ids=str)
def test_lines_do_not_spill(assemble, dtype):
    for choice in choices_for((8, 64, 16000), (1025,), "planes", dtype):
        function = choice.plan.launches[0].trace(choice.target).function
        assert function.name in ALL
        assert " 0 bytes spill stores" in assemble(function, choice.target)


def test_sequences_that_would_leave_a_warp_idle_go_to_other_kernels():
    choices = choices_for((32, 512, 800), (65,), "planes", dilation=512)
    assert kernels_of(choices) & ALL <= {"stage_finish_simt"}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_what_autotuning_may_choose_is_right(name):
    with last_alternatives() as counts:
        check_layer(get_engine(name), (2, 2, 300), (130,), f32, padding="same", stride=2)
    assert counts == [1] * 3
