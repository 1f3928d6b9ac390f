"""Every pass on every device, with a thread for each element of the result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.ops.dense.op import Dense, Geometry
from polykern.ops.stages.fusion import load_parameter
from polykern.runtime.plans import Launch, Plan


def _places(*sizes: kl.Index, whole: bool = False) -> Iterator[list[kl.Value]]:
    total: Any = math.prod(sizes)
    for number in kl.each(total) if whole else kl.loop(total):
        yield list(kl.unravel(number, *sizes))


def _under(
    out: Sequence[kl.Value], taps: Sequence[kl.Value], x: kl.Array, geometry: Geometry
) -> tuple[list[kl.Value], Any]:
    """The pixel under a tap, and whether it is inside the image."""
    axes = zip(out, taps, *geometry, strict=True)
    pixel = [at * step + tap * gap - pad[0] for at, tap, step, pad, gap in axes]
    inside: Any = True
    for at, size in zip(pixel, x.shape[2:], strict=True):
        inside = kl.within(at, size) & inside
    return pixel, inside


@kl.kernel
def dense_general(
    x: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    y: kl.Out,
    *,
    geometry: Geometry,
    rounding: kl.DType,
) -> None:
    for image, feature, *out in _places(*y.shape, whole=True):
        total = kl.var(load_parameter(bias, rounding, feature))
        for channel, *taps in _places(*weight.shape[1:]):
            pixel, inside = _under(out, taps, x, geometry)
            value = load_parameter(x, rounding, image, channel, *pixel, mask=inside)
            total.add(value * load_parameter(weight, rounding, feature, channel, *taps))
        y.store(image, feature, *out, total.get().to(y.dtype))


@kl.kernel
def dense_general_grad_input(
    dy: kl.In, weight: kl.In, dx: kl.Out, *, geometry: Geometry, rounding: kl.DType
) -> None:
    for image, channel, *pixel in _places(*dx.shape, whole=True):
        total = kl.var(kl.zeros(kl.compute_dtype(rounding)))
        for feature, *taps in _places(weight.shape[0], *weight.shape[2:]):
            out, reaches = [], kl.constant(True, kl.boolean)
            for at, tap, size, step, pad, gap in zip(
                pixel, taps, dy.shape[2:], *geometry, strict=True
            ):
                moved = at + pad[0] - tap * gap
                out.append(moved // step)
                reaches = reaches & (moved % step == 0) & kl.within(out[-1], size)
            value = load_parameter(dy, rounding, image, feature, *out, mask=reaches)
            factor = load_parameter(weight, rounding, feature, channel, *taps, mask=reaches)
            total.add(value * factor)
        dx.store(image, channel, *pixel, total.get().to(dx.dtype))


@kl.kernel
def dense_general_grad_weight(
    x: kl.In, dy: kl.In, dw: kl.Out, *, geometry: Geometry, rounding: kl.DType
) -> None:
    for feature, channel, *taps in _places(*dw.shape, whole=True):
        total = kl.var(kl.zeros(kl.compute_dtype(rounding)))
        for image in kl.loop(dy.shape[0]):
            own = kl.var(kl.zeros(kl.compute_dtype(rounding)))
            for out in _places(*dy.shape[2:]) if taps else [[]]:
                pixel, inside = _under(out, taps, x, geometry)
                value = load_parameter(x, rounding, image, channel, *pixel, mask=inside)
                own.add(value * load_parameter(dy, rounding, image, feature, *out))
            total.add(own.get())
        dw.store(feature, channel, *taps, total.get().to(dw.dtype))


def general(conv: Dense, target: Target) -> Plan:
    passes: dict[str, tuple[Any, ...]] = {
        "forward": (dense_general, conv.image, conv.weight, conv.bias, conv.features),
        "grad_input": (dense_general_grad_input, conv.features, conv.weight, conv.image),
        "grad_weight": (dense_general_grad_weight, conv.image, conv.features, conv.weight),
    }
    kernel, *arrays = passes[conv.role]
    bound = kernel(*arrays, geometry=conv.geometry, rounding=conv.rounding)
    return Plan([Launch.over(arrays[-1].size, bound, target)])
