"""iptables-nft's tables, by netlink: that costs far less than starting the program."""

import errno
import socket
import struct

from vxlan.links import FAMILIES
from vxlan.netlink import NETFILTER, Message, Socket, attributes, text_attribute

_GETTABLE, _DELTABLE, _GETCHAIN, _DELCHAIN = 0x0A01, 0x0A02, 0x0A04, 0x0A05
_BATCH_BEGIN, _BATCH_END, _NFTABLES = 0x10, 0x11, 10
_AF_NETLINK, _REQUEST, _ONLY_IF_EMPTY = 16, 0x1, 0x100
_HEADER = struct.Struct("=IHHII")
_NFGENMSG = struct.Struct("!BBH")
_TABLE, _TABLE_FLAGS, _CHAIN_NAME = 1, 2, 3
_DORMANT = 1
_NO_NFTABLES = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


def has_chain(version: int, table: str, chain: str) -> bool:
    names = text_attribute(_TABLE, table) + text_attribute(_CHAIN_NAME, chain)
    return bool(_get(_GETCHAIN, FAMILIES[version], names))


def is_dormant(version: int, table: str) -> bool:
    fields = _get(_GETTABLE, FAMILIES[version], text_attribute(_TABLE, table))
    return bool(int.from_bytes(fields.get(_TABLE_FLAGS, b"")) & _DORMANT)


def drop_if_empty(version: int, table: str, chain: str) -> None:
    """Delete the table. The kernel refuses if it has more than this one empty chain."""
    named = _NFGENMSG.pack(FAMILIES[version], 0, 0) + text_attribute(_TABLE, table)
    batch = [
        (_BATCH_BEGIN, 0, _NFGENMSG.pack(0, 0, _NFTABLES)),
        (_DELCHAIN, _ONLY_IF_EMPTY, named + text_attribute(_CHAIN_NAME, chain)),
        (_DELTABLE, _ONLY_IF_EMPTY, named),
        (_BATCH_END, 0, _NFGENMSG.pack(0, 0, _NFTABLES)),
    ]
    packed = (
        _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body
        for kind, flags, body in batch
    )
    with socket.socket(_AF_NETLINK, socket.SOCK_RAW, NETFILTER) as sender:
        sender.send(b"".join(packed))


def _get(kind: int, family: int, names: bytes) -> dict[int, bytes]:
    request = Message(kind, 0, _NFGENMSG.pack(family, 0, 0) + names, "read nftables")
    try:
        with Socket(NETFILTER) as asker:
            return attributes(asker.get(request) or b"", _NFGENMSG.size)
    except OSError as error:
        if error.errno in (errno.ENOENT, *_NO_NFTABLES):
            return {}
        raise
