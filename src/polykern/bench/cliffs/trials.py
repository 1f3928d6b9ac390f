"""One call beside its peer: checked and compiled first, and timed later."""

from __future__ import annotations

import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from polykern.bench import timing
from polykern.bench.cliffs import awkward
from polykern.bench.cliffs.draws import Draw, Function, RandomCall
from polykern.bench.cliffs.kinds import KINDS
from polykern.bench.tables import WrongResultError

WARM_UP_SIZES, _NEW_SIZES = 20, 9
_STEPS = random.Random(0).sample(
    range(1, WARM_UP_SIZES + _NEW_SIZES + 1), WARM_UP_SIZES + _NEW_SIZES
)
_SECONDS = 0.015
_WARM_SIZES, _CALLS_UNTIL_WARM = 5, 20
"""An image's size gets tables of its own only once it has come often."""
_MOST_PEER_MICROSECONDS = 400_000

Row = dict[str, Any]


def libraries(device: str) -> list[str]:
    """Those that a random call chooses among."""
    if device != "cpu":
        return ["PyTorch"]
    return ["PyTorch", "PyTorch", "NumPy", *["JAX"] * bool(importlib.util.find_spec("jax"))]


class _PeerRefusesError(RuntimeError):
    pass


class Ticket(NamedTuple):
    """All that another process needs to make a call."""

    is_random: bool
    number: int
    """In `KINDS`, or else in `awkward.CALLS`."""
    seed: int
    device: str
    most_elements: int

    def trial(self) -> Trial:
        try:
            return self._trial()
        except _PeerRefusesError:  # as PyTorch does an extreme resize on a GPU
            if not self.is_random:
                raise
            return self._replace(seed=self.seed + 1).trial()

    def _trial(self) -> Trial:
        draw = Draw(self.seed, self.device, self.most_elements)
        if self.is_random:
            kind, call = KINDS[self.number].__name__, KINDS[self.number](draw)
            library = draw.choice([name for name in libraries(self.device) if name in call.peers])
            is_new = library != "JAX" and draw.random() < 0.3  # jit compiles each shape anyway
        else:
            kind, make, library, is_new, draw.dtype = awkward.CALLS[self.number]
            call = make(draw)
            library = library if self.device == "cpu" else "PyTorch"
        label = f"{call.label}, {str(draw.dtype).removeprefix('torch.')}"
        return Trial(kind, call._replace(label=label), library, self.device, is_new=is_new)


class Trial:
    """Making one checks its result, and warms both sides up."""

    def __init__(
        self, kind: str, call: RandomCall, library: str, device: str, *, is_new: bool
    ) -> None:
        self._kind, self._call, self._library, self._device = kind, call, library, device
        self._is_new = is_new
        self._sides = [_finishing(each, library) for each in (call.ours, call.peers[library])]
        self._check(0)
        if is_new:
            list(self._times(self._sides[0], _STEPS[:WARM_UP_SIZES]))
            self._check(len(_STEPS) + 1)
            self._peer_times(_STEPS[:WARM_UP_SIZES])
        else:
            list(self._times(self._sides[0], [0], _CALLS_UNTIL_WARM))

    def row(self) -> Row:
        over_warm = None
        if self._is_new:
            steps = _STEPS[WARM_UP_SIZES:]
            firsts = [times[0] for times in self._times(self._sides[0], steps)]
            ours, peer = statistics.median(firsts), statistics.median(self._peer_times(steps))
            list(self._times(self._sides[0], steps[:_WARM_SIZES], _CALLS_UNTIL_WARM))
            # On new arrays too, since making them disturbs the caches.
            pairs = zip(firsts, self._times(self._sides[0], steps[:_WARM_SIZES]), strict=False)
            over_warm = statistics.median(new / warm for new, (warm,) in pairs)
        else:
            first = self._arguments(0)
            race = timing.race if self._device == "cpu" else timing.synchronised_race
            jobs = {str(at): functools.partial(side, *first) for at, side in enumerate(self._sides)}
            ours, peer = race(jobs, _SECONDS).values()
        return {
            **{"kind": self._kind, "call": self._call.label, "library": self._library},
            **{"peer us": peer, "polykern us": ours, "speed-up": peer / ours},
            "new over warm": over_warm,
        }

    def _arguments(self, step: int) -> Sequence[Any]:
        return _given(self._call.arguments(step), self._library)

    def _check(self, step: int) -> None:
        (ours, peer), call, first = self._sides, self._call, self._arguments(step)
        try:
            expected = peer(*first)
        except RuntimeError as error:
            raise _PeerRefusesError(f"{call.label}: {error}") from error
        if _agree(call, found := ours(*first), expected):
            return
        # The peer may be the one that is wrong, as oneDNN's weight gradient of a tall filter is.
        wide = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in first]
        if not _agree(call, found, peer(*wide)):
            raise WrongResultError(f"polykern disagrees with its peer on {call.label}")

    def _times(self, side: Function, steps: Sequence[int], calls: int = 1) -> Iterator[list[float]]:
        """Of so many calls at each step."""
        for arguments in map(self._arguments, steps):
            yield [_once(side, arguments, self._device) for _ in range(calls)]

    def _peer_times(self, steps: Sequence[int]) -> list[float]:
        """A peer that compiles for each size, as cuDNN may, is given only the first two."""
        found: list[float] = []
        for times in self._times(self._sides[1], steps):
            found += times
            if len(found) > 1 and min(found) * len(steps) > _MOST_PEER_MICROSECONDS:
                break
        return found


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
