"""`polykern bench`."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Annotated

import typer

from polykern.bench import run_suite, suite_names
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.cli import environment, output

# Words of operators' names that are no part of their suite's name.
_SUITE_OF_WORD = {
    **dict.fromkeys(("resize", "normalize", "preprocess", "tensor"), "images"),
    **dict.fromkeys(("multinomial", "categorical", "pvals"), "sampling"),
    **dict.fromkeys(("accelerate", "training"), "models"),
    "conv": "depthwise",
    "logical": "elementwise",
    "repeats": "repeat",
}


def find_suite(given: str) -> str:
    """The suite of this name, or the one that measures the operator of this name."""
    known = suite_names()
    name = given.strip().lower().replace("-", "_").removeprefix("pk.").removeprefix("polykern.")
    for word in (name, *name.split("_")):
        for candidate in (word, f"{word}s", _SUITE_OF_WORD.get(word)):
            if candidate in known:
                return candidate
    close = difflib.get_close_matches(name, [*known, *_SUITE_OF_WORD], 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    output.fail(f"there is no benchmark for {given!r}.{hint} The suites are {', '.join(known)}.")


def bench(
    operators: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OPERATOR]...",
            help=f"A suite ({', '.join(suite_names())}) or an operator in one.",
            show_default="every suite",
        ),
    ] = None,
    device: environment.DeviceOption = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            help="A floating dtype. May be repeated.", show_default="each suite's usual ones"
        ),
    ] = None,
    threads: environment.ThreadsOption = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Small sizes: shows that a suite runs, not its speed.")
    ] = False,
    as_json: environment.JsonOption = False,
) -> None:
    """Time operators beside their peers and the hardware's floor."""
    suites = list(dict.fromkeys(map(find_suite, operators or suite_names())))
    dtypes = tuple(environment.dtype_name(d) for given in dtype or () for d in given.split(","))
    environment.require("bench", "torch")
    kind = environment.use_device(device, threads)
    document = {"hardware": environment.hardware(kind), "versions": environment.versions()}
    if not as_json:
        output.say(environment.hardware_line(kind))
        output.say("Quick run: these figures are not for quoting.\n" if quick else "")

    tables = []
    for suite in suites:
        for table in _measure(suite, Settings(kind, dtypes, quick)):
            tables.append({"suite": suite, **dataclasses.asdict(table)})
            if not as_json:
                output.show_table(table)
    if as_json:
        output.show_json({**document, "device": kind, "quick": quick, "tables": tables})


def _measure(suite: str, settings: Settings) -> Iterator[Table]:
    """The progress line is taken down before each table is handed over."""
    progress = output.Progress()
    tables = run_suite(suite, dataclasses.replace(settings, progress=progress.step))
    while True:
        contention = environment.Contention()
        try:
            with progress.shown():
                table = next(tables, None)
        except WrongResultError as error:
            output.fail(f"bench {suite}: wrong result: {error}", output.DISAGREEMENT)
        except ModuleNotFoundError as error:
            output.fail(f"bench {suite} needs {error.name}: pip install 'polykern[bench]'")
        if table is None:
            return
        if contention.was_serious():
            table.notes.append(contention.NOTE)
        yield table
