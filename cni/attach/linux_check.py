"""CHECK on Linux: how a pod's links and routes differ from what ADD reported."""

import os
from collections import defaultdict
from collections.abc import Iterator
from ipaddress import ip_address

from cni.config import Prefix
from cni.request import Owner
from cni.result import Result
from vxlan import links, routes
from vxlan.links import Link
from vxlan.netlink import Socket

_TUNING_RECORDS = "/run/cni/tuning"


def changed_mac(previous: Result, link: Link, *, is_in_pod: bool) -> Iterator[str]:
    for each in previous.interfaces:
        is_same = each.name == link.name and bool(each.sandbox) == is_in_pod
        if is_same and each.mac and each.mac.lower().replace("-", ":") != link.mac:
            yield f"{link.name} has the MAC {link.mac}, and not {each.mac}"


def changed_mtu(owner: Owner, configured: int, inner: Link, outer: Link) -> Iterator[str]:
    wanted = configured or outer.mtu
    # A chained `tuning` may change the pod's end without saying so in the result. It checks that.
    is_tuned = os.path.exists(f"{_TUNING_RECORDS}/{owner.container_id}_{owner.ifname}.json")
    for link in [outer] if is_tuned else [inner, outer]:
        if link.mtu != wanted:
            yield f"{link.name} has the MTU {link.mtu}, and not {wanted}"


def changed_routes(previous: Result, pod: Socket, inner: Link) -> Iterator[str]:
    connected = {address.network for address in links.addresses(pod, inner)}
    for version in (4, 6):
        anywhere = {route.prefix for route in routes.routes(pod, version)}
        # ADD leaves a destination to another interface that had it first.
        ours = routes.routes(pod, version, inner.ifindex)
        for destination, gateways in _gateways(previous, version).items():
            if destination in connected:
                continue
            held = {route.gateway for route in ours if route.prefix == destination}
            if destination not in anywhere:
                yield f"the pod has lost its route to {destination}"
            elif held and held.isdisjoint(gateways):
                now, then = _describe(held), _describe(gateways)
                yield f"the pod's route to {destination} has {now}, and ADD gave it {then}"


def _gateways(previous: Result, version: int) -> dict[Prefix, set[bytes]]:
    """For each destination, the packed gateways that the result allows."""
    implied = [ip.gateway for ip in previous.ips if ip.address.version == version]
    found: dict[Prefix, set[bytes]] = defaultdict(set)
    for route in previous.routes:
        if route.destination.version == version:
            hops = [route.gateway] if route.gateway or route.options.get("scope") else implied
            found[route.destination].update(hop.packed if hop else b"" for hop in hops or [None])
    return found


def _describe(gateways: set[bytes]) -> str:
    named = (f"the gateway {ip_address(each)}" if each else "no gateway" for each in gateways)
    return " or ".join(sorted(named))
