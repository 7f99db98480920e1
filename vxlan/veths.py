"""Pods' veth pairs and the addresses behind them, reached without entering a pod's namespace."""

import os
from collections.abc import Container
from ipaddress import ip_address

from vxlan import links
from vxlan.links import Address, Link, Prefix
from vxlan.netlink import Socket

# It follows the thread's namespace, and is far cheaper to list than the links themselves.
_LINK_NAMES = "/proc/sys/net/ipv4/conf"
_NEVER_VETHS = {"all", "default", "lo"}


def link_names() -> set[str]:
    """The names of the links that may be veths."""
    return set(os.listdir(_LINK_NAMES)) - _NEVER_VETHS


def addresses_in_use(skipped: Container[str] = ()) -> set[Address]:
    """The addresses of this node and of the pods behind its veths.

    Each veth costs two requests, so the caller skips those whose addresses it already knows.
    """
    with Socket() as socket:
        found = links.held_addresses(socket)
        for name in link_names():
            if name not in skipped and (link := links.find(socket, name)):
                found |= addresses_behind(socket, link) or _from_peers_mac(socket, link)
    return found


def addresses_behind(socket: Socket, link: Link) -> set[Address]:
    """The addresses in the namespace that this link leads to, if it is a veth."""
    if link.kind != "veth" or link.peer_namespace is None:
        return set()
    return links.held_addresses(socket, link.peer_namespace)


def subnets_of_pods(socket: Socket) -> set[Prefix]:
    """The subnets of the addresses in every namespace that a link of this namespace leads to."""
    namespaces = {link.peer_namespace for link in links.every(socket)} - {None}
    return {
        entry.address.network
        for namespace in namespaces
        for entry in links.address_entries(socket, namespace=namespace)
    }


def delete_promptly(socket: Socket, link: Link) -> None:
    """Delete the pair, and return once it is gone. The kernel's own reply takes 20 ms longer."""
    import threading  # Only the server comes here, and it has this already.

    failures: list[OSError] = []

    def send() -> None:
        try:
            with Socket() as own:
                own.write(links.delete(link.name))
        except OSError as error:
            failures.append(error)

    sender = threading.Thread(target=send, name="delete", daemon=True)
    try:
        sender.start()
    except RuntimeError:  # Out of threads.
        send()
    while sender.is_alive() and links.find(socket, link.ifindex):
        sender.join(0.001)
    if failures:
        raise failures[0]


def _from_peers_mac(socket: Socket, link: Link) -> set[Address]:
    """Recover a pod's address from the MAC that our plugins derived from it.

    gVisor takes the address off the pod's end of the pair.
    """
    peer = links.peer_of(socket, link) if link.kind == "veth" and link.alias else None
    return {ip_address(bytes.fromhex(peer.mac.replace(":", ""))[2:])} if peer else set()
