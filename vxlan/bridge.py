"""The node's bridge, which is its pods' gateway."""

import errno
import os
from collections.abc import Collection

from vxlan import links, sysctl
from vxlan.links import InterfaceAddress, Link
from vxlan.netlink import Socket


def ensure(socket: Socket, name: str, mtu: int) -> Link:
    bridge = links.find(socket, name)
    if bridge is None:
        # A bridge without a MAC of its own borrows a port's, and changes it as pods come and go.
        socket.write(links.add_bridge(name, b"\x02" + os.urandom(5), mtu))
        bridge = links.get(socket, name)
    if bridge.kind != "bridge":
        raise OSError(errno.EEXIST, f"link {name} exists and is not a bridge")
    if not bridge.is_up:  # Up comes last, so that the next call finishes an interrupted one.
        sysctl.ignore_router_advertisements(name)
        socket.write(links.set_up(bridge))
    return bridge


def serve_as_gateway(
    socket: Socket, bridge: Link, gateways: Collection[InterfaceAddress], *, exclusive: bool
) -> list[InterfaceAddress]:
    """Give the bridge these addresses. If `exclusive`, remove and return their families' others."""
    versions = {gateway.version for gateway in gateways}
    for version in versions:
        sysctl.enable_forwarding(version)
    if 6 in versions:
        sysctl.enable_ipv6(bridge.name)
    held = links.addresses(socket, bridge)
    stale = [a for a in held if exclusive and a.version in versions and a not in gateways]
    # Deleting an address takes the others in its subnet with it, so additions come second.
    if stale or any(gateway not in held for gateway in gateways):
        socket.write(
            *(links.delete_address(bridge, address) for address in stale),
            *(links.add_address(bridge, gateway) for gateway in gateways),
        )
    return stale
