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
# Listing a full cache is slow, so a trim comes once in this share of its size, and leaves room.
_TRIMS_PER_FILL, _KEPT_SHARE = 256, 7 / 8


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
        if not _trusted(folder):
            return None
        with open(folder / f"{entry}.kernel", "rb", opener=_open_at_once) as file:
            # A file may date from before its directory was made private.
            status = os.fstat(file.fileno())
            sound = stat.S_ISREG(status.st_mode) and status.st_size <= MOST_BYTES
            data = file.read() if sound and _is_private(status) else b""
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
        # The key is a fair die that needs no count shared between processes.
        if int(entry, 16) % (MOST_BYTES // _TRIMS_PER_FILL) < len(MAGIC + code):
            trim(int(MOST_BYTES * _KEPT_SHARE))
    except OSError:
        pass
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def entries() -> dict[Path, os.stat_result]:
    """The cache's own files. Anything else in the directory is left alone."""
    found = {}
    with contextlib.suppress(OSError):
        for path in directory().iterdir():
            with contextlib.suppress(OSError):
                if _OWN_FILE.fullmatch(path.name) and not path.is_dir():
                    found[path] = path.lstat()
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


def _open_at_once(path: str, flags: int) -> int:
    """Opening a pipe would otherwise wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code, so only this user, or root, may be able to write them."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trusted(folder: Path) -> bool:
    if _is_private(folder.stat()):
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
