"""The `polykern` command. Frameworks are imported only by the commands that need them."""

from __future__ import annotations

from typing import Annotated

import typer

import polykern
from polykern.cli import bench, cache, compare, compile, info

__all__ = ["main"]

app = typer.Typer(
    help="Deep-learning operator kernels, compiled on demand for CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (compare.compare, info.info, bench.bench, compile.compile, cache.cache):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"polykern {polykern.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="polykern")
