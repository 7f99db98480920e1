"""Peers that need no tunnel: each costs one route, to its subnet via its public IP.

A route is ours if it has our protocol number, or leads to exactly a peer's subnet. One of the
second kind, as Go's flanneld makes, gets the number, so that it is still known after its lease.
"""

import errno
from collections.abc import Collection
from ipaddress import ip_address

from vxlan import routes
from vxlan.links import Prefix
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer
from vxlan.routes import BOOT_PROTOCOL, OUR_PROTOCOL, Route

_OFF_LINK = (errno.ENETUNREACH, errno.EHOSTUNREACH)


def on_link(peers: Collection[Peer]) -> set[Peer]:
    """The peers that the host reaches with no gateway, over any link."""
    with Socket() as socket:
        return {peer for peer in peers if routes.is_on_link(socket, peer.public_ip)}


def held_peers(
    network: Prefix, protocols: Collection[int] = (OUR_PROTOCOL, BOOT_PROTOCOL)
) -> set[Peer]:
    """A peer for each route that a flanneld, ours or Go's, could have made."""
    with Socket() as socket:
        return {
            Peer(route.prefix, ip_address(route.gateway), b"")
            for route, protocol in _gateway_routes(socket, network).items()
            if protocol in protocols
        }


def sync(ifindex: int, network: Prefix, peers: Collection[Peer]) -> Outcome:
    with Socket() as socket:
        return compare(socket, ifindex, network, peers, ())


def compare(
    socket: Socket, ifindex: int, network: Prefix, peers: Collection[Peer], ended: Collection[Peer]
) -> Outcome:
    """Make these our only gateway routes into `network`. `ended` were peers until now."""
    leased = {_place(peer.direct) for peer in (*peers, *ended)}
    held = {
        route: protocol
        for route, protocol in _gateway_routes(socket, network).items()
        if protocol == OUR_PROTOCOL or _place(route) in leased
    }
    return _write(socket, ifindex, held, peers)


def replace(ifindex: int, old: Collection[Peer], new: Collection[Peer]) -> Outcome:
    """Put `new` in place of `old`, reading nothing."""
    with Socket() as socket:
        return _write(socket, ifindex, {peer.direct: OUR_PROTOCOL for peer in old}, new)


def _write(
    socket: Socket, ifindex: int, held: dict[Route, int], peers: Collection[Peer]
) -> Outcome:
    wanted = {peer.direct: peer for peer in peers}
    missing = [route for route in wanted if held.get(route) != OUR_PROTOCOL]
    additions = {routes.replace_route(ifindex, route): wanted[route] for route in missing}
    refusals = socket.write_all(list(additions))
    unreachable = {additions[each.request] for each in refusals if each.errno in _OFF_LINK}
    # A new route has taken the place of an old one, and so left no gap.
    replaced = {_place(route) for route in missing if wanted[route] not in unreachable}
    stale = [route for route in held.keys() - wanted.keys() if _place(route) not in replaced]
    failures = [each for each in refusals if each.errno not in _OFF_LINK]
    failures += socket.write_all([routes.delete_route(routes.ANY_LINK, r, held[r]) for r in stale])
    return Outcome(len(additions) - len(unreachable) + len(stale), failures, unreachable)


def _gateway_routes(socket: Socket, network: Prefix) -> dict[Route, int]:
    """The gateway routes into the network, each with its protocol. A VTEP's are left out."""
    return {
        route: protocol
        for route, protocol in routes.routes(socket, network.version).items()
        if route.gateway not in (b"", route.destination)
        if route.is_plain() and route.leads_into(network)
    }


def _place(route: Route) -> tuple[bytes, int]:
    return route.destination, route.prefix_length
