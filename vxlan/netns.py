"""Network namespaces, held by file descriptor."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_CLONE_NEWNET = 0x40000000
_O_NONBLOCK = 0o4000
_OWN = "/proc/thread-self/ns/net"


@contextmanager
def opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | _O_NONBLOCK)  # A wrong path could be a FIFO.
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def entered(namespace: int) -> Iterator[None]:
    """Move only this thread into the namespace.

    Sockets opened and programs started inside the block stay in that namespace.
    """
    with opened(_OWN) as home:
        _setns(namespace)
        try:
            yield
        finally:
            _setns(home)


def is_current(namespace: int) -> bool:
    return os.path.samestat(os.fstat(namespace), os.stat(_OWN))


def current_inode() -> int:
    """The inode of this thread's network namespace, which no other live namespace has."""
    return os.stat(_OWN).st_ino


def check_privilege() -> None:
    with opened(_OWN) as home:
        _setns(home)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _setns(namespace: int) -> None:
    if _libc().setns(namespace, _CLONE_NEWNET):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot enter the network namespace: {os.strerror(code)}")
