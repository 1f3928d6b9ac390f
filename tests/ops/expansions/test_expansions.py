"""A dense layer and a depthwise one in one kernel, beside PyTorch's two layers in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from polykern import lang as kl
from polykern.backends.cpu import machines
from polykern.core.dtypes import as_dtype
from polykern.ops.expansions.api import forward
from polykern.ops.stages.stage import Result
from polykern.testing import Engine
from tests.support import guard_pages
from tests.support.dense_calls import LAST, PIXELS
from tests.support.emulated import aarch64_engine
from tests.support.processes import seeds
from tests.support.stage_calls import mean, stage_of

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def layers(x, first, bias, second, scale, *, stem, stride, pads, costly, threads=1):
    """The result, and its means. The stage between the layers does not map zero to zero."""
    dtype = as_dtype(x.dtype)
    stored, summed = Result(dtype, LAST), Result(kl.compute_dtype(dtype))
    between = stage_of(lambda u, a: [(kl.sigmoid(u) if costly else u + 1) * a], [x, x], [stored])
    last = stage_of(lambda z, a: [z * a, mean(z * a, PIXELS)], [x, x], [stored, summed])
    dense = (1 + stem,) * 2, ((int(stem),) * 2,) * 2, (1, 1)
    return forward(
        *(x, first, bias, scale, second, bias, scale),
        count=4,
        first=(("geometry", dense), ("after", between)),
        second=(("geometry", (stride, pads, (1, 1), "channels_first")), ("after", last)),
        threads=threads,
    )


def assert_exact(results, arrays, *, stem, stride, pads, costly):
    x, first, bias, second, scale = (it.double() for it in arrays)
    u = F.conv2d(x, first, bias, 1 + stem, int(stem))
    padded = F.pad((u.sigmoid() if costly else u + 1) * scale, [*pads[1], *pads[0]])
    z = F.conv2d(padded, second, bias, stride, groups=len(second)) * scale
    for found, wanted in zip(results, [z, z.mean(PIXELS, keepdim=True)], strict=True):
        allowed = TOLERANCES[arrays[0].dtype] * float(wanted.abs().max())
        torch.testing.assert_close(torch.as_tensor(found).double(), wanted, rtol=0, atol=allowed)


def drawn(shape, features, taps, stem=False, dtype=torch.float32):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    first = torch.randn(features, shape[1], *[1 + 2 * stem] * 2) / shape[1] ** 0.5
    others = torch.randn(features), torch.randn(features, 1, *taps), torch.randn(1, features, 1, 1)
    return [it.to(dtype) for it in (x, first, *others)]


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_layers_beside_guard_pages_in_any_bands(seed):
    random, levels = np.random.default_rng(seed), machines.host_levels()

    def two(*choices):
        return tuple(int(it) for it in random.choice(choices, 2))

    stem, dtype = seed % 3 == 1, [torch.float32, *TOLERANCES][random.integers(5)]
    taps, stride, pads = two(1, 2, 3, 3, 5, 7), two(1, 1, 2, 3), (two(0, 1, 2, 4), two(0, 1, 2))
    least = taps[0], taps[1] + 6 * stride[1]
    size = [(n + more) * (1 + stem) for n, more in zip(least, two(0, 1, 4, 9, 20), strict=True)]
    shape = random.choice([1, 3]), 3 if stem else random.choice([2, 7, 24]), *size
    arrays = drawn(shape, random.choice([17, 32, 72, 100]), taps, stem, dtype)
    options = {"stem": stem, "stride": stride, "pads": pads, "costly": bool(random.integers(2))}
    engine = guard_pages.GuardedEngine(levels[seed % len(levels)])
    engine.stand_in.side = random.choice(guard_pages.SIDES)
    with engine.running():
        whole, banded = (layers(*arrays, **options, threads=count) for count in (1, 12))
    assert_exact(whole, arrays, **options)
    assert all(map(torch.equal, whole, banded))


@pytest.mark.parametrize("where", ["neon", "interpreter:avx2"])
def test_on_neon_and_with_every_access_checked(where, tmp_path):
    arrays = drawn((1, 2, 4, 9), 18, (3, 3))
    options = {"stem": False, "stride": (1, 1), "pads": ((1, 1), (1, 1)), "costly": False}
    engine = aarch64_engine(tmp_path) if where == "neon" else Engine(where)
    results = engine(layers, *(it.numpy() for it in arrays), **options, threads=4)
    assert_exact(results, arrays, **options)
