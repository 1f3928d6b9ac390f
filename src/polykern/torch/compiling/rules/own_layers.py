"""Layers on our own kernels, which round parameters as they load them and can run stages."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from polykern.core.dtypes import bf16
from polykern.core.views import ALIGNMENT
from polykern.frontends.torch import private
from polykern.ops.dense import api as dense_family
from polykern.ops.dense.cpu import groups as grouped_family
from polykern.ops.dense.op import is_pointwise
from polykern.ops.depthwise import fused as depthwise_family
from polykern.ops.depthwise import transposed
from polykern.torch.compiling import values
from polykern.torch.compiling.examples import is_frozen
from polykern.torch.compiling.rules import products
from polykern.torch.compiling.rules.table import Site
from polykern.torch.compiling.values import Socket, Value, Window, channels_last
from polykern.torch.compiling.variables import Variable, needs_gradient

_MOST_TAPS_WITH_A_STAGE, _MOST_TAPS_WITH_A_BRANCH = 5, 3
_MOST_STEM_CHANNELS = 4


class Sockets(NamedTuple):
    """Where it pays for a layer's kernels to run stages."""

    x: Socket | None = None
    y: Socket | None = None
    dy: Socket | None = None
    dx: Socket | None = None


_DENSE_SOCKETS = {
    "simd": Sockets(y=Socket("after", 1), dx=Socket("after", 1)),
    "simt": Sockets(
        Socket("before", 0, per_image=True),
        Socket("after", 1, per_image=True),
        Socket("before_dy", 1, per_image=True),
        Socket("after", 2, per_image=True),
    ),
}


def depthwise(
    site: Site, x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    # Other layers' kernels would run a stage on x as a pass of its own, and again for dw.
    is_common = (
        x.ndim == 4
        and max(weight.shape[2:]) <= _MOST_TAPS_WITH_A_STAGE
        and weight.shape[0] == x.shape[1]
        and set(geometry[2]) == {1}
    )
    # Only the kernels of small filters can add another branch as they store.
    after = Socket("after", int(is_common and max(weight.shape[2:]) <= _MOST_TAPS_WITH_A_BRANCH))
    on = Sockets(Socket("before") if is_common else None, after, None, Socket("after"))
    image = x.value
    if not _is_slice_of_channels(image) or image.dtype is not site.dtype:
        image = values.restrided(image, channels_last(x.ndim), site.dtype)
    form = *geometry, "channels_first"
    return _layer(site, depthwise_family, image, (x, weight, bias), form, on)


def _is_slice_of_channels(x: Value) -> bool:
    """Whether it is whole vectors of a channels-last array, which kernels can read in place."""
    order = channels_last(len(x.shape))
    pixels = x.layout.permute(*order)
    is_aligned = pixels.alignment() * x.dtype.itemsize == ALIGNMENT
    return isinstance(x, Window) and x.layout.order == order and is_aligned and all(pixels.strides)


def suits_dense(site: Site, x: Variable, weight: Variable, geometry: Any) -> bool:
    if x.requires_grad and not is_pointwise(weight.value.layout, geometry):
        return False  # only pointwise layers have tuned kernels for dx
    if site.dtype is bf16 and site.target.model == "simd" and private.cpu_has_amx():
        return False  # oneDNN has those matrix units, and we have only dot products
    image, trains = (
        replace(x.value.layout.typical, dtype=site.dtype),
        x.requires_grad or weight.requires_grad,
    )
    is_forward_alone = not trains and is_pointwise(weight.value.layout, geometry)
    if is_forward_alone and products.gains_from_a_stage(site, x, weight, training=False):
        return True
    frozen = any(is_frozen(each) for each in site.node.all_input_nodes[1:2])
    layer = image, weight.value.layout, geometry, site.target
    return dense_family.is_faster(*layer, trains, frozen, products.is_normalised(site))


def dense(
    site: Site, x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    on, image = _DENSE_SOCKETS[site.target.model], x.value
    if x.shape[1] <= _MOST_STEM_CHANNELS and not is_pointwise(weight.value.layout, geometry):
        on = on._replace(x=None)  # a stem gathers its few channels from any order and dtype
    else:
        image = values.arranged(image, channels_last(x.ndim), site.dtype)
    return _layer(site, dense_family, image, (x, weight, bias), geometry, on)


def suits_grouped(site: Site, x: Variable, weight: Variable, bias: Variable | None) -> bool:
    if any(map(needs_gradient, (x, weight, bias))) or (
        site.dtype is bf16 and private.cpu_has_amx()
    ):
        return False
    image = replace(x.value.layout, dtype=site.dtype)
    return grouped_family.is_faster(image, weight.value.layout, site.target)


def grouped(
    site: Site, x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    image, on = (
        values.arranged(x.value, channels_last(x.ndim), site.dtype),
        Sockets(y=Socket("after", 1)),
    )
    return _layer(site, grouped_family, image, (x, weight, bias), geometry, on)


def _layer(
    site: Site, family: Any, image: Value, parents: tuple[Any, ...], geometry: Any, on: Sockets
) -> Variable:
    x, weight, bias = parents
    arguments, dtype = (image, weight.value, bias and bias.value), site.dtype
    sockets = {0: on.x} if on.x else {}, on.y
    (y,) = values.call_kernel(
        family.forward, *arguments, sockets=sockets, geometry=geometry, dtype=dtype
    )

    def pullback(g: Value) -> list[Any]:
        before = {0: on.dy, 1: on.x and on.x._replace(option="before_x")}
        dw, db, dx = values.call_kernel(
            family.backward,
            values.arranged(g, channels_last(x.ndim), dtype),
            image,
            weight.value,
            sockets=({at: socket for at, socket in before.items() if socket}, on.dx),
            geometry=geometry,
            needed=(x.requires_grad, weight.requires_grad or needs_gradient(bias)),
            bias_dtype=bias.dtype if needs_gradient(bias) else None,
        )
        return [dx, dw, db]

    return Variable(y, parents, pullback)


def transposed_depthwise(
    site: Site, x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    order, dtype = channels_last(x.ndim), site.dtype
    arrays = values.restrided(x.value, order, dtype), weight.value
    offsets, options = bias.value if bias else None, {"geometry": geometry, "autocast": dtype}
    (y,) = values.call_kernel(transposed.forward, *arrays, offsets, **options)

    def pullback(g: Value) -> list[Any]:
        needed = x.requires_grad, weight.requires_grad or needs_gradient(bias)
        options = {"geometry": geometry, "needed": needed, "bias_dtype": bias and bias.dtype}
        dy = values.arranged(g, order, dtype)
        return values.call_kernel(transposed.backward, dy, *arrays, **options)

    return Variable(y, [x, weight, bias], pullback)
