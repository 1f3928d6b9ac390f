"""The functions of the causal-conv1d package, on polykern's kernels.

They keep its argument names, order, shapes and meanings, but take any filter length, strides,
channel count, float dtypes and activation, and the arrays of any front end, on any device.
"""

from polykern.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from polykern.causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from polykern.causal_conv1d.installing import install

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states", "install"]

__version__ = "1.7.0"
"""That of the package whose interface this is."""
