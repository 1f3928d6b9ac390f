"""A checked call of resize or preprocess, or of a gradient, and what all their plans share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, f32, f64, i32, u8, u16
from polykern.core.integers import greater
from polykern.core.targets import Target
from polykern.core.views import ALIGNMENT, View
from polykern.lang.kernels import NARROW_INDEX_LIMIT
from polykern.ops.images.geometry import Request
from polykern.ops.images.passes import Batch, Inputs, Recipe
from polykern.ops.images.placements import Shared, Survey
from polykern.ops.images.scaling import Statistics
from polykern.ops.images.tables import forward_tables, transposed_tables
from polykern.runtime.plans import Launch, Plan


class Listed(NamedTuple):
    """What a planner knows of images that it finds through their placements."""

    dtype: DType
    channels: int
    huge: bool
    """Whether one of them may span 2^30 elements or more."""


@dataclass(frozen=True)
class Resampling:
    outputs: View
    source: View | Listed
    """(N, H, W, C), as is the result. For a gradient, the source is dy and the result dx."""
    result: View
    request: Request
    placements: View | Shared
    survey: Survey
    statistics: Statistics | None = None
    readers: int = 0
    """For floats, the most outputs along an axis that one pixel of the image reaches."""
    backward: bool = False
    originals: tuple[View, ...] = ()
    """The arguments that may need gradients."""
    passing: bool = False
    """Whether kernels write the tables, as the sizes or the statistics may never come again."""
    filled: bool = True
    """False for the gradient of a gradient, which has no constant terms."""

    @property
    def copies(self) -> bool:
        return self.request.method == "nearest" and not self.backward

    @property
    def rounds_passes(self) -> bool:
        deep = self.source.dtype in (u16, i32) and not self.copies
        return (deep or self.source.dtype is u8) and self.request.convention.startswith("pillow")

    @property
    def sums(self) -> DType:
        if self.rounds_passes:
            return i32 if self.source.dtype is u8 else f64
        if self.source.dtype is i32:
            return f64
        return f64 if self.source.dtype.is_float and f64 in self.dtypes else f32

    @property
    def dtypes(self) -> tuple[DType, DType]:
        return self.source.dtype, self.result.dtype

    def group(self, most: int) -> int:
        """The most channels, up to a limit, that make whole groups."""
        return max(size for size in range(1, most + 1) if self.result.shape[3] % size == 0)

    def rows_of_result(self, group: int) -> tuple[View, bool]:
        """As (N, H, C, W), or (N, H, 1, W * C) if one group is interleaved; and whether it is."""
        (count, height, width, channels), out = self.result.shape, self.result.permute(0, 1, 3, 2)
        if group == channels > 1 and out.strides[2:] == (1, channels):
            return out.restride(
                (count, height, 1, width * channels), (*out.strides[:2], 0, 1)
            ), True
        return out, False

    def parts(self) -> list[Resampling]:
        """A batch cut so that a GPU can index each part in 32 bits. The parts have equal tables."""
        source, result, count = self.source, self.result, self.result.shape[0]
        if not isinstance(source, View) or isinstance(self.placements, View):
            return [self]
        each = greater(greater(source.size, result.size) // count, abs(source.strides[0]))
        if count * each < NARROW_INDEX_LIMIT:
            return [self]
        step = (NARROW_INDEX_LIMIT - 1) // each // ALIGNMENT * ALIGNMENT or count
        ranges = [(start, min(start + step, count)) for start in range(0, count, step)]
        return [
            replace(self, source=source.slice(0, *ends), result=result.slice(0, *ends))
            for ends in ranges
        ]

    def plan(self, target: Target, group: int, launch: Callable[[Inputs, Recipe], Launch]) -> Plan:
        """The tables, and then `launch(inputs, recipe)`."""
        count, height, width, _ = self.result.shape
        kind, sums = self.request.filter, self.sums
        tables = forward_tables(
            kind, self.placements, self.survey, count, sums, target, self.passing
        )
        if self.backward:
            rows = self.survey.result[0]
            tables = transposed_tables(tables, rows, (height, width), self.readers, target)
        statistics = self.statistics
        inputs = Inputs(
            _batch(self.source) if isinstance(self.source, View) else None,
            tables.placements,
            tables.windows,
            tables.weights,
            tables.outside,
            None if statistics is None else statistics.view,
            height,
            width,
            1 << 31 if isinstance(self.source, Listed) and self.source.huge else 0,
        )
        recipe = Recipe(
            self.source.dtype,
            sums,
            group,
            self.copies,
            either_order=self.rounds_passes and self.request.convention == "pillow",
            backward=self.backward,
            ordinary=statistics is not None and statistics.ordinary,
            whole=self.rounds_passes and sums is f64,
            multiplies=statistics is not None and statistics.multiplies,
            filled=self.filled,
        )
        plan = Plan([*tables.launches, launch(inputs, recipe)], tables.scratch, tables.constants)
        return statistics.given_to(plan, self.passing) if statistics else plan


def _batch(images: View) -> Batch:
    low, high = images.extent
    strides: Any = images.strides
    return Batch(images.restride([high - low], [1], low).aligned(4), -low, strides, images.shape[2])
