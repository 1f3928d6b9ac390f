"""What the handler uses of XLA's foreign function interface, as jaxlib's c_api.h lays it out."""

from __future__ import annotations

MAJOR, MINOR = 0, 3
VERSION_BYTES = 24
METADATA_EXTENSION = 1
EXECUTE_STAGE = 3
CAPTURABLE = 1
"""The trait that lets XLA record a call in a CUDA graph."""
NOT_FOUND, INTERNAL = 5, 13

OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.stage": 32,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "CallFrame.attrs.attrs": 160,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.struct_size": 8,
    "Metadata.api_version.extension_start": 16,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Buffer.data": 24,
    "Scalar.value": 8,
    "Api.XLA_FFI_Error_Create": 48,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_Stream_Get": 80,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Api.XLA_FFI_ThreadPool_NumThreads": 144,
    "Api.XLA_FFI_DeviceOrdinal_Get": 184,
}
"""In bytes, by the structure's name without its XLA_FFI_ and the path to the field."""

ARGUMENTS = {
    "Error_Create": ("message", "errc"),
    "Error_Destroy": ("error",),
    "Stream_Get": ("ctx", "stream"),
    "ThreadPool_Schedule": ("ctx", "task", "data"),
    "ThreadPool_NumThreads": ("ctx", "num_threads"),
    "DeviceOrdinal_Get": ("ctx", "device_ordinal"),
}
"""Each function takes a structure of 8-byte slots: its own size, an extension, and then these."""
