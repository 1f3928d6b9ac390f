"""Joining, cutting and shifting short histories. Exported programs hold these operators.

Each array covers a stretch of one time axis: (N, C, T) covers T instants, and (N, C) one. A result
is the sum of the inputs over its own stretch, so the gradient is the same with the roles swapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import DType
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.runtime.operators import Backward, Call, Operator
from polykern.runtime.plans import Launch, Plan

Stretch = tuple[int, DType, tuple[int, ...], tuple[int, ...] | None]
"""A result's start, dtype, shape and order. Exported programs hold it, so it is a plain tuple."""


def stretch_like(view: View, start: int = 0) -> Stretch:
    return start, view.dtype, view.shape, view.order


def _declare_overlay(*inputs: View, starts: tuple[int, ...], results: tuple[Stretch, ...]) -> Call:
    outputs = tuple(View.dense(f"result {at}", *each[1:]) for at, each in enumerate(results))
    return Call(outputs, inputs=inputs, starts=starts, placed=[each[0] for each in results])


def _declare_overwrite(dest: View, source: View) -> Call:
    return Call((dest,), inputs=(source,), starts=(0,), placed=[0])


overlay = Operator(_declare_overlay, name="depthwise_conv_step_overlay", listed=False)
overwrite = Operator(_declare_overwrite, name="depthwise_conv_step_overwrite", listed=False)


@overlay.gradient(saves=())
def _overlay_gradient(context: Backward, *seeds: Any) -> Any:
    call = context.call
    results = tuple(map(stretch_like, call.inputs, call.starts))
    return overlay(*seeds, starts=tuple(call.placed), results=results)


@overwrite.gradient(saves=())
def _overwrite_gradient(context: Backward, seed: Any) -> Any:
    """The old contents get the zeros that lie past the end of the seed."""
    dest, source = context.call.outputs[0], context.call.inputs[0]
    results = stretch_like(dest, dest.shape[2]), stretch_like(source)
    return overlay(seed, starts=(0,), results=results)


@kl.kernel
def add_stretches(
    inputs: Sequence[kl.In], shifts: Sequence[kl.Value], result: kl.Out, *, real: DType
) -> None:
    batch, channels, length = result.shape
    for item in kl.each(batch * channels * length):
        row, channel, instant = kl.unravel(item, batch, channels, length)
        total = kl.zeros(real)
        for array, shift in zip(inputs, shifts, strict=True):
            inside = kl.within(instant + shift, array.shape[2])
            total += array.load(row, channel, instant + shift, mask=inside).to(real)
        result.store(row, channel, instant, total.to(result.dtype))


def _over_time(array: View) -> View:
    return array if array.ndim == 3 else array.split(1, array.shape[1], 1)


@overwrite.planner("simd", "simt")
@overlay.planner("simd", "simt")
def stretches(call: Any, target: Target) -> Plan:
    inputs, launches = [_over_time(array) for array in call.inputs], []
    for result, start in zip(call.outputs, call.placed, strict=True):
        shifts, real = [start - other for other in call.starts], kl.compute_dtype(result.dtype)
        kernel = add_stretches(inputs, shifts, _over_time(result), real=real)
        launches.append(Launch.over(result.size, kernel, target))
    return Plan(launches)
