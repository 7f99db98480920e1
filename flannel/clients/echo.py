"""ICMP echoes that may not be fragmented, many at a time."""

import os
import select
import socket
import struct
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple

from cni.config import Address
from flannel.errors import FlannelError

_ATTEMPTS = 3
_HEADER = struct.Struct("!BBHHH")
TAG_AT = _HEADER.size + 8  # Where the payload starts in the ICMP message, after our token.
_BUFFER_BYTES = 1 << 20


class _Family(NamedTuple):
    number: socket.AddressFamily
    protocol: int
    ip_header: int
    request: int
    reply: int
    never_fragment: tuple[int, int, int]


# Windows has IP_DONTFRAGMENT. Linux's IP_PMTUDISC_PROBE also ignores the MTU that it has learned.
_IPV4_OPTION, _IPV6_OPTION = ((14, 1), (14, 1)) if sys.platform == "win32" else ((10, 3), (23, 3))
_FAMILIES = {
    4: _Family(socket.AF_INET, 1, 20, 8, 0, (0, *_IPV4_OPTION)),
    6: _Family(socket.AF_INET6, 58, 40, 128, 129, (41, *_IPV6_OPTION)),
}


class Echo(NamedTuple):
    address: Address
    size: int  # Of the IP packet.
    payload: bytes = b""  # It is cut or padded to fit.


def exchange(echoes: Collection[Echo], seconds: float) -> dict[Echo, float]:
    """The round trip, in seconds, of each that is answered. None is sent more than three times."""
    with ExitStack() as stack:
        sockets = {v: stack.enter_context(_opened(v)) for v in {e.address.version for e in echoes}}
        sent: dict[bytes, tuple[Echo, float]] = {}
        answered: dict[Echo, float] = {}

        def listen(until: float) -> None:
            while len(answered) < len(echoes):
                left = max(until - time.monotonic(), 0)
                if not (ready := select.select(list(sockets.values()), [], [], left)[0]):
                    return
                if found := sent.pop(_token_in_reply(ready[0]), None):
                    answered.setdefault(found[0], time.monotonic() - found[1])
                elif not left:  # Other programs' ICMP must not keep us past the deadline.
                    return

        began = time.monotonic()
        for attempt in range(1, _ATTEMPTS + 1):
            for echo in set(echoes) - answered.keys():
                sent[token := os.urandom(8)] = (echo, time.monotonic())
                with suppress(OSError):  # No route, or too large to leave: it goes unanswered.
                    packet = _request(echo, token)
                    sockets[echo.address.version].sendto(packet, (str(echo.address), 0))
                listen(0)
            listen(began + seconds * attempt / _ATTEMPTS)
        return answered


def _opened(version: int) -> socket.socket:
    family = _FAMILIES[version]
    try:
        opened = socket.socket(family.number, socket.SOCK_RAW, family.protocol)
    except PermissionError as error:
        raise FlannelError("sending probes needs root or Administrator") from error
    opened.setblocking(False)
    opened.setsockopt(*family.never_fragment)
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    return opened


def _request(echo: Echo, token: bytes) -> bytes:
    family = _FAMILIES[echo.address.version]
    length = echo.size - family.ip_header - _HEADER.size
    body = (token + echo.payload)[:length].ljust(length, b"\0")
    # With an earlier echo's identifier, conntrack would repeat the NAT that it gave that echo.
    message = _HEADER.pack(family.request, 0, 0, int.from_bytes(token[:2]), 0) + body
    checksum = -int.from_bytes(message + bytes(length % 2)) % 0xFFFF  # IPv6's is the kernel's job.
    return message[:2] + checksum.to_bytes(2) + message[4:]


def _token_in_reply(ready: socket.socket) -> bytes:
    with suppress(OSError, IndexError):
        packet, version = ready.recv(65535), 4 if ready.family == socket.AF_INET else 6
        message = packet[4 * (packet[0] & 0xF) :] if version == 4 else packet
        if message[0] == _FAMILIES[version].reply:
            return message[_HEADER.size : _HEADER.size + 8]
    return b""
