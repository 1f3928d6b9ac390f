"""Answering to the name of the package that this one stands in for."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import warnings

_NAME = "causal_conv1d"
_SUBMODULES = "causal_conv1d_interface", "causal_conv1d_varlen", "cpp_functions"


def install() -> bool:
    """Make `import causal_conv1d` and its submodules resolve here, in this process.

    Call it before importing a model's code, which looks for the package as it is imported. If the
    real package is present it stays, and the result is False.
    """
    ours = sys.modules[f"polykern.{_NAME}"]
    if sys.modules.get(_NAME) is ours:
        return True
    if sys.modules.get(_NAME) is not None or importlib.util.find_spec(_NAME):
        return False
    sys.modules[_NAME] = ours
    for name in _SUBMODULES:
        sys.modules[f"{_NAME}.{name}"] = importlib.import_module(f"{ours.__name__}.{name}")
    _allow_cpu_tensors_in_transformers()
    early = [
        name
        for name, module in list(sys.modules.items())
        if name.startswith(("transformers.models.", "mamba_ssm."))
        and "causal_conv1d_fn" in getattr(module, "__dict__", ())
    ]
    if early:
        message = f"{early[0]} was imported before install(), so it keeps its own convolution"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True


def _allow_cpu_tensors_in_transformers() -> None:
    """Its later releases know that the real package is for CUDA alone, and have no setting."""
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"):
        with contextlib.suppress(ImportError, AttributeError, KeyError):
            kernels = importlib.import_module("transformers.integrations.hub_kernels")
            kernels._PACKAGE_SUPPORTED_DEVICES[_NAME] += ("cpu",)
