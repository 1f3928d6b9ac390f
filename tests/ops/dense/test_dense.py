"""Dense layers on a CPU beside PyTorch in float64, with every array hard against a guard page."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polykern import lang as kl
from polykern.backends.cpu import machines
from polykern.core.dtypes import as_dtype
from polykern.ops.dense.api import backward, forward
from polykern.ops.stages.stage import Result
from polykern.testing import Engine
from tests.support import guard_pages
from tests.support.dense_calls import POINTWISE, dense_layer, judge_of_layer, layer_call
from tests.support.dense_tensors import TOLERANCES, laid_out
from tests.support.emulated import aarch64_engine
from tests.support.processes import seeds
from tests.support.stage_calls import mean, stage_of


def convolved(x, weight, bias, geometry):
    x, weight, bias = x.double(), weight.double(), None if bias is None else bias.double()
    if x.ndim == 2:
        return F.linear(x, weight, bias)
    strides, pads, dilations = geometry
    padded = F.pad(x, [pad for pair in reversed(pads) for pad in pair])
    return getattr(F, f"conv{len(pads)}d")(padded, weight, bias, strides, 0, dilations)


@pytest.mark.parametrize("seed", seeds(6, 400))
def test_random_layers(seed):
    random = np.random.default_rng(seed)
    levels, rank = machines.host_levels(), (2, 0, 2, 1, 2, 3)[seed % 6]

    def some(*choices):
        return [int(random.choice(choices)) for _ in range(rank)]

    dtype = [*TOLERANCES, torch.float32][random.integers(5)]
    taps = some(1, 1, 2, 3) if random.integers(2) else some(1)
    strides, dilations = some(1, 1, 2), some(1, 1, 1, 2)
    pads = (
        zip(some(0, 1, 2), some(0, 1), strict=True) if max(taps, default=1) > 1 else [(0, 0)] * rank
    )
    geometry = tuple(strides), tuple(pads), tuple(dilations)
    size = [
        gap * (n - 1) + more
        for gap, n, more in zip(dilations, taps, some(1, 2, 7, 12), strict=True)
    ]
    channels, features = random.choice([1, 3, 8, 37]), random.choice([1, 5, 16, 24, 67, 160])
    x = laid_out(torch.randn(random.choice([1, 2, 9]), channels, *size).to(dtype), random)
    weight = torch.randn(features, channels, *taps) / math.sqrt(channels * math.prod(taps))
    weight, bias = laid_out(weight.to(dtype), random), torch.randn(features).to(dtype)
    bias = bias if random.integers(3) else None
    engine = guard_pages.GuardedEngine(levels[seed % len(levels)])
    engine.stand_in.side = random.choice(guard_pages.SIDES)
    with engine.running():
        (y,) = forward(x, weight, bias, geometry=geometry)
        dy = laid_out(torch.randn(y.shape).to(dtype), random)
        gradients = backward(dy, x, weight, geometry=geometry, bias_dtype=as_dtype(dtype))
    assert_exact([y, *gradients], x, weight, bias, dy, geometry)


def assert_exact(results, x, weight, bias, dy, geometry):
    """Of y, dw, db and dx."""
    zeros = torch.zeros(len(weight)) if bias is None else bias
    leaves = [it.double().cpu().requires_grad_() for it in (weight, zeros, x)]
    y = convolved(leaves[2], *leaves[:2], geometry)
    expected = y.detach(), *torch.autograd.grad(y, leaves, dy.double().cpu())
    for found, wanted in zip(results, expected, strict=True):
        allowed = TOLERANCES[x.dtype] * float(wanted.abs().max())
        torch.testing.assert_close(found.double().cpu(), wanted, rtol=0, atol=allowed)


@pytest.mark.parametrize("shape", [(3, 40, 24, 24), (2, 3, 40, 40)], ids=["1x1", "stem"])
def test_sums_over_many_blocks_and_groups_of_pixels(shape):
    taps = 1 if shape[1] > 3 else 3
    x, weight = torch.randn(shape), torch.randn(100, shape[1], taps, taps)
    geometry = (1, 1), ((taps // 2,) * 2,) * 2, (1, 1)
    (y,) = forward(x, weight, None, geometry=geometry)
    gradients = backward(y, x, weight, geometry=geometry, bias_dtype=kl.f32)
    assert_exact([y, *gradients], x, weight, None, y, geometry)


@pytest.mark.parametrize(
    ("dtype", "channels", "features"), [(torch.float32, 34, 20), (torch.bfloat16, 18, 52)]
)
def test_steps_of_two_elements_beside_guard_pages(dtype, channels, features):
    x = torch.randn(2, 9, 15, channels).to(dtype).movedim(-1, 1)
    weight, bias = torch.randn(features, channels, 1, 1).to(dtype), torch.randn(features).to(dtype)
    with guard_pages.GuardedEngine(machines.host_levels()[-1]).running():
        (y,) = forward(x, weight, bias, geometry=POINTWISE)
        gradients = backward(y, x, weight, geometry=POINTWISE, bias_dtype=as_dtype(dtype))
    assert_exact([y, *gradients], x, weight, bias, y, POINTWISE)


def test_the_interpreter_has_the_same_dot_products():
    case = layer_call(kl.bf16, (2, 18, 3, 3), 16, before="nothing", after="nothing")
    judge_of_layer(case)(
        Engine("interpreter:avx512bf16")(dense_layer, *case.arguments, **case.options)
    )


def test_moments_over_groups_of_blocks_and_overlapping_vectors():
    case = layer_call(kl.f32, (3, 6, 41, 43), 70, before="nothing", after="moments")
    judge_of_layer(case)(Engine("cpu")(dense_layer, *case.arguments, **case.options))


@pytest.mark.parametrize(
    "layer", [((2, 34, 5, 7), 6), ((1, 3, 9, 11), 22, 3, 2)], ids=["1x1", "stem"]
)
def test_neon(layer, tmp_path):
    case = layer_call(kl.f32, *layer, before="channel", after="moments")
    judge_of_layer(case)(aarch64_engine(tmp_path)(dense_layer, *case.arguments, **case.options))


@pytest.mark.parametrize("rank", [0, 2])
def test_the_general_kernels_serve_any_device(rank):
    x, weight, bias = torch.randn(2, 3, *[5] * rank), torch.randn(2, 3, *[2] * rank), torch.randn(2)
    geometry = (2, 1)[:rank], ((1, 0), (0, 2))[:rank], (1, 2)[:rank]
    with Engine("interpreter:sm_75").running():
        (y,) = forward(x, weight, bias, geometry=geometry)
        gradients = backward(y, x, weight, geometry=geometry, bias_dtype=kl.f32)
    assert_exact([y, *gradients], x, weight, bias, y, geometry)


@pytest.mark.parametrize("activation", ["cheap", "costly"])
def test_stages_before_and_after_with_padding_and_a_nan(activation):
    """A gate on the image, a norm and a residual on the result, and the result's mean."""
    x, gate = torch.randn(2, 6, 5, 5), torch.rand(2, 6, 1, 1)
    x[1, 0, 0, 0] = torch.nan
    weight, scale, residual = (
        torch.randn(20, 6, 3, 3),
        torch.rand(1, 20, 1, 1),
        torch.randn(2, 20, 5, 5),
    )
    geometry, real, last = ((1, 1), ((1, 1), (1, 1)), (1, 1)), as_dtype(x.dtype), (0, 2, 3, 1)
    ours, stock = (kl.abs, torch.abs) if activation == "cheap" else (kl.tanh, torch.tanh)

    def after(total, gate, scale, residual):
        y = ours(total * scale) + residual
        return y, mean(y, (2, 3))

    stages = {
        "before": stage_of(lambda x, gate: [x * gate + 1], [x, gate], [Result(real, last)]),
        "after": stage_of(after, [x] * 4, [Result(real, last)] * 2),
    }
    results = forward(x, weight, None, gate, scale, residual, geometry=geometry, **stages)
    y = stock(convolved(x * gate + 1, weight, None, geometry) * scale).float() + residual
    expected = y, y.mean((2, 3), keepdim=True)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_float32_arrays_are_rounded_as_autocast_would():
    x, weight = torch.randn(5, 8), torch.randn(4, 8)
    (y,) = forward(x, weight, None, geometry=((), (), ()), dtype=kl.bf16)
    assert torch.equal(y, (x.bfloat16().double() @ weight.bfloat16().double().T).bfloat16())
