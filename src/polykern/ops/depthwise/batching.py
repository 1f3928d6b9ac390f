"""Depthwise convolution under vmap: the examples become more images, or else more channels."""

from __future__ import annotations

import functools
from typing import Any

from polykern.core.options import is_last
from polykern.ops.depthwise import op, transposed
from polykern.ops.depthwise.decoding import op as decoding
from polykern.ops.depthwise.sequences import op as causal
from polykern.runtime.batching import Batched
from polykern.runtime.frontend import outputs_of

# What each argument and each result is like: an image, a weight or a bias.
_ROLES = {
    op.forward: ("iwb", "i"),
    op.activated: ("iwb", "i"),
    op.grad_input: ("iwi", "i"),
    op.grad_weight: ("iiw", "w"),
    op.backward: ("iiwb", "iwb"),
    transposed.forward: ("iwb", "i"),
    transposed.backward: ("iiwb", "iwb"),
    decoding.step: ("iiwb", "ii"),
    causal.forward: ("iwbi", "ii"),
    causal.backward: ("iiiwbi", "iwbi"),
}
_SHAPES = {"input_shape": "i", "weight_shape": "w"}
_IMAGE_AXIS = {"i": 0}
_CHANNEL_AXIS = {"i": 1, "w": 0, "b": 0}, {"i": -1, "w": -2, "b": 0}


def _folded(arguments: str, results: str, batched: Batched) -> Any:
    given = batched.options
    if any(getattr(batched.call, name, None) for name in ("ids", "offsets", "slots", "positions")):
        return None
    last = "geometry" in given and is_last(batched.op.name, given["geometry"][3])
    wanted = {role for role, view in zip(results, outputs_of(batched.call), strict=True) if view}
    for axes in (_IMAGE_AXIS, _CHANNEL_AXIS[last]):
        if not wanted <= axes.keys():  # a parameter's gradient would be summed over the examples
            continue
        shapes = {
            name: batched.scaled(given[name], axes[role])
            for name, role in _SHAPES.items()
            if given.get(name) is not None
        }
        along = {at: axes[role] for at, role in enumerate(arguments) if role in axes}
        found = batched.fold(along, [axes.get(role, 0) for role in results], **shapes)
        if found is not None:
            return found
    return None


for _operator, _roles in _ROLES.items():
    _operator.batching(functools.partial(_folded, *_roles))
    _operator.follows_layout = True
