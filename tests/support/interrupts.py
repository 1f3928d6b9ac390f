"""Ctrl-C at each place in turn where Python could run a signal's handler."""

import sys


def interrupt_everywhere(call, files=("",)):
    """Interrupts `call()` at a new place each time, and yields each error, until none is left.

    Handlers run as a function starts and after a built-in one returns. Only places in files whose
    paths contain one of `files` count.
    """
    visited, wanted = set(), {}

    def hook(frame, event, _):
        code = frame.f_code
        if code not in wanted:
            wanted[code] = any(part in code.co_filename for part in files)
        if wanted[code] and event in ("call", "c_return"):
            caller = frame.f_back
            place = code, frame.f_lasti, caller.f_code, caller.f_lasti
            if place not in visited:
                visited.add(place)
                raise KeyboardInterrupt

    while True:
        before = len(visited)
        try:
            sys.setprofile(hook)
            call()
            sys.setprofile(None)
        except KeyboardInterrupt as interrupt:
            yield interrupt
        if len(visited) == before:  # a finaliser drops its interrupt, and the call goes on
            return
