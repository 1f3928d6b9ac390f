"""Filters up to 7x7 over adjacent channels, which tensor cores take in patches of a mosaic."""

import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern.backends.cuda import ptx
from polykern.core.dtypes import bf16, f16, f32
from polykern.core.targets import cuda_target
from polykern.ops.depthwise import reference
from polykern.ops.depthwise.gpu.mma_patches import planner as mma_patch_plans
from polykern.runtime import frontend, hooks
from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import (
    ORDERS,
    assert_close,
    check_layer,
    kernels_of,
    laid_out,
    make_layer,
    pairs,
    plans,
)

ADJACENT = ("channels",) * 2
BOTH = {"mma_patches_convolve", "mma_patches_grad_weight", "stage_finish_simt"}


@pytest.fixture(scope="module", params=["interpreter:sm_90", GPU])
def gpu(request):
    return get_engine(request.param)


@pytest.fixture
def replanned():
    frontend.forget_calls()
    yield
    frontend.forget_calls()


@pytest.fixture
def force_mosaic(monkeypatch, replanned):
    """The planner's own choice for a small layer would be one row of images, in bands of a step."""

    def force(across, band):
        def one_cut(work, *_):
            cut = mma_patch_plans._whole(work, min(across, work.dest.shape[0]))
            yield cut.in_bands(max(cut.steps // band, 1))

        monkeypatch.setattr(mma_patch_plans, "_ranked_cuts", one_cut)
        frontend.forget_calls()

    return force


def check_every_pass(gpu, dy, x, weight, bias, **geometry):
    """Like `check_layer`, but for given arrays, whose results need not be finite."""
    choices = []
    with hooks.observe_calls(choices.append):
        y = gpu(pk.depthwise_conv, x, weight, bias, **geometry)
        gradients = gpu(pk.depthwise_conv_backward, dy, x, weight, bias, **geometry)
    assert kernels_of(choices) == BOTH
    expected = (
        reference.convolve(x, weight, bias, **geometry),
        *reference.gradients(dy, x, weight, bias, **geometry),
    )
    for actual, wanted in zip((y, *gradients), expected, strict=True):
        np.testing.assert_allclose(actual.astype(np.float64), wanted, 4e-3, 1e-3)


LAYERS = {
    "7x7 in several strips": ((2, 8, 9, 70), (7, 7), bf16, "same"),
    "7x7 with a partly empty block of channels": ((5, 40, 9, 11), (7, 7), f16, 3),
    "5x5": ((9, 32, 8, 8), (5, 5), bf16, 2),
    "even sides": ((3, 8, 12, 13), (6, 6), f16, "same"),
    "no padding": ((3, 16, 15, 16), (7, 4), bf16, 0),
    "causal": ((3, 16, 9, 10), (4, 7), bf16, "causal"),
    "padding beyond the filter": ((3, 8, 9, 10), (7, 7), f16, ((9, 0), (8, 11))),
    "one column": ((20, 8, 9, 1), (7, 7), bf16, 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_runs_in_patches(gpu, name):
    shape, kernel, dtype, padding = LAYERS[name]
    assert kernels_of(check_layer(gpu, shape, kernel, dtype, ADJACENT, padding=padding)) == BOTH


@pytest.mark.parametrize("kernel", [(3, 3), (2, 7), (5, 2), (4, 4)], ids=str)
def test_the_weight_gradient_of_a_smaller_filter_does_too(gpu, kernel):
    dy, x, weight, _ = make_layer((7, 16, 7, 7), kernel, f16, ADJACENT, padding="same")
    choices = []
    with hooks.observe_calls(choices.append):
        dw = gpu(pk.depthwise_conv_grad_weight, x, dy, weight.shape, padding="same", dtype=f32)
    assert "mma_patches_grad_weight" in kernels_of(choices)
    assert_close(dw, reference.gradients(dy, x, weight, padding="same")[1], f32)


@pytest.mark.parametrize(
    ("name", "examples"),
    [("interpreter:sm_90", 15), pytest.param("gpu", 40, marks=pytest.mark.gpu)],
)
def test_any_mosaic_of_any_layer_matches_the_reference(force_mosaic, name, examples):
    @settings(max_examples=examples)
    @given(
        shape=st.tuples(
            st.integers(1, 7), st.sampled_from([16, 48]), st.integers(8, 13), st.integers(1, 36)
        ),
        kernel=st.sampled_from([(5, 5), (7, 7), (6, 5), (4, 7)]),
        padding=st.tuples(pairs(range(9)), pairs(range(9))),
        across=st.integers(1, 7),
        band=st.integers(1, 30),
    )
    def check(shape, kernel, padding, across, band):
        assume(min(np.add(shape[2:], np.sum(padding, 1)) - kernel) >= 0)
        force_mosaic(across, band)
        choices = check_layer(get_engine(name), shape, kernel, bf16, ADJACENT, padding=padding)
        assert "mma_patches_convolve" in kernels_of(choices)

    check()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("across", "band"), [(4, 1), (2, 6)])
def test_an_infinity_reaches_neither_the_next_image_nor_the_next_channel(
    force_mosaic, gpu, across, band
):
    force_mosaic(across, band)
    padding = (1, 3), (4, 2)
    dy, x, weight, bias = make_layer((4, 40, 9, 10), (5, 7), bf16, ADJACENT, padding=padding)
    x[0, 0, -1, -1], x[3, 35, 0, 0], x[1, 36, 5, 9] = np.inf, -np.inf, np.nan
    x[2, 33, 0, 0], dy[2, 39, 4, 4] = np.inf, np.inf
    check_every_pass(gpu, dy, x, weight, bias, padding=padding)
    options = {"padding": padding, "activation": "relu"}
    y = gpu(pk.depthwise_conv, x, weight, bias, **options)
    expected = reference.convolve(x, weight, bias, **options)
    np.testing.assert_allclose(y.astype(np.float64), expected, 4e-3, 1e-3)


def test_the_longest_band_loses_little_to_truncation(force_mosaic, gpu):
    (plan,) = plans(cuda_target(90), (4096, 64, 56, 56), 3, ORDERS["channels"], padding=1)[2:]
    force_mosaic(1, plan.launches[0].kernel.arguments[3].band_steps)
    dy, x, weight, _ = make_layer((1, 16, 192, 32), (3, 3), f16, ADJACENT, padding=1)
    dy, x = np.abs(dy) + 1, np.abs(x) + 1
    dw = gpu(pk.depthwise_conv_grad_weight, x, dy, weight.shape, padding=1, dtype=f32)
    np.testing.assert_allclose(dw, reference.gradients(dy, x, weight, padding=1)[1], 2e-5)


def test_every_plan_that_autotuning_may_choose_keeps_its_sums_short():
    plan = plans(cuda_target(90), (4096, 64, 56, 56), 7, ORDERS["channels"], padding=3)[2]
    mosaics = [each.launches[0].kernel.arguments[3] for each in (plan, *plan.alternatives())]
    assert len(set(mosaics)) == len(mosaics) > 1
    assert max(mosaic.band_steps for mosaic in mosaics) <= 96


def test_channels_that_are_not_aligned_go_to_other_kernels(gpu):
    choices = check_layer(gpu, (2, 16, 9, 10), (7, 7), bf16, ("channel slice",) * 2, padding=3)
    assert kernels_of(choices) & BOTH <= {"stage_finish_simt"}


def test_an_aligned_slice_leaves_its_neighbours_unread(gpu):
    dy, x, weight, bias = make_layer((3, 16, 9, 10), (5, 5), f16, padding=2)
    dy, x = (
        laid_out(np.pad(part, [(0, 0), *[(8, 8)] * 3], constant_values=np.nan), "channels")[
            :, 8:-8, 8:-8, 8:-8
        ]
        for part in (dy, x)
    )
    check_every_pass(gpu, dy, x, weight, bias, padding=2)


def test_an_image_has_the_same_bits_wherever_it_lies_in_the_batch(gpu):
    _, x, weight, _ = make_layer((1, 8, 9, 11), (7, 7), f16, padding=3)
    y = gpu(pk.depthwise_conv, laid_out(x.repeat(7, 0), "channels"), weight, padding=3)
    assert len({image.tobytes() for image in y}) == 1


@pytest.mark.parametrize(("capability", "kernel"), [(80, 5), (86, 7), (90, 7)])
def test_two_blocks_fit_a_processor_unspilled_and_fetch_whole_lines(assemble, capability, kernel):
    target = cuda_target(capability)
    forward, _, for_weights = plans(
        target, (64, 96, 56, 56), kernel, ORDERS["channels"], padding="same"
    )
    for plan in (forward, for_weights):
        function = plan.launches[0].trace(target).function
        assert function.name in BOTH
        assert target.resident_blocks(shared_bytes=function.local_bytes) == 2
        assert "cp.async.cg.shared.global.L2::128B" in ptx.ptx(function, target)
        assert re.search(r"\b0 bytes spill stores", assemble(function, target))
