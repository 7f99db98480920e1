"""The kernel's memory of flows, which outlives the NAT rule that steered them.

Whatever the request, the kernel walks its whole table. Memory here does not grow with the table.
"""

import errno
import struct
from collections.abc import Callable, Collection
from itertools import islice
from typing import NamedTuple

from vxlan.links import FAMILIES, Address
from vxlan.netlink import (
    NESTED,
    NETFILTER,
    Message,
    Refusal,
    Socket,
    attribute,
    attributes,
    u32_attribute,
)

_GET, _DELETE = 0x0101, 0x0102
_NFGENMSG_SIZE = 4
_ORIGINAL, _REPLY = 1, 2  # Both as CTA_TUPLE_* and as CTA_FILTER_*_FLAGS.
_CTA_ZONE, _CTA_FILTER = 18, 25
_CTA_TUPLE_IP, _CTA_TUPLE_PROTO = 1, 2
_CTA_IP_V4_SRC, _CTA_IP_V4_DST, _CTA_IP_V6_SRC, _CTA_IP_V6_DST = 1, 2, 3, 4
_CTA_PROTO_NUM, _CTA_PROTO_DST_PORT = 1, 3
_BY_SOURCE, _BY_PROTOCOL, _BY_DESTINATION_PORT = 0x01, 0x08, 0x20
_CANNOT_FILTER = (errno.EINVAL, errno.EOPNOTSUPP)
_BATCH = 128


class _Tuple(NamedTuple):
    source: bytes
    destination: bytes
    protocol: int
    destination_port: int


def forget_address(address: Address) -> None:
    """Drop the flows that this address began or answers, with or without NAT."""
    # Many kernels invert the filter for an IPv6 address, and would drop every other flow.
    if address.version == 4 and _flush_by_source(address.packed):
        return
    packed = address.packed

    def involves_address(row: bytes) -> bool:
        return packed in row and any(_tuple(row, d).source == packed for d in (_ORIGINAL, _REPLY))

    _forget_listed(address.version, b"", involves_address)


def forget_ports(addresses: Collection[Address], protocol: int, ports: Collection[int]) -> None:
    """Drop flows to these addresses and ports, so that their next packet meets today's rules."""
    fields, flags = attribute(_CTA_PROTO_NUM, bytes([protocol])), _BY_PROTOCOL
    if len(ports) == 1:
        fields += attribute(_CTA_PROTO_DST_PORT, struct.pack("!H", *ports))
        flags |= _BY_DESTINATION_PORT
    narrowing = _filter(_ORIGINAL, attribute(_CTA_TUPLE_PROTO | NESTED, fields), flags)
    packed = {address.packed for address in addresses}
    port_fields = [attribute(_CTA_PROTO_DST_PORT, struct.pack("!H", port)) for port in ports]

    def is_to_port(row: bytes) -> bool:
        if not any(field in row for field in port_fields):  # Far cheaper than parsing.
            return False
        _, destination, its_protocol, port = _tuple(row, _ORIGINAL)
        return its_protocol == protocol and port in ports and destination in packed

    for version in {address.version for address in addresses}:
        _forget_listed(version, narrowing, is_to_port)


def _flush_by_source(source: bytes) -> bool:
    """Have the kernel do it all. Return False if it is too old to."""
    fields = attribute(_CTA_TUPLE_IP | NESTED, attribute(_CTA_IP_V4_SRC, source))
    # An old kernel takes the half of a tuple for a malformed one, and drops nothing.
    bodies = [_header(4) + _filter(way, fields, _BY_SOURCE) for way in (_ORIGINAL, _REPLY)]
    try:
        with Socket(NETFILTER) as socket:
            socket.write(*(Message(_DELETE, 0, body, "forget flows") for body in bodies))
    except Refusal as refusal:
        if refusal.errno in _CANNOT_FILTER:
            return False
        raise
    return True


def _forget_listed(version: int, narrowing: bytes, is_doomed: Callable[[bytes], bool]) -> None:
    """List the flows, and delete those that match.

    `narrowing` only saves time: a kernel before 5.8 ignores it, and lists every flow.
    """
    with Socket(NETFILTER) as reader, Socket(NETFILTER) as writer:
        rows = reader.stream(Message(_GET, 0, _header(version) + narrowing, "list tracked flows"))
        deletions = map(_deletion, filter(is_doomed, rows))
        while batch := list(islice(deletions, _BATCH)):
            writer.write(*batch)


def _header(version: int) -> bytes:
    return struct.pack("=BBH", FAMILIES[version], 1, 0)  # At version 0 a flush has no family.


def _filter(direction: int, fields: bytes, flags: int) -> bytes:
    wanted = attribute(_CTA_FILTER | NESTED, u32_attribute(direction, flags))
    return attribute(direction | NESTED, fields) + wanted


def _deletion(row: bytes) -> Message:
    flow = attributes(row, _NFGENMSG_SIZE)
    body = row[:_NFGENMSG_SIZE] + attribute(_ORIGINAL | NESTED, flow[_ORIGINAL])
    if _CTA_ZONE in flow:
        body += attribute(_CTA_ZONE, flow[_CTA_ZONE])
    return Message(_DELETE, 0, body, "forget a flow", (errno.ENOENT,))


def _tuple(row: bytes, direction: int) -> _Tuple:
    parts = attributes(attributes(row, _NFGENMSG_SIZE)[direction])
    ip, transport = attributes(parts[_CTA_TUPLE_IP]), attributes(parts[_CTA_TUPLE_PROTO])
    return _Tuple(
        ip.get(_CTA_IP_V4_SRC) or ip[_CTA_IP_V6_SRC],
        ip.get(_CTA_IP_V4_DST) or ip[_CTA_IP_V6_DST],
        transport[_CTA_PROTO_NUM][0],
        int.from_bytes(transport.get(_CTA_PROTO_DST_PORT, b"")),
    )
