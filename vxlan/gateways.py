"""Peers that need no tunnel: each costs one route, to its subnet via its public IP."""

import errno
from collections.abc import Collection

from vxlan import links, routes
from vxlan.links import Prefix
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer
from vxlan.routes import MAIN_TABLE

_OFF_LINK = (errno.ENETUNREACH, errno.EHOSTUNREACH)


def on_link(ifindex: int, peers: Collection[Peer]) -> set[Peer]:
    """The peers that share a LAN with this interface."""
    with Socket() as socket:
        link = links.find(socket, ifindex)
        lans = [address.network for address in links.addresses(socket, link)] if link else []
    return {peer for peer in peers if any(peer.public_ip in lan for lan in lans)}


def sync(
    ifindex: int,
    network: Prefix,
    peers: Collection[Peer],
    old: Collection[Peer] | None = None,
    *,
    beside_vtep: bool = False,
) -> Outcome:
    """Make these the only gateway routes to parts of `network`, or put them in place of `old`."""
    wanted = {peer.direct: peer for peer in peers}
    with Socket() as socket:
        held = _held(socket, network, beside_vtep) if old is None else {p.direct for p in old}
        missing = wanted.keys() - held
        additions = {routes.replace_route(ifindex, route): wanted[route] for route in missing}
        refusals = socket.write_all(list(additions))
        unreachable = {
            additions[each.request]: "its public IP is not on this node's LAN"
            for each in refusals
            if each.errno in _OFF_LINK
        }
        # A new route has taken the place of an old one, and so left no gap.
        replaced = {_place(route) for route in missing if wanted[route] not in unreachable}
        stale = [route for route in held - wanted.keys() if _place(route) not in replaced]
        failures = [each for each in refusals if each.errno not in _OFF_LINK]
        failures += socket.write_all([routes.delete_route(routes.ANY_LINK, r) for r in stale])
    return Outcome(len(additions) - len(unreachable) + len(stale), failures, unreachable)


def _held(socket: Socket, network: Prefix, beside_vtep: bool) -> set[routes.Route]:
    return {
        route
        for route in routes.routes(socket, network.version)
        if route.gateway and route.table == MAIN_TABLE and route.leads_into(network)
        if not (beside_vtep and route.gateway == route.destination)
    }


def _place(route: routes.Route) -> tuple[bytes, int, int]:
    return route.destination, route.prefix_length, route.priority
