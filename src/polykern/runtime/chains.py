"""One plan made of other operators' plans, so that several passes cost one call on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polykern.core.views import View
from polykern.runtime.plans import Choice, Launch, Plan


def chain(choices: Sequence[Choice], scratch: Sequence[View] = ()) -> Plan:
    """Run the choices in turn. `scratch` carries results from one to the next."""
    launches: list[Launch] = []
    buffers = list(scratch)
    tables: dict[View, Any] = {}
    for number, choice in enumerate(choices):
        plan = choice.plan
        names = {view.buffer: f"{view.buffer} {number}" for view in (*plan.scratch, *plan.tables)}
        for launch in plan.launches:
            kernel = replace(launch.kernel, arguments=_renamed(launch.kernel.arguments, names))
            launches.append(replace(launch, kernel=kernel))
        buffers += [_renamed(view, names) for view in plan.scratch]
        tables |= {_renamed(view, names): data for view, data in plan.tables.items()}
    return Plan(launches, buffers, tables, tuple(choices))


def _renamed(argument: Any, names: Mapping[str, str]) -> Any:
    if isinstance(argument, View):
        return replace(argument, buffer=names.get(argument.buffer, argument.buffer))
    if isinstance(argument, tuple | list):
        items = [_renamed(item, names) for item in argument]
        return getattr(argument, "_make", tuple)(items)
    return argument
