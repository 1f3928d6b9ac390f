from . import lang
from .core.errors import DeviceError, KernelError, NoKernelError, TooLargeError
from .core.targets import Target
from .core.views import Scalar, View
from .ops.depthwise.api import (
    depthwise_conv,
    depthwise_conv_backward,
    depthwise_conv_causal,
    depthwise_conv_causal_backward,
    depthwise_conv_grad_input,
    depthwise_conv_grad_weight,
    depthwise_conv_step,
    depthwise_conv_step_backward,
    depthwise_conv_transpose,
    depthwise_conv_transpose_backward,
)
from .ops.elementwise.api import elementwise, logical_and, logical_not, logical_or, logical_xor
from .ops.images.api import (
    letterbox,
    normalize,
    normalize_grad,
    preprocess,
    resize,
    resize_grad,
    to_tensor,
)
from .ops.normalization.api import (
    batch_norm,
    batch_norm_backward,
    group_norm,
    group_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from .ops.repeat.api import repeat_interleave, repeat_interleave_grad, repeats_to_index
from .ops.sampling.api import categorical, check_pvals, filtered_probabilities, multinomial
from .runtime.autotune import set_autotune
from .runtime.explanation import explain
from .runtime.operators import Backward, Call, Operator, operator
from .runtime.plans import Decline, Launch, Plan
from .runtime.threads import get_num_threads, set_num_threads

__version__: str

__all__ = [
    "Backward",
    "Call",
    "Decline",
    "DeviceError",
    "KernelError",
    "Launch",
    "NoKernelError",
    "Operator",
    "Plan",
    "Scalar",
    "Target",
    "TooLargeError",
    "View",
    "batch_norm",
    "batch_norm_backward",
    "categorical",
    "check_pvals",
    "depthwise_conv",
    "depthwise_conv_backward",
    "depthwise_conv_causal",
    "depthwise_conv_causal_backward",
    "depthwise_conv_grad_input",
    "depthwise_conv_grad_weight",
    "depthwise_conv_step",
    "depthwise_conv_step_backward",
    "depthwise_conv_transpose",
    "depthwise_conv_transpose_backward",
    "elementwise",
    "explain",
    "filtered_probabilities",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "lang",
    "layer_norm",
    "layer_norm_backward",
    "letterbox",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "multinomial",
    "normalize",
    "normalize_grad",
    "operator",
    "preprocess",
    "repeat_interleave",
    "repeat_interleave_grad",
    "repeats_to_index",
    "resize",
    "resize_grad",
    "rms_norm",
    "rms_norm_backward",
    "set_autotune",
    "set_num_threads",
    "to_tensor",
]
