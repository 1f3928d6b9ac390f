"""Images: to_tensor, normalize, resize and preprocess. Importing kernels registers planners."""

from polykern.ops.images import general, rescale, simd, simt

__all__ = ["general", "rescale", "simd", "simt"]
