import ctypes
import struct
import threading

import pytest

from polykern.backends.cpu import sharing, teams

KERNEL = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64)
LOOP = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


@pytest.mark.parametrize(("owners", "present"), [(1, 1), (2, 2), (5, 5), (7, 2), (3, 1), (2, 4)])
def test_each_task_runs_once_and_after_the_launch_before_whoever_turns_up(owners, present):
    sizes, ran = [1, 0, 100, 3, 17, 2], []
    kernel = KERNEL(lambda own, first, stop: ran.extend((own[0], at) for at in range(first, stop)))
    records = [struct.pack("4q", teams.address_of(kernel), n, 1, at) for at, n in enumerate(sizes)]
    block = b"".join([sharing.header(owners, teams.give_way()), *records, sharing.END])
    loop = LOOP(sharing.LOOP.address)
    threads = [threading.Thread(target=loop, args=[block]) for _ in range(present)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(ran) == [(at, task) for at, size in enumerate(sizes) for task in range(size)]
    assert [launch for launch, _ in ran] == sorted(launch for launch, _ in ran)
