"""Results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import rich.box
import rich.table
import typer
from rich.console import Console
from rich.text import Text

from polykern.bench.tables import Table
from polykern.runtime import hooks

DISAGREEMENT, BAD_REQUEST = 1, 2

_UNLIMITED_WIDTH = 10_000
_SHORT_HEADING = 8


def _console(*, stderr: bool = False) -> Console:
    # Markup would swallow the brackets in names such as polykern[bench] or photo[1].png.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _printable(text: str) -> str:
    """File names may hold characters, or stray bytes, that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", style: str | None = None) -> None:
    _console().print(_printable(text), style=style)


def warn(text: str) -> None:
    _console(stderr=True).print(_printable(f"polykern: {text}"))


def fail(text: str, status: int = BAD_REQUEST) -> NoReturn:
    warn(text)
    raise typer.Exit(status)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def figure(heading: str, value: str | float | None) -> str:
    """A cell: three significant digits or more, and "x" after a speed-up."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    suffix = "x" if heading.endswith("speed-up") else ""
    size = abs(value)
    if isinstance(value, int) or size == 0 or not math.isfinite(size):
        return f"{value:g}{suffix}" if isinstance(value, float) else f"{value}{suffix}"
    if size < 1e-3 or "error" in heading:
        return f"{value:.1e}{suffix}"
    decimals = max(0, 2 - math.floor(math.log10(float(f"{size:.3g}"))))
    return f"{value:.{decimals}f}{suffix}"


def show_table(table: Table) -> None:
    """Cells are never cut or folded: headings wrap, and a table may be wider than the terminal."""
    console = _console()
    headings = list(dict.fromkeys(heading for row in table.rows for heading in row))
    cells = [[_printable(figure(h, row.get(h))) for h in headings] for row in table.rows]
    drawn = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for index, heading in enumerate(headings):
        numeric = any(isinstance(row.get(heading), int | float) for row in table.rows)
        width = _widest([*heading.split(), *(row[index] for row in cells)])
        if len(heading) <= _SHORT_HEADING:
            width = max(width, len(heading))
        drawn.add_column(Text(heading), justify="right" if numeric else "left", width=width)
    for row in cells:
        drawn.add_row(*map(Text, row))
    say(table.title, style="bold")
    if cells:
        console.width = _UNLIMITED_WIDTH
        with console.capture() as captured:
            console.print(drawn, soft_wrap=False)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    for note in table.notes:
        say(note)
    say()


def _widest(texts: Sequence[str]) -> int:
    return max(Text(text).cell_len for text in texts)


def show_json(document: object) -> None:
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, and the `json` module knows no NumPy scalars."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "item"):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Progress:
    """Names the current step, and each kernel as it is compiled.

    A terminal gets one line that is redrawn. Anything else gets a line for each step, and for
    the first kernel and every tenth.
    """

    def __init__(self) -> None:
        self.kernels = 0
        self._console = _console(stderr=True)
        # Few redraws, since they share the cores with whatever is being timed.
        self._status = self._console.status("", refresh_per_second=3)
        self._step = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Nothing else may be printed inside this block."""
        try:
            with hooks.observe_compiles(self._compiling):
                yield
        finally:
            self._status.stop()

    def step(self, text: str) -> None:
        if text != self._step:
            self._step = text
            self._show(text, worth_a_line=True)

    def _compiling(self, kernel: str) -> None:
        self.kernels += 1
        text = f"{self._step}: compiling kernel {self.kernels} ({kernel})".removeprefix(": ")
        self._show(text, worth_a_line=self.kernels % 10 == 1)

    def _show(self, text: str, *, worth_a_line: bool) -> None:
        if self._console.is_terminal:
            self._status.update(Text(_printable(text)))
            self._status.start()
        elif worth_a_line:
            self._console.print(_printable(text))
