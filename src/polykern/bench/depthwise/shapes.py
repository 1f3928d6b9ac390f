"""The layers that the depthwise suites time."""

from __future__ import annotations

from typing import Any, NamedTuple


class Layer(NamedTuple):
    """Every spatial axis of x has `size` pixels. The padding is half the filter."""

    channels: int
    size: int
    kernel: int | tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1
    sliced_from: int = 0
    """The channels of the array that x is a slice of, if it is one."""
    rank: int = 2
    causal: bool = False
    transposed: bool = False
    batch: int | None = None
    """If it is not the suite's."""

    @property
    def taps(self) -> tuple[int, ...]:
        return self.kernel if isinstance(self.kernel, tuple) else (self.kernel,) * self.rank

    @property
    def features(self) -> int:
        return self.channels * self.multiplier

    @property
    def out(self) -> int:
        return self.size * self.stride if self.transposed else (self.size - 1) // self.stride + 1

    @property
    def before(self) -> tuple[int, ...]:
        """The padding in front of each axis."""
        return tuple((taps - 1) * self.dilation // (1 if self.causal else 2) for taps in self.taps)

    @property
    def geometry(self) -> dict[str, Any]:
        """As PyTorch takes it. That pads a causal layer on both sides, and crops the result."""
        stride, dilation = (self.stride,) * self.rank, (self.dilation,) * self.rank
        return {"stride": stride, "padding": self.before, "dilation": dilation}

    def elements(self) -> int:
        """Of x and y, for one image."""
        return int(self.channels * self.size**self.rank + self.features * self.out**self.rank)

    def products(self) -> int:
        """The multiply-adds of one image that do not fall on padding."""
        count, fine = self.features, max(self.size, self.out)
        for taps, before in zip(self.taps, self.before, strict=True):
            offsets = [tap * self.dilation - before for tap in range(taps)]
            starts = range(0, fine, self.stride)
            count *= sum(0 <= start + offset < fine for start in starts for offset in offsets)
        return count

    def __str__(self) -> str:
        kernel = "x".join(map(str, self.taps)) if isinstance(self.kernel, tuple) else self.kernel
        extras = {
            f"{self.rank}-D": self.rank != 2,
            "causal": self.causal,
            "transposed": self.transposed,
            f"dilation {self.dilation}": self.dilation > 1,
            f"multiplier {self.multiplier}": self.multiplier > 1,
            "slice": self.sliced_from,
            f"batch {self.batch}": self.batch,
        }
        named = [name for name, holds in extras.items() if holds]
        return " ".join([f"{self.channels},{self.size},{kernel},{self.stride}", *named])


_CPU_LAYERS = [
    Layer(32, 112, 3),
    Layer(96, 112, 3, 2),
    Layer(144, 56, 3),
    Layer(240, 28, 5),
    Layer(672, 14, 5),
    Layer(96, 56, 7),
    Layer(384, 14, 7),
]
COMMON = {
    "cpu": _CPU_LAYERS,
    "cuda": [
        *_CPU_LAYERS[:3],
        Layer(144, 56, 5, 2),
        *_CPU_LAYERS[3:5],
        Layer(960, 7, 3),
        Layer(96, 56, 7),
        Layer(192, 28, 7),
        Layer(384, 14, 7),
        Layer(768, 7, 7),
    ],
}
TINY = Layer(16, 14, 3)
