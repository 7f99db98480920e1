"""The node's bridge, which is its pods' gateway. It may be one that the host uses too."""

import errno
import os
from collections.abc import Collection
from typing import NamedTuple

from vxlan import addresses, links, routes, sysctl, veths
from vxlan.addresses import Held
from vxlan.links import InterfaceAddress, Link, Prefix
from vxlan.netlink import Socket

_OUR_MAC_PREFIX = bytes.fromhex("0266")


class Gateways(NamedTuple):
    """What the bridge is to be for its pods."""

    wanted: Collection[InterfaceAddress]
    networks: Collection[Prefix]  # The cluster's, in which the node's earlier subnets lay.
    replace_earlier: bool


def conflict(
    socket: Socket, bridge: Link, gateways: Gateways, pod: Collection[InterfaceAddress]
) -> str | None:
    """Why the bridge cannot serve this pod and keep the addresses that are not ours."""
    name, held = bridge.name, addresses.held(socket, bridge)
    present = [each.address for each in held]
    if taken := {each.ip for each in present} & {each.ip for each in pod}:
        return f"the bridge {name} itself has {taken.pop()}, which IPAM gave to this pod"
    missing = [gateway for gateway in gateways.wanted if gateway not in present]
    if not missing:
        return None
    for other in _not_ours(socket, bridge, held, gateways):
        # The bridge is on somebody's LAN, where the gateway's address may well be the router's.
        if other.network.num_addresses > 1:
            for gateway in missing:
                if other.network.overlaps(gateway.network):
                    return (
                        f"the bridge {name} has the address {other}, which is not ours, "
                        f"and so it cannot be the gateway {gateway}"
                    )
    return None


def create(socket: Socket, name: str, mtu: int) -> Link:
    """Another ADD may just have created it, which is no failure."""
    socket.write(links.add_bridge(name, _new_mac(), mtu))
    return links.get(socket, name)


def prepare(socket: Socket, bridge: Link) -> Link:
    """Make the bridge ready for a pod's port."""
    name = bridge.name
    if bridge.kind != "bridge":
        raise OSError(errno.EEXIST, f"link {name} exists and is not a bridge")
    bridge = _with_pinned_mac(socket, bridge)
    if sysctl.may_hear_routers(name) and not _has_uplink(socket, bridge):
        sysctl.ignore_router_advertisements(name)
    if not bridge.is_up:
        socket.write(links.set_up(bridge))
    return bridge


def serve_as_gateway(socket: Socket, bridge: Link, gateways: Gateways) -> list[InterfaceAddress]:
    """Give the bridge its gateway addresses. Returns the earlier ones that it removed."""
    versions = {gateway.version for gateway in gateways.wanted}
    for version in versions:
        _enable_forwarding(socket, version)
    if 6 in versions:
        sysctl.enable_ipv6(bridge.name)
    held, stale = addresses.held(socket, bridge), []
    if gateways.replace_earlier:
        stale = _earlier_gateways(socket, bridge, held, gateways)
    if stale:  # First, since IPv6 cannot have one address under two prefix lengths.
        addresses.remove(socket, bridge, stale, held)
    present = [each.address for each in held]
    socket.write(*(addresses.add(bridge, each) for each in gateways.wanted if each not in present))
    return [each.address for each in stale]


def give_up(socket: Socket, name: str, networks: Collection[Prefix]) -> None:
    """Delete the bridge. If the host uses it too, remove only our addresses from it."""
    bridge = links.find(socket, name)
    if bridge is None or bridge.kind != "bridge":
        return
    held = addresses.held(socket, bridge)
    ours = [each for each in held if each.is_marked or _is_gateway(socket, bridge, each, networks)]
    if ours == held and not _has_uplink(socket, bridge):
        socket.write(links.delete(name))
    else:
        addresses.remove(socket, bridge, ours, held)


def keep_hearing_routers(socket: Socket) -> None:
    """Keep the node's uplinks accepting router advertisements once IPv6 forwarding is on."""
    every = links.every(socket)
    bridges = {link.ifindex for link in every if link.kind == "bridge"}
    routed = (link for link in every if link.master not in bridges)
    sysctl.keep_hearing_routers(link.name for link in routed if _faces_routers(socket, link))


def _new_mac() -> bytes:
    return _OUR_MAC_PREFIX + os.urandom(4)


def _with_pinned_mac(socket: Socket, bridge: Link) -> Link:
    """A bridge whose MAC was never set borrows a port's, and changes it as pods come and go.

    Netlink does not say whether it was set, and setting it again flushes the bridge's neighbours.
    """
    mac = bytes.fromhex(bridge.mac.replace(":", ""))
    if mac.startswith(_OUR_MAC_PREFIX):
        return bridge
    ports = [link for link in links.every(socket) if link.master == bridge.ifindex]
    if ports and not any(port.kind == "veth" and port.mac == bridge.mac for port in ports):
        return bridge
    socket.write(links.set_mac(bridge, mac if any(mac) else _new_mac()))
    return links.get(socket, bridge.name)


def _enable_forwarding(socket: Socket, version: int) -> None:
    if sysctl.is_forwarding(version):
        return
    if version == 6:
        keep_hearing_routers(socket)
    sysctl.enable_forwarding(version)


def _earlier_gateways(
    socket: Socket, bridge: Link, held: list[Held], gateways: Gateways
) -> list[Held]:
    def is_ours(entry: Held) -> bool:
        if not entry.is_marked:
            return _is_gateway(socket, bridge, entry, gateways.networks)
        subnet = entry.address.network
        if _is_within(subnet, gateways.networks):
            return True
        # An earlier Network's, or that of a second network on this bridge, whose pods need it.
        is_in_the_way = any(subnet.overlaps(each.network) for each in gateways.wanted)
        return is_in_the_way or subnet not in veths.subnets_of_pods(socket)

    versions = {gateway.version for gateway in gateways.wanted}
    others = (each for each in held if each.address not in gateways.wanted)
    return [each for each in others if each.address.version in versions and is_ours(each)]


def _is_gateway(socket: Socket, bridge: Link, entry: Held, networks: Collection[Prefix]) -> bool:
    """Whether it is what Go's plugin would have given the bridge, for a subnet of these."""
    subnet = entry.address.network
    is_first = subnet.num_addresses > 2 and entry.address.ip == subnet[1]
    return is_first and _is_within(subnet, networks) and not _has_uplink(socket, bridge)


def _not_ours(
    socket: Socket, bridge: Link, held: list[Held], gateways: Gateways
) -> list[InterfaceAddress]:
    earlier = _earlier_gateways(socket, bridge, held, gateways)
    others = (each.address for each in held if not each.is_marked and each not in earlier)
    return [address for address in others if address not in gateways.wanted]


def _faces_routers(socket: Socket, link: Link) -> bool:
    """Behind a bridge or a veth there may be only containers, which must not be our routers."""
    return link.kind not in ("bridge", "veth") or _has_uplink(socket, link)


def _has_uplink(socket: Socket, link: Link) -> bool:
    """Whether the bridge or veth leads to more than pods."""
    if any(port.master == link.ifindex and port.kind != "veth" for port in links.every(socket)):
        return True
    through_it = (routes.routes(socket, version, link.ifindex) for version in (4, 6))
    return any(route.prefix_length == 0 for family in through_it for route in family)


def _is_within(subnet: Prefix, networks: Collection[Prefix]) -> bool:
    return any(subnet.prefixlen >= n.prefixlen and subnet.network_address in n for n in networks)
