"""The host's network interfaces."""

from typing import NamedTuple

from vxlan import links, routes
from vxlan.links import Address
from vxlan.netlink import Socket

_IFA_F_SECONDARY, _IFA_F_PERMANENT = 0x01, 0x80


class Adapter(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    addresses: list[Address]


def adapters() -> list[Adapter]:
    """List the host's interfaces, with the addresses that a node can be known by.

    Every pass of the daemon calls this.
    """
    with Socket() as socket:
        found = {
            link.ifindex: Adapter(link.name, link.ifindex, link.mtu, [])
            for link in links.every(socket)
        }
        for ifindex, address in links.lasting_addresses(socket):
            if ifindex in found:
                found[ifindex].addresses.append(address)
    return list(found.values())


def floating() -> set[Address]:
    """The static addresses that bring their link no subnet: /32s, /128s and IPv4 secondaries."""
    with Socket() as socket:
        static = [each for each in links.address_entries(socket) if each.flags & _IFA_F_PERMANENT]
    return {
        each.address.ip
        for each in static
        if each.prefix_length == 8 * len(each.packed)
        or (len(each.packed) == 4 and each.flags & _IFA_F_SECONDARY)
    }


def dead_ends() -> set[int]:
    with Socket() as socket:
        return {
            each.ifindex
            for each in links.every(socket)
            if each.kind == "dummy" or each.name == "lo"
        }


def default_route_ifindex(version: int) -> int | None:
    # Not by pyroute2, which would decode every peer's route to find it.
    with Socket() as socket:
        return routes.default_ifindex(socket, version)
