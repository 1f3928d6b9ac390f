"""Deciding which maps are stored. The others are computed again by each stage that needs them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from polykern.torch.compiling.placements import own_placement, placed_leaves, plugged
from polykern.torch.compiling.values import (
    Axes,
    Call,
    Map,
    Number,
    Reduction,
    Socket,
    StagedCall,
    Value,
    Window,
    base_of,
    through_axes,
)

# These keep a stage within a GPU thread's registers and a kernel's parameters.
MOST_OPERANDS = 16
_MOST_LARGE_OPERANDS = 5
_MOST_MAPS = 48
_MOST_RECOMPUTED_INSTRUCTIONS = 200


def lazy_maps(
    needed: Sequence[Value], targets: Sequence[Value], given: set[Value], *, saves: bool
) -> dict[Value, set[Value]]:
    """The maps that are not worth storing, each with the stored values that it reads."""
    in_memory = {through_axes(target) for target in targets}
    sockets: dict[Value, list[Socket]] = defaultdict(list)
    readers: Counter[Value] = Counter()
    broadcast = set()
    for value in needed:
        operands = {through_axes(each) for each in value.operands}
        if isinstance(value, StagedCall):
            for at, argument in enumerate(value.arguments):
                if isinstance(argument, Map) and at in value.before:
                    sockets[argument].append(value.before[at])
                    readers[argument] += 1
                elif argument is not None:
                    in_memory.add(through_axes(argument))
        elif isinstance(value, Call | Window):
            in_memory |= operands
        elif not isinstance(value, Axes):
            readers.update(operands)
            broadcast |= {each for each in operands if each.size < value.size}

    maps: dict[Value, set[Map]] = {}
    leaves: dict[Value, set[Value]] = {}
    # In inference, these are what a layer could store in place of its result, for nothing.
    heirs: dict[Value | None, Socket] = {
        call.results[0]: call.after
        for call in needed
        if isinstance(call, StagedCall) and call.after and len(call.results) == 1 and not saves
    }
    for value in needed:
        if not isinstance(value, Map) or value in in_memory or value.is_opaque:
            continue
        inside, read = {value}, set[Value]()
        for operand in map(through_axes, value.operands):
            inside |= maps.get(operand, set())
            read |= leaves.get(operand, {operand})
        large = {each for each in read if each.size == value.size and not isinstance(each, Number)}
        # Saved activations do not count: the readers of a gradient load those in any case.
        new = [each for each in large if base_of(each) not in given]
        cost = sum(each.formula.cost for each in inside if each.size == value.size)
        finishes = any(isinstance(each, Reduction) and each not in given for each in large)
        whole = (it for it in map(through_axes, value.operands) if it.size == value.size)
        sole = (it for it in whole if readers[it] == 1)
        after = next((heirs[it] for it in sole if it in heirs and it not in in_memory), None)
        frame = own_placement(value.shape)
        placed = list(placed_leaves(value, frame, maps)) if sockets[value] or after else []
        if after and plugged(after, value.layout, placed):
            heirs[value] = after
            if readers[value] > 1 or sockets[value] or value in broadcast:
                continue
        if not (
            (finishes and value in broadcast)
            or (readers[value] > 1 and (len(new) > 1 or cost > _MOST_RECOMPUTED_INSTRUCTIONS))
            or not all(plugged(socket, value.layout, placed) for socket in sockets[value])
            or len(large) > _MOST_LARGE_OPERANDS
            or len(read) > MOST_OPERANDS
            or len(inside) > _MOST_MAPS
        ):
            maps[value], leaves[value] = inside, read
    return leaves
