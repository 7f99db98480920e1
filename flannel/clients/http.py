"""What the stores that speak HTTP share."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress

import httpx2

from cni.limits import too_large
from flannel.clients import sockets
from flannel.errors import FlannelError

LARGEST_REPLY = 128 << 20  # A page of 500 Nodes, or every lease in etcd.
# By default etcd holds no object above 1.5 MiB, and so nor does Kubernetes.
LARGEST_EVENT = 16 << 20
# A watch that has been silent this long is opened again from where it was. That is cheap.
QUIET_SECONDS = 75.0
_TIMEOUT = httpx2.Timeout(30, connect=5)


def client(tls: ssl.SSLContext, base_url: httpx2.URL, proxy: str) -> httpx2.Client:
    session = httpx2.Client(
        proxy=proxy or None,
        trust_env=False,  # `proxies` has Go's rules, which differ from the library's.
        base_url=base_url,
        verify=tls,
        timeout=_TIMEOUT,
        # A kept connection may have died while HNS rebuilt the host's link.
        limits=httpx2.Limits(max_keepalive_connections=0),
        headers={"User-Agent": "pyflannel"},
    )
    return sockets.interruptible(session)


def server(written: str, example: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(written)
        if url.scheme in ("http", "https") and all(url.host.rstrip(".").split(".")):
            return url
    raise ValueError(f"{written.rpartition('@')[2]!r} is not a URL like {example}")


def body(response: httpx2.Response) -> bytearray:
    """Not `read`, which has no limit, and would hold megabytes twice over and then keep them."""
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if len(content) > LARGEST_REPLY:
            raise FlannelError(too_large("its reply", LARGEST_REPLY))
    return content


def watch_timeout(seconds: float) -> httpx2.Timeout:
    return httpx2.Timeout(_TIMEOUT.write, connect=_TIMEOUT.connect, read=seconds)


def watched_lines(response: httpx2.Response) -> Iterator[bytes]:
    """Until the stream ends, breaks or falls silent; opening it again tells which.

    Split at LF alone: httpx's iter_lines also splits at characters that JSON may hold.
    """
    _probe_when_idle(response.extensions["network_stream"].get_extra_info("socket"))
    line = bytearray()
    with suppress(httpx2.TransportError):
        for chunk in response.iter_bytes():
            for index, piece in enumerate(chunk.split(b"\n")):
                if index and line:
                    yield bytes(line)
                    line.clear()
                line += piece
                if len(line) > LARGEST_EVENT:
                    raise FlannelError(too_large("a line of its watch", LARGEST_EVENT))


def _probe_when_idle(connection: socket.socket) -> None:
    """A peer that has vanished is then noticed in 15 s."""
    with suppress(OSError, AttributeError):  # Not every system has every setting.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 6), ("TCP_KEEPINTVL", 3), ("TCP_KEEPCNT", 3)):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
