"""What the tuned kernels of every device leave to the general ones."""

from __future__ import annotations

from polykern.ops.depthwise.geometry import Convolution
from polykern.runtime.plans import Decline

MOST_SLIDING_TAPS = 350
MOST_STRIDE = 8
MOST_REACH = 1 << 16


def beyond_tuning(
    conv: Convolution, *, ranks: tuple[int, ...] = (1, 2, 3), most_stride: int = MOST_STRIDE
) -> Decline | None:
    """Tuned kernels compute positions in 32 bits, and most have a stride's phases unrolled."""
    if conv.is_empty:
        return Decline("an array is empty")
    if len(conv.axes) not in ranks:
        return Decline(f"takes {' or '.join(map(str, ranks))} spatial axes")
    if any(axis.stride > most_stride for axis in conv.axes):
        return Decline(f"takes strides up to {most_stride}")
    if any(max(axis.span, axis.before, axis.after) > MOST_REACH for axis in conv.axes):
        return Decline(f"takes filters and padding that span up to {MOST_REACH} pixels")
    if any(axis.after < 0 for axis in conv.axes):
        return Decline("takes an output padding of less than the stride plus the padding")
    return None
