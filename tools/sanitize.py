"""Launch every GPU kernel of every operator under compute-sanitizer, at small, ragged sizes.

    python tools/sanitize.py memcheck racecheck

It fails if the sanitizer reports anything, a result is wrong, or a kernel is left out.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from polykern.runtime import backend
from polykern.testing import Engine
from tests.support import every_kernel

_SANITIZER = (
    "compute-sanitizer --error-exitcode 9 --report-api-errors no --kernel-name kns=polykern"
)


def launch(calls: list[tuple[str, int, list[str]]], engine: Engine) -> None:
    if engine.stand_in is None:
        gpu = backend.get("cuda")
        gpu.target = replace(gpu.target, processors=every_kernel.SMALL_GPU.processors)
    for name, seed, expected in calls:
        if missing := set(expected) - every_kernel.run_and_judge(engine, name, seed):
            sys.exit(f"{name} {seed} did not launch {sorted(missing)}")


def sanitize(tool: str, shares: list[str], engine: str) -> bool:
    command = [*_SANITIZER.split(), "--tool", tool] * (tool != "none")
    command += [sys.executable, __file__, "--engine", engine, "--calls"]
    # Otherwise an overrun would land inside one of PyTorch's large blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    start = time.monotonic()
    workers = [subprocess.Popen([*command, s], env=environment, text=True, **pipes) for s in shares]
    for worker in workers:
        lines = worker.communicate()[0].splitlines()
        print(*lines[-60 if worker.returncode else -1 :], sep="\n")
    clean = not any(worker.returncode for worker in workers)
    print(f"{tool}: {'clean' if clean else 'FAILED'}, {time.monotonic() - start:.0f} s", flush=True)
    return clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", help="memcheck, racecheck, synccheck, or none")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--times", type=int, default=2, help="calls wanted for each kernel")
    parser.add_argument("--seeds", type=int, default=12, help="random calls tried for a function")
    parser.add_argument("--engine", default="gpu", help="interpreter:sm_90 needs no GPU")
    parser.add_argument("--calls", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.calls:
        return launch(json.loads(given.calls), Engine(given.engine))
    on_cpu, on_gpu = every_kernel.covering("avx2", seeds=given.seeds, times=given.times)
    kernels = set().union(*on_gpu.values())
    print(f"{len(on_gpu)} calls launch {len(kernels)} kernels. Only a CPU launched:", end=" ")
    print(*sorted(set().union(*on_cpu.values()) - kernels), flush=True)
    calls = [(*call, sorted(launched)) for call, launched in sorted(on_gpu.items())]
    shares = [json.dumps(calls[share :: given.processes]) for share in range(given.processes)]
    passed = [sanitize(tool, shares, given.engine) for tool in given.tools or ["memcheck"]]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
