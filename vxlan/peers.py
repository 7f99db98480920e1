"""The remote nodes of a VTEP.

Each costs three kernel entries, and nothing is learned or flooded. For a peer with subnet S:

    route       S via S+0, onlink      picks the VTEP and a next hop
    neighbour   S+0 -> the peer's MAC  fills in the inner frame
    FDB         MAC -> its public IP   fills in the outer packet
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from vxlan import routes
from vxlan.links import Address, Prefix
from vxlan.netlink import Message, Refusal, Socket
from vxlan.routes import FDB, MAIN_TABLE, NEIGHBOURS, Neighbour, Route


class Peer(NamedTuple):
    subnet: Prefix
    public_ip: Address
    mac: bytes  # Empty without a tunnel.

    def __str__(self) -> str:
        return f"{self.subnet} at {self.public_ip}" + (f", {self.mac.hex(':')}" if self.mac else "")

    @property
    def route(self) -> Route:
        """Through the tunnel."""
        return routes.via(self.subnet, self.subnet.network_address, onlink=True)

    @property
    def direct(self) -> Route:
        return routes.via(self.subnet, self.public_ip)


class Entries(NamedTuple):
    routes: set[Route]
    neighbours: set[Neighbour]
    fdb: set[Neighbour]


class Outcome(NamedTuple):
    writes: int
    failures: list[Refusal]
    unreachable: Mapping[Peer, str] = {}  # Refused for a fault of the peer's own.


def wanted_entries(peers: Collection[Peer]) -> Entries:
    wanted = Entries(set(), set(), set())
    for peer in peers:
        wanted.routes.add(route := peer.route)
        wanted.neighbours.add(Neighbour(route.gateway, peer.mac))
        wanted.fdb.add(Neighbour(peer.public_ip.packed, peer.mac))
    return wanted


def held_entries(socket: Socket, ifindex: int, network: Prefix) -> Entries:
    """Without the routes by which others lead more traffic into the tunnel."""
    ours = {
        route
        for route in routes.routes(socket, network.version, ifindex)
        if route.table == MAIN_TABLE
        if route.gateway == route.destination or route.leads_into(network)
    }
    neighbours = NEIGHBOURS[network.version].entries(socket, ifindex)
    return Entries(ours, neighbours, FDB.entries(socket, ifindex))


def changes(ifindex: int, held: Entries, wanted: Entries, version: int = 4) -> list[Message]:
    """The fewest writes. A route comes last and goes first, so that the kernel never sends ARP."""
    # A new entry takes the place of an old one with the same key, which then needs no deleting.
    next_hops = {entry.address for entry in wanted.neighbours}
    macs = {entry.mac for entry in wanted.fdb}
    table = NEIGHBOURS[version]
    return [
        *(routes.delete_route(ifindex, route) for route in held.routes - wanted.routes),
        *(table.replace(ifindex, entry) for entry in wanted.neighbours - held.neighbours),
        *(FDB.replace(ifindex, entry) for entry in wanted.fdb - held.fdb),
        *(routes.replace_route(ifindex, route) for route in wanted.routes - held.routes),
        *(FDB.delete(ifindex, entry) for entry in held.fdb if entry.mac not in macs),
        *(table.delete(ifindex, e) for e in held.neighbours if e.address not in next_hops),
    ]


def sync(
    ifindex: int, network: Prefix, peers: Collection[Peer], old: Collection[Peer] | None = None
) -> Outcome:
    """Make the VTEP hold exactly these peers; or, reading nothing, put them in place of `old`."""
    with Socket() as socket:
        held = held_entries(socket, ifindex, network) if old is None else wanted_entries(old)
        messages = changes(ifindex, held, wanted_entries(peers), network.version)
        return Outcome(len(messages), socket.write_all(messages))
