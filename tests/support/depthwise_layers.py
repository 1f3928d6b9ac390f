"""Making depthwise layers, checking them against the reference, and seeing their plans."""

import contextlib
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import polykern as pk
from polykern import testing
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.core.targets import cuda_target
from polykern.ops.depthwise import op, reference
from polykern.runtime import autotune, frontend, hooks
from polykern.testing.comparison import assert_agrees

ORDERS = {"planes": (0, 1, 2, 3), "channels": (0, 2, 3, 1)}
# Half a unit in the last place, and a little for the order of the sum.
TOLERANCES = {f16: 6e-4, bf16: 4e-3, f32: 2e-6, f64: 1e-14}
LAYOUTS = (
    "planes",
    "channels",
    "plane slice",
    "channel slice",
    "transposed",
    "reversed",
    "unaligned",
)


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert actual.dtype == dtype.numpy
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual.astype(np.float64), expected, 0, TOLERANCES[dtype] * scale)


def laid_out(values, layout):
    """The same (N, C, *size) values with other strides."""
    spatial = range(2, values.ndim)
    if layout == "reversed":
        return np.ascontiguousarray(values[:, ::-1, ..., ::-1])[:, ::-1, ..., ::-1]
    if layout == "unaligned":
        return np.append(values.ravel()[:1], values)[1:].reshape(values.shape)
    if layout.endswith("slice"):
        wider = np.pad(values, [(0, 0), (3, 2), *[(0, 0)] * len(spatial)], constant_values=np.nan)
        return laid_out(wider, layout.replace(" slice", "s"))[:, 3:-2]
    order = {"planes": (1, *spatial), "channels": (*spatial, 1), "transposed": (1, *spatial[::-1])}
    order = 0, *order[layout]
    return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))


def make_layer(shape, kernel, dtype=f32, layouts=("planes", "planes"), multiplier=1, **geometry):
    rng = np.random.default_rng(0)
    features = shape[1] * multiplier
    x, weight, bias = (
        rng.standard_normal(size).astype(dtype.numpy)
        for size in (shape, (features, 1, *kernel), features)
    )
    dy = rng.standard_normal(reference.convolve(x, weight, **geometry).shape).astype(dtype.numpy)
    return laid_out(dy, layouts[1]), laid_out(x, layouts[0]), weight, bias


def check_layer(
    engine, shape, kernel, dtype=f32, layouts=("planes",) * 2, multiplier=1, **geometry
):
    """Checks every pass, at any rank and with any activation, and returns the planners' choices."""
    dy, x, weight, bias = make_layer(shape, kernel, dtype, layouts, multiplier, **geometry)
    choices = []
    with hooks.observe_calls(choices.append):
        y = engine(pk.depthwise_conv, x, weight, bias, **geometry)
        gradients = engine(pk.depthwise_conv_backward, dy, x, weight, bias, **geometry)
    assert_close(y, reference.convolve(x, weight, bias, **geometry), dtype)
    for pair in zip(gradients, reference.gradients(dy, x, weight, bias, **geometry), strict=True):
        assert_close(*pair, dtype)
    return choices


def pairs(values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def check_transposed(
    engine, shape, kernel, dtype=f32, layouts=("planes",) * 2, multiplier=1, **how
):
    """Checks every pass, and returns the planners' choices."""
    draw = testing.Draw(dtype, 0)
    x, weight = laid_out(draw(*shape), layouts[0]), draw(shape[1], multiplier, *kernel)
    arguments, choices = (x, weight, draw(shape[1] * multiplier)), []
    expected = reference.transpose(*arguments, **how)
    dy = laid_out(draw(*expected.shape), layouts[1])
    with hooks.observe_calls(choices.append):
        y = engine(pk.depthwise_conv_transpose, *arguments, **how)
        gradients = engine(pk.depthwise_conv_transpose_backward, dy, *arguments, **how)
    assert [array.dtype for array in (y, *gradients)] == [dtype.numpy] * 4
    expected = expected, *reference.transpose_gradients(dy, *arguments, **how)
    assert_agrees((y, *gradients), expected, None)
    return choices


def kernels_of(choices):
    return {launch.kernel.kernel.name for choice in choices for launch in choice.plan.launches}


@contextlib.contextmanager
def last_alternatives():
    """Runs the last of each plan's alternatives, and lists how many each plan that has any had."""
    counts = []

    def last(plan):
        others = list(plan.alternatives()) if plan.alternatives else []
        counts.extend([len(others)] * bool(others))
        return others[-1] if others else plan

    frontend.forget_calls()
    with mock.patch.object(autotune, "fastest", last):
        yield counts
    frontend.forget_calls()


def choices_for(shape, kernel, layout, dtype=bf16, capability=90, multiplier=1, **options):
    """Those of the forward pass and of each part of the backward, from metadata alone."""
    order = (0, *range(2, len(shape)), 1) if layout == "channels" else None
    x = pk.View.dense("x", dtype, shape, order)
    weight = pk.View.dense("weight", dtype, (shape[1] * multiplier, 1, *kernel))
    geometry = options.get("stride", 1), "same", options.get("dilation", 1), "channels_first"
    chosen = {"geometry": geometry, "activation": options.get("activation")}
    forward, target = op.activated.declare(x, weight, **chosen), cuda_target(capability)
    dy = pk.View.dense("dy", dtype, forward.outputs.shape, order)
    backward = op.backward.choose(op.backward.declare(dy, x, weight, **chosen), target)
    return [op.forward.choose(forward, target), *backward.parts]


def on_gpu(shape, kernel, dtype, layout, **options):
    """Inputs, our results and PyTorch's in float64, at a size that NumPy would be slow for."""
    import torch

    torch.manual_seed(0)
    order = torch.channels_last if layout == "channels" else torch.contiguous_format
    x, weight, bias = (
        torch.randn(size, device="cuda").to(getattr(torch, dtype.name))
        for size in (shape, (shape[1], 1, *kernel), shape[1])
    )
    x = x.contiguous(memory_format=order)
    wide = [array.double().requires_grad_() for array in (x, weight, bias)]
    expected = torch.conv2d(*wide, groups=shape[1], **options)
    dy = torch.randn_like(expected).to(x.dtype, memory_format=order)

    def run():
        y = pk.depthwise_conv(x, weight, bias, **options)
        return y, *pk.depthwise_conv_backward(dy, x, weight, bias, **options)

    return run, (expected.detach(), *torch.autograd.grad(expected, wide, dy.double()))


def plans(target, shape, kernel, order, dtype=bf16, stride=1, padding=0):
    """The plan of each pass, from metadata alone."""
    geometry = {"geometry": (stride, padding, 1, "channels_first")}
    x = pk.View.dense("x", dtype, shape, order)
    weight = pk.View.dense("weight", dtype, (shape[1], 1, kernel, kernel))
    forward = op.forward.declare(x, weight, **geometry)
    dy = pk.View.dense("dy", dtype, forward.outputs.shape, order)
    return [
        op.forward.choose(forward, target).plan,
        op.grad_input.choose(op.grad_input.declare(dy, weight, x, **geometry), target).plan,
        op.grad_weight.choose(op.grad_weight.declare(x, dy, weight, **geometry), target).plan,
    ]
