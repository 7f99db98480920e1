"""Netlink messages for VXLAN devices, so that flanneld need not load pyroute2."""

from ipaddress import ip_address
from typing import NamedTuple

from vxlan import links
from vxlan.links import Address, Link
from vxlan.netlink import Message, Socket, as_u32, attribute, u32_attribute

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
    held = links.kind_data(socket, link, "vxlan")
    if held is None:
        return None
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
    return links.add(name, mac, mtu, "vxlan", data)
