"""Seeded random calls of every operator, tiny to large, beside the obvious peer. Worst first."""

from __future__ import annotations

import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from polykern.bench import timing
from polykern.bench.cliffs.draws import Draw, Function, RandomCall
from polykern.bench.cliffs.kinds import KINDS
from polykern.bench.tables import BadSettingError, Settings, Table, WrongResultError

CALLS, _QUICK_CALLS, _ROWS_SHOWN = 300, 4, 25
_MOST_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 25}
_WARM_UP_SIZES, _NEW_SIZES = 20, 9
_SECONDS = 0.02
_SMALL_US, _LEAST_SPEED_UP, _MOST_EXTRA_US = 50, 0.8, 25

Row = dict[str, Any]


def run(settings: Settings) -> Iterator[Table]:
    rows = list(measure(settings, _QUICK_CALLS if settings.quick else CALLS))
    rows.sort(key=lambda row: (meets_target(row), row["speed-up"]))
    worst = Table(
        f"The worst of {len(rows)} random calls, seed {settings.seed}", rows[:_ROWS_SHOWN]
    )
    worst.notes.append(
        f'Host clock. "new" is the median over sizes never seen, after {_WARM_UP_SIZES} others. '
        f"Calls that miss the target come first: {_LEAST_SPEED_UP}x where the peer takes over "
        f"{_SMALL_US} us, and else at most {_MOST_EXTRA_US} us more than the peer."
    )
    yield worst
    summary = Table("Random calls, by kind")
    for kind in dict.fromkeys(sorted(row["kind"] for row in rows)):
        own = [row for row in rows if row["kind"] == kind]
        ratios = [row["speed-up"] for row in own]
        counts = {"calls": str(len(own)), "misses": str(sum(not meets_target(r) for r in own))}
        middle = {"least speed-up": min(ratios), "median speed-up": statistics.median(ratios)}
        summary.rows.append({"kind": kind, **counts, **middle})
    yield summary


def meets_target(row: Row) -> bool:
    if row["peer us"] > _SMALL_US:
        return bool(row["speed-up"] >= _LEAST_SPEED_UP)
    return bool(row["polykern us"] <= row["peer us"] + _MOST_EXTRA_US)


def measure(settings: Settings, calls: int) -> Iterator[Row]:
    kinds = [kind for kind in KINDS if (settings.only or "") in kind.__name__]
    if not kinds:
        names = ", ".join(kind.__name__ for kind in KINDS)
        raise BadSettingError(f"--only must be one of {names}, got {settings.only!r}")
    libraries = ["PyTorch"]
    if settings.device == "cpu":
        libraries += ["PyTorch", "NumPy", *["JAX"] * bool(importlib.util.find_spec("jax"))]
    seeds, most = random.Random(settings.seed), _MOST_ELEMENTS[settings.device]
    for number in range(calls):
        kind = kinds[number % len(kinds)]
        draw = Draw(seeds.getrandbits(62), settings.device, most >> 10 * settings.quick)
        call = kind(draw)
        library = draw.choice([name for name in libraries if name in call.peers])
        is_new = library != "JAX" and draw.random() < 0.3  # XLA compiles each shape, for any code
        label = f"{call.label}, {str(draw.dtype).removeprefix('torch.')}"
        settings.progress(f"{number + 1} of {calls}: {kind.__name__}, {label}")
        ours, peer = _times(call, library, settings.device, is_new=is_new)
        yield {
            **{"kind": kind.__name__, "call": label, "library": library},
            **{"shapes": "new" if is_new else "fixed", "peer us": peer, "polykern us": ours},
            "speed-up": peer / ours,
        }


def _times(call: RandomCall, library: str, device: str, *, is_new: bool) -> tuple[float, float]:
    """Ours and the peer's."""
    sides = [_finishing(each, library) for each in (call.ours, call.peers[library])]
    first = _given(call.arguments(0), library)
    found = sides[0](*first)
    if not _agree(call, found, sides[1](*first)):
        # The peer may be the one that is wrong, as oneDNN's weight gradient of a tall filter is.
        wide = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in first]
        if not _agree(call, found, sides[1](*wide)):
            raise WrongResultError(f"polykern disagrees with its peer on {call.label}")
    if not is_new:
        jobs = {str(at): functools.partial(side, *first) for at, side in enumerate(sides)}
        race = timing.race if device == "cpu" else timing.synchronised_race
        ours, peer = race(jobs, _SECONDS).values()
        return ours, peer
    steps, times = list(range(1, _WARM_UP_SIZES + _NEW_SIZES + 1)), []
    random.Random(0).shuffle(steps)
    for turn, step in enumerate(steps):
        arguments = _given(call.arguments(step), library)
        order = slice(None, None, (-1) ** turn)  # whoever goes second finds the arrays in cache
        times.append([_once(side, arguments, device) for side in sides[order]][order])
    ours, peer = map(statistics.median, zip(*times[_WARM_UP_SIZES:], strict=True))
    return ours, peer


def _once(function: Function, arguments: Sequence[Any], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else int
    wait()
    start = time.perf_counter()
    function(*arguments)
    wait()
    return (time.perf_counter() - start) * 1e6


def _given(arguments: Sequence[Any], library: str) -> Sequence[Any]:
    if library == "PyTorch":
        return arguments
    convert: Function = np.asarray
    if library == "JAX":
        import jax

        convert = functools.partial(jax.device_put, device=jax.devices("cpu")[0])
    return [convert(a.numpy()) if isinstance(a, torch.Tensor) else a for a in arguments]


def _finishing(function: Function, library: str) -> Function:
    if library != "JAX":
        return function
    import jax

    compiled = jax.jit(function)
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def _agree(call: RandomCall, *results: Any) -> bool:
    lists = [each if isinstance(each, tuple) else (each,) for each in results]
    for pair in zip(*lists, strict=True):
        found, expected = (x if torch.is_tensor(x) else torch.tensor(np.array(x)) for x in pair)
        if not (call.is_right or _is_close)(found, expected):
            return False
    return True


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Loosely, since the peer may round between steps, sum in 16 bits or use TF32."""
    if found.shape != expected.shape or not found.numel():
        return found.shape == expected.shape
    tolerance = 0.05 if found.element_size() == 2 else 0.005 * found.is_floating_point()
    found, expected = found.double(), expected.double()
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())
