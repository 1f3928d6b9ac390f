"""Copying constants to a GPU, and keeping them for as long as a stream or a graph may read them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from polykern.backends.cuda import driver
from polykern.frontends.torch import private
from polykern.runtime.frontend import Prepared

_CAPTURED: dict[int, torch.Tensor] = {}
"""Graphs hold these by address, and nothing tells when a graph has gone."""


def upload(on_host: torch.Tensor, device: torch.device, *, wait: bool) -> torch.Tensor:
    if private.is_capturing():  # a captured copy would read the host's memory again at each replay
        copy = _upload_aside(on_host, device)
        _CAPTURED[id(copy)] = copy
        return copy
    if wait and "torch._inductor.cudagraph_trees" in sys.modules:
        # Its warm-up gives this thread a pool in which nothing may outlive the call.
        return _upload_aside(on_host, device)
    return on_host.to(device, non_blocking=not wait)


def _upload_aside(on_host: torch.Tensor, device: torch.device) -> torch.Tensor:
    def copy() -> torch.Tensor:
        torch.cuda.set_device(device)
        relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.checked("cuThreadExchangeStreamCaptureMode", relaxed)
        return on_host.to(device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy).result()


def keeper(tables: Sequence[torch.Tensor], gpu: int | None) -> Callable[[], None]:
    """To call before each use of the tables, since plans are forgotten when there are too many."""
    streams = set[int]()

    def keep() -> None:
        if private.is_capturing():
            _CAPTURED.update({id(table): table for table in tables})
        elif (stream := private.current_stream(gpu)) not in streams:
            streams.add(stream)
            for table in tables:
                table.record_stream(torch.cuda.current_stream(gpu))

    return keep


def keeping_tables(prepared: Prepared, launch: Callable[..., Any]) -> Callable[..., Any]:
    keep = keeper(prepared.tables, prepared.gpu)

    def launch_and_keep(arguments: Sequence[Any], values: list[Any]) -> Any:
        keep()
        return launch(arguments, values)

    return launch_and_keep
