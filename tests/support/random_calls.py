"""Seeded random calls of every operator, all valid, at ragged sizes and in any layout."""

import math
import random
from functools import partial

import numpy as np

import polykern as pk
from polykern import lang as kl
from polykern.core.dtypes import FLOATS, KERNEL_DTYPES
from polykern.ops.depthwise import geometry, reference
from polykern.testing import LAYOUTS, Case

_MOST_ELEMENTS = 150_000
_METHODS = "nearest", "bilinear", "bicubic", "area", "lanczos"


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(64))
        self.dtype = self.choice(FLOATS).numpy
        self.layout = self.pick(None, None, None, "channels_last", "channels_last", "any")

    def pick(self, *choices):
        return self.choice(choices)

    def size(self, most):
        """Each order of magnitude is as likely as another. Some allow wide accesses."""
        size = round(max(most, 1) ** self.random())
        return size - size % 8 if size > 8 and self.random() < 0.35 else size

    def shape(self, *most, elements=_MOST_ELEMENTS):
        shape = [0] * len(most)
        for axis in self.sample(range(len(most)), len(most)):
            shape[axis] = self.size(min(most[axis], elements))
            elements //= shape[axis]
        return shape

    def array(self, *shape, dtype=None, low=-16, high=17):
        """Floats are eighths, which every dtype holds exactly."""
        dtype = np.dtype(dtype or self.dtype)
        values = self.numpy.integers(low, high, shape)
        return self.laid_out((values if dtype.kind in "biu" else values / 8).astype(dtype))

    def laid_out(self, array):
        kept = [name for name in LAYOUTS if "broadcast" not in name]
        layout = self.pick(None, *kept) if self.layout == "any" else self.layout
        return LAYOUTS[layout](array) if layout and array.size and array.ndim else array

    def some(self, chance, **options):
        return {name: value for name, value in options.items() if self.random() < chance}


# Depthwise convolution


def _layer(dice, transposed=False):
    """(dy, x, weight, bias), and the options."""
    rank, plain = dice.pick(1, 2, 2, 2, 3), dice.random() < 0.55
    sides = {1: (2, 4, 7, 31, 65), 2: (3, 3, 3, 5, 7, 9, 13, 31), 3: (3, 3, 5)}[rank]
    taps = [dice.pick(*sides)] * rank if plain else [dice.size(max(sides)) for _ in range(rank)]
    options, multiplier = {"padding": "same", **dice.some(0.2, stride=2)}, 1
    if not plain:
        pairs = tuple((dice.randrange(k + 1), dice.randrange(k + 1)) for k in taps)
        options = {"padding": dice.pick("same", "causal", pairs)}
        strides, gaps = ([dice.size(most) for _ in taps] for most in (dice.pick(3, 3, 10), 3))
        options |= dice.some(0.5, stride=strides, dilation=gaps)
        multiplier = dice.pick(1, 1, 2, 3)
    most = 3_000_000 // max(math.prod(taps), 20) // (8 if transposed else 1)
    batch, channels, *size = dice.shape(20, 150, *[(3000, 70, 12)[rank - 1]] * rank, elements=most)
    steps = options.get("stride", 1), options["padding"], options.get("dilation", 1)
    try:
        if transposed:
            out = [a.size for a in geometry.transposed_axes("", size, taps, *steps, 0)]
        else:
            out = [a.out for a in geometry.spatial_axes("", size, taps, *steps)]
    except ValueError:  # the filter does not fit
        return _layer(dice, transposed)
    features = channels * multiplier
    if batch * features * math.prod(out) > 4 * _MOST_ELEMENTS:
        return _layer(dice, transposed)
    weight = dice.array(*((channels, multiplier) if transposed else (features, 1)), *taps)
    dy, x = dice.array(batch, features, *out), dice.array(batch, channels, *size)
    return (dy, x, weight, dice.pick(None, dice.array(features))), options


def _activation(dice):
    return dice.some(0.25, activation=dice.choice(list(reference.ACTIVATIONS)))


def _conv(dice, backward=False, transposed=False):
    arrays, options = _layer(dice, transposed)
    return Case(*arrays[not backward :], **options, **({} if transposed else _activation(dice)))


def _grad_input(dice):
    (dy, x, weight, _), options = _layer(dice)
    return Case(dy, weight, x.shape, **options)


def _grad_weight(dice):
    (dy, x, weight, _), options = _layer(dice)
    return Case(x, dy, weight.shape, **options)


def _step(dice, backward=False):
    (batch, channels), taps = dice.shape(300, 600, elements=40_000), dice.pick(1, 2, 4, 4, 9, 70)
    features, past = channels * dice.pick(1, 1, 1, 3), (batch, channels, taps - 1)
    bias = dice.pick(None, dice.array(features))
    arrays = dice.array(batch, channels), dice.array(*past), dice.array(features, 1, taps), bias
    if backward:
        seeds = dice.array(batch, features), dice.pick(None, dice.array(*past))
        return Case(*seeds, *arrays, **_activation(dice))
    options = _activation(dice) | dice.some(0.4, inplace=True)
    if dice.random() < 0.3:
        indices = dice.numpy.permutation(batch + 1)[:batch] - 1
        options |= dice.some(0.5, state_indices=indices, positions=indices + 3)
        arrays = dice.array(batch, channels, dice.pick(1, 3, 11)), *arrays[1:]
    return Case(*arrays, **options)


def _causal(dice, backward=False):
    packing = dice.pick(None, "seq_idx", "cu_seqlens")
    rows, channels, tokens = dice.shape(
        1 if packing == "cu_seqlens" else 4, 300, 5000, elements=40_000
    )
    taps, features = dice.pick(1, 3, 4, 4, 4, 9), channels * dice.pick(1, 1, 1, 2)
    cuts = np.sort(dice.numpy.integers(0, tokens + 1, 3))
    options = {
        None: {},
        "seq_idx": {"seq_idx": np.tile(np.searchsorted(cuts, np.arange(tokens)) - 1, (rows, 1))},
        "cu_seqlens": {"cu_seqlens": np.r_[0, cuts, tokens]},
    }[packing]
    past = 4 if packing == "cu_seqlens" else rows, channels, taps - 1
    options |= _activation(dice) | dice.some(0.6, initial_state=dice.array(*past))
    x, bias = dice.array(rows, channels, tokens), dice.pick(None, dice.array(features))
    arrays = x, dice.array(features, 1, taps), bias
    if backward:
        seeds = dice.array(rows, features, tokens), dice.pick(None, dice.array(*past))
        return Case(*seeds, *arrays, **options)
    return Case(*arrays, **options, **dice.some(0.6, return_final_state=True))


# Elementwise functions


@pk.elementwise
def least_times(x, y):
    return kl.where(x < y, x, y) * y


def _operands(dice, count=2, dtypes=None):
    shape = dice.shape(*[2000] * dice.pick(0, 1, 2, 2, 3, 5))
    if dice.random() < 0.1:
        shape = [dice.pick(3, 4, 5) for _ in range(7)]
    arrays = [dice.array(*shape, dtype=dtypes and dice.choice(dtypes).numpy)]
    while len(arrays) < count:
        other = dice.pick(shape, [dice.pick(1, size) for size in shape[dice.pick(0, 1) :]])
        array = dice.array(*other, dtype=dtypes and dice.choice(dtypes).numpy)
        arrays.append(dice.pick(array, array.copy(order="F")))
    return [np.asarray(array) for array in arrays]


def _logical(dice, count=2):
    arrays = _operands(dice, count, KERNEL_DTYPES)
    return Case(*arrays, **dice.some(0.2, out=dice.laid_out(np.zeros(arrays[0].shape, bool))))


def _elementwise_backward(dice):
    x, y = _operands(dice)
    return Case(np.asarray(dice.array(*x.shape)), x, y)


# Repeating


def _counts(dice, length):
    counts = dice.numpy.integers(0, dice.pick(2, 4, 8, max(2, 3000 // length)), length)
    if dice.random() < 0.2:
        counts[dice.randrange(length)] = dice.size(20_000)
    return dice.laid_out(counts.astype(dice.pick("int64", "int64", "int32", "uint16")))


def _repeat(dice, backward=False):
    shape = dice.shape(*[30_000] * dice.pick(1, 2, 3), elements=30_000)
    axis, repeated = dice.randrange(len(shape)), list(shape)
    filling = np.full(shape[axis], 4 * _MOST_ELEMENTS // math.prod(shape))
    counts = dice.pick(dice.size(12), filling, *[_counts(dice, shape[axis])] * 2)
    repeated[axis] = total = int(np.broadcast_to(counts, shape[axis]).sum())
    if math.prod(repeated) > 4 * _MOST_ELEMENTS or not total:
        return _repeat(dice, backward)
    check = dice.pick(True, False)
    if backward:
        return Case(dice.array(*repeated), counts, axis, check=check)
    x = dice.array(*shape, dtype=dice.choice(KERNEL_DTYPES).numpy)
    return Case(x, counts, axis, check=check, output_size=total)


def _to_index(dice):
    counts = _counts(dice, dice.pick(dice.size(50_000), 65_536 + dice.size(50_000)))
    return Case(counts, output_size=int(counts.sum()), check=dice.pick(True, False))


# Sampling


def _pvals(dice):
    *batch, outcomes = dice.shape(*[40] * dice.pick(0, 1, 2), 20_000, elements=30_000)
    weights = dice.numpy.integers(0, 3, (*batch, outcomes))
    return dice.laid_out((weights / 2 ** (2 * outcomes).bit_length()).astype(dice.dtype))


def _multinomial(dice):
    pvals = _pvals(dice)
    each = dice.array(*pvals.shape[:-1], dtype="int32", low=0, high=1000)
    return Case(dice.pick(0, dice.size(2**53), np.asarray(each)), pvals, seed=dice.getrandbits(64))


def _categorical(dice):
    *batch, items = dice.shape(*[600] * dice.pick(0, 1, 1, 2), 300_000, elements=300_000)
    if dice.random() < 0.1:  # a CPU shares out only so long a row
        batch, items = [], 2**18 + dice.size(30_000)
    options = dice.some(0.4, replacement=True, logits=True, temperature=0.7)
    options |= dice.some(0.3, top_k=dice.size(items), top_p=dice.pick(0.3, 0.9))
    most = 60_000 // math.prod(batch)
    options |= dice.some(0.2, min_p=0.3, offset=5, return_logprobs=True)
    if dice.random() < 0.15:
        options |= {"top_k": dice.array(*batch, dtype="int32", low=-1, high=200), "min_p": 0.01}
    if "replacement" not in options:
        most = 1 if {"top_p", "min_p"} & {*options} else min(most, options.get("top_k", items))
    weights = dice.array(*batch, items, low=1, high=200)
    return Case(weights, dice.pick(1, dice.size(most), max(most, 1)), seed=1, **options)


def _filtered_probabilities(dice):
    *batch, items = dice.shape(*[600] * dice.pick(0, 1, 2), 40_000, elements=100_000)
    options = dice.some(0.4, logits=True, temperature=20.0, min_p=0.3)
    options |= dice.some(0.3, top_k=dice.size(items), top_p=dice.pick(0.3, 0.9))
    return Case(dice.array(*batch, items, low=1, high=200), **options)


# Images


_LAST = {"data_format": "channels_last"}


def _images(dice, dtype=None, batch=None):
    channels = dice.pick(1, 2, 3, 3, 3, 4, 5, 40)
    size = dice.shape(400, 400, elements=_MOST_ELEMENTS // 3 // channels)
    batch = dice.pick((), (1,), (3,)) if batch is None else batch
    dtype = dtype or dice.pick(np.uint8, dice.dtype)
    return dice.array(*batch, *size, channels, dtype=dtype, low=0, high=256)


def _resampling(dice):
    convention = dice.pick("pillow", "pillow", "pillow", "pillow12", "opencv", "corners")
    method = "bilinear" if convention == "corners" else dice.choice(_METHODS)
    return {"method": method, "convention": convention}


def _resize(dice):
    if dice.random() < 0.4:  # the same size, or half
        images, step = _images(dice, np.uint8), dice.pick(1, 2)
        size = [max(side // step, 1) for side in images.shape[-3:-1]]
        even = images[..., : size[0] * step, : size[1] * step, :]
        return Case(even, size, convention="opencv", **_LAST)
    if dice.random() < 0.15:  # many channels, which Pillow would take vertically first
        image = dice.array(20 + dice.size(40), dice.size(4), 40, dtype=np.uint8, low=0, high=256)
        return Case(image, dice.shape(9, 9, elements=80), **_LAST)
    return Case(_images(dice), dice.shape(200, 200, elements=4000), **_resampling(dice), **_LAST)


def _resize_grad(dice):
    dy = _images(dice, dice.dtype)
    shape = *dy.shape[:-3], *dice.shape(200, 200, elements=4000), dy.shape[-1]
    return Case(dy, shape, **_resampling(dice), **_LAST)


def _per_channel(dice, channels):
    return dice.pick(0.5, [dice.pick(0.25, 0.5, 2.0) for _ in range(channels)])


def _normalize(dice, backward=False):
    x, last = _images(dice, dice.dtype if backward else None), dice.pick(True, False)
    constants = [_per_channel(dice, x.shape[-1]) for _ in range(1 if backward else 2)]
    if last:
        return Case(x, *constants, data_format="channels_last")
    return Case(dice.laid_out(np.moveaxis(x, -1, -3).copy()), *constants)


def _preprocess(dice):
    images, size = _images(dice, batch=(3,)), dice.shape(100, 100, elements=3000)
    options = {"mean": _per_channel(dice, images.shape[-1]), "std": 0.25, **_resampling(dice)}
    options |= {"scale": 1 / 255, **_LAST}
    options |= dice.some(0.4, crop=[dice.size(side) for side in size], channels_last=True)
    options |= dice.some(0.3, flip=[True, False, True], dtype=dice.dtype.name)
    if dice.random() < 0.5:
        images = [image[dice.randrange(len(image)) :] for image in images]
        boxes = [(0, 0, dice.size(len(image)), dice.size(image.shape[1])) for image in images]
        overhanging = [(top - 2, left + 1, height, width) for top, left, height, width in boxes]
        options |= dice.pick({}, {"boxes": boxes}, {"boxes": overhanging, "fill": 7})
    if images[0].dtype == np.uint8 and images[0].shape[-1] in (1, 3):
        color = [("hue", 0.2), ("contrast", 1.5), ("saturation", 0.5)]
        options |= {"color": color} if options["convention"].startswith("pillow") else {}
    return Case(images, size, **options)


def _letterbox(dice):
    images, size = _images(dice, batch=(3,)), dice.shape(100, 100, elements=3000)
    options = dice.some(0.4, stride=8, upscale=False, flip=True, fill=7) | _resampling(dice)
    return Case(dice.pick(images, list(images)), size, scale=1 / 255, **options, **_LAST)


# Norms


def _norm(dice, name, backward=False):
    shape = dice.shape(9, 300, *[20] * dice.pick(0, 1, 2, 2, 3), elements=30_000)
    shape[0] += 2  # with two elements, a gradient is all cancellation
    options = dice.some(0.4, activation=dice.pick("silu", "gelu"), residual=dice.array(*shape))
    if name in ("layer_norm", "rms_norm"):
        options["axis"] = axis = dice.pick(1, -1)
        shape[axis] += 3
        leading, size = [], shape[axis]
    elif name == "group_norm":
        leading, size = [shape[1] // 4 + 1], (shape[1] // 4 + 1) * dice.pick(4, 5, 8)
        shape[1] = size
    else:
        size, options["training"] = shape[1], dice.random() < 0.7
        shape[0] += 5
        leading = [None] * 2 if options["training"] else [dice.array(size, low=1) for _ in "mv"]
    if "residual" in options:
        options["residual"] = dice.array(*shape)
    parameters = [dice.pick(None, dice.array(size), dice.array(size)) for _ in "wb"]
    arguments = dice.array(*shape), *leading, *parameters[: 1 if name == "rms_norm" else 2]
    return Case(*[dice.array(*shape)] * backward, *arguments, **options)


NORMS = "batch_norm", "layer_norm", "rms_norm", "group_norm"
MAKERS = {
    **{getattr(pk, name): partial(_norm, name=name) for name in NORMS},
    **{getattr(pk, f"{name}_backward"): partial(_norm, name=name, backward=True) for name in NORMS},
    pk.depthwise_conv: _conv,
    pk.depthwise_conv_backward: partial(_conv, backward=True),
    pk.depthwise_conv_grad_input: _grad_input,
    pk.depthwise_conv_grad_weight: _grad_weight,
    pk.depthwise_conv_transpose: partial(_conv, transposed=True),
    pk.depthwise_conv_transpose_backward: partial(_conv, backward=True, transposed=True),
    pk.depthwise_conv_causal: _causal,
    pk.depthwise_conv_causal_backward: partial(_causal, backward=True),
    pk.depthwise_conv_step: _step,
    pk.depthwise_conv_step_backward: partial(_step, backward=True),
    least_times: lambda dice: Case(*_operands(dice)),
    least_times.backward: _elementwise_backward,
    **dict.fromkeys((pk.logical_and, pk.logical_or, pk.logical_xor), _logical),
    pk.logical_not: partial(_logical, count=1),
    pk.repeat_interleave: _repeat,
    pk.repeat_interleave_grad: partial(_repeat, backward=True),
    pk.repeats_to_index: _to_index,
    pk.check_pvals: lambda dice: Case(_pvals(dice)),
    pk.multinomial: _multinomial,
    pk.categorical: _categorical,
    pk.to_tensor: lambda dice: Case(
        _images(dice), **dice.some(0.5, dtype=dice.dtype.name), **_LAST
    ),
    pk.filtered_probabilities: _filtered_probabilities,
    pk.normalize: _normalize,
    pk.normalize_grad: partial(_normalize, backward=True),
    pk.resize: _resize,
    pk.resize_grad: _resize_grad,
    pk.preprocess: _preprocess,
    pk.letterbox: _letterbox,
}
FUNCTIONS = {function.__name__: function for function in MAKERS}


def random_call(name, seed):
    return MAKERS[FUNCTIONS[name]](Dice(f"{name} {seed}"))
