"""Stages have no public names. Other operators and the torch.compile back end use them."""

from polykern.ops.stages.copying import copies
from polykern.ops.stages.op import apply

__all__ = ["apply", "copies"]
