"""How each known operation becomes lazy values. Importing a module adds its rules."""

from polykern.torch.compiling.rules import (
    attention,
    elementwise,
    layers,
    masks,
    norms,
    pooling,
    reductions,
    resizing,
    shapes,
)
from polykern.torch.compiling.rules.table import RULES

__all__ = [
    "RULES",
    "attention",
    "elementwise",
    "layers",
    "masks",
    "norms",
    "pooling",
    "reductions",
    "resizing",
    "shapes",
]
