"""What a plug-in needs in order to add a kind of device. docs/devices.md describes the protocol."""

from polykern.ir.nodes import Function, Node, walk
from polykern.runtime.backend import CompilingBackend, DeviceKind, Memory, Runner, Step
from polykern.runtime.plugins import DeviceFrontend

__all__ = [
    "CompilingBackend",
    "DeviceFrontend",
    "DeviceKind",
    "Function",
    "Memory",
    "Node",
    "Runner",
    "Step",
    "walk",
]
