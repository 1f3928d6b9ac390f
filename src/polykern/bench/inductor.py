"""The settings at which torch.compile takes part."""

from typing import Any

# Mode "max-autotune", less Triton's convolution template. On depthwise layers that is tens of times
# slower than the library call, and in PyTorch 2.11 some of its candidates fault and end the run.
MAX_AUTOTUNE: dict[str, Any] = {
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "max_autotune_conv_backends": "ATEN",
}
