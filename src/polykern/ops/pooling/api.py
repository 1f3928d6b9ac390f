"""What pooling means. Axes are (batch, channels, *size), and new arrays have adjacent channels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from polykern.core.dtypes import DType, compute_dtype, u8
from polykern.core.integers import common_factor
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.ops.pooling import kernels
from polykern.ops.pooling.windows import MOST_TAPS, Pool
from polykern.ops.stages.attaching import loaded
from polykern.ops.stages.chaining import Takes, with_stages
from polykern.ops.stages.fusion import NO_STAGE, KernelStage
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Stage
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Launch, Plan


@dataclass(frozen=True)
class Pooling:
    """A checked call of either pass. `stages` and `before` are as in a convolution."""

    outputs: tuple[View | None, ...]
    pool: Pool
    source: View
    dest: View
    winners: View | None
    """For each result of max pooling, the tap that it came from."""
    stages: tuple[Application | None, None] = None, None
    before: KernelStage = NO_STAGE

    @property
    def real(self) -> DType:
        return compute_dtype(self.dest.dtype)

    def with_source(self, array: View) -> Pooling:
        return replace(self, source=array)

    def with_dest(self, array: View) -> Pooling:
        return replace(self, dest=array)


def _new(name: str, dtype: DType, shape: tuple[int, ...]) -> View:
    return View.dense(name, dtype, shape, (0, *range(2, len(shape)), 1))


def _declare_forward(
    x: View,
    *operands: View | Scalar | None,
    pool: Pool,
    keeps_winners: bool = False,
    before: Stage | None = None,
) -> Pooling:
    """Gives y, and the winners or None."""
    sizes = pool.result_sizes(x.shape[2:])
    if pool.taps > MOST_TAPS or any(size < 1 for size in sizes):
        raise ValueError(f"pool: {pool} does not fit x of {x.shape}")
    first, seen = loaded(before, x, operands)
    y = _new("y", seen.dtype, (*x.shape[:2], *sizes))
    winners = _new("winners", u8, y.shape) if keeps_winners else None
    return Pooling((y, winners), pool, x, y, winners, (first, None))


def _declare_backward(
    dy: View, winners: View | None, *, pool: Pool, sizes: tuple[int, ...]
) -> Pooling:
    """Gives dx, of these `sizes`."""
    if dy.shape[2:] != pool.result_sizes(sizes) or pool.is_max != (winners is not None):
        raise ValueError(f"pool_backward: {pool} on {sizes} does not give dy of {dy.shape}")
    dx = _new("dx", dy.dtype, (*dy.shape[:2], *sizes))
    return Pooling((dx,), pool, dy, dx, winners)


forward = Operator(_declare_forward, name="pool", listed=False)
backward = Operator(_declare_backward, name="pool_backward", listed=False)


def _plan(kernel: Any, call: Pooling, target: Target, *more: Any) -> Plan:
    source, dest, winners = (
        view and view.permute(0, *range(2, view.ndim), 1)
        for view in (call.source, call.dest, call.winners)
    )
    assert source is not None and dest is not None
    widest = target.lanes(call.real if target.model == "simd" else dest.dtype)
    lanes = common_factor(widest, dest.shape[-1])
    arrays = (view and view.aligned(lanes) for view in (source, dest, winners))
    bound = kernel(*arrays, *more, pool=call.pool, lanes=lanes)
    if target.model == "simd":
        return Plan([Launch(bound, dest.size // (dest.shape[-2] * dest.shape[-1]))])
    return Plan([Launch.over(dest.size // lanes, bound, target)])


def windows(call: Pooling, target: Target) -> Plan:
    return _plan(kernels.pool_windows, call, target, call.before)


forward.planner("simd", "simt")(with_stages(windows, Takes.BEFORE, forward.name, general=False))


@backward.planner("simd", "simt")
def gathered(call: Pooling, target: Target) -> Plan:
    return _plan(kernels.pool_gradients, call, target)
