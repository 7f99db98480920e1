"""A link's addresses, of which only some are ours to remove."""

import errno
import struct
from collections.abc import Collection
from contextlib import nullcontext
from typing import NamedTuple

from vxlan import links, sysctl
from vxlan.links import Address, InterfaceAddress, Link, Prefix
from vxlan.netlink import (
    CREATE,
    EXCLUSIVE,
    Message,
    Socket,
    attribute,
    u32_attribute,
)

_NEWADDR, _DELADDR = 20, 21
_IFADDR = struct.Struct("=BBBBI")
_IFA_ADDRESS, _IFA_LOCAL, _IFA_FLAGS, _IFA_PROTO = 1, 2, 8, 11
_IFA_F_NOPREFIXROUTE = 0x200
_SCOPE_GLOBAL = 0
_OUR_PROTOCOL = b"\x66"  # Kernels before 5.18 do not keep it.


class Held(NamedTuple):
    address: InterfaceAddress
    is_marked: bool  # We added it.
    has_peer: bool
    row: bytes  # As the kernel listed it, and takes it back.


def held(socket: Socket, link: Link) -> list[Held]:
    """The link's addresses of global scope, in the order in which the kernel prefers them."""
    return [
        Held(
            entry.address,
            is_marked=entry.fields.get(_IFA_PROTO) == _OUR_PROTOCOL,
            has_peer=entry.fields.get(_IFA_ADDRESS, entry.packed) != entry.packed,
            row=entry.row,
        )
        for entry in links.address_entries(socket, link)
    ]


def add(link: Link, address: InterfaceAddress) -> Message:
    message = links.add_address(link, address)
    return message._replace(body=message.body + attribute(_IFA_PROTO, _OUR_PROTOCOL))


def add_as_source(link: Link, address: Address, network: Prefix) -> Message:
    """Make this the IPv4 source for next hops in the network. It adds no route."""
    body = _IFADDR.pack(links.FAMILIES[4], network.prefixlen, 0, _SCOPE_GLOBAL, link.ifindex)
    body += attribute(_IFA_LOCAL, address.packed)
    body += attribute(_IFA_ADDRESS, network.network_address.packed)
    body += u32_attribute(_IFA_FLAGS, _IFA_F_NOPREFIXROUTE) + attribute(_IFA_PROTO, _OUR_PROTOCOL)
    purpose = f"make {address} the source for {network} on {link.name}"
    return Message(_NEWADDR, CREATE | EXCLUSIVE, body, purpose, (errno.EEXIST,))


def copy(entry: Held, link: Link) -> Message:
    """Give a link an address that another link had, with its flags and its lifetime."""
    *header, _ = _IFADDR.unpack_from(entry.row)
    body = _IFADDR.pack(*header, link.ifindex) + entry.row[_IFADDR.size :]
    purpose = f"add {entry.address} to {link.name}"
    return Message(_NEWADDR, CREATE | EXCLUSIVE, body, purpose, (errno.EEXIST,))


def remove(socket: Socket, link: Link, doomed: Collection[Held], every: Collection[Held]) -> None:
    """Remove only these addresses. By default IPv4 would remove the rest of their subnets too."""
    subnets = {each.address.network for each in doomed if each.address.version == 4}
    has_secondaries = any(each.address.network in subnets for each in every if each not in doomed)
    gone = (errno.EADDRNOTAVAIL,)
    messages = [
        Message(_DELADDR, 0, each.row, f"remove {each.address} from {link.name}", gone)
        for each in doomed
    ]
    with sysctl.promoting_secondaries(link.name) if has_secondaries else nullcontext():
        socket.write(*messages)
