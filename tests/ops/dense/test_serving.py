"""The forward passes that only inference takes, beside PyTorch in float64: groups and Winograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polykern.backends.cpu import machines
from polykern.core.dtypes import as_dtype
from polykern.ops.dense.cpu import groups, winograd
from polykern.ops.stages.stage import Result
from polykern.testing import Engine
from tests.support import guard_pages
from tests.support.dense_calls import LAST
from tests.support.dense_tensors import TOLERANCES, laid_out
from tests.support.emulated import aarch64_engine
from tests.support.processes import seeds
from tests.support.stage_calls import stage_of

EVEN = (1, 1), ((1, 1), (1, 1)), (1, 1)


def with_residual(x, weight, bias, scale, other, *, geometry):
    op = winograd.forward if x.shape[1] == weight.shape[1] else groups.forward
    after = stage_of(lambda y, a, b: [y * a + b], [x] * 3, [Result(as_dtype(x.dtype), LAST)])
    return op(x, weight, bias, scale, other, geometry=geometry, after=after)[0]


def layer(x, weight, geometry):
    """The arguments, and what they should give."""
    (strides, (down, across), gaps), count = geometry, x.shape[1] // weight.shape[1]
    bias, scale = (torch.randn(len(weight)).to(x.dtype) for _ in range(2))
    padded = F.pad(x.double(), [*across, *down])
    y = F.conv2d(padded, weight.double(), bias.double(), strides, 0, gaps, count)
    other, scale = torch.randn_like(y).to(x.dtype), scale.view(1, -1, 1, 1)
    return (x, weight, bias, scale, other), y * scale.double() + other.double()


def assert_exact(found, wanted):
    allowed = TOLERANCES[found.dtype] * float(wanted.abs().max())
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=allowed)


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_layers_beside_guard_pages(seed):
    random, levels = np.random.default_rng(seed), machines.host_levels()

    def two(*choices):
        return tuple(int(it) for it in random.choice(choices, 2))

    dtype = [torch.float32, *list(TOLERANCES)[seed % 2 == 0 :]][random.integers(4)]
    if seed % 2:
        count, channels = random.choice([2, 3, 7]), random.choice([2, 5, 8, 24])
        shape = count * random.choice([3, 8, 16, 24, 70]), channels, *two(1, 2, 3, 3)
        strides, gaps = two(1, 1, 2), two(1, 1, 2)
    else:
        count, shape, strides, gaps = 1, (*two(16, 21, 48, 83), 3, 3), (1, 1), (1, 1)
    geometry = strides, (two(0, 1, 3), two(0, 1, 2)), gaps
    x = torch.randn(random.choice([1, 3]), count * shape[1], *two(5, 8, 13, 20)).to(dtype)
    weight = laid_out(torch.randn(shape).to(dtype) / 8, random)
    arguments, wanted = layer(laid_out(x, random), weight, geometry)
    engine = guard_pages.GuardedEngine(levels[-1 - seed // 2 % len(levels)])
    engine.stand_in.side = random.choice(guard_pages.SIDES)
    with engine.running():
        assert_exact(with_residual(*arguments, geometry=geometry), wanted)


@pytest.mark.parametrize("weight", [(9, 8, 3, 3), (12, 4, 3, 3)], ids=["winograd", "groups"])
def test_neon(weight, tmp_path):
    arguments, wanted = layer(torch.randn(1, 8, 7, 8), torch.randn(weight), EVEN)
    arrays = (it.numpy() for it in arguments)
    found = aarch64_engine(tmp_path)(with_residual, *arrays, geometry=EVEN)
    assert_exact(torch.as_tensor(found), wanted)


def test_winograd_is_as_exact_as_stock_and_a_nan_reaches_no_further():
    x, weight = torch.randn(1, 128, 12, 12).relu(), torch.randn(32, 128, 3, 3)
    x[0, 3, 4, 7] = torch.nan
    exact, stock = F.conv2d(x.double(), weight.double(), padding=1), F.conv2d(x, weight, padding=1)
    with Engine("cpu").running():
        (found,) = winograd.forward(x, weight, None, geometry=EVEN)
    assert torch.equal(found.isnan(), stock.isnan())
    ours, theirs = ((it - exact).square().nanmean().sqrt() for it in (found, stock))
    assert ours <= 2 * theirs
