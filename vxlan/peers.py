"""The remote nodes of a VTEP.

Each costs three kernel entries, and nothing is learned or flooded. For a peer with subnet S:

    route       S via S+0, onlink      picks the VTEP and a next hop
    neighbour   S+0 -> the peer's MAC  fills in the inner frame
    FDB         MAC -> its public IP   fills in the outer packet
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TypeVar

from vxlan import routes
from vxlan.links import Address, Prefix
from vxlan.netlink import Message, Refusal, Socket
from vxlan.routes import FDB, MAIN_TABLE, NEIGHBOURS, Neighbour, Route

_Entry = TypeVar("_Entry", Route, Neighbour)
_AT_A_TIME = 1024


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


def missing_entries(held: Entries, peers: Iterable[Peer]) -> Entries:
    """Takes what is wanted out of `held`, leaving the stale. No second full set is ever made."""
    missing = Entries(set(), set(), set())
    for peer in peers:
        route = peer.route
        _tick_off(route, held.routes, missing.routes)
        _tick_off(Neighbour(route.gateway, peer.mac), held.neighbours, missing.neighbours)
        _tick_off(Neighbour(peer.public_ip.packed, peer.mac), held.fdb, missing.fdb)
    return missing


def _tick_off(entry: _Entry, held: set[_Entry], missing: set[_Entry]) -> None:
    if entry in held:
        held.remove(entry)
    else:
        missing.add(entry)


def entries_of(peers: Iterable[Peer]) -> Entries:
    return missing_entries(Entries(set(), set(), set()), peers)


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


def changes(ifindex: int, held: Entries, peers: Iterable[Peer], version: int) -> Iterator[Message]:
    """The fewest writes. A route comes last and goes first, so that the kernel never sends ARP."""
    missing, stale, table = missing_entries(held, peers), held, NEIGHBOURS[version]
    yield from (routes.delete_route(ifindex, route) for route in stale.routes)
    yield from (table.replace(ifindex, entry) for entry in missing.neighbours)
    yield from (FDB.replace(ifindex, entry) for entry in missing.fdb)
    yield from (routes.replace_route(ifindex, route) for route in missing.routes)
    # A new entry has taken the place of an old one with the same key.
    if stale.fdb or stale.neighbours:
        macs, next_hops = {e.mac for e in missing.fdb}, {e.address for e in missing.neighbours}
        yield from (FDB.delete(ifindex, entry) for entry in stale.fdb if entry.mac not in macs)
        yield from (
            table.delete(ifindex, e) for e in stale.neighbours if e.address not in next_hops
        )


def sync(
    ifindex: int, network: Prefix, peers: Collection[Peer], old: Collection[Peer] | None = None
) -> Outcome:
    """Make the VTEP hold exactly these peers; or, reading nothing, put them in place of `old`."""
    with Socket() as socket:
        held = held_entries(socket, ifindex, network) if old is None else entries_of(old)
        messages, writes, failures = changes(ifindex, held, peers, network.version), 0, []
        while batch := list(islice(messages, _AT_A_TIME)):
            writes += len(batch)
            failures += socket.write_all(batch)
        return Outcome(writes, failures)
