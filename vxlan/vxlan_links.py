"""Netlink messages for VXLAN devices, so that flanneld need not load pyroute2."""

import errno
import struct
from ipaddress import ip_address
from typing import NamedTuple

from vxlan.links import Address, Link
from vxlan.netlink import (
    CREATE,
    EXCLUSIVE,
    Message,
    Socket,
    as_text,
    as_u32,
    attribute,
    attributes,
    text_attribute,
    u32_attribute,
)

_NEWLINK, _GETLINK, _SETLINK = 16, 18, 19
_IFINFO = struct.Struct("=4xi8x")
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINKINFO = 1, 3, 4, 18
_INFO_KIND, _INFO_DATA = 1, 2
_ID, _LINK, _LEARNING, _PORT, _GBP, _COLLECT_METADATA = 1, 3, 7, 15, 23, 25
_LOCAL, _GROUP = {4: 4, 6: 17}, {4: 2, 6: 16}


class Settings(NamedTuple):
    """What is fixed when the device is made."""

    vni: int
    port: int
    parent: int
    local: Address | None
    learning: bool
    gbp: bool
    remote: Address | None = None
    takes_every_vni: bool = False


def settings(socket: Socket, link: Link) -> Settings | None:
    """None if the link is of another kind, or has gone."""
    request = _IFINFO.pack(link.ifindex)
    row = socket.get(Message(_GETLINK, 0, request, f"read link {link.name}", (errno.ENODEV,)))
    info = attributes(attributes(row or b"", _IFINFO.size).get(_IFLA_LINKINFO, b""))
    if as_text(info.get(_INFO_KIND)) != "vxlan":
        return None
    held = attributes(info[_INFO_DATA])
    local, remote = (held.get(kinds[4]) or held.get(kinds[6]) for kinds in (_LOCAL, _GROUP))
    return Settings(
        vni=as_u32(held.get(_ID)),
        port=int.from_bytes(held.get(_PORT, b"")),
        parent=as_u32(held.get(_LINK)),
        local=ip_address(local) if local else None,
        learning=any(held.get(_LEARNING, b"")),
        gbp=_GBP in held,
        remote=ip_address(remote) if remote else None,
        takes_every_vni=any(held.get(_COLLECT_METADATA, b"")),
    )


def add(name: str, mac: bytes, mtu: int, wanted: Settings) -> Message:
    data = u32_attribute(_ID, wanted.vni) + attribute(_PORT, wanted.port.to_bytes(2))
    data += u32_attribute(_LINK, wanted.parent) + attribute(_LEARNING, bytes([wanted.learning]))
    if wanted.local:
        data += attribute(_LOCAL[wanted.local.version], wanted.local.packed)
    if wanted.gbp:
        data += attribute(_GBP, b"")
    info = text_attribute(_INFO_KIND, "vxlan") + attribute(_INFO_DATA, data)
    body = _IFINFO.pack(0) + text_attribute(_IFLA_IFNAME, name) + attribute(_IFLA_ADDRESS, mac)
    body += u32_attribute(_IFLA_MTU, mtu) + attribute(_IFLA_LINKINFO, info)
    return Message(_NEWLINK, CREATE | EXCLUSIVE, body, f"set up {name}")


def set_mtu(link: Link, mtu: int) -> Message:
    body = _IFINFO.pack(link.ifindex) + u32_attribute(_IFLA_MTU, mtu)
    return Message(_SETLINK, 0, body, f"set the MTU of {link.name}")
