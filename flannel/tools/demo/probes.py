"""Real packets between the demo's hosts."""

import os
import struct
from contextlib import suppress
from ipaddress import IPv4Address
from socket import AF_INET, IPPROTO_IP, IPPROTO_UDP, SOCK_DGRAM, htons
from typing import NamedTuple

from flannel.tools.demo.hosts import Host

_AF_PACKET, _ETH_P_IP = 17, 0x0800
_IP_MTU_DISCOVER, _NEVER_FRAGMENT = 10, 2
_IP_AND_UDP_HEADERS = 28
_VXLAN_HAS_VNI = 0x08
_TIMEOUT_SECONDS = 0.2
_ATTEMPTS = 2


class Tunnelled(NamedTuple):
    source: IPv4Address
    destination: IPv4Address
    port: int
    vni: int


def echo(client: Host, server: Host, size: int = 100) -> IPv4Address | None:
    """Send an unfragmented packet of `size` there and back. Returns the source the server saw."""
    payload = os.urandom(size - _IP_AND_UDP_HEADERS)
    with client.socket(AF_INET, SOCK_DGRAM) as near, server.socket(AF_INET, SOCK_DGRAM) as far:
        for end in (near, far):
            end.settimeout(_TIMEOUT_SECONDS)
            end.setsockopt(IPPROTO_IP, _IP_MTU_DISCOVER, _NEVER_FRAGMENT)
        far.bind((str(server.address), 0))
        for _ in range(_ATTEMPTS):
            with suppress(OSError):
                near.sendto(payload, far.getsockname())
                received, source = far.recvfrom(size)
                far.sendto(received, source)
                if near.recv(size) == payload:
                    return IPv4Address(source[0])
    return None


def capture(node: Host, client: Host, server: Host) -> Tunnelled | None:
    """The outer headers of a packet from client to server, as it reaches the server's node."""
    with node.socket(_AF_PACKET, SOCK_DGRAM, htons(_ETH_P_IP)) as tap, suppress(BlockingIOError):
        tap.bind(("eth0", _ETH_P_IP))
        tap.setblocking(False)
        echo(client, server)
        while True:
            packet = tap.recv(65535)
            udp = packet[4 * (packet[0] & 0xF) :]
            if packet[9] == IPPROTO_UDP and len(udp) >= 16 and udp[8] & _VXLAN_HAS_VNI:
                port, vni_field = struct.unpack_from("!2xH8xI", udp)
                source, destination = IPv4Address(packet[12:16]), IPv4Address(packet[16:20])
                return Tunnelled(source, destination, port, vni_field >> 8)
    return None
