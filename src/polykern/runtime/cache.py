"""Compiled kernels on disk. Any failure here only costs a compile.

An entry is MAGIC, the SHA-256 of its key and code together, and the code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import warnings
from pathlib import Path

MAGIC = b"polykern kernel\n"
MOST_BYTES = 512 << 20

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]+\.part)?")
_ENTRIES_PER_TRIM = 64


def directory() -> Path:
    chosen = os.environ.get("POLYKERN_CACHE_DIR")
    if chosen:
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "polykern")


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join((_lowering_digest(), *parts)).encode()).hexdigest()


def read(entry: str) -> bytes | None:
    """The code stored under a key, or None if it is missing, damaged or foreign."""
    try:
        folder = directory()
        data = (folder / f"{entry}.kernel").read_bytes() if _trusted(folder) else b""
    except OSError:
        return None
    code = data[len(MAGIC) + hashlib.sha256().digest_size :]
    return code if data == _wrap(entry, code) else None


def write(entry: str, code: bytes) -> None:
    """Store code under a key, so that other processes see all of it or none."""
    folder = directory()
    partial = folder / f"{entry}.kernel.{os.urandom(8).hex()}.part"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _trusted(folder):
            return
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(_wrap(entry, code))
        partial.replace(folder / f"{entry}.kernel")
        if int(entry, 16) % _ENTRIES_PER_TRIM == 0:
            trim(MOST_BYTES)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def entries() -> dict[Path, os.stat_result]:
    """The cache's own files. Anything else in the directory is left alone."""
    found = {}
    with contextlib.suppress(OSError):
        for path in directory().iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    found[path] = path.stat()
    return found


def trim(most_bytes: int) -> int:
    """Remove the oldest entries until the rest fit, and return how many went."""
    kept = removed = 0
    for path, status in sorted(entries().items(), key=lambda item: -item[1].st_mtime):
        kept += max(status.st_size, 1)
        if kept > most_bytes:
            path.unlink(missing_ok=True)
            removed += 1
    return removed


def clear() -> int:
    return trim(0)


def _wrap(entry: str, code: bytes) -> bytes:
    return MAGIC + hashlib.sha256(entry.encode() + code).digest() + code


def _trusted(folder: Path) -> bool:
    """Entries are machine code, so only this user, or root, may be able to write them."""
    if not hasattr(os, "geteuid"):
        return True
    status = folder.stat()
    if status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return True
    warnings.warn(
        f"polykern is not using the kernel cache {folder}, because other users can write to it; "
        "make it private with chmod 700, or set POLYKERN_CACHE_DIR",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


@functools.cache
def _lowering_digest() -> str:
    """A digest of the back ends' source: a version number would miss edits in a checkout."""
    digest = hashlib.sha256()
    for path in sorted((Path(__file__).parents[1] / "backends").rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
