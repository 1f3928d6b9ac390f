"""The exceptions that polykern raises besides ValueError and TypeError."""


class NoKernelError(NotImplementedError):
    """The operator has no kernel for the device that the arrays are on."""


class KernelError(Exception):
    """A kernel breaks a rule of the language, while it is traced or interpreted."""


class DeviceError(RuntimeError):
    """A device's driver is missing, or refused a request."""


class TracedError(ValueError):
    """A call needs what a traced program does not have yet: its data, or a fresh seed."""


class TooLargeError(ValueError, MemoryError):
    """A result would not fit the device's memory, even if that were empty."""
