"""The remote nodes of a VTEP.

Each costs three kernel entries, and nothing is learned or flooded. For a peer with subnet S:

    route       S via S+0, onlink      picks the VTEP and a next hop
    neighbour   S+0 -> the peer's MAC  fills in the inner frame
    FDB         MAC -> its public IP   fills in the outer packet
"""

from collections.abc import Collection
from typing import NamedTuple

from vxlan import routes
from vxlan.links import Address, Prefix
from vxlan.netlink import Message, Socket
from vxlan.routes import FDB, MAIN_TABLE, NEIGHBOURS, Neighbour, Route


class Peer(NamedTuple):
    subnet: Prefix
    public_ip: Address
    mac: bytes  # Empty without a tunnel.

    def __str__(self) -> str:
        return f"{self.subnet} at {self.public_ip}" + (f", {self.mac.hex(':')}" if self.mac else "")


class Entries(NamedTuple):
    routes: set[Route]
    neighbours: set[Neighbour]
    fdb: set[Neighbour]


def wanted_entries(peers: Collection[Peer]) -> Entries:
    wanted = Entries(set(), set(), set())
    for peer in peers:
        route = routes.via(peer.subnet, peer.subnet.network_address, onlink=True)
        wanted.routes.add(route)
        wanted.neighbours.add(Neighbour(route.gateway, peer.mac))
        wanted.fdb.add(Neighbour(peer.public_ip.packed, peer.mac))
    return wanted


def held_entries(socket: Socket, ifindex: int, version: int) -> Entries:
    return Entries(
        {route for route in routes.routes(socket, version, ifindex) if route.table == MAIN_TABLE},
        NEIGHBOURS[version].entries(socket, ifindex),
        FDB.entries(socket, ifindex),
    )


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


def sync(ifindex: int, peers: Collection[Peer], version: int = 4) -> tuple[int, list[OSError]]:
    """Make the VTEP hold exactly these peers. Returns the number of writes, and their failures."""
    with Socket() as socket:
        held = held_entries(socket, ifindex, version)
        messages = changes(ifindex, held, wanted_entries(peers), version)
        return len(messages), socket.write_all(messages)
