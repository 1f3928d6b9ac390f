"""A checked call, and the arithmetic that all of its kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import DType, compute_dtype
from polykern.core.views import View
from polykern.ops.depthwise.activations import Activation


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel is compiled for."""

    activation: Activation | None
    result: DType
    """Of y, and so of dy."""
    rounding: DType
    """Weights and biases are rounded to this as they are loaded."""

    @property
    def real(self) -> DType:
        return compute_dtype(self.result)

    def parameter(self, loaded: kl.Value) -> kl.Value:
        return loaded.to(self.rounding).to(self.real)

    def activate(self, total: kl.Value) -> kl.Value:
        return self._evaluate(self.activation, total) if self.activation else total

    def pull_back(self, total: kl.Value, dy: kl.Value) -> kl.Value:
        """dz, the gradient of the total."""
        return self._evaluate(self.activation.gradient, total, dy) if self.activation else dy

    def _evaluate(self, function: Activation, *inputs: kl.Value) -> kl.Value:
        (found,) = function.formula.evaluate(dict(enumerate(inputs)), self.result.is_half)
        return kl.splat(found.to(self.real), inputs[0].lanes)


@dataclass(frozen=True)
class Layer:
    """Going backward, `y` and `final` stand for their gradients, and are read."""

    outputs: Any
    arithmetic: Arithmetic
    x: View
    """(rows, channels, tokens)."""
    y: View
    """(rows, channels * multiplier, tokens)."""
    weight: View
    """(channels, multiplier, taps)."""
    bias: View | None = None
    """(channels, multiplier)."""
    state: View | None = None
    """(sequences, channels, taps - 1 or more), as is `final`."""
    final: View | None = None
    ids: View | None = None
    offsets: View | None = None
    slots: View | None = None
    """For each row, its place in a pool of states."""
    positions: View | None = None
    """For each row, where its ring of a state is written next."""
    dx: View | None = None
    dw: View | None = None
    db: View | None = None
    dstate: View | None = None
    given: Sequence[View | None] = ()
    """The arguments of a backward call, in the caller's axes."""

    @property
    def taps(self) -> int:
        return self.weight.shape[2]

    @property
    def multiplier(self) -> int:
        return self.weight.shape[1]

    @property
    def is_packed(self) -> bool:
        return bool(self.ids or self.offsets)

    @property
    def heads(self) -> int:
        """How many tokens at the start of a sequence read its state."""
        return self.taps - 1 if self.state else 0

    @property
    def sequences(self) -> int:
        """How many states there are to read or write."""
        return self.offsets.shape[0] - 1 if self.offsets else self.x.shape[0]


class Arrays(NamedTuple):
    """The arguments of a main kernel, with the axes that it wants."""

    x: Any
    y: Any
    """dy, going backward."""
    weight: Any
    bias: Any
    dx: Any = None
    partials: Any = None
    """(groups, taps + 1, channels * multiplier): sums for each tap, and then for the bias."""
    initial: Any = None
    final: Any = None
    """States, for a kernel that serves them in place of `edges`."""
