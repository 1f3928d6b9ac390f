"""The convolution of a few consecutive tokens, in registers.

`inputs` holds the taps - 1 tokens before the tile, and then its own. `reaches` is None where no
token needs a mask. A value's lanes may run across channels or along tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.ops.depthwise.sequences.layer import Arithmetic, Arrays

Values = Sequence[kl.Value]


class Filter(NamedTuple):
    taps: Values
    bias: kl.Value
    arithmetic: Arithmetic

    @classmethod
    def load(cls, arrays: Arrays, channels: kl.Span, arithmetic: Arithmetic) -> Filter:
        """From a weight of (taps, channels)."""
        weight, bias = arrays.weight, arrays.bias
        taps = [weight.load(tap, channels) for tap in range(weight.shape[0])]
        start = bias.load(channels) if bias else kl.zeros(arithmetic.real, channels.lanes)
        return cls([*map(arithmetic.parameter, taps)], arithmetic.parameter(start), arithmetic)

    def outputs(self, inputs: Values, reaches: Values | None) -> list[kl.Value]:
        found = []
        for at in range(len(inputs) - len(self.taps) + 1):
            reach = reaches[at] if reaches else None
            y = self.arithmetic.activate(self._total(self._window(inputs[at:], reach)))
            found.append(within_reach(y, 0, reach).to(self.arithmetic.result))
        return found

    def pull_back(
        self, inputs: Values, dy: kl.Value, reach: kl.Value | None, sums: Sequence[kl.Variable]
    ) -> kl.Value:
        """dz of one token, whose products are added to the sums of each tap and of the bias."""
        window = self._window(inputs, reach)
        dz = self.arithmetic.pull_back(self._total(window), dy.to(self.arithmetic.real))
        dz = within_reach(dz, 0, reach)
        for total, value in zip(sums, [*window, None], strict=False):
            total.set(total.get() + dz if value is None else kl.fma(dz, value, total.get()))
        return dz

    def gradients(
        self,
        inputs: Values,
        dys: Values,
        reaches: Values | None,
        owed: Values,
        sums: Sequence[kl.Variable],
    ) -> tuple[Values, Values]:
        """What the tile owes to dx of the taps - 1 tokens before it, and its own dx.

        `owed` is what later tokens owe to its last ones, so tiles are taken from last to first.
        """
        last = len(self.taps) - 1
        dxs = [*[kl.zeros(self.arithmetic.real, dys[0].lanes)] * (len(inputs) - len(owed)), *owed]
        for at in reversed(range(len(dys))):
            reach = reaches[at] if reaches else None
            dz = self.pull_back(inputs[at:], dys[at], reach, sums)
            for tap, weight in enumerate(self.taps):
                dxs[at + tap] = kl.fma(within_reach(dz, last - tap, reach), weight, dxs[at + tap])
        return dxs[:last], dxs[last:]

    def _window(self, inputs: Values, reach: kl.Value | None) -> list[kl.Value]:
        last, real = len(self.taps) - 1, self.arithmetic.real
        return [within_reach(inputs[tap].to(real), last - tap, reach) for tap in range(last + 1)]

    def _total(self, window: Values) -> kl.Value:
        total = self.bias
        for value, weight in zip(window, self.taps, strict=True):
            total = kl.fma(value, weight, total)
        return total


def within_reach(value: kl.Value, lag: kl.Index, reach: kl.Value | None) -> kl.Value:
    return value if reach is None else kl.where(reach >= lag, value, 0)


def masked_if_needed(
    is_whole: kl.Value, reaches: Callable[[], Values], body: Callable[[Values | None], None]
) -> None:
    with kl.when(is_whole):
        body(None)
    with kl.otherwise():
        body(reaches())


def variables(count: int, arithmetic: Arithmetic, lanes: int = 1) -> list[kl.Variable]:
    return [kl.var(kl.zeros(arithmetic.real, lanes)) for _ in range(count)]


def read(held: Sequence[kl.Variable]) -> list[kl.Value]:
    return [each.get() for each in held]


def assign(held: Sequence[kl.Variable], values: Values) -> None:
    for each, value in zip(held, values, strict=True):
        each.set(value)
