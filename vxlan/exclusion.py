"""Names that one daemon at a time can hold in a network namespace, whatever files it has."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CREDENTIALS = struct.Struct("=iII")  # Process, user and group.
_SO_PEERCRED = 17


@contextmanager
def held(name: str) -> Iterator[None]:
    """Hold the name. Raise BlockingIOError if another process of this user holds it."""
    address = f"\0pyflannel/{name}"
    with _unix_socket() as holder:
        try:
            holder.bind(address)
            holder.listen(4096)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            # Any user can take such a name, and must not be able to keep the daemon from starting.
            if _user_at(address) == os.stat("/proc/self").st_uid:
                raise BlockingIOError(errno.EAGAIN, name) from error
        yield


def _user_at(address: str) -> int | None:
    with suppress(OSError), _unix_socket() as caller:
        caller.setblocking(False)
        caller.connect(address)
        credentials = caller.getsockopt(socket.SOL_SOCKET, _SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[1])
    return None


def _unix_socket() -> socket.socket:
    return socket.socket(1)  # AF_UNIX, which the module lacks on Windows.
