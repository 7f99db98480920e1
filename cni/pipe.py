"""A named pipe, with a socket's methods. A launcher imports this, so it imports only built-ins."""

import sys

assert sys.platform == "win32"

import _winapi  # noqa: E402
import time  # noqa: E402

_IDENTIFICATION_ONLY = 0x110000  # The server may learn who we are, but not act as us.


def address(stem: str) -> str:
    """The pipe that stands for this absolute path."""
    import zlib

    # Only an administrator can make a pipe with this prefix, and so pose as the server.
    name = f"pyflannel-{zlib.crc32(stem.lower().encode(errors='surrogatepass')):08x}"
    return rf"\\.\pipe\ProtectedPrefix\Administrators\{name}"


class Pipe:
    """One end of a Windows named pipe, with the methods and the time-out of a socket."""

    def __init__(self, handle: int, seconds: float | None = None) -> None:
        self._handle, self._seconds = handle, seconds

    @classmethod
    def connect(cls, address: str, seconds: float) -> "Pipe":
        access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
        flags = _winapi.FILE_FLAG_OVERLAPPED | _IDENTIFICATION_ONLY
        deadline = time.monotonic() + seconds
        while True:
            try:
                handle = _winapi.CreateFile(address, access, 0, 0, _winapi.OPEN_EXISTING, flags, 0)
                return cls(handle, seconds)
            except OSError as error:
                if error.winerror != _winapi.ERROR_PIPE_BUSY or time.monotonic() > deadline:
                    raise
            _winapi.WaitNamedPipe(address, int(1000 * seconds))

    def settimeout(self, seconds: float | None) -> None:
        self._seconds = seconds

    def sendall(self, data: bytes) -> None:
        while data:
            operation, _ = _winapi.WriteFile(self._handle, data, overlapped=True)
            data = data[self._finish(operation) :]

    def recv(self, size: int) -> bytes:
        operation, _ = _winapi.ReadFile(self._handle, size, overlapped=True)
        self._finish(operation)
        return operation.getbuffer() or b""

    def admit(self) -> None:
        """Do nothing: the pipe's access list checks callers, and a namespace is only a GUID."""

    def is_open(self) -> bool:
        try:
            _winapi.PeekNamedPipe(self._handle)
        except OSError:
            return False
        return True

    def close(self) -> None:
        _winapi.CloseHandle(self._handle)

    def _finish(self, operation: _winapi.Overlapped) -> int:
        limit = _winapi.INFINITE if self._seconds is None else int(1000 * self._seconds)
        if _winapi.WaitForSingleObject(operation.event, limit) == _winapi.WAIT_TIMEOUT:
            operation.cancel()
        size, code = operation.GetOverlappedResult(True)
        if code:
            raise TimeoutError("timed out")
        return size
