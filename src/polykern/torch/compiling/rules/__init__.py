"""How each known operation becomes lazy values. Importing a module adds its rules."""

from polykern.torch.compiling.rules import (
    elementwise,
    layers,
    masks,
    norms,
    pooling,
    reductions,
    shapes,
)
from polykern.torch.compiling.rules.table import RULES

__all__ = ["RULES", "elementwise", "layers", "masks", "norms", "pooling", "reductions", "shapes"]
