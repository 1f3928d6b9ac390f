"""The tensor-core kernels with every kind of stage, against NumPy in float64."""

import numpy as np
import pytest

from polykern import lang as kl
from polykern.ops.dense.api import backward, forward
from polykern.ops.stages.stage import Result
from polykern.runtime import hooks
from polykern.testing import LAYOUTS, Engine
from tests.support.dense_calls import ALL, LAST, PIXELS, POINTWISE, convolved, windows
from tests.support.stage_calls import in_float64, mean, stage_of, total, variance

pytestmark = pytest.mark.standalone


@pytest.fixture(params=["interpreter:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    def call(op, *arguments, **options):
        choices = []
        with hooks.observe_calls(choices.append):
            results = Engine(request.param)(op, *arguments, **options)
        assert choices[0].planner.startswith(("thin", "small"))
        return results

    return call


def drawn(*shape, dtype=kl.f32, seed=0, layout="channels_last"):
    """Small integers, which every dtype and every sum of products holds exactly."""
    values = np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype.numpy)
    return LAYOUTS[layout](values) if layout else values


def assert_all_close(found, expected):
    for result, wanted in zip(found, expected, strict=True):
        rounded = wanted.astype(result.dtype).astype(np.float64)
        slack = 2e-6 * abs(wanted).max()
        np.testing.assert_allclose(result.astype(np.float64), rounded, rtol=0, atol=slack)


SHAPES = [
    (16, 96, 7),
    (144, 24, 5),
    (40, 296, 3),
    (200, 112, 4),
    (24, 24, 1),
    (328, 136, 2),
    (96, 40, 5),
    (24, 136, 4),
    (40, 48, 2),
]


@pytest.mark.parametrize(("channels", "features", "side"), SHAPES[:6])
def test_forward_with_a_norm_before_and_moments_after(run, channels, features, side):
    gated = channels % 16 == 0 or side == 4

    def before(x, scale, gate, *_):
        return [(x * scale + 1) * gate]

    def after(y, scale, gate, residual, shift):
        axes = PIXELS if gated else ALL
        return y + residual * shift, mean(y, axes), variance(y, axes)

    dtype = kl.f16 if side == 5 else kl.bf16
    x, weight = drawn(3, channels, side, 2 * side - 1, dtype=dtype), drawn(features, channels, 1, 1)
    residual = drawn(3, features, *x.shape[2:], dtype=dtype, seed=1)
    gate = drawn(3, channels, 1, 1, dtype=dtype) if gated else 2.0
    operands, bias = (
        (drawn(1, channels, 1, 1), gate, residual, drawn(1, features, 1, 1)),
        drawn(features),
    )
    results = Result(dtype, LAST), Result(kl.f32), Result(kl.f32)
    stages = {
        "before": stage_of(before, [x, *operands], results[:1], True),
        "after": stage_of(after, [x, *operands], results, True),
    }
    y = convolved(*in_float64(before, [x, *operands]), weight) + bias[:, None, None]
    found = run(forward, x, weight, bias, *operands, geometry=POINTWISE, **stages)
    assert_all_close(found, in_float64(after, [y, *operands]))


@pytest.mark.parametrize(("channels", "features", "side"), SHAPES)
def test_backward_with_all_three_stages(run, channels, features, side):
    def before_x(x, gate, *_):
        return [(x + 1) * gate]

    def before_dy(dy, gate, y, slope, x):
        return [dy + y * slope + 1]

    def after(dx, gate, y, slope, x):
        axes = PIXELS if side % 2 else ALL
        return dx * gate, total(dx * x, axes), total(dx, axes), total(x, axes)

    x = drawn(3, channels, side, 2 * side + 1, dtype=kl.bf16)
    dy, y = (drawn(3, features, *x.shape[2:], dtype=kl.bf16, seed=seed) for seed in (1, 2))
    weight, operands = (
        drawn(features, channels, 1, 1),
        (drawn(3, channels, 1, 1), y, drawn(1, features, 1, 1), x),
    )
    one, sums = [Result(kl.bf16, LAST)], [Result(kl.f32)] * 3
    stages = {
        function.__name__: stage_of(function, [x, *operands], results, True)
        for function, results in ((before_x, one), (before_dy, one), (after, one + sums))
    }
    (seen,), (pull,) = in_float64(before_x, [x, *operands]), in_float64(before_dy, [dy, *operands])
    dw = np.einsum("nfyx,ncyx->fc", pull, seen)[..., None, None]
    dx = convolved(pull, weight.swapaxes(0, 1))
    bias_dtype = kl.f32 if side == 3 else None
    found = run(
        backward, dy, x, weight, *operands, geometry=POINTWISE, bias_dtype=bias_dtype, **stages
    )
    assert_all_close([found[0], *found[2:]], [dw, *in_float64(after, [dx, *operands])])
    assert bias_dtype is None or (found[1] == pull.sum(ALL)).all()


@pytest.mark.parametrize(
    ("layout", "channels", "features", "taps", "geometry"),
    [
        (None, 3, 32, (3, 3), ((2, 2), ((1, 1), (0, 1)), (1, 1))),
        ("channels_last", 3, 96, (4, 4), ((4, 4), ((0, 0), (0, 0)), (1, 1))),
        ("channels_last", 3, 64, (7, 7), ((2, 2), ((3, 3), (3, 3)), (1, 1))),
        ("sliced", 5, 8, (2, 3), ((1, 2), ((2, 0), (1, 1)), (2, 1))),
        ("channels_last", 10, 16, (1, 1), POINTWISE),
    ],
)
def test_a_stem_reads_float32_in_any_order(run, layout, channels, features, taps, geometry):
    x, weight = drawn(2, channels, 13, 18, layout=layout), drawn(features, channels, *taps)
    y = convolved(x, weight, geometry)
    assert_all_close(run(forward, x, weight, None, geometry=geometry, dtype=kl.bf16), [y])
    dy = drawn(*y.shape, dtype=kl.bf16)
    dw = np.einsum("ncyxij,nfyx->fcij", windows(x, taps, geometry), dy.astype(np.float64))
    found = run(backward, dy, x, weight, geometry=geometry, needed=(False, True))
    assert_all_close(found[:1], [dw])


def test_a_stem_over_several_tiles_with_its_moments(run):
    def after(y):
        return y, mean(y, ALL), variance(y, ALL)

    geometry, results = (
        ((2, 2), ((1, 1), (1, 1)), (1, 1)),
        [Result(kl.f16, LAST), *[Result(kl.f32)] * 2],
    )
    x, weight, bias = drawn(2, 3, 35, 37, dtype=kl.f16), drawn(40, 3, 3, 3), drawn(40)
    y = convolved(x, weight, geometry) + bias[:, None, None]
    found = run(forward, x, weight, bias, geometry=geometry, after=stage_of(after, [x], results))
    assert_all_close(found, after(y))
    x[1, 2, 34, 34] = np.inf
    (y,) = run(forward, x, weight, bias, geometry=geometry)
    assert np.argwhere(~np.isfinite(y).all(1)).tolist() == [[1, 17, 17]]


def test_other_layouts_and_sums_go_through_passes_of_their_own(run):
    def after(y):
        return y, total(y, (1,))

    x, weight = drawn(2, 16, 5, 6, dtype=kl.bf16, layout=None), drawn(8, 16, 1, 1)
    stage = stage_of(after, [x], [Result(kl.f32)] * 2)
    found = run(forward, x, weight, None, geometry=POINTWISE, after=stage)
    assert_all_close(found, after(convolved(x, weight)))


def test_a_nan_reaches_only_its_own_pixel_and_channel(run):
    x, weight = drawn(1, 24, 3, 7, dtype=kl.bf16), drawn(40, 24, 1, 1)
    x[0, 23, 2, 6] = np.nan
    inverse = stage_of(lambda x: [1 / (x * x + x * 4)], [x], [Result(kl.bf16, LAST)])
    x = LAYOUTS["channels_last"](abs(x) + 1).astype(x.dtype)  # the stage is infinite at zero
    (y,) = run(forward, x, weight, None, geometry=POINTWISE, before=inverse)
    assert np.argwhere(~np.isfinite(y[0]).all(0)).tolist() == [[2, 6]]
    options = {"geometry": POINTWISE, "needed": (False, True), "before_x": inverse}
    dw = run(backward, drawn(1, 8, 3, 7, dtype=kl.bf16), x, weight[:8], **options)[0]
    assert np.flatnonzero(~np.isfinite(dw).all(0)).tolist() == [23]
