"""Room for the partial totals of a convolution's stage, and the launch that finishes them."""

from __future__ import annotations

import math
from typing import Protocol

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays
from polykern.ops.stages.fusion import KernelStage
from polykern.runtime.plans import Plan


class Staged(Protocol):
    @property
    def after(self) -> KernelStage[View]: ...

    @property
    def finish(self) -> Finish | None: ...


def stage_sums(conv: Staged, target: Target, chunks: int) -> tuple[KernelStage[View], Plan]:
    """`conv.after` with room for its partial totals, if it has any, and what then finishes them."""
    reduction, scratch = conv.after.reduction, Scratch()
    if not (reduction and conv.finish):
        return conv.after, Plan([])
    partials = partial_arrays(scratch, reduction.totals, chunks, math.prod(conv.finish.shape))
    finishing = Plan(
        [finishing_launch(reduction, partials, conv.finish, target)], [scratch.whole()]
    )
    return conv.after._replace(partials=tuple(each.aligned(8) for each in partials)), finishing
