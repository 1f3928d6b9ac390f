"""Checks an operator against a reference on every device, dtype, layout and edge size."""

from polykern.testing.cases import EDGE_SIZES, LAYOUTS, Case, Draw
from polykern.testing.conformance import check
from polykern.testing.engines import Engine
from polykern.testing.samples import example

__all__ = ["EDGE_SIZES", "LAYOUTS", "Case", "Draw", "Engine", "check", "example"]
