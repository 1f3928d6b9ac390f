"""Copying a run of elements on a CPU."""

from __future__ import annotations

from polykern import lang as kl
from polykern.core.targets import CACHE_LINE
from polykern.lang.copies import move

_FEWEST_MOVED_BYTES = 4096
_PREFETCH_BYTES = 2048


def is_run(array: kl.Array) -> bool:
    """Whether the kernel is compiled for a last axis of adjacent elements."""
    return isinstance(array.strides[-1], int) and array.strides[-1] == 1


def copy_run(source: kl.In, destination: kl.Out, size: kl.Value) -> None:
    if is_run(source) and is_run(destination) and "moves" in kl.target().features:
        with kl.when(size >= _FEWEST_MOVED_BYTES // source.dtype.itemsize):
            move(destination, source, size)
        with kl.otherwise():
            _copy_vectors(source, destination, size)
    else:
        _copy_vectors(source, destination, size)


def _copy_vectors(source: kl.In, destination: kl.Out, size: kl.Value) -> None:
    line, ahead = (each // source.dtype.itemsize for each in (CACHE_LINE, _PREFETCH_BYTES))
    with kl.when(size >= line):
        for at in kl.loop(0, size - line, line):
            destination.prefetch(at + ahead)
            destination.store(at, source.load(at, lanes=line))
        # The last vector overlaps the one before it, which is cheaper than a mask.
        destination.store(size - line, source.load(size - line, lanes=line))
    with kl.otherwise():
        for span in kl.spans(size, min(kl.target().lanes(source.dtype), 16)):
            destination.store(span, source.load(span))
