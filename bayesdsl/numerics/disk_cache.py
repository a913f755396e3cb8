"""Entries of bytes in a private folder of bounded size, which any number of processes may share.

No call fails: an entry that is missing, damaged or not the user's own is a miss, and a failed write is dropped.
"""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 512 * 2**20
_LEAST_BYTES_A_FILE = 2**17  # as it is counted, so that the files are never too many to list quickly
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+)?\.entry")  # the user may have named a folder that holds other things


def folder() -> Path | None:
    chosen = os.environ.get("BAYESDSL_CACHE")
    if chosen is None:
        return platformdirs.user_cache_path("bayesdsl", appauthor=False)
    return Path(os.path.expanduser(chosen)) if chosen else None


def read(key: bytes) -> bytes | None:
    if (path := _path_of(key)) is None:
        return None
    try:
        with open(path, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return contents if checksum == _checksum(key, contents) else None


def write(key: bytes, contents: bytes) -> None:
    """A process that is killed leaves the old entry, and a file that is evicted in its turn."""
    if (path := _path_of(key)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(path.suffix, f"{path.stem}.", path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, contents) + contents)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _evict(path.parent)


def _path_of(key: bytes) -> Path | None:
    return (place := folder()) and place / f"{key.hex()}.entry"


def _checksum(key: bytes, contents: bytes) -> bytes:
    """With the key, so that no entry passes for another."""
    return hashlib.sha256(key + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    """An entry holds code that will run, so nobody else may have written it. Windows has no such bits."""
    return sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _evict(place: Path) -> None:
    """The entries that were used least recently."""
    files = []
    for entry in os.scandir(place):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # another process may have removed it
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + max(size, _LEAST_BYTES_A_FILE)) > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
