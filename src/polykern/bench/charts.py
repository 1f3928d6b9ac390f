"""Bar charts of the speed-ups in benchmark tables."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from polykern.bench.tables import Table

_COLOURS = ("#0b6bcb", "#a3aab3", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")
_PANEL_INCHES, _BAR_INCHES, _TITLE_INCHES = 5.8, 0.11, 1.15


def charted_columns(table: Table) -> dict[str, str]:
    """Each column to draw, and its name in the legend."""
    return table.chart or {c: c for row in table.rows for c in row if c.endswith("speed-up")}


def draw(panels: Sequence[tuple[str, Table]], path: Path) -> None:
    """One panel for each table, under the name of its hardware. The suffix picks the format."""
    across = min(len(panels), 2)
    bands = [panels[first : first + across] for first in range(0, len(panels), across)]
    heights = [max(_height(table) for _, table in band) for band in bands]
    # Text stays text, and one set of results always gives one file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8}):
        figure = Figure((_PANEL_INCHES * across, sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(bands), across, height_ratios=heights)
        for place, (hardware, table) in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[divmod(place, across)]), hardware, table)
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def _bars(table: Table) -> dict[str, str]:
    return {column: name for column, name in charted_columns(table).items() if name != "floor"}


def _height(table: Table) -> float:
    return _TITLE_INCHES + len(table.rows) * (len(_bars(table)) + 1) * _BAR_INCHES


def _series(table: Table, column: str) -> dict[int, float]:
    cells = enumerate(row.get(column) for row in table.rows)
    return {place: cell for place, cell in cells if isinstance(cell, int | float)}


def _draw_panel(axes: Any, hardware: str, table: Table) -> None:
    bars = _bars(table)
    thickness = 0.84 / max(len(bars), 1)
    for index, (column, name) in enumerate(bars.items()):
        series, shift = _series(table, column), (index - (len(bars) - 1) / 2) * thickness
        places, colour = [place + shift for place in series], _COLOURS[index % len(_COLOURS)]
        drawn = axes.barh(places, [*series.values()], thickness, color=colour, label=name)
        axes.bar_label(drawn, fmt="{:.3g}x", padding=2, fontsize=7)
    for column in charted_columns(table).keys() - bars.keys():
        floors = _series(table, column)
        axes.barh([*floors], [*floors.values()], 0.84, color="#e4e8ee", zorder=0, label="floor")
    labels = [" ".join(c for c in row.values() if isinstance(c, str)) for row in table.rows]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("\n".join([table.title, *hardware.split("; ")]), loc="left", fontsize=9)
    axes.set_xlabel("Speed-up (longer is faster)")
    axes.legend(loc="best", frameon=False)
