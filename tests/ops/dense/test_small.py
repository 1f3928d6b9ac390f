"""The kernel for a gate's layers, on small integers, whose sums of products are exact."""

import numpy as np
import pytest

from polykern import lang as kl
from polykern.ops.dense.api import backward, forward
from polykern.ops.stages.stage import Result
from polykern.runtime import hooks
from polykern.testing import Engine
from tests.support.dense_calls import LAST, POINTWISE
from tests.support.stage_calls import in_float64, stage_of, total

pytestmark = [pytest.mark.standalone, pytest.mark.filterwarnings("ignore:invalid value")]

# The rows, the channels, the features and the dtype. Between them they take every tile.
LAYERS = [
    (5, 530, 6, kl.bf16),
    (33, 10, 140, kl.f16),
    (131, 32, 4, kl.f32),
    (1, 70, 33, kl.f64),
    (2, 1, 1, kl.bf16),
    (17, 24, 16, kl.bf16),
]


@pytest.fixture(params=["interpreter:sm_90", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    def call(op, *arguments, launches=1, **options):
        choices = []
        with hooks.observe_calls(choices.append):
            results = Engine(request.param)(op, *arguments, **options)
        kernels = [it.kernel.kernel.name for each in choices for it in each.plan.launches]
        assert "dense_small" in kernels and len(kernels) <= launches
        return results

    return call


def drawn(rows, columns, dtype, seed=0):
    values = np.random.default_rng([seed, rows, columns]).integers(-2, 3, (rows, columns, 1, 1))
    return values.astype(dtype.numpy)


def product(left, right):
    return (left[:, None] * right[None]).sum(2)


def assert_all_equal(found, expected):
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(
            result.astype(float), wanted.astype(result.dtype).astype(float)
        )


@pytest.mark.parametrize(("rows", "channels", "features", "dtype"), LAYERS, ids=str)
def test_forward_with_both_stages(run, rows, channels, features, dtype):
    def before(x, scale, residual, number):
        return [x * scale + 1]

    def after(y, scale, residual, number):
        return y, y * number + residual

    x, wide = drawn(rows, channels, dtype), kl.compute_dtype(dtype)
    x[-1, -1] = np.inf
    weight, bias = drawn(features, channels, wide), drawn(1, features, wide).ravel()
    operands = drawn(1, channels, wide), drawn(rows, features, dtype, 1), 2.0
    stages = {
        "before": stage_of(before, [x, *operands], [Result(dtype)]),
        "after": stage_of(after, [x, *operands], [Result(dtype), Result(wide)]),
    }
    y = product(*in_float64(before, [x, *operands]), weight) + bias[:, None, None]
    found = run(forward, x, weight, bias, *operands, geometry=POINTWISE, **stages)
    assert_all_equal(found, in_float64(after, [y, *operands]))


@pytest.mark.parametrize(("rows", "channels", "features", "dtype"), LAYERS, ids=str)
def test_backward_with_all_three_stages(run, rows, channels, features, dtype):
    def before_x(x, y, raw):
        return [x + 1]

    def before_dy(dy, y, raw):
        return [dy * y + 1]

    def after(dx, y, raw):
        return [dx * raw]

    x, dy, y = drawn(rows, channels, dtype), *(drawn(rows, features, dtype, n) for n in (1, 2))
    dy[0, 0] = np.inf
    weight, operands = drawn(features, channels, wide := kl.compute_dtype(dtype)), (y, x)
    functions = before_x, before_dy, after
    stages = {each.__name__: stage_of(each, [x, *operands], [Result(dtype)]) for each in functions}
    (seen,), (pull,) = in_float64(before_x, [x, *operands]), in_float64(before_dy, [dy, *operands])
    dw, dx = product(pull.swapaxes(0, 1), seen.swapaxes(0, 1)), product(pull, weight.swapaxes(0, 1))
    found = run(backward, dy, x, weight, *operands, geometry=POINTWISE, bias_dtype=wide, **stages)
    assert_all_equal(found, [dw, pull.sum(0).ravel(), *in_float64(after, [dx, *operands])])


@pytest.mark.parametrize(("channels", "features", "side"), [(1096, 24, 3), (40, 72, 7)])
def test_one_image_with_a_gate_and_a_residual(run, channels, features, side):
    def image(channels):
        rows = drawn(side * side, channels, kl.bf16)
        return rows.reshape(1, side, side, channels).transpose(0, 3, 1, 2)

    x, weight = image(channels), drawn(features, channels, kl.bf16)
    operands, results = (drawn(1, channels, kl.bf16), image(features)), [Result(kl.bf16, LAST)]
    stages = {
        "before": stage_of(lambda x, gate, residual: [x * gate], [x, *operands], results),
        "after": stage_of(lambda y, gate, residual: [y + residual], [x, *operands], results),
    }
    found = run(forward, x, weight, None, *operands, geometry=POINTWISE, **stages)
    gate, residual = (each.astype(float) for each in operands)
    assert_all_equal(found, [product(x * gate, weight) + residual])


@pytest.mark.parametrize("images", [1, 2])
def test_a_weight_too_deep_for_shared_memory_with_a_gate_and_pooling(run, images):
    x = drawn(images * 6, 2720, kl.bf16).reshape(images, 2, 3, -1).transpose(0, 3, 1, 2)
    weight, gate = drawn(16, 2720, kl.bf16), drawn(images, 2720, kl.bf16)
    stages = {
        "before": stage_of(lambda x, gate: [x * gate], [x, gate], [Result(kl.bf16, LAST)]),
        "after": stage_of(lambda y, gate: [total(y, (2, 3))], [x, gate], [Result(kl.f32)]),
    }
    found = run(forward, x, weight, None, gate, geometry=POINTWISE, launches=4, **stages)
    assert_all_equal(found, [total(product(x * gate.astype(float), weight), (2, 3))])


def test_a_linear_layer_rounds_float32_arrays_and_may_be_followed_by_sums(run):
    x, weight = (drawn(*shape, kl.f32)[..., 0, 0] for shape in ((7, 9), (5, 9)))
    after = stage_of(lambda y: (y, total(y, (0,))), [x], [Result(kl.bf16), Result(kl.f32)])
    options = {"geometry": ((), (), ()), "dtype": kl.bf16, "after": after, "launches": 3}
    found = run(forward, x * 1.001, np.asfortranarray(weight) * 1.001, None, **options)
    assert_all_equal(found, [y := x @ weight.T, y.sum(0, keepdims=True)])


@pytest.mark.parametrize("needed", [(True, False), (False, True)])
def test_one_gradient_alone(run, needed):
    dy, x, weight = (drawn(*shape, kl.f32) for shape in ((7, 5), (7, 9), (5, 9)))
    dw, db, dx = run(backward, dy, x, weight, geometry=POINTWISE, needed=needed)
    assert (db, dw if needed[0] else dx) == (None, None)
    factors = (dy, weight.swapaxes(0, 1)) if needed[0] else (dy.swapaxes(0, 1), x.swapaxes(0, 1))
    assert_all_equal([dx if needed[0] else dw], [product(*factors)])
