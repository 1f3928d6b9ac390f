"""Seeing the rows of images (N, H, W, C) as long runs of memory, and sharing them among tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.views import View

_ELEMENTS_PER_TASK = 1 << 16


def joined(views: Sequence[View], axis: int) -> list[View]:
    """Move all of the axis before `axis` into it, if that suits the strides of every view."""
    outer, inner = views[0].shape[axis - 1 : axis + 1]
    if inner > 1 and any(v.strides[axis - 1] != v.strides[axis] * inner for v in views):
        return list(views)
    shape = (*views[0].shape[: axis - 1], 1, outer * inner, *views[0].shape[axis + 1 :])
    steps = [view.strides[axis if inner > 1 else axis - 1] for view in views]
    return [
        view.restride(shape, (*view.strides[:axis], step, *view.strides[axis + 1 :]))
        for view, step in zip(views, steps, strict=True)
    ]


def is_interleaved(view: View) -> bool:
    return view.shape[3] > 1 and view.strides[2:] == (view.shape[3], 1)


def flattened(view: View) -> View:
    images, rows, run, channels = view.shape
    return view.restride((images, rows, run * channels), (*view.strides[:2], 1))


def widened(span: kl.Span, times: int) -> kl.Span:
    """The same pixels, where each has so many elements."""
    start, lanes, length = span
    return kl.Span(start * times, lanes * times, None if length is None else length * times)


def share_of(runs: int, length: int, chunk: int, together: int = 1) -> tuple[int, int]:
    """The chunks that a CPU task takes, and the tasks. `together` runs go with each of `runs`."""
    share = ceil_div(_ELEMENTS_PER_TASK, min(chunk, length) * together)
    return share, ceil_div(runs * ceil_div(length, chunk), share)


def chunks_of_task(
    shape: Sequence[Any], chunk: kl.Index, share: kl.Value
) -> Iterator[tuple[list[kl.Value], kl.Value, kl.Value]]:
    """The indices of a run along the last axis, and where the chunk starts and stops in it."""
    *outer, length = shape
    chunks, first = (length + chunk - 1) // chunk, kl.task_id() * share
    for item in kl.loop(first, kl.minimum(first + share, math.prod(outer) * chunks)):
        *indices, turn = kl.unravel(item, *outer, chunks)
        yield indices, turn * chunk, kl.minimum(turn * chunk + chunk, length)
