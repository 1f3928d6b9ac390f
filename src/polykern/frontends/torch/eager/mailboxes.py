"""Host memory that a kernel writes its report into, so that a check waits for nothing else."""

from __future__ import annotations

import ctypes
import os
import threading
import time

import torch

from polykern.runtime.reports import QUICK_BYTES

_UNWRITTEN = 0xFF
_MOST_SECONDS_POLLING = 1e-3
"""Polling takes a core and cannot notice a failed device, so a plain wait takes over."""

_thread = threading.local()
if hasattr(os, "register_at_fork"):  # a child must not touch its parent's pinned memory
    os.register_at_fork(after_in_child=lambda: vars(_thread).clear())


class Mailbox:
    def __init__(self) -> None:
        torch.cuda.init()  # which refuses in a forked child
        self._pinned = torch.empty(QUICK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.data_ptr = self._pinned.data_ptr
        memory = (ctypes.c_char * QUICK_BYTES).from_address(self.data_ptr())
        self._memory = memoryview(memory).cast("B")
        self._awaited: Form | None = None

    def expect(self, form: Form) -> None:
        if self._awaited is not None:  # after an interrupted call, a kernel may have yet to write
            torch.cuda.synchronize(self._awaited.gpu)
        self._memory[form.whole] = form.blank
        self._awaited = form

    def read(self) -> bytes:
        form, end = self._awaited, time.perf_counter() + _MOST_SECONDS_POLLING
        assert form is not None
        signs = self._memory[form.signs]
        while _UNWRITTEN in signs.tobytes():
            if time.perf_counter() > end:
                torch.cuda.current_stream(form.gpu).synchronize()
                break
            ctypes.memset(self.data_ptr(), 0, 0)  # any foreign call lets other threads run
        self._awaited = None
        return self._memory[form.whole].tobytes()


class Form:
    """Where a report lies in a mailbox."""

    def __init__(self, size: int, itemsize: int, gpu: int) -> None:
        """Both sizes are in bytes."""
        self.gpu, self.blank = gpu, bytes([_UNWRITTEN]) * size
        self.whole, self.signs = slice(size), slice(itemsize - 1, size, itemsize)

    def post(self) -> Mailbox:
        """This thread's mailbox, ready for a launch."""
        try:
            mailbox: Mailbox = _thread.mailbox
        except AttributeError:
            mailbox = _thread.mailbox = Mailbox()
        mailbox.expect(self)
        return mailbox
