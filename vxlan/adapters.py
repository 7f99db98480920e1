"""The host's network interfaces."""

from ipaddress import IPv4Address
from socket import AF_INET
from typing import NamedTuple

from pyroute2 import IPRoute

from vxlan.routes import MAIN_TABLE


class Adapter(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    addresses: list[IPv4Address]


def adapters() -> list[Adapter]:
    with IPRoute(groups=0) as ip:
        found = {
            link["index"]: Adapter(link.get("ifname"), link["index"], link.get("mtu"), [])
            for link in ip.get_links()
        }
        for row in ip.get_addr(family=AF_INET):
            if adapter := found.get(row["index"]):
                adapter.addresses.append(IPv4Address(row.get("local")))
    return list(found.values())


def default_route_ifindex() -> int | None:
    with IPRoute(groups=0) as ip:
        defaults = ip.get_default_routes(family=AF_INET, table=MAIN_TABLE)
    for route in sorted(defaults, key=lambda route: route.get("priority") or 0):
        hops = route.get("multipath")
        if ifindex := route.get("oif") or (hops and hops[0]["oif"]):
            return int(ifindex)
    return None
