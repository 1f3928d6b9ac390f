"""The norms and their gradients in NumPy, by the names of polykern's functions."""

import functools
import math

import numpy as np

from polykern.ops.depthwise.reference import ACTIVATIONS


def _norm(name, dy, x, *rest, eps=None, activation=None, residual=None, **options):
    if options.get("data_format", "channels_first").lower() != "channels_first":
        raise NotImplementedError
    if options.get("return_statistics"):
        raise NotImplementedError
    along = options.get("axis", -1 if name in ("layer_norm", "rms_norm") else 1)
    along = [axis % x.ndim for axis in np.atleast_1d(along)]
    others = tuple(axis for axis in range(x.ndim) if axis not in along)
    leading = {"batch_norm": 2, "group_norm": 1}.get(name, 0)
    given = [*rest, *[None] * 4]
    weight, bias = given[leading : leading + 2]

    def spread(array, default=None):
        return default if array is None else np.expand_dims(array, others)

    def mean(array):
        if name != "group_norm":
            return array.mean(others if name == "batch_norm" else tuple(along), keepdims=True)
        size = math.prod(x.shape[1:]) // rest[0]
        return array.reshape(len(x), rest[0], size).mean(2).repeat(size, 1).reshape(x.shape)

    frozen = name == "batch_norm" and not options.get("training")
    centre = spread(rest[0]) if frozen else 0 if name == "rms_norm" else mean(x)
    variance = spread(rest[1]) if frozen else mean((x - centre) ** 2)
    eps = (1e-6 if name == "rms_norm" else 1e-5) if eps is None else eps
    inverse = 1 / np.sqrt(variance + eps)
    normal = (x - centre) * inverse
    z = normal * spread(weight, 1) + spread(bias, 0) + (0 if residual is None else residual)
    function, slope = ACTIVATIONS[activation.lower()] if activation else (np.array, np.ones_like)
    if dy is None:
        return function(z)
    g = dy * slope(z)
    dx = pull = g * spread(weight, 1)
    if not frozen:
        dx = pull - normal * mean(pull * normal) - (0 if name == "rms_norm" else mean(pull))
    sums = [(weight, g * normal), (bias, g)][: 1 if name == "rms_norm" else 2]
    sums = [None if array is None else terms.sum(others) for array, terms in sums]
    return dx * inverse, *sums, *[g] * (residual is not None)


BY_NAME = {}
for _name in ("batch_norm", "layer_norm", "rms_norm", "group_norm"):
    BY_NAME[_name] = functools.partial(_norm, _name, None)
    BY_NAME[f"{_name}_backward"] = functools.partial(_norm, _name)
