"""Watching our own pings pass this node's links. A filter in the kernel keeps out all others."""

import ctypes
import os
import socket
import struct
from collections import defaultdict
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from cni.config import Address
from flannel.clients.echo import TAG_AT, Echo
from flannel.errors import FlannelError

_AF_PACKET, _ETH_P_ALL, _PACKET_OUTGOING = 17, 3, 4
_SO_ATTACH_FILTER, _SO_RCVBUFFORCE = 26, 33
_SIZE, _FILL, _TAG_BYTES = 300, b"\xa5", 8
# Classic BPF: keep a packet if its word at offset 240 is our filling, whatever headers come first.
_FILTER = ((0x20, 0, 0, 240), (0x15, 0, 1, 0xA5A5A5A5), (0x06, 0, 0, 0xFFFF), (0x06, 0, 0, 0))
_HEADER_BYTES, _ICMP = {4: 20, 6: 40}, {4: 1, 6: 58}
_ECHO_REPLIES, _ECHOES = (0, 129), (0, 8, 128, 129)
_REDIRECTS = (5, 137)
_MOST_READ = 100_000


class Sighting(NamedTuple):
    """The addresses are the outer ones, if the ping is inside the tunnel."""

    link: str
    is_leaving: bool
    is_answer: bool
    source: Address
    destination: Address

    def __str__(self) -> str:
        what = "answer" if self.is_answer else "ping"
        how = "leaving by" if self.is_leaving else "arriving on"
        return f"the {what} was last seen {how} {self.link} ({self.source} > {self.destination})"


class Trace(NamedTuple):
    sightings: list[Sighting]  # In order, each once.
    refusals: list[str]  # The ICMP errors that quoted the ping.


class Tap:
    """Open it, send the echoes that it makes, and then ask for their traces."""

    def __init__(self) -> None:
        try:
            self._socket = socket.socket(_AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_ALL))
        except PermissionError as error:
            raise FlannelError("watching packets needs root") from error
        code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *op) for op in _FILTER))
        program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        with suppress(PermissionError):
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 23)
        self._socket.setblocking(False)
        self._mark = os.urandom(_TAG_BYTES // 2)
        self._count = 0
        self._traces: dict[bytes, Trace] = defaultdict(lambda: Trace([], []))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def echo(self, address: Address) -> Echo:
        self._count += 1
        tag = self._mark + self._count.to_bytes(_TAG_BYTES // 2)
        return Echo(address, _SIZE, tag.ljust(_SIZE, _FILL))

    def trace(self, echo: Echo) -> Trace:
        with suppress(BlockingIOError):
            for _ in range(_MOST_READ):
                packet, (link, _, kind, *_) = self._socket.recvfrom(2048)
                self._note(packet, link, is_leaving=kind == _PACKET_OUTGOING)
        return self._traces[echo.payload[:_TAG_BYTES]]

    def _note(self, packet: bytes, link: str, *, is_leaving: bool) -> None:
        version, at = int.from_bytes(packet[:1]) >> 4, packet.find(self._mark)
        if version not in _HEADER_BYTES or at < TAG_AT:
            return
        trace = self._traces[packet[at : at + _TAG_BYTES]]
        protocol, addresses = (
            (packet[9], packet[12:20]) if version == 4 else (packet[6], packet[8:40])
        )
        half = len(addresses) // 2
        source, destination = ip_address(addresses[:half]), ip_address(addresses[half:])
        kind, code = packet[_HEADER_BYTES[version] :][:2]
        if protocol == _ICMP[version] and kind not in _ECHOES:
            refusal = f"{source} sent the ICMP error type {kind}, code {code}"
            if kind not in _REDIRECTS and refusal not in trace.refusals:
                trace.refusals.append(refusal)
            return
        is_answer = packet[at - TAG_AT] in _ECHO_REPLIES
        seen = Sighting(link, is_leaving, is_answer, source, destination)
        if seen not in trace.sightings:
            trace.sightings.append(seen)
