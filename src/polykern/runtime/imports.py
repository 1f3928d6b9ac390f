"""Whether another thread is part of the way through one of polykern's imports.

Most modules are imported by the first call that needs them. A child that is forked meanwhile
would inherit half a module, and its lock, with no thread left to finish it.
"""

from __future__ import annotations

import functools
import importlib._bootstrap
import sys
import threading
import traceback
from types import FrameType

_IMPORT = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_CACHED_PROPERTY = functools.cached_property.__get__.__code__  # holds a lock in Python 3.11


def in_progress_elsewhere() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing, frames.values()))


def _is_importing(innermost: FrameType) -> bool:
    """One of our modules, or any module on behalf of ours."""
    holds_lock = False
    for frame, _ in traceback.walk_stack(innermost):
        holds_lock |= frame.f_code is _IMPORT or frame.f_code is _CACHED_PROPERTY
        name = (
            frame.f_locals["name"] if frame.f_code is _IMPORT else frame.f_globals.get("__name__")
        )
        if holds_lock and str(name).partition(".")[0] == "polykern":
            return True
    return False
