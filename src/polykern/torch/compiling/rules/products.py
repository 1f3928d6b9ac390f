"""Dense layers as matrix products on a GPU, shared out between cuBLAS and our kernels.

Of a wide layer's three products, ours takes those that a stage follows. In an MLP those are the
expansion, with its activation, and the projection's dx, with the activation's slope.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain

import torch.nn.functional as F

from polykern.core.integers import divides
from polykern.ops.dense import api as dense_family
from polykern.ops.dense.op import Geometry
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.rules.table import Role, Site
from polykern.torch.compiling.values import Map, Socket, Value, channels_last
from polykern.torch.compiling.variables import Variable

_AFTER = Socket("after", 1, per_image=True, stores_more=True)


def is_normalised(site: Site) -> bool:
    return any(node.target is F.batch_norm for node, _ in site.readers())


def gains_from_a_stage(site: Site, x: Variable, weight: Variable, training: bool) -> bool:
    """Whether a stage follows a pointwise layer, and our kernel is the faster with it."""
    has_stage = any(role is Role.FUSIBLE for _, role in site.readers())
    has_stage = has_stage or (is_normalised(site) and not training)
    features, depth = weight.shape[:2]
    layer = site.dtype, x.value.size // depth, depth, features
    return has_stage and dense_family.is_faster_with_a_stage(*layer, training, site.target)


def takes_patches(site: Site, x: Variable, weight: Variable, geometry: Geometry) -> bool:
    """Whether a convolution's windows tile the image. A copy and a product then beat cuDNN."""
    (strides, pads, dilations), taps = geometry, weight.shape[2:]
    if not site.dtype.is_half or "matrices" not in site.target.features or set(taps) == {1}:
        return False
    tiles = strides == taps and set(dilations) == {1} and not any(map(any, pads))
    return tiles and all(map(divides, taps, x.shape[2:]))


def as_patches(x: Variable, weight: Variable) -> tuple[Variable, Variable]:
    """The input and the weight of the linear layer that such a convolution is."""
    (images, channels, *size), (features, _, *taps) = x.shape, weight.shape
    counts, end = [n // step for n, step in zip(size, taps, strict=True)], 2 * len(taps) + 2
    cut = variables.reshaped(x, (images, channels, *chain(*zip(counts, taps, strict=True))))
    patches = variables.with_axes(cut, (0, *range(2, end, 2), *range(3, end, 2), 1))
    filters, depth = variables.with_axes(weight, channels_last(x.ndim)), channels * math.prod(taps)
    rows = variables.reshaped(patches, (images, *counts, depth))
    return rows, variables.reshaped(filters, (features, depth))


def shared_out(
    site: Site,
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    library: Callable[[Variable], Variable],
) -> Variable:
    """x @ weight.T + bias, which is what `library` makes of x."""
    features, depth = weight.shape
    takes_y = gains_from_a_stage(site, x, weight, x.requires_grad or weight.requires_grad)
    is_staged = x.requires_grad and isinstance(values.through_axes(x.value), Map)
    turned = site.dtype, x.value.size // depth, features, depth
    takes_dx = is_staged and dense_family.is_faster_with_a_stage(*turned, True, site.target)
    if x.ndim < 2 or not (takes_y or takes_dx):
        return library(x)
    x = variables.arranged(x, None, site.dtype)
    # The library would need this copy, and it halves what each of our blocks loads.
    matrix = values.restrided(weight.value, None, site.dtype)
    theirs = library(Variable(x.value) if takes_dx else x)

    def pullback(g: Value) -> list[Value | None]:
        dy = values.arranged(g, None, site.dtype)
        return [dy, _product(dy, values.with_axes(matrix, (1, 0))) if takes_dx else None]

    y = _product(x.value, matrix, bias.value if bias else None) if takes_y else theirs.value
    return Variable(y, [theirs, x], pullback)


def _product(rows: Value, weight: Value, bias: Value | None = None) -> Value:
    rank = len(rows.shape) - 2
    (y,) = values.call_kernel(
        dense_family.forward,
        values.with_axes(rows, (0, rank + 1, *range(1, rank + 1))),
        values.with_axes(weight, (0, 1, *[None] * rank)),
        bias,
        sockets=({}, _AFTER),
        geometry=((1,) * rank, ((0, 0),) * rank, (1,) * rank),
    )
    return values.with_axes(y, channels_last(rank + 2))
