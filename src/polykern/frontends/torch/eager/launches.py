"""The end of every call on tensors: allocate the results and run the plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.frontends.torch import private
from polykern.frontends.torch.eager import mailboxes
from polykern.runtime.frontend import Prepared, outputs_of
from polykern.runtime.reports import QUICK_BYTES, ReportingCall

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

    return quick if device.type == "cpu" or torch.cuda.device_count() == 1 else among_gpus


def launcher(prepared: Prepared) -> Launcher:
    allocate = allocator(prepared.device)
    makers: list[Any] = [functools.partial(allocate, *recipe) for recipe in prepared.allocations]
    gpu, run, tables = prepared.gpu, prepared.run, prepared.table_addresses
    current_stream: Any = None if gpu is None else private.current_stream
    call, select = prepared.call, prepared.select
    report = call.report if isinstance(call, ReportingCall) else None
    if gpu is not None and report is not None and 0 < report.nbytes <= QUICK_BYTES:
        outputs = [view for view in outputs_of(call) if view is not None]
        makers[outputs.index(report)] = mailboxes.Form(report, gpu).post

    def launch(arguments: Sequence[Any], values: list[Any]) -> Any:
        arrays = [*arguments]
        for make in makers:
            arrays.append(array := make())
            values.append(array.data_ptr())
        run(values + tables, 0 if gpu is None else current_stream(gpu))
        return select(arrays)

    if len(makers) != 1 or tables or prepared.written or not isinstance(prepared.results, int):
        return launch
    (make,) = makers

    def launch_for_one_result(arguments: Sequence[Any], values: list[Any]) -> torch.Tensor:
        result: torch.Tensor = make()
        values.append(result.data_ptr())
        run(values, 0 if gpu is None else current_stream(gpu))
        return result

    return launch_for_one_result
