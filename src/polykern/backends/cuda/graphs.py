"""Keeping memory alive for as long as a captured CUDA graph may use it."""

from __future__ import annotations

import ctypes
from typing import Any

from polykern.backends.cuda import driver
from polykern.backends.llvm import linker

# The driver calls this on a thread of its own, perhaps after Python has ended.
_MARK = linker.Stub(
    "polykern_mark",
    """
define void @polykern_mark(ptr %flag) nounwind {
  store atomic i64 1, ptr %flag release, align 8
  ret void
}
""",
)

HELD: dict[int, tuple[ctypes.c_int64, list[Any]]] = {}
"""Whether each graph has gone, and what it uses."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(HELD))


def keep(stream: int, held: list[Any]) -> None:
    """Hold objects until the graph that `stream` is capturing, and each copy of it, has gone."""
    _, capture, graph, *_ = driver.checked("cuStreamGetCaptureInfo", stream)
    if int(capture) not in HELD:
        release_finished()
        has_gone, _ = HELD[int(capture)] = ctypes.c_int64(), []
        api = driver.api()
        flags = int(api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        mark = api.CUhostFn(_MARK.address)
        token = driver.checked("cuUserObjectCreate", ctypes.addressof(has_gone), mark, 1, flags)
        move = int(api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        driver.checked("cuGraphRetainUserObject", graph, token, 1, move)
    HELD[int(capture)][1].extend(held)


def release_finished() -> None:
    """Let go of what destroyed graphs used."""
    for capture, (has_gone, _) in list(HELD.items()):
        if has_gone.value:
            HELD.pop(capture, None)
