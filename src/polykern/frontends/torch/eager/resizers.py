"""A shortcut for sizes that have seldom come: one guard, the sizes, and a tape's arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.frontends.torch import private
from polykern.frontends.torch.eager import shortcuts
from polykern.frontends.torch.eager.gradients import record_first
from polykern.frontends.torch.eager.launches import allocated, launch
from polykern.runtime.operators import Operator
from polykern.runtime.resizing import Family

Request = tuple[Sequence[Any], dict[str, Any], list[Any]]
"""The arguments, the options, and the sizes among those."""

_is_grad_enabled = torch.is_grad_enabled


def resizer(
    model: Sequence[Any], op: Operator, kinds: list[Any]
) -> Callable[[Request], Any] | None:
    """It gives the results for arguments like `model` that a tape serves, and otherwise None."""
    family: Family | None = op.families.get(tuple(kinds))
    if family is None:
        return None
    read = shortcuts.reader(model, any_size=True)
    present = [at for at, each in enumerate(model) if isinstance(each, torch.Tensor)]
    requires_grad = any(model[at].requires_grad for at in present)

    def resize(request: Request) -> Any:
        arguments, options, of_options = request
        if (values := read(arguments)) is None:
            return None
        listed = [*of_options]
        for at in present:
            listed += arguments[at].shape
            listed += arguments[at].stride()
        sizes = tuple(listed)
        if family.recurs(sizes) or (found := family.replayed(sizes)) is None:
            return None
        recording, (launches, recipes) = found
        like, op.is_new_size = recording.model, True
        is_recorded = requires_grad and _is_grad_enabled()
        if like.written and not (
            op.is_built_in and shortcuts.begin_writing(like, arguments, is_recorded)
        ):
            return None
        if is_recorded or (like.tables and like.gpu is not None):
            prepared = recording.prepared(sizes, launches, recipes)
            results = launch(prepared, arguments, values)
            call = op, options, prepared
            return record_first(call, results, arguments) if is_recorded else results
        arrays = allocated(like, recipes, arguments, values)
        recording.run(values, 0 if like.gpu is None else private.current_stream(like.gpu), launches)
        return like.select(arrays)

    return resize
