"""How each operation that the back end knows becomes lazy values. Importing a module adds its own."""

from polykern.torch.compiling.rules import elementwise, layers, norms, reductions, shapes
from polykern.torch.compiling.rules.table import RULES

__all__ = ["RULES", "elementwise", "layers", "norms", "reductions", "shapes"]
