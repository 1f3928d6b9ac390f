"""Deep-learning operator kernels, written in Python and compiled on demand for CPUs and GPUs."""

import lazy_loader

# They must see a fork even if that comes before the first call.
from polykern.runtime import compiling as _compiling  # noqa: F401
from polykern.runtime import threads as _threads  # noqa: F401

__version__ = "0.1.0"

# The public names are listed in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
