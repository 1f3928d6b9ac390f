"""POLYKERN_DUMP names the forms of each kernel to print when a process first uses it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

FORMS = ("ir", "llvm", "asm", "ptx", "source")


def print_requested(kernel: str, forms: Mapping[str, Callable[[], str]]) -> None:
    wanted = os.environ.get("POLYKERN_DUMP", "").lower().replace(",", " ").split()
    unknown = [form for form in wanted if form not in FORMS]
    if unknown:
        raise ValueError(f"POLYKERN_DUMP takes any of {', '.join(FORMS)}, got {unknown[0]!r}")
    for form in wanted:
        if form in forms:
            print(f"--- {kernel}: {form} ---\n{forms[form]()}", file=sys.stderr)
