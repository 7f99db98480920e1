"""Peers that need no tunnel: each costs one route, to its subnet via its public IP."""

from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network

from vxlan import routes
from vxlan.netlink import Socket
from vxlan.peers import Peer
from vxlan.routes import MAIN_TABLE, Route


def sync(ifindex: int, network: IPv4Network, peers: Collection[Peer]) -> tuple[int, list[OSError]]:
    """Make these the only gateway routes to parts of `network`. Returns as `peers.sync` does."""
    wanted = {
        Route(peer.subnet.network_address.packed, peer.subnet.prefixlen, peer.public_ip.packed)
        for peer in peers
    }
    with Socket() as socket:
        held = {
            route
            for route in routes.routes(socket, 4)
            if route.gateway and route.table == MAIN_TABLE
            if route.prefix_length > network.prefixlen and IPv4Address(route.destination) in network
        }
        # New routes first: each takes the place of an old one, and leaves no gap.
        messages = [routes.replace_route(ifindex, route) for route in wanted - held]
        messages += [routes.delete_route(routes.ANY_LINK, route) for route in held - wanted]
        return len(messages), socket.write_all(messages)
