"""Run the depthwise convolutions of a PyTorch model on polykern."""

from polykern.core import extras as _extras

_extras.require("torch", "torch", __name__)

from polykern.frontends.torch.graphs import library as _library  # noqa: F401 - for exports
from polykern.torch.accelerating.models import accelerate, restore
from polykern.torch.accelerating.overrides import unpickle_module
from polykern.torch.accelerating.reports import Entry, Report, report
from polykern.torch.freezing import FrozenModel, freeze

__all__ = [
    "Entry",
    "FrozenModel",
    "Report",
    "accelerate",
    "freeze",
    "report",
    "restore",
    "unpickle_module",
]

# Pickles name these, so they must not depend on which file defines them.
for _public in (Entry, Report, unpickle_module):
    _public.__module__ = __name__
