"""The addresses that are in use on this node and behind its veths, without entering a namespace."""

import os
from collections.abc import Container
from ipaddress import ip_address

from vxlan import links
from vxlan.links import Address, Link
from vxlan.netlink import Socket

# It follows the thread's namespace, and is far cheaper to list than the links themselves.
_LINK_NAMES = "/proc/sys/net/ipv4/conf"
_NEVER_VETHS = {"all", "default", "lo"}


def addresses_in_use(skipped: Container[str] = ()) -> set[Address]:
    """Each veth costs two requests, so the caller names those whose addresses it already knows."""
    with Socket() as socket:
        found = links.held_addresses(socket)
        for name in set(os.listdir(_LINK_NAMES)) - _NEVER_VETHS:
            if name not in skipped and (link := links.find(socket, name)):
                found |= addresses_behind(socket, link) or _from_peers_mac(socket, link)
    return found


def addresses_behind(socket: Socket, link: Link) -> set[Address]:
    """Those of the namespace that this link leads to, if it is a veth."""
    if link.kind != "veth" or link.peer_namespace is None:
        return set()
    return links.held_addresses(socket, link.peer_namespace)


def _from_peers_mac(socket: Socket, link: Link) -> set[Address]:
    """gVisor takes the address off the pod's end. The MAC that our plugins gave it still tells."""
    peer = links.peer_of(socket, link) if link.kind == "veth" and link.alias else None
    return {ip_address(bytes.fromhex(peer.mac.replace(":", ""))[2:])} if peer else set()
