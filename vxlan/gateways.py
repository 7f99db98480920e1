"""Peers that need no tunnel: each costs one route, to its subnet via its public IP."""

from collections.abc import Collection
from ipaddress import ip_address

from vxlan import links, routes
from vxlan.links import Prefix
from vxlan.netlink import Socket
from vxlan.peers import Peer
from vxlan.routes import MAIN_TABLE


def on_link(ifindex: int, peers: Collection[Peer]) -> set[Peer]:
    """The peers that share a LAN with this interface."""
    with Socket() as socket:
        link = links.find(socket, ifindex)
        lans = [address.network for address in links.addresses(socket, link)] if link else []
    return {peer for peer in peers if any(peer.public_ip in lan for lan in lans)}


def sync(
    ifindex: int, network: Prefix, peers: Collection[Peer], *, beside_vtep: bool = False
) -> tuple[int, list[OSError]]:
    """Make these the only gateway routes to parts of `network`. Returns as `peers.sync` does."""
    wanted = {routes.via(peer.subnet, peer.public_ip) for peer in peers}
    with Socket() as socket:
        held = {
            route
            for route in routes.routes(socket, network.version)
            if route.gateway and route.table == MAIN_TABLE
            if not (beside_vtep and route.gateway == route.destination)
            if route.prefix_length > network.prefixlen and ip_address(route.destination) in network
        }
        # New routes first: each takes the place of an old one, and leaves no gap.
        messages = [routes.replace_route(ifindex, route) for route in wanted - held]
        placed = {
            (route.destination, route.prefix_length, route.priority) for route in wanted - held
        }
        messages += [
            routes.delete_route(routes.ANY_LINK, route)
            for route in held - wanted
            if (route.destination, route.prefix_length, route.priority) not in placed
        ]
        return len(messages), socket.write_all(messages)
