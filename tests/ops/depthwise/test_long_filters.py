"""Sequences under filters of more than 64 taps, on a GPU."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.ops.depthwise.gpu.long_filters import planner as line_plans
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    check_layer,
    choices_for,
    kernels_of,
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
        ((2, 2, 300), 129, f32, "planes", {"padding": 64, "multiplier": 3}),
    ],
    ids=["several segments", "longer than the sequence", "whole pieces", "multiplier"],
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


def test_sequences_that_would_leave_a_warp_idle_go_to_other_kernels():
    choices = choices_for((32, 512, 800), (65,), "planes", dilation=512)
    assert kernels_of(choices) & ALL <= {"stage_finish_simt"}
