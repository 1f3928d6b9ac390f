"""What polykern costs besides its kernels: host time a call, compiling, loading and importing."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from polykern.bench.tables import Settings, Table
from polykern.ops.depthwise.api import depthwise_conv

_IMPORT = """
import time, numpy
start = time.perf_counter()
import polykern
print((time.perf_counter() - start) * 1e3)
"""

# A pass's time to its first result, which is its slowest kernel's and any small one's together.
_FIRST_CALLS = """
import json, sys, time, torch, polykern as pk
device, sizes, times = sys.argv[1], json.loads(sys.argv[2]), {}
torch.set_num_threads(1)
pk.depthwise_conv(*[torch.ones(1, 1, 1, 1, device=device)] * 2)  # start LLVM and the driver
for name, layout in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
    for size in sizes:
        x = torch.ones(2, 32, 28, 28, dtype=torch.bfloat16, device=device).to(memory_format=layout)
        weight = x.new_ones(32, 1, size, size)
        for which, call in (
            ("forward", lambda: pk.depthwise_conv(x, weight, padding="same")),
            ("dx", lambda: pk.depthwise_conv_grad_input(x, weight, x.shape, padding="same")),
            ("dw", lambda: pk.depthwise_conv_grad_weight(x, x, weight.shape, padding="same")),
        ):
            start = time.perf_counter()
            call()
            times[f"{size}x{size} {name} {which}"] = (time.perf_counter() - start) * 1e3
print(json.dumps(times))
"""


def _in_new_process(script: str, *arguments: str, **environment: str) -> Any:
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return json.loads(done.stdout)


def _host_times(jobs: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """Microseconds a call. Batches are too short to fill a GPU's queue, so none waits for it."""
    calls, best = 200, dict.fromkeys(jobs, float("inf"))
    for _ in range(15):
        for name, job in jobs.items():
            if device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                job()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e6 / calls)
    return best


def _warm_call(device: str, layout: torch.memory_format, recording: bool) -> dict[str, float]:
    x = torch.randn(2, 16, 8, 8, device=device).to(memory_format=layout)
    weight = torch.randn(16, 1, 3, 3, device=device, requires_grad=recording)
    jobs: dict[str, Callable[[], Any]] = {
        "F.conv2d us": lambda: torch.nn.functional.conv2d(x, weight, padding=1, groups=16),
        "polykern us": lambda: depthwise_conv(x, weight, padding=1),
    }
    torch.testing.assert_close(*(job() for job in jobs.values()), rtol=1e-2, atol=1e-2)
    return _host_times(jobs, device)


def run(settings: Settings) -> Iterator[Table]:
    calls = Table("A warm call of a tiny float32 layer: 2x16x8x8, 3x3")
    for name, layout in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
        for recording in (False, True):
            times = _warm_call(settings.device, layout, recording)
            label = f"{name}{', recording gradients' * recording}"
            speed_up = times["F.conv2d us"] / times["polykern us"]
            calls.rows.append({"call": label, **times, "speed-up": speed_up})
    yield calls
    if settings.quick:
        return

    settings.progress("first calls")
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            _in_new_process(_FIRST_CALLS, settings.device, "[3, 7]", POLYKERN_CACHE_DIR=cache)
            for _ in range(2)
        )
    rows: list[Any] = [
        {"pass": name, "compiling ms": cold[name], "from the cache ms": warm[name]} for name in cold
    ]
    yield Table("The first call of a bfloat16 layer in a new process", rows)
    yield Table(
        "import polykern, after NumPy", [{"ms": min(_in_new_process(_IMPORT) for _ in range(5))}]
    )
