"""`polykern cache`."""

from __future__ import annotations

from typing import Annotated

import typer

from polykern.cli import output
from polykern.cli.environment import JsonOption
from polykern.runtime import cache as kernel_cache


def cache(
    action: Annotated[str, typer.Argument(metavar="[show|clear]", help="What to do.")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `cache clear`.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show or clear the cache of compiled kernels. POLYKERN_CACHE_DIR chooses its place."""
    if action.lower() not in ("show", "clear"):
        output.fail(f"cache takes show or clear, got {action!r}")
    folder = kernel_cache.directory()
    if folder.exists() and not folder.is_dir():
        output.fail(f"the cache {folder} is not a directory; set POLYKERN_CACHE_DIR to one")
    removed = None
    if clear or action.lower() == "clear":
        try:
            removed = kernel_cache.clear()
        except OSError as error:
            output.fail(f"cannot remove {error.filename}: {error.strerror}")
    sizes = [status.st_size for status in kernel_cache.entries().values()]
    if as_json:
        found = {"directory": str(folder), "kernels": len(sizes), "bytes": sum(sizes)}
        output.show_json(found if removed is None else {**found, "removed": removed})
    elif removed is None:
        held = f"{sum(sizes) / 2**20:.1f} MiB of at most {kernel_cache.MOST_BYTES >> 20}"
        output.say(f"{folder}: {output.counted(len(sizes), 'kernel')}, {held}")
    else:
        output.say(f"Removed {output.counted(removed, 'kernel')} from {folder}")
