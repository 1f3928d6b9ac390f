"""Kernels that read a parameter from memory, for a caller that has only its address."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from polykern.ir.nodes import Access, Function, Node, walk


@functools.lru_cache(256)
def loading(function: Function, places: tuple[int, ...]) -> Function:
    """A function like this one, that takes a pointer for each scalar parameter at `places`."""
    if not places:
        return function
    numbers = itertools.count(1 + max(n.number for n in (*function.params, *walk(function.body))))
    params, loads = list(function.params), []
    copies: dict[Node, Node] = {}
    for place in places:
        scalar = params[place]
        held = scalar.type._replace(holder="global")
        params[place] = replace(scalar, number=next(numbers), attr=(held, place), type=held)
        access = Access(1, scalar.type.dtype.itemsize, masked=False, counted=False)
        copies[scalar] = replace(scalar, op="load", args=(params[place],), attr=access)
        loads.append(copies[scalar])

    def copied(region: list[Node]) -> list[Node]:
        for node in region:
            copy = copies[node] = replace(node, args=tuple(copies.get(a, a) for a in node.args))
            copy.regions = tuple(map(copied, node.regions))
        return [copies[node] for node in region]

    body = [*loads, *copied(function.body)]
    written = {copies.get(root, root) for root in function.written}
    return replace(function, params=params, body=body, written=written)
