"""Measures the manual's tables again: `python tools/measure.py cuda`, or `cpu`, then any suites.

With no suite named, it runs each one that docs/benchmarks.md shows for that device.
"""

import json
import shlex
import subprocess
import sys
import time

import refresh_docs


def published_suites(device):
    blocks = refresh_docs.BLOCK.finditer((refresh_docs.DOCS / "benchmarks.md").read_text())
    runs = (shlex.split(block[2])[1:3] for block in blocks)
    return list(dict.fromkeys(suite for its_device, suite in runs if its_device == device))


def measure(device, suite):
    """Each suite gets a new process, so that none inherits another's heap or compiled code."""
    command = [sys.executable, "-m", "polykern", "bench", suite, "--device", device, "--json"]
    if device == "cpu" and not suite.startswith(("models", "serving", "sizes")):  # they choose
        command += ["--threads", "1"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode == 0:
        path = refresh_docs.saved_run(device, suite)
        path.write_text(json.dumps(json.loads(done.stdout)) + "\n")
    return done.returncode == 0


def main(device=None, *suites):
    if device not in ("cpu", "cuda"):
        sys.exit(__doc__)
    failed = []
    for suite in suites or published_suites(device):
        start = time.monotonic()
        if not measure(device, suite):
            failed.append(suite)
        print(f"{suite}: {time.monotonic() - start:.0f} s", flush=True)
    refresh_docs.main()
    if failed:
        sys.exit(f"These suites failed, and keep their old figures: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
