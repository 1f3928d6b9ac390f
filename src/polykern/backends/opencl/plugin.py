"""What polykern imports when it first meets a pyopencl array, or is asked for the devices."""

from .arrays import OpenCLFrontend
from .device import device_count, open_device

__all__ = ["FRONTEND", "device_count", "open_device"]

FRONTEND = OpenCLFrontend()
