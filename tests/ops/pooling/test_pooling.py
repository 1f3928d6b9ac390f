"""Both passes of pooling against PyTorch, on borders, ties and values that are not finite."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polykern.ops.pooling import api
from polykern.ops.pooling.windows import Axis, Pool

CASES = [
    ((2, 8, 7, 6), Pool((Axis(3, 2, 1),) * 2, is_max=True)),
    ((1, 3, 9), Pool((Axis(2, 3, 1),), is_max=True, ceil_mode=True)),
    ((1, 2, 4, 5), Pool((Axis(7, 1, 3), Axis(5, 1, 2)), is_max=True)),
    ((2, 12, 6, 5), Pool((Axis(3, 2, 1),) * 2, False, ceil_mode=True, counts_padding=False)),
    ((1, 4, 3, 4, 6), Pool((Axis(2, 2, 0), Axis(1, 1, 0), Axis(3, 2, 1)), False, ceil_mode=True)),
]


def reference(x, pool):
    window = list(zip(*pool.axes, strict=True))
    if pool.is_max:
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, *window, ceil_mode=pool.ceil_mode)
    return getattr(F, f"avg_pool{x.ndim - 2}d")(x, *window, pool.ceil_mode, pool.counts_padding)


@pytest.mark.parametrize(("shape", "pool"), CASES)
def test_results_and_gradients(engine, shape, pool):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 3, (shape[0], *shape[2:], shape[1])).astype(np.float32)
    x[0, ..., 0], x.flat[-1], x.flat[x.size // 2 + 1] = -np.inf, np.nan, np.inf
    x = np.moveaxis(x, -1, 1)
    leaf = torch.tensor(x).contiguous().requires_grad_()
    expected = reference(leaf, pool)
    dy = rng.normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(dy))
    y, winners = engine(api.forward, x, pool=pool, keeps_winners=pool.is_max)
    (dx,) = engine(api.backward, dy, winners, pool=pool, sizes=shape[2:])
    np.testing.assert_allclose(y, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(dx, leaf.grad, atol=1e-5)


def test_sizes_are_those_of_pytorch():
    for size, taps, stride, padding, ceil in itertools.product(
        range(5, 9), range(1, 6), range(1, 5), range(3), (False, True)
    ):
        if 2 * padding <= taps:
            pool = Pool((Axis(taps, stride, padding),), True, ceil)
            assert pool.result_sizes([size]) == reference(torch.zeros(1, 1, size), pool).shape[2:]
