"""The host's interface that carries the tunnel."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from flannel.errors import SetupError

if sys.platform == "win32":
    from hns import Adapter, IpHelper

    adapters, default_route_ifindex = IpHelper().adapters, IpHelper().default_ifindex
else:
    from vxlan.adapters import Adapter, adapters, default_route_ifindex


class Underlay(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    address: IPv4Address
    public_ip: IPv4Address  # Where peers send; it differs from `address` behind NAT.


def find(interfaces: Sequence[str], public_ip: IPv4Address | None) -> Underlay:
    return choose(adapters(), default_route_ifindex(), interfaces, public_ip)


def refreshed(underlay: Underlay) -> Underlay:
    """Follow the address, whose interface gets a new name or index when it is made again."""
    with suppress(SetupError):
        return find([str(underlay.address)], underlay.public_ip)
    return underlay


def choose(
    present: Sequence[Adapter],
    default_ifindex: int | None,
    interfaces: Sequence[str],
    public_ip: IPv4Address | None,
) -> Underlay:
    """The first of `interfaces`, each a name or address; else the public IP's; else the default."""
    usable = [adapter for adapter in present if adapter.addresses]
    for wanted in interfaces or [str(public_ip)]:
        for adapter in usable:
            matching = [address for address in adapter.addresses if str(address) == wanted]
            # Once HNS has built its switch, the address lives on an adapter named after the NIC.
            if matching or adapter.name in (wanted, f"vEthernet ({wanted})"):
                return _underlay(adapter, matching or adapter.addresses, public_ip)
    for adapter in () if interfaces else usable:
        if adapter.ifindex == default_ifindex:
            return _underlay(adapter, adapter.addresses, public_ip)
    choices = ", ".join(f"{adapter.name} ({adapter.addresses[0]})" for adapter in usable)
    problem = "there is no default route, so pass --iface"
    if interfaces:
        problem = f"--iface {', '.join(interfaces)} matches no interface with an IPv4 address"
    raise SetupError(f"{problem}; this host has: {choices or 'none'}")


def _underlay(
    adapter: Adapter, addresses: Sequence[IPv4Address], public_ip: IPv4Address | None
) -> Underlay:
    best = min(addresses, key=lambda address: (address != public_ip, address.is_link_local))
    return Underlay(adapter.name, adapter.ifindex, adapter.mtu, best, public_ip or best)
