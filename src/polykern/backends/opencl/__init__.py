"""OpenCL devices and pyopencl arrays, as a plug-in: this folder imports only public names."""

from polykern.devices import DeviceKind

DEVICE = DeviceKind("simt", f"{__name__}.plugin", ("pyopencl.array", "Array"))
