"""Each operator's time and memory at its benchmark's size, and at ten times that."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import polykern as pk
from polykern import lang as kl
from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.core.dtypes import as_dtype
from polykern.testing import Draw, Engine
from polykern.testing.comparison import as_results, widened
from polykern.testing.engines import to_numpy

_FACTOR = 10


class Work(NamedTuple):
    name: str
    function: Callable[..., Any]
    items: list[Any]
    """Arrays that grow: each is repeated along its first axis."""
    copies: tuple[int, int]
    """How many times, in the benchmarks of a CPU and a GPU."""
    fixed: tuple[Any, ...] = ()


@pk.elementwise
def _gate(x: Any, y: Any) -> Any:
    return x * kl.sigmoid(y)


def _repeat(x: Any, counts: Any) -> Any:
    return pk.repeat_interleave(x, counts, 0, output_size=len(counts) * 7 // 2, check=False)


def _works(draw: Draw) -> Iterator[Work]:
    batch, x, weight = (8, 64), draw(1, 128, 56, 56), (draw(128, 1, 3, 3),)
    for layout, image, taps in (
        ("channels_first", x, weight),
        ("channels_last", draw(1, 56, 56, 128), (draw(3, 3, 128, 1),)),
        ("channels_first", draw(1, 128, 32, 32), (draw(128, 1, 31, 31),)),
    ):
        options: dict[str, Any] = {"padding": "same", "data_format": layout}
        label = f"{'x'.join(map(str, image.shape[1:]))}, {taps[0].size // 128} taps"
        yield Work(f"conv {label}", partial(pk.depthwise_conv, **options), [image], batch, taps)
        backward = partial(pk.depthwise_conv_backward, **options)
        yield Work(f"conv backward {label}", backward, [image, image], batch, taps)
    upsample = partial(pk.depthwise_conv_transpose, stride=2)
    yield Work("conv transpose", upsample, [x], (2, 32), weight)
    step = [draw(1, 4096), draw(1, 4096, 3)]
    yield Work("conv step", pk.depthwise_conv_step, step, (64, 1024), (draw(4096, 1, 4),))

    line = draw(1 << 16)
    yield Work("elementwise", _gate, [line, line], (128, 1024))
    yield Work("logical_and", pk.logical_and, [line, line], (128, 1024))
    counts = np.arange(1 << 16) % 8
    yield Work("repeat_interleave", _repeat, [line, counts], (16, 256))
    gradient = partial(pk.repeat_interleave_grad, axis=0, check=False)
    yield Work("repeat_interleave_grad", gradient, [draw(7 << 15), counts], (16, 256))

    sample = partial(pk.categorical, logits=True, seed=0, check=False)
    logits = draw(1, 128_256)
    yield Work("categorical", sample, [logits], (32, 256))
    yield Work("categorical, top_p", partial(sample, top_p=0.9), [logits], (32, 256))
    count = partial(pk.multinomial, 10**9, seed=0, check=False)
    yield Work("multinomial", count, [draw(1000, 6, low=0, high=1 / 7)], (100, 100))

    photo, photos = draw(1, 375, 500, 3, dtype="uint8"), (8, 256)
    yield Work("preprocess", partial(pk.preprocess, size=256, crop=224), [photo], photos)
    yield Work("resize", partial(pk.resize, size=(224, 224)), [photo], photos)
    yield Work("to_tensor", partial(pk.to_tensor, dtype=draw.dtype), [photo], photos)
    normalize = partial(pk.normalize, mean=0.5, std=0.25)
    yield Work("normalize", normalize, [draw(1, 3, 375, 500)], photos)


def _job(work: Work, copies: int, engine: Engine) -> Callable[[], Any]:
    join: Any = torch.cat if engine.device == "cuda" else np.concatenate
    grown = [join([engine.place(item)] * copies) for item in work.items]
    return partial(work.function, *grown, *map(engine.place, work.fixed))


def _check(work: Work, results: Any, alone: Any) -> None:
    """The last copy gives what one alone does. Draws differ by row, so for them it is the first."""
    result, expected = as_results(results)[0], widened(to_numpy(as_results(alone)[0]))
    part = result[: len(expected)] if expected.dtype == np.int64 else result[-len(expected) :]
    allowed = 0 if expected.dtype.kind != "f" else 1e-2 * abs(expected).max()
    if not np.allclose(widened(to_numpy(part)), expected, rtol=0, atol=allowed):
        raise WrongResultError(f"{work.name} is wrong for a result of shape {tuple(result.shape)}")


def _peak_bytes(job: Callable[[], Any], on_gpu: bool) -> int:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    tracemalloc.start()  # which NumPy tells of its arrays
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _measure(work: Work, copies: int, engine: Engine) -> tuple[float, float]:
    """Microseconds and megabytes."""
    job, on_gpu = _job(work, copies, engine), engine.device == "cuda"
    _check(work, job(), _job(work, 1, engine)())
    time = timing.synchronised_time(job, calls=5) if on_gpu else timing.race({"": job})[""]
    return time, _peak_bytes(job, on_gpu) / 1e6


def run(settings: Settings) -> Iterator[Table]:
    on_gpu = settings.device == "cuda"
    engine = Engine("gpu" if on_gpu else "cpu")
    for dtype in settings.dtypes or ("bfloat16" if on_gpu else "float32",):
        table = Table(f"Ten times the benchmarks' sizes, in {dtype}")
        table.notes.append("Memory is the peak of a call's results and scratch.")
        works = list(_works(Draw(as_dtype(dtype), 0)))
        for work in works[::6] if settings.quick else works:
            settings.progress(f"{work.name}, {dtype}")
            copies = 1 if settings.quick else work.copies[on_gpu]
            time, memory = _measure(work, copies, engine)
            long_time, long_memory = _measure(work, _FACTOR * copies, engine)
            row: dict[str, str | float | None] = {"work": work.name, "us": time, "MB": memory}
            row |= {"time grows by": long_time / time, "memory grows by": long_memory / memory}
            table.rows.append(row)
        yield table
