"""Whole-file writes, and locks that Go's plugins respect."""

import _thread
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cni.errors import CniError, Code

# These say nothing of the file that was asked for, and another try may succeed.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
LOCK_SECONDS = 30  # Longer than a burst of pods takes, and less than a runtime waits for us.

_BINARY = getattr(os, "O_BINARY", 0)  # Windows would otherwise turn LF into CRLF.
# Windows refuses to rename, replace or delete a file that another process has open, such as a
# plugin or a virus scanner. The codes are access denied and sharing violation.
_IN_USE, _IN_USE_SECONDS = (5, 32), 2
# A process's threads queue for a file here, so that only one of them polls its lock.
_turns: dict[str, _thread.LockType] = {}

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _ERROR_LOCK_VIOLATION = 33
    _Overlapped = ctypes.c_uint64 * 4  # The third is the offset.

    def _lock(descriptor: int, byte: int | None, *, release: bool = False) -> None:
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        span = (0, 1, 0, _Overlapped(0, 0, byte or 0))
        if release:  # Closing the file unlocks it too, but only when Windows gets round to it.
            kernel32.UnlockFileEx(handle, *span)
        elif not kernel32.LockFileEx(handle, _EXCLUSIVE | _FAIL_IMMEDIATELY, *span):
            code = ctypes.get_last_error()
            is_held = code == _ERROR_LOCK_VIOLATION
            raise BlockingIOError(errno.EAGAIN, "locked") if is_held else ctypes.WinError(code)

    def _rename_exclusively(old: str, new: str) -> None:
        os.rename(old, new)

else:
    import fcntl
    import struct

    os.register_at_fork(after_in_child=_turns.clear)

    def _lock(descriptor: int, byte: int | None, *, release: bool = False) -> None:
        if byte is None:
            operation = fcntl.LOCK_UN if release else fcntl.LOCK_EX
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        else:  # Unlike POSIX's own record locks, these hold between threads too.
            kind = fcntl.F_UNLCK if release else fcntl.F_WRLCK
            span = struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, span)

    def _rename_exclusively(old: str, new: str) -> None:
        os.link(old, new)
        os.unlink(old)


def on_system_drive(path: str) -> str:
    """Anchor a default path, so that it does not depend on the current Windows drive."""
    return os.environ.get("SYSTEMDRIVE", "") + path if sys.platform == "win32" else path


@contextmanager
def locked(path: str, byte: int | None = None, *, wait: bool = True) -> Iterator[int]:
    """Lock the file, or one byte of it. Without `wait`, a held lock raises BlockingIOError.

    A wait that runs out is a CniError, so that no caller takes it for a broken disk and goes on.
    """
    descriptor, turn = os.open(path, os.O_RDWR | os.O_CREAT, 0o750), None
    try:
        began = time.monotonic()
        if wait and byte is None:
            turn = _take_turn(path)
        if wait:
            _lock_in_time(descriptor, byte, path, began)
        else:
            _lock(descriptor, byte)
        try:
            yield descriptor
        finally:
            _lock(descriptor, byte, release=True)
    finally:
        if turn:
            turn.release()
        os.close(descriptor)


def _take_turn(path: str) -> _thread.LockType:
    turn = _turns.setdefault(path, _thread.allocate_lock())
    if not turn.acquire(timeout=LOCK_SECONDS):
        raise _not_released(path)
    return turn


def _lock_in_time(descriptor: int, byte: int | None, path: str, began: float) -> None:
    """It polls, since the system's own wait has no time limit."""
    while (waited := time.monotonic() - began) < LOCK_SECONDS:
        try:
            return _lock(descriptor, byte)
        except BlockingIOError:
            time.sleep(min(0.0005 + waited / 10, 0.05))
    raise _not_released(path)


def _not_released(path: str) -> CniError:
    message = f"the lock {path} was not released in {LOCK_SECONDS} s"
    return CniError(Code.TRY_AGAIN_LATER, message, "the process that holds it may be stopped")


def is_locked(path: str) -> bool:
    try:
        if os.path.exists(path):
            with locked(path, wait=False):
                pass
    except BlockingIOError:
        return True
    return False


def make_directories(path: str, mode: int = 0o755) -> None:
    """Make the directory and its parents, such that other users cannot write to them."""
    if not path or os.path.isdir(path):
        return
    if (parent := os.path.dirname(path.rstrip("/" + os.sep))) != path:
        make_directories(parent)
    try:
        if sys.platform == "win32":
            from cni import access

            access.make_directory(path, mode)
        else:
            os.mkdir(path, mode)
    except FileExistsError:
        if not os.path.isdir(path):
            raise


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError:
        return None


def names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def create(path: str, content: bytes, mode: int, *, durable: bool = False) -> None:
    """Write a file that must not exist yet. A failed write leaves none."""
    _write(path, content, os.O_EXCL, mode, durable)


def create_whole(path: str, content: bytes, mode: int, *, draft: str) -> None:
    """As `create`, but even a crash leaves no part of it, except in the draft."""
    _write_through(draft, _rename_exclusively, path, content, mode, False)


def overwrite(path: str, content: bytes, mode: int) -> None:
    """Write in place, for a hint that may be lost.

    This is faster than `replace`: ext4 answers a rename or O_TRUNC with a disk write.
    """
    _write(path, content, 0, mode, False)


def _write(path: str, content: bytes, flags: int, mode: int, durable: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY | flags, mode)
    try:
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            if not flags and os.fstat(descriptor).st_size > len(content):
                os.ftruncate(descriptor, len(content))
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        remove(path)
        raise OSError(error.errno, error.strerror, path) from error


def replace(path: str, content: bytes, mode: int, *, durable: bool = False) -> None:
    """Replace a file atomically: readers see the old content or the new, never a part."""
    _write_through(draft_of(path), os.replace, path, content, mode, durable)


def draft_of(path: str) -> str:
    """The temporary file that `replace` writes first, and that a crash can leave behind."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}.new")


def _write_through(
    draft: str,
    rename: Callable[[str, str], None],
    path: str,
    content: bytes,
    mode: int,
    durable: bool,
) -> None:
    try:
        create(draft, content, mode, durable=durable)
    except FileExistsError:
        remove(draft)
        create(draft, content, mode, durable=durable)
    try:
        _once_not_in_use(rename, draft, path)
    except OSError:
        remove(draft)
        raise


def _once_not_in_use(action: Callable[..., None], *paths: str) -> None:
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            return action(*paths)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def remove(path: str) -> None:
    try:
        _once_not_in_use(os.unlink, path)
    except FileNotFoundError:
        pass
    except OSError as error:
        # A read-only disk refuses before it looks for the file.
        if error.errno != errno.EROFS or os.path.lexists(path):
            raise
