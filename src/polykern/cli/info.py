"""`polykern info`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from polykern.bench.tables import Table
from polykern.cli import environment, output
from polykern.core.dtypes import FLOATS, INTEGERS, DType, c64, c128
from polykern.core.errors import DeviceError, NoKernelError
from polykern.ops import register_all
from polykern.runtime import backend, cache
from polykern.runtime.operators import REGISTRY


def info(
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Also list this module's operators."),
    ] = None,
    as_json: environment.JsonOption = False,
) -> None:
    """Show the devices, and which operator has kernels for which device and dtype."""
    for module in modules or ():
        environment.import_module(module)
    devices = [row for kind in backend.kinds() for row in _devices(kind)]
    register_all()
    operators = sorted(REGISTRY.items())
    versions = environment.versions()
    if as_json:
        support = {
            name: {device: [dtype.name for dtype in op.dtypes] for device in op.devices}
            for name, op in operators
        }
        document = {"versions": versions, "devices": devices, "operators": support}
        output.show_json({**document, "cache": str(cache.directory())})
        return
    output.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    output.say(f"Kernel cache: {cache.directory()}\n")
    output.show_table(Table("Devices", devices))
    table = Table("Operators, and the dtypes that they have kernels for")
    for name, op in operators:
        dtypes = in_brief(op.dtypes)
        cells = {kind: dtypes if kind in op.devices else None for kind in backend.kinds()}
        table.rows.append({"operator": name, **cells})
    for group, members in _GROUPS.items():
        table.notes.append(f"{group}: {', '.join(dtype.name for dtype in members)}")
    output.show_table(table)


_GROUPS = {"floats": FLOATS, "integers": INTEGERS, "complex": (c64, c128)}


def in_brief(dtypes: Sequence[DType]) -> str:
    whole = {name: group for name, group in _GROUPS.items() if set(group) <= set(dtypes)}
    covered = {dtype for group in whole.values() for dtype in group}
    return ", ".join([*whole, *(dtype.name for dtype in dtypes if dtype not in covered)])


def _devices(kind: str) -> Iterator[dict[str, str | float | None]]:
    count = backend.device_count(kind)
    if not count:
        yield {"device": kind, "available": "no", "description": _why_none(kind)}
    for number in range(count):
        name = kind if kind == "cpu" else f"{kind}:{number}"
        try:
            available, description = "yes", environment.describe_device(kind, number)
        except (DeviceError, NoKernelError) as error:
            available, description = "no", str(error)
        yield {"device": name, "available": available, "description": description}


def _why_none(kind: str) -> str:
    try:
        backend.get(kind)
    except DeviceError as error:
        return str(error).partition(': "')[0]  # the rest is the loader's advice
    return "none found"
