"""Netlink messages for links and their addresses."""

import errno
import os
import struct
from collections.abc import Iterator
from functools import lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
    ip_address,
    ip_interface,
)
from typing import NamedTuple

from vxlan.netlink import (
    CREATE,
    EXCLUSIVE,
    NESTED,
    Message,
    Socket,
    as_text,
    as_u32,
    attribute,
    attributes,
    text_attribute,
    u32_attribute,
)

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network
InterfaceAddress = IPv4Interface | IPv6Interface

FAMILIES = {4: 2, 6: 10}  # AF_INET and AF_INET6, by IP version

_NEWLINK, _DELLINK, _GETLINK, _SETLINK, _NEWADDR, _GETADDR = 16, 17, 18, 19, 20, 22
_IFINFO = struct.Struct("=BxHiII")
_IFADDR = struct.Struct("=BBBBI")
_AF_BRIDGE = 7
_IFF_UP = 1
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINK, _IFLA_MASTER = 1, 3, 4, 5, 10
_IFLA_PROTINFO, _IFLA_LINKINFO, _IFLA_IFALIAS, _IFLA_NET_NS_FD = 12, 18, 20, 28
_IFLA_INFO_KIND, _IFLA_INFO_DATA = 1, 2
_VETH_INFO_PEER = 1
_IFLA_BRPORT_MODE = 4
_IFA_ADDRESS, _IFA_LOCAL, _IFA_BROADCAST = 1, 2, 4
_IFLA_LINK_NETNSID, _IFLA_TARGET_NETNSID, _IFA_TARGET_NETNSID = 37, 46, 10
_NO_NAMESPACE = 0xFFFFFFFF  # The ID of one that is being destroyed.
_NAMESPACE_IS_GONE = errno.EINVAL
_IFA_F_NODAD, _IFA_F_DEPRECATED, _IFA_F_PERMANENT = 0x02, 0x20, 0x80
_IFA_F_TEMPORARY, _IFA_F_TENTATIVE = 0x01, 0x40  # In IPv4 the first marks a secondary address.
_SCOPE_GLOBAL, SCOPE_HOST = 0, 254
_WITHOUT_STATISTICS = u32_attribute(29, 8)  # IFLA_EXT_MASK
_interface = lru_cache(maxsize=64)(ip_interface)  # Slow, and each ADD reads the bridge's again.


class Link(NamedTuple):
    ifindex: int
    name: str
    kind: str
    mac: str
    mtu: int
    is_up: bool
    master: int
    peer: int  # The other end of a veth pair, by its index in its own namespace.
    alias: str
    peer_namespace: int | None = None  # Its ID here, if the other end is in another one.


class AddressEntry(NamedTuple):
    """An address as the kernel lists it."""

    ifindex: int
    flags: int
    packed: bytes
    prefix_length: int
    fields: dict[int, bytes]
    row: bytes

    @property
    def address(self) -> InterfaceAddress:
        return _interface((self.packed, self.prefix_length))


def find(socket: Socket, name_or_index: str | int) -> Link | None:
    if isinstance(name_or_index, str):
        body = _header() + text_attribute(_IFLA_IFNAME, name_or_index)
    else:
        body = _header(name_or_index)
    body += _WITHOUT_STATISTICS
    reply = socket.get(Message(_GETLINK, 0, body, f"read link {name_or_index}", (errno.ENODEV,)))
    return None if reply is None else _parse_link(reply)


def get(socket: Socket, name: str) -> Link:
    if link := find(socket, name):
        return link
    raise OSError(errno.ENODEV, f"link {name} has vanished")


def every(socket: Socket) -> list[Link]:
    return list(map(_parse_link, socket.dump(Message(_GETLINK, 0, _header(), "list links"))))


def veths(socket: Socket) -> list[Link]:
    return [link for link in every(socket) if link.kind == "veth"]


def address_entries(
    socket: Socket,
    link: Link | None = None,
    namespace: int | None = None,
    scope: int = _SCOPE_GLOBAL,
) -> Iterator[AddressEntry]:
    """List the addresses of one scope on one link or all, here or in a namespace by its ID."""
    request, harmless = _IFADDR.pack(0, 0, 0, 0, link.ifindex if link else 0), errno.ENODEV
    if namespace is not None:
        request += u32_attribute(_IFA_TARGET_NETNSID, namespace)
        harmless = _NAMESPACE_IS_GONE
    with socket.strict():
        rows = socket.dump(Message(_GETADDR, 0, request, "list addresses", (harmless,)))
    for row in rows:
        _, prefix_length, flags, its_scope, ifindex = _IFADDR.unpack_from(row)
        if its_scope == scope and (link is None or ifindex == link.ifindex):
            fields = attributes(row, _IFADDR.size)
            packed = fields.get(_IFA_LOCAL) or fields[_IFA_ADDRESS]
            yield AddressEntry(ifindex, flags, packed, prefix_length, fields, row)


def addresses(socket: Socket, link: Link | None = None) -> list[InterfaceAddress]:
    """The addresses of global scope, on one link or on any."""
    return [entry.address for entry in address_entries(socket, link)]


def held_addresses(socket: Socket, namespace: int | None = None) -> set[Address]:
    """The addresses of global scope on any link, here or in the namespace that has this ID."""
    return {ip_address(entry.packed) for entry in address_entries(socket, namespace=namespace)}


def lasting_addresses(socket: Socket) -> list[tuple[int, Address]]:
    """Each address with its link's index, leaving out IPv6's temporary and tentative addresses.

    In Go flanneld's order, so that a swap keeps the node's address: static ones before leased
    ones, and deprecated ones last.
    """
    listed = sorted(
        address_entries(socket),
        key=lambda entry: (entry.flags & _IFA_F_DEPRECATED, not entry.flags & _IFA_F_PERMANENT),
    )
    return [
        (entry.ifindex, entry.address.ip)
        for entry in listed
        if entry.address.version == 4 or not entry.flags & (_IFA_F_TEMPORARY | _IFA_F_TENTATIVE)
    ]


def peer_of(socket: Socket, link: Link) -> Link | None:
    """The other end of a veth that leads to another namespace."""
    if link.peer_namespace is None:
        return None
    body = _header(link.peer) + u32_attribute(_IFLA_TARGET_NETNSID, link.peer_namespace)
    harmless = (errno.ENODEV, _NAMESPACE_IS_GONE)
    reply = socket.get(Message(_GETLINK, 0, body, f"read the peer of {link.name}", harmless))
    return None if reply is None else _parse_link(reply)


def kind_data(socket: Socket, link: Link, kind: str) -> dict[int, bytes] | None:
    """The settings that only this kind of link has. None if it is of another kind, or has gone."""
    request = Message(_GETLINK, 0, _header(link.ifindex), f"read link {link.name}", (errno.ENODEV,))
    info = attributes(attributes(socket.get(request) or b"", _IFINFO.size).get(_IFLA_LINKINFO, b""))
    return attributes(info[_IFLA_INFO_DATA]) if as_text(info.get(_IFLA_INFO_KIND)) == kind else None


def add(name: str, mac: bytes, mtu: int, kind: str, data: bytes = b"") -> Message:
    body = _header() + _identity(name, mac, mtu) + _link_info(kind, data)
    return Message(_NEWLINK, CREATE | EXCLUSIVE, body, f"set up {name}")


def add_bridge(name: str, mac: bytes, mtu: int) -> Message:
    message = add(name, mac, mtu, "bridge")
    return message._replace(purpose=f"create bridge {name}", harmless=(errno.EEXIST,))


def add_veth(
    name: str, bridge: Link, mtu: int, *, peer_name: str, peer_mac: bytes, peer_namespace: int
) -> Message:
    peer = _header() + _identity(peer_name, peer_mac, mtu)
    peer += u32_attribute(_IFLA_NET_NS_FD, peer_namespace)
    # A bridge with no MAC of its own takes its ports' lowest, so this one is high.
    body = _header(up=True) + _identity(name, b"\xfe" + os.urandom(5), mtu)
    body += u32_attribute(_IFLA_MASTER, bridge.ifindex)
    body += _link_info("veth", attribute(_VETH_INFO_PEER, peer))
    return Message(_NEWLINK, CREATE | EXCLUSIVE, body, f"create veth pair {name}, {peer_name}")


def delete(name: str) -> Message:
    body = _header() + text_attribute(_IFLA_IFNAME, name)
    return Message(_DELLINK, 0, body, f"delete link {name}", (errno.ENODEV,))


def set_up(link: Link) -> Message:
    return Message(_SETLINK, 0, _header(link.ifindex, up=True), f"bring {link.name} up")


def set_down(link: Link) -> Message:
    body = _IFINFO.pack(0, 0, link.ifindex, 0, _IFF_UP)
    return Message(_SETLINK, 0, body, f"take {link.name} down")


def set_mac(link: Link, mac: bytes) -> Message:
    body = _header(link.ifindex) + attribute(_IFLA_ADDRESS, mac)
    return Message(_SETLINK, 0, body, f"set the MAC of {link.name}")


def set_mtu(link: Link, mtu: int) -> Message:
    body = _header(link.ifindex) + u32_attribute(_IFLA_MTU, mtu)
    return Message(_SETLINK, 0, body, f"set the MTU of {link.name}")


def join(name: str, bridge: Link, alias: str) -> Message:
    body = _header(up=True) + text_attribute(_IFLA_IFNAME, name)
    body += u32_attribute(_IFLA_MASTER, bridge.ifindex) + attribute(_IFLA_IFALIAS, alias.encode())
    return Message(_SETLINK, 0, body, f"join {name} to {bridge.name}")


def set_hairpin(link: Link) -> Message:
    body = _IFINFO.pack(_AF_BRIDGE, 0, link.ifindex, 0, 0)
    body += attribute(_IFLA_PROTINFO | NESTED, attribute(_IFLA_BRPORT_MODE, b"\1"))
    return Message(_SETLINK, 0, body, f"set hairpin mode on {link.name}")


def add_address(link: Link, address: InterfaceAddress) -> Message:
    body = _address(link, address)
    if address.version == 4 and address.network.prefixlen < 31:
        body += attribute(_IFA_BROADCAST, address.network.broadcast_address.packed)
    purpose = f"add {address} to {link.name}"
    return Message(_NEWADDR, CREATE | EXCLUSIVE, body, purpose, (errno.EEXIST,))


def _header(ifindex: int = 0, *, up: bool = False) -> bytes:
    flags = _IFF_UP if up else 0
    return _IFINFO.pack(0, 0, ifindex, flags, flags)


def _identity(name: str, mac: bytes, mtu: int) -> bytes:
    fields = text_attribute(_IFLA_IFNAME, name)
    if mac:
        fields += attribute(_IFLA_ADDRESS, mac)
    if mtu:
        fields += u32_attribute(_IFLA_MTU, mtu)
    return fields


def _link_info(kind: str, data: bytes = b"") -> bytes:
    info = text_attribute(_IFLA_INFO_KIND, kind)
    if data:
        info += attribute(_IFLA_INFO_DATA, data)
    return attribute(_IFLA_LINKINFO, info)


def _address(link: Link, address: InterfaceAddress) -> bytes:
    # IPAM has made the address unique; duplicate detection would only hold it back for a second.
    flags = _IFA_F_NODAD if address.version == 6 else 0
    family = FAMILIES[address.version]
    header = _IFADDR.pack(family, address.network.prefixlen, flags, _SCOPE_GLOBAL, link.ifindex)
    return header + attribute(_IFA_LOCAL, address.packed) + attribute(_IFA_ADDRESS, address.packed)


def _parse_link(row: bytes) -> Link:
    _, _, ifindex, flags, _ = _IFINFO.unpack_from(row)
    fields = attributes(row, _IFINFO.size)
    namespace = as_u32(fields[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in fields else None
    return Link(
        ifindex=ifindex,
        name=as_text(fields.get(_IFLA_IFNAME)),
        kind=as_text(attributes(fields.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND)),
        mac=fields.get(_IFLA_ADDRESS, b"").hex(":"),
        mtu=as_u32(fields.get(_IFLA_MTU)),
        is_up=bool(flags & _IFF_UP),
        master=as_u32(fields.get(_IFLA_MASTER)),
        peer=as_u32(fields.get(_IFLA_LINK)),
        alias=as_text(fields.get(_IFLA_IFALIAS)),
        peer_namespace=None if namespace == _NO_NAMESPACE else namespace,
    )
