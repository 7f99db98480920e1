"""The remote nodes of a VTEP.

Each costs three kernel entries, and nothing is learned or flooded. For a peer with subnet S:

    route       S via S+0, onlink      picks the VTEP and a next hop
    neighbour   S+0 -> the peer's MAC  fills in the inner frame
    FDB         MAC -> its public IP   fills in the outer packet
"""

from collections.abc import Collection, Iterable, Iterator, Set
from ipaddress import ip_address
from itertools import islice
from typing import NamedTuple, TypeVar

from vxlan import routes
from vxlan.links import Address, Prefix
from vxlan.netlink import Message, Refusal, Socket
from vxlan.routes import FDB, NEIGHBOURS, OUR_PROTOCOL, Neighbour, Route

_Entry = TypeVar("_Entry", Route, Neighbour)
_AT_A_TIME = 1024
_SMALLEST_SUBNET = 4  # Addresses.


class Peer(NamedTuple):
    subnet: Prefix
    public_ip: Address
    mac: bytes  # Empty without a tunnel.

    def __str__(self) -> str:
        return f"{self.subnet} at {self.public_ip}" + (f", {self.mac.hex(':')}" if self.mac else "")

    @property
    def route(self) -> Route:
        """The route to the peer's subnet through the tunnel."""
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
    unreachable: Set[Peer] = frozenset()  # Refused because their public IPs are not on the LAN.


def missing_entries(held: Entries, peers: Iterable[Peer]) -> Entries:
    """Return the wanted entries that `held` lacks, and leave only stale entries in `held`.

    Working in place avoids a second set of all entries.
    """
    missing = Entries(set(), set(), set())
    fdb = set()  # The old and the new lease of one host share one entry.
    for peer in peers:
        route = peer.route
        _tick_off(route, held.routes, missing.routes)
        _tick_off(Neighbour(route.gateway, peer.mac), held.neighbours, missing.neighbours)
        fdb.add(Neighbour(peer.public_ip.packed, peer.mac))
    for entry in fdb:
        _tick_off(entry, held.fdb, missing.fdb)
    return missing


def _tick_off(entry: _Entry, held: set[_Entry], missing: set[_Entry]) -> None:
    if entry in held:
        held.remove(entry)
    else:
        missing.add(entry)


def entries_of(peers: Iterable[Peer]) -> Entries:
    return missing_entries(Entries(set(), set(), set()), peers)


def held_entries(socket: Socket, ifindex: int, network: Prefix) -> Entries:
    """The VTEP's entries that have flannel's shape. Other programs may have their own."""
    listed = routes.routes(socket, network.version, ifindex)
    ours = {
        route
        for route, protocol in listed.items()
        if route.gateway == route.destination and route.onlink and route.is_plain()
        if protocol == OUR_PROTOCOL or route.leads_into(network)
    }
    our_hops = {route.gateway for route in ours}
    their_hops = {route.gateway for route in listed.keys() - ours}
    neighbours = NEIGHBOURS[network.version].entries(socket, ifindex)
    theirs = {
        entry
        for entry in neighbours
        if entry.address not in our_hops
        if entry.address in their_hops or not _could_start_subnet(entry.address, network)
    }
    neighbours -= theirs
    their_macs = {entry.mac for entry in theirs} - {entry.mac for entry in neighbours}
    fdb = FDB.entries(socket, ifindex)
    return Entries(
        ours, neighbours, {e for e in fdb if _is_unicast(e.mac) and e.mac not in their_macs}
    )


def _could_start_subnet(address: bytes, network: Prefix) -> bool:
    return address[-1] % _SMALLEST_SUBNET == 0 and ip_address(address) in network


def _is_unicast(mac: bytes) -> bool:
    """Whether the MAC is one peer's. The FDB's entry for the zero MAC says where to flood."""
    return any(mac) and not mac[0] & 1


def held_peers(ifindex: int, network: Prefix) -> set[Peer]:
    """The peers that have all three entries: route, neighbour and FDB."""
    with Socket() as socket:
        held = held_entries(socket, ifindex, network)
    macs, hosts = dict(held.neighbours), {mac: host for host, mac in held.fdb}
    return {
        Peer(route.prefix, ip_address(hosts[mac]), mac)
        for route in held.routes
        if (mac := macs.get(route.gateway, b"")) in hosts
    }


def changes(ifindex: int, held: Entries, peers: Iterable[Peer], version: int) -> Iterator[Message]:
    """The fewest writes that turn `held` into these peers.

    A route is added last and removed first, so that the kernel never sends ARP.
    """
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


def sync(ifindex: int, network: Prefix, peers: Collection[Peer]) -> Outcome:
    with Socket() as socket:
        return compare(socket, ifindex, network, peers)


def compare(socket: Socket, ifindex: int, network: Prefix, peers: Collection[Peer]) -> Outcome:
    """Make the VTEP hold exactly these peers."""
    held = held_entries(socket, ifindex, network)
    return _write(socket, changes(ifindex, held, peers, network.version))


def replace(ifindex: int, version: int, old: Collection[Peer], new: Collection[Peer]) -> Outcome:
    """Put `new` in place of `old`, reading nothing."""
    with Socket() as socket:
        return _write(socket, changes(ifindex, entries_of(old), new, version))


def _write(socket: Socket, messages: Iterator[Message]) -> Outcome:
    writes, failures = 0, []
    while batch := list(islice(messages, _AT_A_TIME)):
        writes += len(batch)
        failures += socket.write_all(batch)
    return Outcome(writes, failures)
