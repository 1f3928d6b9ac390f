"""The end of every call on tensors: allocate the results and run the plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.frontends.torch import private
from polykern.frontends.torch.eager import mailboxes, uploads
from polykern.runtime import pages
from polykern.runtime.frontend import Prepared
from polykern.runtime.reports import QUICK_BYTES

Launcher = Callable[[Sequence[Any], list[Any]], Any]
"""Takes the arguments and the address or number of each, and gives the results."""


@functools.cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    quick = private.empty_strided_cpu if device.type == "cpu" else private.empty_strided_cuda

    def among_gpus(*recipe: Any) -> torch.Tensor:
        """The quick form allocates on the current GPU."""
        return (quick if private.current_gpu() == device.index else anywhere)(*recipe)

    def on_host(*recipe: Any) -> torch.Tensor:
        tensor: torch.Tensor = quick(*recipe)
        if tensor.nbytes >= pages.LEAST_BYTES:
            pages.prefer_huge(tensor.data_ptr(), tensor.nbytes)
        return tensor

    if device.type == "cpu":
        return on_host
    return quick if torch.cuda.device_count() == 1 else among_gpus


def _mailbox_form(prepared: Prepared, recipes: Any) -> mailboxes.Form | None:
    """For a call on a GPU that has a short report."""
    if prepared.gpu is None or prepared.report is None:
        return None
    shape, _, dtype = recipes[prepared.report]
    size = math.prod(shape) * dtype.itemsize
    return mailboxes.Form(size, dtype.itemsize, prepared.gpu) if 0 < size <= QUICK_BYTES else None


def launch(prepared: Prepared, arguments: Sequence[Any], values: list[Any]) -> Any:
    """Run any prepared call, even one that may never recur and so has no launcher."""
    gpu = prepared.gpu
    if prepared.launch is not None or (gpu is not None and prepared.tables):
        return (prepared.launch or launcher(prepared))(arguments, values)
    arrays = allocated(prepared, prepared.allocations, arguments, values)
    prepared.run(values, 0 if gpu is None else private.current_stream(gpu))
    return prepared.select(arrays)


def allocated(like: Prepared, recipes: Any, arguments: Sequence[Any], values: list[Any]) -> Any:
    """The arguments and new arrays. The addresses of those and the tables are added to `values`."""
    allocate, arrays = allocator(like.device), [*arguments]
    if like.report is not None and (form := _mailbox_form(like, recipes)):
        arrays += [
            form.post() if at == like.report else allocate(*it) for at, it in enumerate(recipes)
        ]
        values += [array.data_ptr() for array in arrays[len(arguments) :]]
    else:
        for recipe in recipes:
            arrays.append(array := allocate(*recipe))
            values.append(array.data_ptr())
    values += like.table_addresses
    return arrays


def launcher(prepared: Prepared) -> Launcher:
    bare = _bare_launcher(prepared)
    has_tables = prepared.tables and prepared.gpu is not None
    return uploads.keeping_tables(prepared, bare) if has_tables else bare


def _bare_launcher(prepared: Prepared) -> Launcher:
    allocate = allocator(prepared.device)
    makers: list[Any] = [functools.partial(allocate, *recipe) for recipe in prepared.allocations]
    gpu, run, tables = prepared.gpu, prepared.run, prepared.table_addresses
    current_stream: Any = None if gpu is None else private.current_stream
    select = prepared.select
    if prepared.report is not None and (form := _mailbox_form(prepared, prepared.allocations)):
        makers[prepared.report] = form.post

    def launch_any(arguments: Sequence[Any], values: list[Any]) -> Any:
        arrays = [*arguments]
        for make in makers:
            arrays.append(array := make())
            values.append(array.data_ptr())
        run(values + tables, 0 if gpu is None else current_stream(gpu))
        return select(arrays)

    if len(makers) != 1 or tables or prepared.written or not isinstance(prepared.results, int):
        return launch_any
    (make,) = makers

    def launch_for_one_result(arguments: Sequence[Any], values: list[Any]) -> torch.Tensor:
        result: torch.Tensor = make()
        values.append(result.data_ptr())
        run(values, 0 if gpu is None else current_stream(gpu))
        return result

    return launch_for_one_result
