"""Random dense layers with stages, forward and backward, and their reference in NumPy.

The data are small integers, so that a stage before a product is exact in every dtype.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polykern import lang as kl
from polykern.core.dtypes import as_dtype
from polykern.ops.dense.api import backward, forward
from polykern.ops.stages.stage import Result
from polykern.testing import LAYOUTS, Case
from polykern.testing.comparison import assert_agrees
from tests.support.random_calls import Dice
from tests.support.stage_calls import mean, stage_of, total, variance

POINTWISE = (1, 1), ((0, 0), (0, 0)), (1, 1)
LAST, PIXELS, ALL = (0, 2, 3, 1), (2, 3), (0, 2, 3)

# Each takes the value, and operands for each channel, each image and channel, and each element.
BEFORE = {
    "nothing": None,
    "channel": lambda x, scale, gate, other: [x * scale + 1],
    "gate": lambda x, scale, gate, other: [(x + 1) * gate],
    "element": lambda x, scale, gate, other: [x + other * scale + 1],
}
AFTER = {
    "nothing": None,
    "residual": lambda y, scale, gate, other: [y * scale * gate + other],
    "moments": lambda y, scale, gate, other: [y, mean(y, ALL) + scale, variance(y, ALL)],
    "image sums": lambda y, scale, gate, other: [y + 1, total(y * other, PIXELS), total(y, PIXELS)],
}


def windows(x, taps, geometry):
    strides, pads, gaps = geometry
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads])
    spans = [gap * (n - 1) + 1 for n, gap in zip(taps, gaps, strict=True)]
    steps = tuple(slice(None, None, step) for step in (*strides, *gaps))
    return sliding_window_view(padded, spans, PIXELS)[:, :, *steps]


def convolved(x, weight, geometry=POINTWISE):
    patches = windows(x, weight.shape[2:], geometry)
    return np.einsum("ncyxij,fcij->nfyx", patches, weight, optimize=True)


def dense_layer(x, weight, dy, *operands, geometry, before, after):
    """The results of `after` on y, dw, and if the layer is pointwise those of `after` on dx.

    The first three operands go with x, and the others with y.
    """

    def stage(function, first):
        own = lambda value, *rest: function(value, *rest[first : first + 3])  # noqa: E731
        dtype, sums = as_dtype(x.dtype), 2 * (function in (AFTER["moments"], AFTER["image sums"]))
        results = Result(dtype, LAST), *[Result(kl.compute_dtype(dtype))] * sums
        return function and stage_of(own, [x, *operands], results, dtype.is_half)

    first, last, has_dx = BEFORE[before], AFTER[after], geometry == POINTWISE
    stages = {"before": stage(first, 0), "after": stage(last, 3)}
    results = forward(x, weight, None, *operands, geometry=geometry, **stages)
    stages = {"before_x": stage(first, 0), "before_dy": stage(first, 3)}
    stages |= {"after": stage(last, 0)} if has_dx else {"needed": (False, True)}
    dw, _, *for_x = backward(dy, x, weight, *operands, geometry=geometry, **stages)
    return *results, dw, *for_x * has_dx


def _reference(x, weight, dy, *operands, geometry, before, after):
    first, last = (f or (lambda value, *_: [value]) for f in (BEFORE[before], AFTER[after]))
    (seen,), (pull,) = first(x, *operands[:3]), first(dy, *operands[3:])
    patches = windows(seen, weight.shape[2:], geometry)
    dw = np.einsum("ncyxij,nfyx->fcij", patches, pull, optimize=True)
    found = [*last(convolved(seen, weight, geometry), *operands[3:]), dw]
    if geometry == POINTWISE:
        found += last(convolved(pull, weight.swapaxes(0, 1)), *operands[:3])
    return tuple(found)


def layer_call(dtype, x_shape, features, taps=1, stride=1, **stages):
    geometry = (stride,) * 2, ((taps // 2,) * 2,) * 2, (1, 1)
    size = [(n + taps // 2 * 2 - taps) // stride + 1 for n in x_shape[2:]]
    y_shape, rng = (x_shape[0], features, *size), np.random.default_rng(0)

    def drawn(*shape, dtype=dtype):
        return LAYOUTS["channels_last"](rng.integers(-2, 3, shape).astype(dtype.numpy))

    real = kl.compute_dtype(dtype)
    operands = [
        array
        for shape in (x_shape, y_shape)
        for array in (drawn(1, shape[1], 1, 1, dtype=real), drawn(*shape[:2], 1, 1), drawn(*shape))
    ]
    weight = drawn(features, x_shape[1], taps, taps, dtype=real)
    return Case(drawn(*x_shape), weight, drawn(*y_shape), *operands, geometry=geometry, **stages)


def random_layer(seed):
    dice = Dice(f"dense_layer {seed}")
    taps, side = dice.pick((1, 1), (1, 9), (1, 9), (3, 9))
    channels = dice.pick(3, 8, 16, 40, 72, 200) if taps == 1 else dice.pick(1, 3, 5)
    shape = dice.size(9), channels, dice.size(side), dice.size(2 * side - 1)
    stages = {"before": dice.pick(*BEFORE), "after": dice.pick(*AFTER)}
    dtype, features = dice.pick(kl.bf16, kl.bf16, kl.f16, kl.f32), dice.pick(5, 8, 24, 48, 136)
    return layer_call(dtype, shape, features, taps, dice.pick(1, taps // 2 + 1), **stages)


def judge_of_layer(case):
    expected = _reference(*(array.astype(np.float64) for array in case.arguments), **case.options)
    return lambda results: assert_agrees(results, expected, 1e-5)
