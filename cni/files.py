"""Whole-file writes, and locks that Go's plugins respect."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BINARY = getattr(os, "O_BINARY", 0)  # Windows would otherwise turn LF into CRLF.

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _LOCKFILE_EXCLUSIVE_LOCK = 2
    _Overlapped = ctypes.c_uint64 * 4

    def _lock(descriptor: int, *, release: bool = False) -> None:
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        first_byte = (0, 1, 0, _Overlapped())
        if release:  # Closing the file unlocks it too, but only when Windows gets round to it.
            kernel32.UnlockFileEx(handle, *first_byte)
        elif not kernel32.LockFileEx(handle, _LOCKFILE_EXCLUSIVE_LOCK, *first_byte):
            raise ctypes.WinError(ctypes.get_last_error())

else:
    import fcntl

    def _lock(descriptor: int, *, release: bool = False) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN if release else fcntl.LOCK_EX)


@contextmanager
def locked(path: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o750)
    try:
        _lock(descriptor)
        try:
            yield
        finally:
            _lock(descriptor, release=True)
    finally:
        os.close(descriptor)


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def create(path: str, content: bytes, mode: int, *, durable: bool = False) -> None:
    """Write a file that must not exist yet. A failed write leaves none."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
    except OSError as error:
        remove(path)
        raise OSError(error.errno, error.strerror, path) from error


def replace(path: str, content: bytes, mode: int, *, durable: bool = False) -> None:
    """Readers see the old content or the new, never a part."""
    directory, name = os.path.split(path)
    draft = os.path.join(directory, f".{name}.new")
    remove(draft)
    create(draft, content, mode, durable=durable)
    try:
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
