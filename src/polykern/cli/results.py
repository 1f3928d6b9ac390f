"""A run of `polykern bench`: saved as JSON, read back, and drawn."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from polykern.bench.tables import Table
from polykern.cli import environment, output

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


class Run(NamedTuple):
    hardware: dict[str, str | int]
    versions: dict[str, str]
    device: str
    quick: bool
    tables: list[tuple[str, Table]]
    """Each with the name of its suite."""

    @classmethod
    def read(cls, path: Path) -> Run:
        try:
            # From bytes, json detects the UTF-16 that PowerShell's redirection writes.
            saved = json.loads(path.read_bytes())
            tables = [(table["suite"], _table(table)) for table in saved["tables"]]
            run = cls(saved["hardware"], saved["versions"], saved["device"], saved["quick"], tables)
            run.caption()
        except OSError as error:
            output.fail(f"cannot read {path}: {error.strerror}")
        except (AttributeError, KeyError, TypeError, ValueError):
            output.fail(f"{path} is not what `polykern bench --json` writes")
        return run

    def document(self) -> dict[str, Any]:
        tables = [{"suite": suite, **dataclasses.asdict(table)} for suite, table in self.tables]
        return {**self._asdict(), "tables": tables}

    def caption(self) -> str:
        return environment.hardware_line(self.hardware, self.versions)

    def only(self, suites: Collection[str], dtypes: Collection[str]) -> Run:
        """The tables of these suites whose titles name one of these dtypes. Empty means any."""
        tables = [
            (suite, table)
            for suite, table in self.tables
            if not suites or suite in suites
            if not dtypes or not set(re.findall(r"\w+", table.title)).isdisjoint(dtypes)
        ]
        return self._replace(tables=tables)

    def show(self) -> None:
        output.say(self.caption())
        output.say("Quick run: these figures are not for quoting.\n" if self.quick else "")
        for _, table in self.tables:
            output.show_table(table)


def _table(saved: dict[str, Any]) -> Table:
    rows = [dict(row) for row in saved["rows"]]
    if not all(isinstance(cell, str | int | float | None) for row in rows for cell in row.values()):
        raise TypeError
    return Table(
        str(saved["title"]), rows, [*map(str, saved["notes"])], dict(saved.get("chart", {}))
    )


def require_chart(path: Path) -> None:
    """Before minutes of measuring, not after."""
    if path.suffix.lower() not in _CHART_SUFFIXES:
        output.fail(f"--chart must end in {', '.join(_CHART_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        output.fail(f"--chart {path}: there is no folder {path.parent}")
    environment.require("--chart", "matplotlib")


def draw(runs: Sequence[Run], path: Path) -> None:
    from polykern.bench import charts

    panels = [
        (run.caption(), table)
        for run in runs
        for _, table in run.tables
        if charts.charted_columns(table)
    ]
    if not panels:
        output.fail("--chart: no table has a speed-up to draw")
    try:
        charts.draw(panels, path)
    except OSError as error:
        output.fail(f"cannot write {path}: {error.strerror}")
