"""The server's named pipe."""

import ctypes
import sys
import threading
from collections.abc import Iterator

assert sys.platform == "win32"

import _winapi  # noqa: E402

from cni import access  # noqa: E402
from cni.pipe import Pipe  # noqa: E402

_REJECT_REMOTE_CLIENTS = 8
_BUFFER_BYTES = 65536
_POLL_MILLISECONDS = 100


class Listener:
    """The server's named pipe, which accepts launchers' connections."""

    def __init__(self, address: str) -> None:
        self._address, self._is_stopped = address, threading.Event()
        self._waiting = self._instance(_winapi.FILE_FLAG_FIRST_PIPE_INSTANCE)

    def connections(self) -> Iterator[Pipe]:
        while not self._is_stopped.is_set():
            is_connected = self._await_caller()
            # The next one first, so that the name is never absent.
            handle, self._waiting = self._waiting, self._instance()
            if is_connected:
                yield Pipe(handle)
            else:
                _winapi.CloseHandle(handle)

    def stop(self) -> None:
        self._is_stopped.set()

    def close(self) -> None:
        _winapi.CloseHandle(self._waiting)

    def _await_caller(self) -> bool:
        try:
            operation = _winapi.ConnectNamedPipe(self._waiting, overlapped=True)
            while _winapi.WaitForSingleObject(operation.event, _POLL_MILLISECONDS):
                if self._is_stopped.is_set():
                    operation.cancel()
            return not operation.GetOverlappedResult(True)[1]
        except OSError:  # The caller has come and gone.
            return False

    def _instance(self, flags: int = 0) -> int:
        mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_OVERLAPPED | flags
        sizes = (_winapi.PIPE_UNLIMITED_INSTANCES, _BUFFER_BYTES, _BUFFER_BYTES)
        security = ctypes.addressof(access.attributes(access.ADMINISTRATORS_ONLY))
        return _winapi.CreateNamedPipe(
            self._address, mode, _REJECT_REMOTE_CLIENTS, *sizes, 0, security
        )
