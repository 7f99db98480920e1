"""The kernel's memory of flows, which outlives the NAT rule that steered them."""

import errno
import struct
from collections.abc import Collection

from vxlan.netlink import NESTED, NETFILTER, Message, Socket, attribute, attributes

_GET, _DELETE = 0x0101, 0x0102
_NFGENMSG_SIZE = 4
_CTA_TUPLE_ORIG = 1
_CTA_TUPLE_IP, _CTA_TUPLE_PROTO = 1, 2
_CTA_IP_V4_DST, _CTA_IP_V6_DST = 2, 4
_CTA_PROTO_NUM, _CTA_PROTO_DST_PORT = 1, 3


def forget(addresses: Collection[bytes], protocol: int, ports: Collection[int]) -> None:
    """Drop flows to these addresses and ports, so that their next packet meets today's rules."""
    wanted = {(bytes([protocol]), struct.pack("!H", port)) for port in ports}
    with Socket(NETFILTER) as socket:
        deletions = []
        for row in socket.dump(Message(_GET, 0, bytes(_NFGENMSG_SIZE), "list tracked flows")):
            flow = attributes(row, _NFGENMSG_SIZE)[_CTA_TUPLE_ORIG]
            ip, transport = (
                attributes(attributes(flow)[k]) for k in (_CTA_TUPLE_IP, _CTA_TUPLE_PROTO)
            )
            port = transport.get(_CTA_PROTO_NUM), transport.get(_CTA_PROTO_DST_PORT)
            if port in wanted and (ip.get(_CTA_IP_V4_DST) or ip.get(_CTA_IP_V6_DST)) in addresses:
                body = row[:_NFGENMSG_SIZE] + attribute(_CTA_TUPLE_ORIG | NESTED, flow)
                deletions.append(Message(_DELETE, 0, body, "forget a flow", (errno.ENOENT,)))
        socket.write(*deletions)
