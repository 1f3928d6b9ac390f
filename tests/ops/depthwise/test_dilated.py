"""Dilated filters over dense planes, which a GPU takes in combs."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from polykern.core.dtypes import bf16, f16, f32, f64
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    check_layer,
    choices_for,
    kernels_of,
    on_gpu,
)

BOTH = {"dilated_convolve", "dilated_grad_weight"}
ON_A_GPU = ["interpreter:sm_90", GPU]


@pytest.mark.parametrize("name", ON_A_GPU)
@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "dilation"),
    [
        ((3, 24, 17, 17), (3, 3), bf16, 6),
        ((2, 40, 9, 11), (5, 5), f16, 2),
        ((2, 8, 9, 9), (3, 3), f32, 12),
        ((40, 8, 5, 7), (3, 1), f64, (2, 1)),
    ],
    ids=["3x3", "5x5", "beyond the image", "many images"],
)
def test_every_pass_runs_in_combs(name, shape, kernel, dtype, dilation):
    choices = check_layer(get_engine(name), shape, kernel, dtype, padding="same", dilation=dilation)
    assert kernels_of(choices) - {"stage_finish_simt"} == BOTH


@pytest.mark.parametrize("name", ON_A_GPU)
@settings(max_examples=12)
@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([4, 36]), st.integers(1, 14), st.sampled_from([1, 5, 11])
    ),
    dilation=st.sampled_from([(4, 3), (9, 9)]),
    top=st.integers(0, 2),
    bottom=st.integers(0, 8),
    sides=st.tuples(st.integers(0, 11), st.integers(0, 11)),
)
def test_any_padding_matches_the_reference(name, shape, dilation, top, bottom, sides):
    padding = (top * dilation[0], bottom), sides
    assume(min(np.add(shape[2:], np.sum(padding, 1)) - np.multiply((2, 1), dilation)) > 0)
    choices = check_layer(get_engine(name), shape, (3, 2), f32, padding=padding, dilation=dilation)
    assume(kernels_of(choices) >= BOTH)  # the smallest planes have too few combs


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dilation"), [(33, 12), (65, 36), (97, 24)])
def test_deeplab_s_layers_are_right_and_repeat(size, dilation):
    geometry = {"padding": dilation, "dilation": dilation}
    run, expected = on_gpu((9, 328, size, size), (3, 3), bf16, "planes", **geometry)
    for first, second, wanted in zip(run(), run(), expected, strict=True):
        assert first.equal(second)
        assert (first.double() - wanted).abs().max() < 4e-3 * wanted.abs().max()


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((8, 512, 4000, 1), (3, 1)), ((65536, 1, 8, 8), (3, 3)), ((1 << 31, 32, 2, 2), (3, 3))],
    ids=["tall and narrow", "one small plane an image", "more blocks than a grid has"],
)
def test_layers_that_combs_would_suit_badly_go_to_other_kernels(shape, kernel):
    assert kernels_of(choices_for(shape, kernel, "planes", dilation=2)).isdisjoint(BOTH)


@pytest.mark.parametrize(("size", "dilation", "kernel"), [(56, 4, "sliding"), (32, 12, "dilated")])
def test_aligned_rows_slide_unless_their_combs_are_short(size, dilation, kernel):
    choices = choices_for((64, 96, size, size), (3, 3), "planes", dilation=dilation)
    assert kernels_of(choices[:1]) == {f"{kernel}_convolve"}
