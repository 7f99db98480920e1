"""Connections that a cancelled worker leaves at once, whether it connects, shakes hands or reads.

They wait in slices, because closing a socket from another thread wakes its reader only on some
systems. httpx has no setting for this, so its connection pools get a network backend of ours.
"""

import ctypes
import os
import selectors
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpcore2
import httpx2
from httpcore2._backends.sync import SyncStream

from flannel.clients import workers


def interruptible(client: httpx2.Client) -> httpx2.Client:
    for transport in (client._transport, *client._mounts.values()):
        if isinstance(transport, httpx2.HTTPTransport):
            transport._pool._network_backend = _Backend()
    return client


class _Backend(httpcore2.SyncBackend):
    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Any = None,
    ) -> httpcore2.NetworkStream:
        with _as_connect_errors():
            *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for family, _, _, _, address in others:
                with suppress(OSError):
                    return _Stream(SyncStream(_connect(family, address, timeout)))
            return _Stream(SyncStream(_connect(last[0], last[4], timeout)))


class _Stream(httpcore2.NetworkStream):
    """httpcore's stream. Writes need no slices: a request fits into the socket's buffer."""

    def __init__(self, stream: httpcore2.NetworkStream) -> None:
        self._stream = stream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        for part in workers.slices(timeout, self.get_extra_info("socket").fileno()):
            with suppress(httpcore2.ReadTimeout):
                return self._stream.read(max_bytes, part)
        raise httpcore2.ReadTimeout("timed out")

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, timeout)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.NetworkStream:
        plain = self.get_extra_info("socket")
        if isinstance(plain, ssl.SSLSocket):  # Inside the tunnel of an https:// proxy.
            return _Stream(self._stream.start_tls(ssl_context, server_hostname, timeout))
        with _as_connect_errors(), plain, ExitStack() as on_failure:
            secure = ssl_context.wrap_socket(
                plain, server_hostname=server_hostname, do_handshake_on_connect=False
            )
            on_failure.enter_context(secure)
            for part in workers.slices(timeout):
                secure.settimeout(part)
                with suppress(TimeoutError):
                    secure.do_handshake()
                    on_failure.pop_all()
                    return _Stream(SyncStream(secure))
            raise TimeoutError("the TLS handshake timed out")


def _connect(family: int, address: Any, timeout: float | None) -> socket.socket:
    with ExitStack() as on_failure, selectors.DefaultSelector() as selector:
        connection = on_failure.enter_context(socket.socket(family))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        with suppress(BlockingIOError):
            connection.connect(address)
        selector.register(connection, selectors.EVENT_WRITE)
        if not any(selector.select(part) for part in workers.slices(timeout)):
            raise TimeoutError("timed out")
        if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise _socket_error(code)
        connection.settimeout(timeout)
        on_failure.pop_all()
        return connection


def _socket_error(code: int) -> OSError:
    if sys.platform == "win32":
        return ctypes.WinError(code)  # strerror does not know Winsock's codes.
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        return OSError(code, os.strerror(code))


@contextmanager
def _as_connect_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise httpcore2.ConnectTimeout(error) from error
    except OSError as error:
        raise httpcore2.ConnectError(error) from error
