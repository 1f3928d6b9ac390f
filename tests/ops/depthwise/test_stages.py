"""Every kind of stage on every family: on borders, on tails and beside non-finite values."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.core.dtypes import as_dtype, bf16, f32, i64
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ops.depthwise import fused, reference
from polykern.ops.stages.stage import Result
from polykern.runtime import hooks
from tests.support.depthwise_families import LAYERS, every_schedule
from tests.support.depthwise_layers import TOLERANCES, kernels_of
from tests.support.stage_calls import in_float64, mean, stage_of, total, variance

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def where(condition, chosen, other):
    return (np.where if isinstance(chosen, np.ndarray) else kl.where)(condition, chosen, other)


def leaky(z):
    return where(z > 0, z, z * 0.25)


def stored(z, dtype):
    """As it is once it has been written."""
    if isinstance(z, np.ndarray):
        return z.astype(dtype.numpy).astype(float)
    return z.to(dtype).to(f32)


def norm(z, scale, shift):
    """It is not zero at zero, so it would show if the padding passed through it."""
    return leaky(z * scale + shift)


def per_channel(array, count):
    """Few bits, so that a norm of a 16-bit input with few bits is exact, rounded or not."""
    shape = (count, 1, array.shape[1], *[1] * (array.ndim - 2))
    return list(np.random.default_rng(1).choice([-2, -0.5, 0.5, 1], shape).astype("f4"))


def arrays_of(layer):
    dy, x, weight, bias = layer.arrays()
    x[...] = np.round(x.astype("f4") * 4) / 4
    x[0, 0].flat[-1], x[1, 2].flat[0] = np.inf, np.nan
    return dy, x, weight, bias


def geometry_of(layer):
    options = layer.options
    return (
        options.get("stride", 1),
        options["padding"],
        options.get("dilation", 1),
        "channels_first",
    )


def like(array, dtype=None):
    order = np.argsort(np.negative(array.strides), kind="stable")
    return Result(dtype or as_dtype(array.dtype), tuple(order.tolist()))


def assert_all_close(results, expected, dtype):
    """An infinity may become a NaN, but spreads to no other element, channel or image."""
    for actual, wanted in zip(results, expected, strict=True):
        actual, finite = actual.astype(float), np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        scale = np.abs(wanted[finite]).max(initial=1)
        np.testing.assert_allclose(actual[finite], wanted[finite], 0, 2 * TOLERANCES[dtype] * scale)


def check_forward(engine, layer, operands, after, results, before=None):
    """Gives the names of the kernels that ran."""
    dy, x, weight, bias = arrays_of(layer)
    seen = in_float64(before, [x, *operands]) if before else x
    expected = in_float64(
        after, [reference.convolve(seen, weight, bias, **layer.geometry), *operands]
    )
    stages = {
        "before": before and stage_of(before, [x, *operands], [like(x)]),
        "after": stage_of(after, [dy, *operands], results),
    }
    choices = []
    with hooks.observe_calls(choices.append):
        found = engine(
            fused.forward, x, weight, bias, *operands, geometry=geometry_of(layer), **stages
        )
    assert_all_close(found, expected, layer.dtype)
    return kernels_of(choices) - {"pack_filters"}


@every_schedule()
def test_a_scale_for_each_channel_is_applied_in_the_kernel(engine, layer):
    def after(z, scale, shift, slope):
        return (norm(z, scale * slope, shift),)

    y = layer.arrays()[0]
    (kernel,) = check_forward(engine, layer, [*per_channel(y, 2), 1.5], after, [like(y)])
    assert kernel in (f"{layer.kernels}_convolve", f"{layer.kernels}_forward")


@every_schedule()
def test_a_norm_before_and_moments_after(engine, layer):
    """The mean is far from zero, where plain sums of squares would lose the variance."""
    y, x = layer.arrays()[:2]
    axes, far = (0, *range(2, y.ndim)), 300 * (layer.dtype is f32)

    def after(z, scale, shift, running):
        z = stored(z, layer.dtype)
        return z, variance(z + far, axes), running * 0.5 + mean(z, axes)

    operands = [*per_channel(x, 2), *per_channel(y, 1)]
    results = like(y), Result(f32), Result(f32, into=3)
    check_forward(engine, layer, operands, after, results, lambda x, a, b, _: norm(x, a, b))


@every_schedule()
def test_pooling_and_an_operand_for_each_element(engine, layer):
    y = layer.arrays()[0]

    def after(z, residual):
        z = stored(leaky(z) + residual, layer.dtype)
        return z, mean(z, tuple(range(2, y.ndim)))

    check_forward(engine, layer, [y], after, [like(y), Result(f32)])


@every_schedule()
def test_the_gradients_of_a_layer_between_two_norms(engine, layer):
    check_backward(engine, layer)


@every_schedule(["sliding"])
@pytest.mark.parametrize(
    ("size", "padding"), [((10, 12), 1), ((6, 14), "same"), ((2, 2), 1)], ids=str
)
def test_one_kernel_gives_a_strided_layer_s_gradients_and_sums(engine, layer, size, padding):
    strided = layer._replace(shape=(3, 12, *size), options={"stride": 2, "padding": padding})
    choices = []
    with hooks.observe_calls(choices.append):
        check_backward(engine, strided)
    assert "sliding_convolve" not in kernels_of(choices)


def check_backward(engine, layer):
    dy, x, weight, _ = arrays_of(layer)
    axes, operands = (0, *range(2, x.ndim)), [*per_channel(x, 2), *per_channel(dy, 1), x]

    def before_x(x, scale, shift, *_):
        return norm(x, scale, shift)

    def before_dy(dy, scale, shift, factor, x):
        return dy * factor

    def after(dx, scale, shift, factor, x):
        dx = stored(where(x * scale + shift > 0, dx, dx * 0.25), layer.dtype)
        return dx, total(dx, axes), total(dx * x, axes)

    seen = in_float64(before_dy, [dy, *operands]), in_float64(before_x, [x, *operands])
    dx, dw, db = reference.gradients(*seen, weight, **layer.geometry)
    found = engine(
        fused.backward,
        *(dy, x, weight, *operands),
        geometry=geometry_of(layer),
        bias_dtype=f32,
        before_x=stage_of(before_x, [x, *operands], [like(x)]),
        before_dy=stage_of(before_dy, [dy, *operands], [like(dy)]),
        after=stage_of(after, [x, *operands], [like(x), Result(f32), Result(f32)]),
    )
    assert_all_close(found, (dw, db, *in_float64(after, [dx, *operands])), layer.dtype)


@every_schedule(["channel_vectors, in pairs", "mma_patches"])
def test_stages_that_no_kernel_takes(engine, layer):
    y, x = layer.arrays()[:2]
    scale, gate = per_channel(y, 1)[0], x[..., :1, :1].astype("f4").round()

    def several(z, scale, gate, counter):
        return z * scale, z + 1, total(z, (1,)), counter + 1

    counter = np.zeros((1,) * 4, np.int64)
    results = like(y), like(y, f32), Result(f32), Result(i64, into=3)
    check_forward(
        engine, layer, [scale, gate, counter], several, results, lambda x, _, gate, n: x * gate
    )
    check_forward(engine, layer, [], lambda z: (mean(stored(z, bf16), (2, 3)),), [Result(f32)])
    check_forward(engine, layer, [scale], lambda z, s: (z / (s * s + 1) ** 0.5,), [like(y, f32)])


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], cuda_target(90)], ids=lambda t: t.name)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_a_common_layer_stores_no_normalised_activation(assemble, target, taps, stride):
    shapes = {"x": (64, 144, 56, 56), "scale": (1, 144, 1, 1), "shift": (1, 144, 1, 1)}
    x, *operands = (
        pk.View.dense(name, bf16 if name == "x" else f32, shape, (0, 2, 3, 1))
        for name, shape in shapes.items()
    )
    weight, result = pk.View.dense("weight", f32, (144, 1, taps, taps)), Result(bf16, x.order)
    call = fused.forward.declare(
        *(x, weight, None, *operands),
        geometry=(stride, taps // 2, 1, "channels_first"),
        before=stage_of(norm, [x, *operands], [result]),
        after=stage_of(
            lambda z: (z, variance(stored(z, bf16), (0, 2, 3))), [x], [result, Result(f32)]
        ),
    )
    plan = fused.forward.choose(call, target).plan
    assert plan.scratch_bytes < x.nbytes / 8
    convolution, _ = plan.launches[target.model == "simd" :]  # a CPU packs the filters first
    if target.model == "simt":
        assert " 0 bytes spill stores" in assemble(convolution.trace(target).function, target)


def test_bad_stages():
    dy, x, weight, _ = (layer := LAYERS["channel_vectors"]).arrays()
    options = {"geometry": geometry_of(layer)}
    with pytest.raises(ValueError, match="one new result, and no reduction"):
        summing = stage_of(lambda x: total(x, (0,)), [x], [Result(f32)])
        fused.forward(x, weight, None, before=summing, **options)
    with pytest.raises(ValueError, match="does not broadcast"):
        scaling = stage_of(lambda z, scale: z * scale, [dy, dy], [Result(f32)])
        fused.forward(x, weight, None, dy[:, 1:], after=scaling, **options)
    with pytest.raises(ValueError, match="must be channels_first"):
        fused.forward(x, weight, None, geometry=(1, 0, 1, "channels_last"))


def test_an_empty_batch_has_sums_of_zero(engine):
    x, weight = np.ones((0, 8, 5, 5), "f4"), np.ones((8, 1, 3, 3), "f4")
    after = stage_of(lambda z: (z, total(z, (0, 2, 3))), [x], [Result(f32)] * 2)
    y, sums = engine(
        fused.forward, x, weight, None, geometry=(1, 1, 1, "channels_first"), after=after
    )
    assert (y.shape, sums.ravel().tolist()) == (x.shape, [0] * 8)
