"""`polykern bench`."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from polykern.bench import run_suite, suite_names
from polykern.bench.tables import BadSettingError, Settings, Table, WrongResultError
from polykern.cli import environment, output, results

# Words of operators' names that are no part of their suite's name.
_SUITE_OF_WORD = {
    **dict.fromkeys(("resize", "normalize", "preprocess", "tensor"), "images"),
    **dict.fromkeys(("letterbox", "augment"), "images"),
    **dict.fromkeys(("multinomial", "categorical", "pvals", "probabilities"), "sampling"),
    **dict.fromkeys(("accelerate", "training", "inference", "compiled"), "models"),
    "freeze": "serving",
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
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="For the suites of whole models. May be repeated."),
    ] = None,
    batch_sizes: Annotated[
        list[int] | None,
        typer.Option("--batch-size", "-b", min=1, help="For the same suites. May be repeated."),
    ] = None,
    peers: Annotated[
        list[str] | None,
        typer.Option("--peer", help="Who runs them besides stock, or none. May be repeated."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(
            help="training or inference; for cliffs, a kind of call.", show_default="both"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="For the random calls of cliffs.")] = 0,
    as_json: environment.JsonOption = False,
    chart: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw the speed-ups, as .svg, .png or .pdf."),
    ] = None,
    load: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Show what --json saved instead of measuring. May be repeated."
        ),
    ] = None,
) -> None:
    """Time operators beside their peers and the hardware's floor."""
    suites = list(dict.fromkeys(map(find_suite, operators or suite_names())))
    dtypes = tuple(map(environment.dtype_name, _listed(dtype)))
    if chart is not None:
        results.require_chart(chart)
    if load:
        if as_json or quick or device or threads:
            output.fail(
                "--load measures nothing, so takes no --json, --quick, --device or --threads"
            )
        runs = [results.Run.read(path).only(suites if operators else (), dtypes) for path in load]
        for run in runs:
            run.show()
    else:
        environment.require("bench", "torch")
        settings = Settings(
            environment.use_device(device, threads),
            dtypes,
            quick,
            threads=threads,
            models=_listed(models),
            batch_sizes=tuple(batch_sizes or ()),
            peers=_listed(peers),
            only=only,
            seed=seed,
        )
        runs = [_run(suites, settings, as_json)]
    if chart is not None:
        results.draw(runs, chart)


def _listed(given: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for names in given or () for name in names.split(","))


def _run(suites: list[str], settings: Settings, as_json: bool) -> results.Run:
    hardware = environment.hardware(settings.device)
    run = results.Run(hardware, environment.versions(), settings.device, settings.quick, [])
    if not as_json:
        run.show()
    try:
        for suite in suites:
            for table in _measure(suite, settings):
                run.tables.append((suite, table))
                if not as_json:
                    output.show_table(table)
    except BaseException:
        for _, last in run.tables[-1:]:
            last.notes.append("The run stopped early, after this table.")
        raise
    finally:  # Ctrl-C or an error would otherwise lose minutes of finished tables
        if as_json and run.tables:
            output.show_json(run.document())
    return run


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
        except BadSettingError as error:
            output.fail(f"bench {suite}: {error}")
        except ModuleNotFoundError as error:
            output.fail(f"bench {suite} needs {error.name}: pip install 'polykern[bench]'")
        if table is None:
            return
        if contention.was_serious():
            table.notes.append(contention.NOTE)
        yield table
