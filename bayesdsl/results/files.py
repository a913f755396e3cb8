"""Replacing a file so that, whenever the process dies, it is either the old one or the new one."""

import contextlib
import glob
import io
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from bayesdsl.errors import ModelError

if sys.platform != "win32":
    import fcntl

PathName = str | os.PathLike[str]

_SUFFIX = ".saving"


def as_path(path: PathName) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ModelError(f"The name of a file is needed, as text or a Path, such as 'fit.nc'; got {path!r}.")
    return Path(os.path.realpath(Path(path).expanduser()))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on the disk."""
    with _temporary(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":
            file.close()
        with contextlib.suppress(OSError):
            shutil.copymode(path, file.name)
        os.replace(file.name, path)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Unfailing(io.RawIOBase):
    """A file for HDF5, which can abort the process if its writing fails. An error waits until this is closed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._place, self._size = file, 0, 0
        self._errors: list[OSError] = []

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        """Zeros where it fails. HDF5 reads addresses back, and would follow whatever the buffer happened to hold."""
        memoryview(buffer).cast("B")[:] = bytes(len(buffer))
        self._try(lambda file: file.readinto(buffer))
        self._place += len(buffer)
        return len(buffer)

    def write(self, data: Any) -> int:
        self._try(lambda file: file.write(data))
        self._size = max(self._size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._place if size is None else size
        self._try(lambda file: file.truncate(self._size))
        return self._size

    def close(self) -> None:
        super().close()
        if self._errors:
            raise self._errors.pop()

    def _try(self, action: Callable[[Any], object]) -> None:
        try:
            if not self._errors:
                self._file.seek(self._place)
                action(self._file)
        except OSError as error:
            self._errors.append(error)


def refuse_if_unwritable(path: Path) -> None:
    with _temporary(path):
        pass


@contextlib.contextmanager
def _temporary(path: Path) -> Iterator[BinaryIO]:
    """A new file beside `path`. It is locked while in use, so those that a killed process left can be told apart."""
    prefix = f".{path.name[:50]}."
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder or a device, not a file")
        for other in path.parent.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                _remove_unless_in_use(other)
        while True:
            own = path.with_name(prefix + secrets.token_hex(8) + _SUFFIX)
            try:
                with open(own, "xb+") as file:
                    if sys.platform != "win32":
                        with contextlib.suppress(OSError):  # some network drives have no locks
                            fcntl.flock(file, fcntl.LOCK_EX)
                    if own.exists():  # else another writer removed it just before it was locked
                        yield file
                        return
            finally:
                own.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"'{path}' cannot be written: {error.strerror or error}. Name a file in a folder that exists, that you may "
            "write to and that has room."
        ) from error


def _remove_unless_in_use(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()  # which fails for an open file
    else:
        with open(path, "rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
