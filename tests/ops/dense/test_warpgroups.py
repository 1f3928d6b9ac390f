"""The product on wgmma, with enough pixels that each warp takes several tiles."""

import numpy as np
import pytest

from polykern import lang as kl
from polykern.ops.dense.api import forward
from polykern.ops.stages.stage import Result
from polykern.runtime import hooks
from polykern.testing import LAYOUTS, Engine
from tests.support.dense_calls import ALL, LAST, PIXELS, POINTWISE, convolved
from tests.support.stage_calls import in_float64, stage_of, total

pytestmark = [pytest.mark.standalone, pytest.mark.filterwarnings("ignore:invalid value")]


@pytest.mark.parametrize(
    "engine", ["interpreter:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("channels", "features", "dtype", "weight_dtype", "order", "axes"),
    [
        (96, 264, kl.bf16, kl.bf16, "C", ALL),
        (328, 72, kl.f16, kl.f32, "F", PIXELS),
        (104, 216, kl.bf16, kl.bf16, "F", ALL),
    ],
    ids=str,
)
def test_two_results_and_a_sum(engine, channels, features, dtype, weight_dtype, order, axes):
    def drawn(*shape, dtype=dtype):
        values = np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype.numpy)
        return LAYOUTS["channels_last"](values)

    def after(y, saved, scale):
        return y, y * scale + saved, total(y * saved, axes)

    images = 60 if engine == "gpu" else 2
    x, bias = drawn(images, channels, 13, 23), drawn(1, features, 1, 1).ravel()
    weight = np.array(drawn(features, channels, 1, 1, dtype=weight_dtype), order=order)
    operands = drawn(images, features, 13, 23), drawn(1, features, 1, 1, dtype=kl.f32)
    if axes == PIXELS:  # so that only one image's sums are lost
        x[-1, -1, -1, -1], x[-1, 0, 0, 0] = np.inf, np.nan
    results = Result(dtype, LAST), Result(kl.f32, LAST), Result(kl.f32)
    options = {"geometry": POINTWISE, "after": stage_of(after, [x, *operands], results)}
    with hooks.observe_calls((choices := []).append):
        found = Engine(engine)(forward, x, weight, bias, *operands, **options)
    assert choices[0].plan.launches[0].kernel.kernel.name == "dense_warpgroups_simt"
    y = convolved(x, weight.astype(float)) + bias.astype(float)[:, None, None]
    for result, wanted in zip(found, in_float64(after, [y, *operands]), strict=True):
        np.testing.assert_array_equal(
            result.astype(float), wanted.astype(result.dtype).astype(float)
        )


@pytest.mark.parametrize(
    "engine", ["interpreter:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("channels", "features"), [(16, 72), (680, 112)])
def test_a_gate_before_it_and_a_residual_after(engine, channels, features):
    def drawn(*shape):
        values = np.random.default_rng(shape).integers(-2, 3, shape).astype(kl.bf16.numpy)
        return LAYOUTS["channels_last"](values)

    images, results = 90 if engine == "gpu" else 3, [Result(kl.bf16, LAST)]
    x, weight = drawn(images, channels, 9, 11), drawn(features, channels, 1, 1)
    operands = drawn(images, channels, 1, 1), drawn(images, features, 9, 11)
    stages = {
        "before": stage_of(lambda x, gate, residual: [x * gate], [x, *operands], results),
        "after": stage_of(lambda y, gate, residual: [y + residual], [x, *operands], results),
    }
    with hooks.observe_calls((choices := []).append):
        (found,) = Engine(engine)(forward, x, weight, None, *operands, geometry=POINTWISE, **stages)
    assert choices[0].plan.launches[0].kernel.kernel.name == "dense_warpgroups_simt"
    gate, residual = (each.astype(float) for each in operands)
    wanted = convolved(x * gate, weight.astype(float)) + residual
    np.testing.assert_array_equal(found.astype(float), wanted.astype(found.dtype).astype(float))
