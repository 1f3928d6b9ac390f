"""The OpenCL back end beside the native one, on the same processor."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import polykern as pk
from polykern import lang as kl
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.core.dtypes import as_dtype
from polykern.runtime import backend
from polykern.testing.cases import Case, Draw
from polykern.testing.comparison import as_results, assert_agrees, widened
from polykern.testing.engines import Engine, map_arrays, to_numpy

_TITLE = "OpenCL beside the native back end"
_SECONDS, _MOST_CALLS = 0.01, 30
_BYTES_COMPARED = 1 << 21


@pk.elementwise
def gated(x: Any, y: Any) -> Any:
    return x * kl.sigmoid(x) * y


def _work(draw: Draw, batch: int) -> Iterator[tuple[str, Callable[..., Any], Case]]:
    def filled(*shape: int, **options: Any) -> Any:
        """Drawing every image would take longer than the benchmark."""
        return np.stack([draw(*shape, **options)] * batch)

    yield "8 elements", gated, Case(draw(8), draw(8))
    yield f"SiLU gate, {batch} x 2^20", gated, Case(filled(1 << 20), filled(1 << 20))
    for taps, layout in ((3, "NHWC"), (3, "NCHW"), (7, "NHWC")):
        x = filled(56, 56, 144).transpose(0, 3, 1, 2) if layout == "NHWC" else filled(144, 56, 56)
        weight = draw(144, 1, taps, taps)
        name = f"depthwise {taps}x{taps}, {batch}x144x56x56 {layout}"
        yield name, pk.depthwise_conv, Case(x, weight, padding="same")
        yield f"{name}, backward", pk.depthwise_conv_backward, Case(x, x, weight, padding="same")
    counts = draw(batch << 16, dtype="int64", low=0, high=8)
    repeating = Case(draw(len(counts)), counts, output_size=int(counts.sum()), check=False)
    yield f"repeat {batch} x 2^16 scalars 0-7 times", pk.repeat_interleave, repeating
    sampling = Case(filled(128256), logits=True, top_k=50, seed=1, check=False)
    yield f"top-50 draw, {batch} x 128256", pk.categorical, sampling
    photos = Case(filled(375, 500, 3, dtype="uint8"), 256, crop=224, dtype=draw.dtype)
    yield f"preprocess {batch} photos", pk.preprocess, photos


def run(settings: Settings) -> Iterator[Table]:
    on_gpu = settings.device == "cuda"
    number = _same_processor(settings.device)
    if number is None:
        yield Table(_TITLE, notes=["OpenCL has no device for this processor; see polykern info."])
        return
    native, opencl = Engine("gpu" if on_gpu else "cpu"), Engine(f"opencl:{number}")
    for dtype in settings.dtypes or ["bfloat16" if on_gpu else "float32"]:
        table = Table(f"{_TITLE}, {dtype}", chart={"OpenCL speed-up": "OpenCL"})
        work = _work(Draw(as_dtype(dtype), 0), 1 if settings.quick else 64 if on_gpu else 4)
        for name, function, case in work:
            settings.progress(name)
            sides = _checked(name, _native(native, function, case), _pooled(opencl, function, case))
            ours, theirs = (_wall_time(*side) for side in sides)
            figures = {"native us": ours, "OpenCL us": theirs, "OpenCL speed-up": ours / theirs}
            table.rows.append({"work": name, **figures})
            if settings.quick:
                break
        table.notes.append("Wall time a call, in a queue of calls, with pooled memory.")
        table.notes.append(f"OpenCL device: {backend.get('opencl', number).description}.")
        yield table


Side = tuple[Callable[[], Any], Callable[[], Any]]
"""A call, and how to wait for it."""


def _same_processor(device: str) -> int | None:
    name = torch.cuda.get_device_name() if device == "cuda" else None
    for number in range(backend.device_count("opencl")):
        import pyopencl as cl

        found = Engine(f"opencl:{number}").place(np.zeros(1)).queue.device
        if found.name == name or (name is None and found.type & cl.device_type.CPU):
            return number
    return None


def _native(engine: Engine, function: Callable[..., Any], case: Case) -> Side:
    arguments = map_arrays(engine.place, case.arguments)
    wait = torch.cuda.synchronize if engine.device == "cuda" else lambda: None
    return functools.partial(function, *arguments, **case.options), wait


def _pooled(engine: Engine, function: Callable[..., Any], case: Case) -> Side:
    from pyopencl import tools

    first, *rest = map_arrays(engine.place, case.arguments)
    first.allocator = tools.MemoryPool(tools.ImmediateAllocator(first.queue))
    return functools.partial(function, first, *rest, **case.options), first.queue.finish


def _checked(name: str, *sides: Side) -> tuple[Side, ...]:
    def spread_over(array: Any) -> Any:
        return to_numpy(array).ravel("K")[:: array.nbytes // _BYTES_COMPARED | 1]

    ours, theirs = (as_results(map_arrays(spread_over, call())) for call, _ in sides)
    try:
        tolerance = 1e-2 if ours[0].itemsize == 2 else 1e-5
        assert_agrees(theirs, map_arrays(widened, ours), tolerance)
    except AssertionError as error:
        raise WrongResultError(f"{name} on OpenCL: {error}") from None
    return sides


def _wall_time(call: Callable[[], Any], wait: Callable[[], Any]) -> float:
    calls, least = 1, float("inf")
    for _ in range(4):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        least = min(least, (time.perf_counter() - start) / calls)
        calls = min(max(int(_SECONDS / least), 1), _MOST_CALLS)
    return least * 1e6
