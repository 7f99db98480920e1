"""The host's network interfaces."""

from typing import NamedTuple

from vxlan import links, routes
from vxlan.links import Address
from vxlan.netlink import Socket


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


def default_route_ifindex(version: int) -> int | None:
    # Not by pyroute2, which would decode every peer's route to find it.
    with Socket() as socket:
        return routes.default_ifindex(socket, version)
