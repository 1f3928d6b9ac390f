"""A dense layer whose result only a depthwise layer reads, and which is therefore never stored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from polykern.core.views import Scalar, View
from polykern.ops.dense import op as dense
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.depthwise.geometry import Convolution
from polykern.runtime.operators import Operator

Options = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Expansion:
    """A checked call. The only result of `first` is the image of `second`."""

    outputs: Any
    first: dense.Dense
    second: Convolution
    threads: int
    """How many are expected to share an image. It changes no result."""


def _declare(
    *arguments: View | Scalar | None, count: int, first: Options, second: Options, threads: int = 1
) -> Expansion:
    """The dense layer's `count` arguments come first, and then the other's, from its weight on."""
    layer: dense.Dense = dense.forward.declare(*arguments[:count], **dict(first))
    (result,) = layer.outputs
    layer = layer.with_result(hidden := replace(result, buffer="expanded"))
    seen = replace(hidden, is_new=False)
    filters: Convolution = depthwise.forward.declare(seen, *arguments[count:], **dict(second))
    return Expansion(filters.outputs, layer, filters, threads)


forward = Operator(_declare, name="expanded_depthwise_conv", listed=False)
