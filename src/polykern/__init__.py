"""Deep-learning operator kernels, written in Python and compiled on demand for CPUs and GPUs."""

from polykern import lang
from polykern.core.errors import DeviceError, KernelError, NoKernelError
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.ops.depthwise.api import (
    depthwise_conv,
    depthwise_conv_backward,
    depthwise_conv_grad_input,
    depthwise_conv_grad_weight,
)
from polykern.ops.elementwise.api import *  # noqa: F403
from polykern.ops.images.api import *  # noqa: F403
from polykern.ops.repeat.api import *  # noqa: F403
from polykern.ops.sampling.api import *  # noqa: F403
from polykern.runtime.explanation import explain
from polykern.runtime.operators import Backward, Call, Operator, operator
from polykern.runtime.plans import Decline, Launch, Plan
from polykern.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Backward",
    "Call",
    "Decline",
    "Launch",
    "Operator",
    "Plan",
    "Scalar",
    "Target",
    "View",
    "operator",
    "DeviceError",
    "KernelError",
    "NoKernelError",
    "depthwise_conv",
    "depthwise_conv_backward",
    "depthwise_conv_grad_input",
    "depthwise_conv_grad_weight",
    "explain",
    "get_num_threads",
    "lang",
    "set_num_threads",
]
