"""What a suite is asked for, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

LAYOUT_NAMES = ("NCHW", "NHWC")
"""At any rank: channels before the spatial axes in memory, or after them."""
PASSES = ("forward", "dx", "dw")
SIDES = ("PyTorch", "polykern")


class WrongResultError(Exception):
    """A contender disagreed with the reference, so it was not timed."""


class BadSettingError(Exception):
    """An option has a value that only the suite could find fault with."""


@dataclass(frozen=True)
class Settings:
    device: str
    """ "cpu" or "cuda"."""
    dtypes: tuple[str, ...] = ()
    """Empty for the suite's usual ones."""
    quick: bool = False
    """Small sizes and few rows: enough to see that the suite runs, not to quote."""
    progress: Callable[[str], None] = lambda step: None
    threads: int | None = None
    """The CPU threads that were asked for, and that PyTorch now has."""
    models: tuple[str, ...] = ()
    """This and the rest are for the suites of whole models. Empty means their usual ones."""
    batch_sizes: tuple[int, ...] = ()
    peers: tuple[str, ...] = ()
    only: str | None = None
    seed: int = 0
    """For the suite of random calls."""


@dataclass
class Table:
    """Rows that share their keys. A key names its unit, and ends in "speed-up" for a ratio."""

    title: str
    rows: list[dict[str, str | float | None]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    chart: dict[str, str] = field(default_factory=dict)
    """The columns to draw, each with its name in the legend. By default, every speed-up."""
