"""What some tests need from Debian, and how they are put off when it is missing.

CI first runs every test with those packages hidden, as on a fresh machine, and has the ones that
skip listed in the file that POLYKERN_TEST_POSTPONED names. It then runs those with the packages.
"""

import os
import shutil

import pytest

from polykern.runtime import backend

POSTPONED = os.environ.get("POLYKERN_TEST_POSTPONED")
REASON = "needs Debian's"


def require_package(present, package):
    assert present or POSTPONED or not os.environ.get("CI"), f"CI {REASON} {package}"
    if not present:
        pytest.skip(f"{REASON} {package}")
    return present


def program(name, package):
    return require_package(shutil.which(name), package)


def require_opencl():
    count = backend.kind_named("opencl") and backend.device_count("opencl")
    require_package(count, "pocl-opencl-icd, or another OpenCL driver")
