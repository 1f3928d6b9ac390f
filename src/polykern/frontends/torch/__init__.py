"""Operators on PyTorch tensors.

`eager` launches calls on real tensors. `graphs` serves those that PyTorch traces or transforms.
"""

from polykern.frontends.torch import private  # noqa: F401 - first, as it checks PyTorch's version
from polykern.frontends.torch.eager.calls import FRONTEND

__all__ = ["FRONTEND"]
