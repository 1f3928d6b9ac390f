"""categorical and multinomial, beside PyTorch, NumPy and the floor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import polykern as pk
from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError


class Work(NamedTuple):
    rows: int
    length: int
    samples: int = 1
    replacement: bool = False
    top_k: int | None = None
    top_p: float | None = None

    def __str__(self) -> str:
        draws = "one draw"
        if self.samples > 1:
            draws = f"{self.samples} with{'' if self.replacement else 'out'} replacement"
        filters = [f"{n} {getattr(self, n)}" for n in ("top_k", "top_p") if getattr(self, n)]
        return ", ".join([f"{self.rows} x {self.length}", *(filters or [draws])])


_CPU = [
    Work(rows, 131_072, *rest)
    for rows in (1, 32)
    for rest in ((1,), (64,), (2, True), (1024, True), (1, False, 50, 0.9))
]
_GPU = [
    Work(256, 128_256),
    Work(1, 128_256),
    Work(256, 128_256, 64),
    Work(1, 1 << 22, 1 << 22, True),
    Work(256, 128_256, top_k=50, top_p=0.9),
    Work(1, 128_256, top_k=50, top_p=0.9),
    Work(256, 128_256, top_p=0.9),
    Work(1, 1 << 24),
]
_VOCABULARY = 151_936
# Trials, outcomes and samples.
_COUNTS = [(20, 6, 100_000), (10**9, 6, 100_000), (1000, 1000, 100), (10**9, 100_000, 1)]


def _filtered(logits: torch.Tensor, work: Work) -> tuple[torch.Tensor, torch.Tensor]:
    """The usual recipe: the sorted probabilities that are kept, and their indices."""
    ordered, indices = logits.sort(dim=-1, descending=True)
    if work.top_k:
        ordered[:, work.top_k :] = -torch.inf
    chances = ordered.softmax(-1, dtype=torch.float32)
    return chances.masked_fill_(chances.cumsum(-1) - chances >= (work.top_p or 2), 0), indices


def _sort_and_draw(logits: torch.Tensor, work: Work) -> torch.Tensor:
    chances, indices = _filtered(logits, work)
    return indices.gather(-1, torch.multinomial(chances, 1))


def _contenders(work: Work, dtype: str, device: str) -> tuple[int, dict[str, Callable[[], Any]]]:
    generator = torch.Generator(device).manual_seed(0)
    logits = 2 * torch.randn(work.rows, work.length, device=device, generator=generator)
    options: dict[str, Any] = {"replacement": work.replacement}
    if work.top_p:
        data = logits.to(getattr(torch, dtype))
        options |= {"logits": True, "top_k": work.top_k, "top_p": work.top_p}
        stock: Callable[[], Any] = functools.partial(_sort_and_draw, data, work)
        chances, order = _filtered(data, work)
        least = data.gather(-1, order.gather(-1, (chances > 0).sum(-1, keepdim=True)))
        allowed = data >= least
    else:
        data = logits.relu().to(getattr(torch, dtype))
        stock = functools.partial(torch.multinomial, data, work.samples, work.replacement)
        allowed = data > 0
    ours = functools.partial(pk.categorical, data, work.samples, **options)
    ours()  # with no seed it may need other kernels
    drawn = ours(seed=0)
    distinct = work.replacement or bool((drawn.sort().values.diff() > 0).all())
    if not (allowed.gather(-1, drawn).all() and distinct):
        raise WrongResultError(f"categorical drew what it may not for {work}")
    unchecked = functools.partial(ours, check=False)
    return data.nbytes + drawn.nbytes, {"polykern": ours, "unchecked": unchecked, "PyTorch": stock}


def _categorical(settings: Settings) -> Table:
    on_gpu = settings.device == "cuda"
    table = Table("categorical, with no seed")
    table.notes.append(
        "PyTorch is torch.multinomial, after sort and cumsum where there is a filter."
    )
    if on_gpu:
        table.notes.append("Host clock, synchronised. Unchecked is check=False.")
    for work in _GPU if on_gpu else _CPU:
        if settings.quick:
            work = work._replace(rows=min(work.rows, 2), length=2000, samples=min(work.samples, 64))
        for dtype in settings.dtypes or ("float32",):
            settings.progress(f"{work}, {dtype}")
            nbytes, jobs = _contenders(work, dtype, settings.device)
            if on_gpu:
                times = timing.synchronised_race(jobs)
            else:
                times = timing.race({name: jobs[name] for name in ("polykern", "PyTorch")})
            row: dict[str, Any] = {"work": str(work), "dtype": dtype}
            row["floor us"] = timing.memory_floor(nbytes, settings.device)
            row |= {f"{name} us": time for name, time in times.items()}
            row["speed-up"] = times["PyTorch"] / times["polykern"]
            if on_gpu:
                row["unchecked speed-up"] = times["PyTorch"] / times["unchecked"]
            table.rows.append(row)
    return table


def _server_calls(rows: int, device: str) -> dict[str, dict[str, Any]]:
    def each_row(*values: float) -> torch.Tensor:
        return torch.tensor(values, device=device).repeat(rows)[:rows].contiguous()

    seeds = torch.arange(rows, device=device)
    extras = {"row_seeds": seeds, "offset": 7, "min_p": 0.02, "return_logprobs": True}
    mixed = {
        "temperature": each_row(0.8, 0.0, 1.0, 1.2),
        "top_k": each_row(50, -1, -1, 20),
        "top_p": each_row(0.9, 1.0, 0.95, 1.0),
    }
    return {
        "plain": {"seed": 0},
        "top_p": {"seed": 0, "top_p": 0.9},
        "top_p, flat": {"seed": 0, "top_p": 0.9},
        "top_p, extras": {"top_p": 0.9, **extras},
        "both": {"seed": 0, "top_k": 50, "top_p": 0.9},
        "both, extras": {"top_k": 50, "top_p": 0.9, **extras},
        "mixed, extras": {**mixed, **extras},
    }


def _check_kept(logits: torch.Tensor, name: str, options: dict[str, Any]) -> None:
    """Each draw must be among what a sort keeps, but for a token or two that rounding decides."""
    drawn = pk.categorical(logits, logits=True, **options)
    tokens = drawn[0] if isinstance(drawn, tuple) else drawn
    if name.startswith(("top_p", "both")):
        work = Work(
            len(logits), logits.shape[1], top_k=options.get("top_k"), top_p=options["top_p"]
        )
        kept = (_filtered(logits, work)[0] > 0).sum(-1)
        found = pk.filtered_probabilities(logits, logits=True, top_k=work.top_k, top_p=work.top_p)
        is_near = ((found > 0).sum(-1) - kept).abs() <= 2 + kept // 1000
        if not (is_near.all() and (found.gather(-1, tokens) > 0).all()):
            raise WrongResultError(f"categorical keeps the wrong tokens for {name}")


def _serving(settings: Settings) -> Table:
    length, on_gpu = 2000 if settings.quick else _VOCABULARY, settings.device == "cuda"
    table = Table(f"A token from each row of {length:,} float32 logits, us")
    table.notes.append(
        "The logits are normal, with a deviation of 2, or of 1 where flat. Each ratio is the worse "
        "of two. top_p is 0.9, and both adds a top_k of 50. The extras are row_seeds, an offset, "
        "min_p and log-probabilities. A mixed batch has other options in each row, and some greedy "
        f"rows. PyTorch sorts, for top_p. {'Replays of a CUDA graph.' if on_gpu else ''}".strip()
    )
    for rows in (2,) if settings.quick else (1, 32, 256):
        settings.progress(f"{rows} rows of logits")
        generator = torch.Generator(settings.device).manual_seed(rows)
        logits = 2 * torch.randn(rows, length, device=settings.device, generator=generator)
        jobs: dict[str, Callable[[], Any]] = {}
        for name, options in _server_calls(rows, settings.device).items():
            if not settings.quick or name in ("plain", "top_p", "top_p, extras"):
                given = logits / 2 if name.endswith("flat") else logits
                _check_kept(given, name, options)
                jobs[name] = functools.partial(
                    pk.categorical, given, logits=True, check=False, **options
                )
        jobs["PyTorch"] = functools.partial(_sort_and_draw, logits, Work(rows, length, top_p=0.9))
        if on_gpu:
            times = {name: timing.graph_time([job] * 4) for name, job in jobs.items()}
        else:
            times = timing.race(jobs, rounds=2)
        floor = timing.memory_floor(logits.nbytes, settings.device)
        row: dict[str, Any] = {"rows": rows, "floor": floor, **times}
        row["top_p / plain"] = max(times["top_p"], times.get("top_p, flat", 0)) / times["plain"]
        filtered = [name for name in ("top_p", "both") if name in times]
        row["extras / none"] = max(times[f"{name}, extras"] / times[name] for name in filtered)
        table.rows.append(row)
    return table


def _multinomial(settings: Settings) -> Table:
    table, generator = Table("multinomial, float64"), np.random.default_rng(0)
    table.notes.append("NumPy is Generator.multinomial, on the CPU.")
    for n, outcomes, size in _COUNTS[:1] if settings.quick else _COUNTS:
        work = f"n = {n}, {outcomes} outcomes, size {size}"
        settings.progress(work)
        pvals = generator.dirichlet(np.full(outcomes, 5.0))
        ours = functools.partial(pk.multinomial, n, torch.tensor(pvals).to(settings.device), size)
        ours()
        counts, means = ours(seed=0).cpu().numpy(), n * size * pvals
        if (counts.sum(-1) != n).any() or (abs(counts.sum(0) - means) > 7 * means**0.5).any():
            raise WrongResultError(f"multinomial is wrong for {work}")
        jobs = {"NumPy": functools.partial(generator.multinomial, n, pvals, size)}
        if settings.device == "cuda":
            times = {"polykern": timing.synchronised_time(ours), **timing.race(jobs, 0.05)}
        else:
            times = timing.race({"polykern": ours, **jobs})
        row = {f"{name} us": time for name, time in times.items()}
        table.rows.append({"work": work, **row, "speed-up": times["NumPy"] / times["polykern"]})
    return table


def run(settings: Settings) -> Iterator[Table]:
    yield _categorical(settings)
    yield _serving(settings)
    yield _multinomial(settings)
