"""The host's network interfaces."""

from typing import NamedTuple

from pyroute2 import IPRoute

from vxlan import links
from vxlan.links import FAMILIES, Address
from vxlan.netlink import Socket
from vxlan.routes import MAIN_TABLE


class Adapter(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    addresses: list[Address]


def adapters() -> list[Adapter]:
    """With the addresses that a node can be known by. Every pass reads this."""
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
    with IPRoute(groups=0) as ip:
        defaults = ip.get_default_routes(family=FAMILIES[version], table=MAIN_TABLE)
    for route in sorted(defaults, key=lambda route: route.get("priority") or 0):
        hops = route.get("multipath")
        if ifindex := route.get("oif") or (hops and hops[0]["oif"]):
            return int(ifindex)
    return None
