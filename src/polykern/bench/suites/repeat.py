"""repeat_interleave and its gradient, beside PyTorch, NumPy and the floor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import polykern as pk
from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError


class Work(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axis: int
    counts: int | str
    dtype: str


_TOTALS = 1200
"""More than polykern remembers, so that going round them meets each as if it were new."""
_CHANGING = (
    Work("2048 scalars, new counts at each call", (2048,), 0, "changing", "float32"),
    Work("2048 rows of 64, new counts at each call", (2048, 64), 0, "changing", "float32"),
)
_CPU = (
    Work("2^20 scalars, counts 0-7", (1 << 20,), 0, "small", "float32"),
    Work("65536 rows of 16, 0-7", (1 << 16, 16), 0, "small", "float32"),
    Work("4096 rows of 256, 0-7", (4096, 256), 0, "small", "float32"),
    Work("1024 x 1024, last axis, 0-7", (1024, 1024), 1, "small", "float32"),
    Work("1024 x 1024, last axis, twice", (1024, 1024), 1, 2, "float32"),
    Work("8 x 2048 x 128 heads, 4 times", (8, 2048, 128), 0, 4, "float32"),
    Work("10000 scalars, counts of 100", (10_000,), 0, "hundreds", "float32"),
    *_CHANGING,
)
_GPU = (
    Work("2^24 scalars, counts 0-7", (1 << 24,), 0, "small", "bfloat16"),
    Work("2^18 rows of 256, 0-7", (1 << 18, 256), 0, "small", "bfloat16"),
    Work("4096 scalars, one count of 2^24", (4096,), 0, "skewed", "float32"),
    Work("8 x 8 x 4096 x 128 heads, 4 times", (8, 8, 4096, 128), 1, 4, "bfloat16"),
    *_CHANGING,
)


class _Arrays:
    def __init__(self, work: Work, dtype: str, settings: Settings) -> None:
        shape, self.axis = list(work.shape), work.axis
        if settings.quick:
            shape[shape.index(max(shape))] //= 64
        generator = torch.Generator(settings.device).manual_seed(0)
        made: Any = {"device": settings.device, "generator": generator}
        self.x = torch.randn(shape, **made).to(getattr(torch, dtype))
        self.repeats: Any = work.counts
        if isinstance(work.counts, str):
            self.repeats = torch.randint(0, 8, [shape[work.axis]], **made)
            if work.counts == "hundreds":
                self.repeats.fill_(100)
            elif work.counts == "skewed":
                self.repeats[len(self.repeats) // 3] = 1 << (14 if settings.quick else 24)
        self.dy = torch.repeat_interleave(self.x, self.repeats, work.axis)
        self.nbytes = self.x.nbytes + self.dy.nbytes + getattr(self.repeats, "nbytes", 0)
        self.turns = [(self.repeats, self.dy)]
        if work.counts == "changing":
            places = torch.arange(len(self.x), device=settings.device)
            longest = torch.cat([self.dy, self.x])
            for more in range(1, min(_TOTALS, len(self.x))):
                self.turns.append((self.repeats + (places < more), longest[: len(self.dy) + more]))

    def repeating(self, function: Callable[..., Any], *, on_numpy: bool = False) -> timing.Job:
        def given(array: Any) -> Any:
            return array.numpy() if on_numpy and not isinstance(array, int) else array

        x = given(self.x)
        return _in_turn(
            [functools.partial(function, x, given(c), self.axis) for c, _ in self.turns]
        )

    def forward(self) -> dict[str, Callable[[], Any]]:
        unchecked = functools.partial(pk.repeat_interleave, self.x, axis=self.axis, check=False)
        sizes = [(counts, dy.shape[self.axis]) for counts, dy in self.turns]
        return _checked(
            self.dy,
            polykern=self.repeating(pk.repeat_interleave),
            unchecked=_in_turn([functools.partial(unchecked, c, output_size=n) for c, n in sizes]),
            PyTorch=self.repeating(torch.repeat_interleave),
        )

    def gradient(self) -> dict[str, Callable[[], Any]]:
        def stock(dy: torch.Tensor) -> Callable[[], Any]:
            x = self.x.detach().to(dy.dtype).requires_grad_()
            y = torch.repeat_interleave(x, self.repeats, self.axis)
            return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]

        def ours(check: bool) -> timing.Job:
            summing = functools.partial(pk.repeat_interleave_grad, axis=self.axis, check=check)
            return _in_turn([functools.partial(summing, dy, counts) for counts, dy in self.turns])

        expected = stock(self.dy.double())().to(self.dy.dtype)
        jobs = _checked(expected, polykern=ours(True), unchecked=ours(False))
        return jobs | {"PyTorch": stock(self.dy)}


def _in_turn(jobs: list[Any]) -> timing.Job:
    turns = itertools.cycle(jobs)

    def job() -> Any:
        return next(turns)()

    return job


def _checked(expected: torch.Tensor, **jobs: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
    for name, job in jobs.items():
        if not torch.allclose(job(), expected, rtol=4 * torch.finfo(expected.dtype).eps, atol=0):
            raise WrongResultError(f"{name} is wrong for a result of shape {tuple(expected.shape)}")
    return jobs


def _cpu_row(arrays: _Arrays, jobs: dict[str, Any], forward: bool) -> dict[str, Any]:
    del jobs["unchecked"]
    if forward and arrays.x.dtype is not torch.bfloat16:
        jobs["on NumPy"] = arrays.repeating(pk.repeat_interleave, on_numpy=True)
        jobs["NumPy"] = arrays.repeating(np.repeat, on_numpy=True)
        if not np.array_equal(jobs["on NumPy"](), jobs["NumPy"]()):
            raise WrongResultError(f"repeating a NumPy array of shape {arrays.x.shape} is wrong")
    times = timing.race(jobs)
    return {
        "floor us": timing.memory_floor(arrays.nbytes, "cpu"),
        **{f"{name} us": times.get(name) for name in ("polykern", "PyTorch", "on NumPy", "NumPy")},
        "PyTorch speed-up": times["PyTorch"] / times["polykern"],
        "NumPy speed-up": times["NumPy"] / times["on NumPy"] if "NumPy" in times else None,
    }


def _gpu_row(arrays: _Arrays, jobs: dict[str, Any], forward: bool) -> dict[str, Any]:
    floor = timing.memory_floor(arrays.nbytes, "cuda")
    times = timing.synchronised_race(jobs)
    return {
        "floor us": floor,
        **{f"{name} us": time for name, time in times.items()},
        "% of floor": 100 * floor / times["polykern"],
        "unchecked % of floor": 100 * floor / times["unchecked"],
        "speed-up": times["PyTorch"] / times["polykern"],
    }


def run(settings: Settings) -> Iterator[Table]:
    on_gpu = settings.device == "cuda"
    table = Table("repeat_interleave, with int64 counts")
    table.notes.append("The floor moves x, the counts and the result once.")
    if on_gpu:
        table.notes.append("Host clock, synchronised. Unchecked is check=False, with output_size.")
    else:
        table.notes.append('"on NumPy" is polykern given NumPy arrays, to set beside np.repeat.')
    for work in _GPU if on_gpu else _CPU:
        for dtype in settings.dtypes or (work.dtype,):
            settings.progress(f"{work.name}, {dtype}")
            arrays = _Arrays(work, dtype, settings)
            for name, jobs in ("forward", arrays.forward), ("gradient", arrays.gradient):
                times = (_gpu_row if on_gpu else _cpu_row)(arrays, jobs(), name == "forward")
                table.rows.append({"work": work.name, "dtype": dtype, "pass": name, **times})
    yield table
