"""Stages inside a kernel: the one reader and the one writer that all the families share.

A family supplies only what it alone knows: the channels of a vector's lanes, and which pixels
exist. With no stage both pass their values through, and add nothing to the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.lang.formulas.graph import Formula
from polykern.lang.kernels import CompileTime
from polykern.lang.records import ArrayT
from polykern.ops.stages.stage import Reduction
from polykern.ops.stages.totals import Accumulator

Shuffle = Callable[[kl.Value], kl.Value]


@dataclass(frozen=True)
class Program(CompileTime):
    """A stage's formula, split so that whatever is the same for a whole channel is done once."""

    setup: Formula
    body: Formula
    """Reads the pixel as input 0, `Convolution.operand` as input 1, and the results of `setup`.
    Gives the new pixel, and then a value for each of the reduction's totals."""
    reduction: Reduction | None = None
    per_image: bool = False
    """Whether each image has its own totals."""


class KernelStage(NamedTuple, Generic[ArrayT]):
    """A stage as a kernel's argument."""

    program: Program | None = None
    constants: tuple[ArrayT | Any, ...] = ()
    """The inputs of `setup`: numbers, and arrays of (channels,)."""
    partials: tuple[ArrayT, ...] = ()
    """For each slot of the totals, an array of (chunks, channels), or of all images' channels."""

    def __bool__(self) -> bool:
        return self.program is not None

    @property
    def reduction(self) -> Reduction | None:
        return self.program.reduction if self.program else None

    @property
    def per_image(self) -> bool:
        return bool(self.program and self.program.per_image)

    @property
    def cost(self) -> int:
        """Roughly the instructions for each element."""
        if self.program is None:
            return 0
        totals = self.reduction.totals if self.reduction else ()
        return self.program.body.cost + sum(5 if total.moments else 2 for total in totals)

    @property
    def registers(self) -> int:
        """Roughly the values that a kernel holds for each channel."""
        totals = self.reduction.totals if self.reduction else ()
        held = len(self.program.setup.results) if self.program else 0
        return held + sum(3 if total.moments else 1 for total in totals)


NO_STAGE: KernelStage[Any] = KernelStage()


class _Lanes:
    """A stage for vectors of the channels from `channel` on, in the order that `shuffle` gives."""

    def __init__(
        self,
        stage: KernelStage,
        channel: kl.Index | list[kl.Value],
        lanes: int = 1,
        shuffle: Shuffle | None = None,
    ) -> None:
        def load(constant: kl.In) -> kl.Value:
            if isinstance(channel, list):  # several vectors as one
                return kl.concat([constant.load(first, lanes=lanes) for first in channel])
            exists = kl.target().model == "simd" or channel < constant.shape[0]
            vector = constant.load(channel, lanes=lanes, mask=exists)
            return shuffle(vector) if shuffle else vector

        self._program, self._known, self.lanes = stage.program, {}, lanes
        if stage.program:
            given = [load(x) if isinstance(x, kl.Array) else x for x in stage.constants]
            found = stage.program.setup.evaluate(dict(enumerate(given)))
            self._known = {-1 - at: value for at, value in enumerate(found)}
        self.sums = Accumulator(stage.reduction.totals, lanes) if stage.reduction else None

    def _evaluate(self, pixel: kl.Value, operand: kl.Value | None = None) -> list[kl.Value]:
        if self._program is None:
            return [pixel]
        inputs = self._known | ({0: pixel} if operand is None else {0: pixel, 1: operand})
        result, *summands = self._program.body.evaluate(inputs)
        return [kl.splat(result.to(pixel.dtype), pixel.lanes), *summands]


class Reader(_Lanes):
    def __bool__(self) -> bool:
        return self._program is not None

    def __call__(self, pixel: kl.Value, inside: kl.Condition = True) -> kl.Value:
        """What the filter sees of a widened pixel. Padding is zero after the stage, not before."""
        return kl.where(inside, self._evaluate(pixel)[0], 0) if self._program else pixel


class Writer(_Lanes):
    def __call__(
        self,
        total: kl.Value,
        operand: kl.Value | None = None,
        counts: kl.Condition = True,
        may_be_first: bool = True,
    ) -> kl.Value:
        """What to round and store, from totals with their bias.

        A pixel that lies outside the image, or is stored a second time, must not be in the sums:
        say so with `counts`. `may_be_first` is as for `Accumulator.add`.
        """
        result, *summands = self._evaluate(total, operand)
        if self.sums:
            self.sums.add(summands, counts, may_be_first)
        return result


def rounded(parameter: kl.Value, rounding: kl.DType) -> kl.Value:
    """A weight or bias as the arithmetic sees it."""
    return parameter.to(rounding).to(kl.compute_dtype(rounding))


def load_parameter(
    array: kl.In | None, rounding: kl.DType, *place: kl.Index, mask: kl.Condition = True
) -> kl.Value:
    """One tap or bias, rounded. A missing bias is zero."""
    if array is None:
        return kl.zeros(kl.compute_dtype(rounding))
    return rounded(array.load(*place, mask=mask), rounding)
