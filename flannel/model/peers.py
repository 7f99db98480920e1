"""Each node's last good lease in one address family, as a peer to program."""

import logging
from collections.abc import Callable, Iterable, Mapping

from cni.config import Address, Prefix
from cni.endpoint import covers
from flannel.inputs.reading import has_room
from flannel.model.clashes import Clash, PeerIndex, superseded
from flannel.model.faults import BadLease, Fault, FaultKind
from flannel.model.lease import Lease, other_family
from flannel.model.netconf import NetConf
from flannel.model.senders import Senders
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_LOGGED = 100  # Of peers that arrive together, as at start-up. The pass logs their count.


def peer_of(lease: Lease, config: NetConf) -> Peer | None:
    """The peer to program, or None while the node is still starting. May raise BadLease."""
    version = config.network.version
    subnet, public_ip, backend_data, *_ = lease.claim(version)
    if not lease.backend_type:
        return None
    if lease.backend_type != config.backend:
        raise BadLease(FaultKind.OTHER_BACKEND, theirs=lease.backend_type, ours=config.backend)
    if subnet is None:
        raise BadLease(FaultKind.NO_SUBNET, version=version)
    if not covers(config.network, subnet):
        raise BadLease(FaultKind.SUBNET_OUTSIDE_NETWORK, subnet=subnet, network=config.network)
    if not has_room(subnet):
        raise BadLease(FaultKind.SUBNET_TOO_SMALL, subnet=subnet)
    is_host = public_ip and not (public_ip.is_unspecified or public_ip.is_multicast)
    if not public_ip or not is_host or public_ip.version != version:
        raise BadLease(FaultKind.BAD_PUBLIC_IP, version=version)
    if public_ip in subnet:
        raise BadLease(FaultKind.SUBNET_HOLDS_OWN_IP, subnet=subnet, address=public_ip)
    return config.peer(subnet, public_ip, backend_data)


class PeerTable:
    """The other nodes of one address family: which are wanted as peers, pending or faulty.

    In a clash over a subnet or a MAC this node wins, and after it the peer that came first.
    The exception is a lease that a newer one with the same MAC has superseded.
    """

    def __init__(self, config: NetConf) -> None:
        self._config, self._version = config, config.network.version
        self._wanted: dict[str, Peer] = {}  # Oldest claim first.
        self._bad_leases: dict[str, Fault] = {}
        self._unusable: dict[str, Prefix | None] = {}  # The subnets of pending and bad leases.
        self._index: PeerIndex | None = None
        self._clashes: dict[str, Clash] = {}
        self._dirty: set[str] = set()
        self._alive: set[str] = set()
        self._unreachable: dict[str, Fault] = {}
        self.senders = Senders()
        self.programmed: set[str] = set()
        self.pending: set[str] = set()

    @property
    def faults(self) -> dict[str, Fault]:
        clashes = {node: clash.fault for node, clash in self._clashes.items()}
        return self._bad_leases | clashes | self._unreachable

    def update(self, leases: Mapping[str, Lease | None]) -> None:
        level = logging.INFO if len(leases) <= _MOST_LOGGED else logging.DEBUG
        for node, lease in leases.items():
            known = self._wanted.get(node)
            self._bad_leases.pop(node, None)
            self._unusable.pop(node, None)
            self.pending.discard(node)
            if lease and self._is_of_the_other_family(lease):
                lease = None
            # Last good data describes a subnet; it must not outlive the node's claim to it.
            if known and (lease is None or lease.claim(self._version).subnet != known.subnet):
                log.info("peer %s: %s is withdrawn", node, known.subnet)
                del self._wanted[node]
            if lease is not None:
                self._admit(node, lease, level)
            is_alive, was_alive = bool(lease and lease.is_alive), node in self._alive
            (self._alive.add if is_alive else self._alive.discard)(node)
            if self._wanted.get(node) != known or (self._clashes and is_alive != was_alive):
                self._dirty.add(node)
            self.senders.note(node, self._addresses_of(node, leases[node]))

    def programmed_peer(self, node: str) -> Peer | None:
        """Any thread may ask."""
        return self._wanted.get(node) if node in self.programmed else None

    def awaited(self) -> set[Prefix]:
        """The subnets of the nodes whose leases cannot be used as they are now."""
        return set(filter(None, self._unusable.values()))

    def adopt(self, read_held_peers: Callable[[], Iterable[Peer]]) -> None:
        """After a restart, take the OS's entries as the last good data of unusable leases."""
        taken = {peer.subnet for peer in self._wanted.values()} if self._unusable else set()
        nodes = {subnet: node for node, subnet in self._unusable.items() if subnet not in taken}
        if not nodes:
            return
        for peer in read_held_peers():
            if node := nodes.get(peer.subnet):
                log.warning("peer %s keeps the entries that it had: %s", node, peer)
                self._wanted[node] = peer
                self.senders.note(node, {*self.senders.of(node), peer.public_ip.packed})

    def peers(self, own: Peer, host_address: Address) -> list[Peer]:
        """Work out every clash again, and return the peers to program."""
        index = PeerIndex(own, host_address)
        last = dict.fromkeys(superseded(self._wanted, self._alive))
        clashes = {
            node: clash
            for node in [*(each for each in self._wanted if each not in last), *last]
            if (clash := index.admit(node, self._wanted[node], is_superseded=node in last))
        }
        for node, clash in clashes.items() - self._clashes.items():
            log.warning(
                "peer %s is %s: %s", node, "kept" if clash.is_kept else "left out", clash.fault
            )
        self._index, self._clashes, self._dirty = index, clashes, set()
        self.programmed = set(index.peers)
        return list(index.peers.values())

    def changes(self) -> tuple[list[Peer], list[Peer]] | None:
        """The peers that have gone and come since the last call of `changes` or `peers`.

        Returns None if other peers may be affected too. Call `peers` then.
        """
        index, dirty, self._dirty = self._index, self._dirty, set()
        rivals = (clash.rival for clash in self._clashes.values())
        if index is None or not dirty.isdisjoint([*self._clashes, *rivals, *self._unreachable]):
            return None
        # The index does not show whether a change supersedes a peer that is left out, or ends that.
        disputed = {self._wanted[node].mac for node in self._clashes} - {b""}
        changed = (known.get(node) for node in dirty for known in (self._wanted, index.peers))
        if any(peer and peer.mac in disputed for peer in changed):
            return None
        old = [index.release(node) for node in dirty if node in index.peers]
        new = {node: self._wanted[node] for node in dirty if node in self._wanted}
        if any(index.admit(node, peer) for node, peer in new.items()):
            return None
        self.programmed -= dirty
        self.programmed.update(new)
        return old, list(new.values())

    def note_unreachable(self, faults: Mapping[Peer, Fault]) -> None:
        """Record which of the peers that `peers` last returned the OS refused, and why."""
        found = {}
        if faults:
            found = {node: faults[peer] for node, peer in self._wanted.items() if peer in faults}
        for node, fault in found.items() - self._unreachable.items():
            log.warning("peer %s is left out: %s", node, fault)
        self._unreachable = found
        self.programmed -= found.keys()

    def _addresses_of(self, node: str, lease: Lease | None) -> set[bytes]:
        if lease is None:
            return set()
        claim, last_good = lease.claim(self._version), self._wanted.get(node)
        known = (claim.public_ip, last_good and last_good.public_ip, *claim.other_addresses)
        return {each.packed for each in known if each and each.version == self._version}

    def _is_of_the_other_family(self, lease: Lease) -> bool:
        """Whether the node has only the other family, as Windows has in a dual-stack cluster."""
        ours, other = lease.claim(self._version), lease.claim(other_family(self._version))
        return bool(other.public_ip and not ours.public_ip and ours.backend_data in ("", "null"))

    def _admit(self, node: str, lease: Lease, level: int) -> None:
        try:
            peer = peer_of(lease, self._config)
        except BadLease as error:
            outcome = "keeps its last good entries" if node in self._wanted else "is left out"
            log.warning("peer %s %s: %s", node, outcome, error)
            self._bad_leases[node] = error.fault
            self._unusable[node] = lease.claim(self._version).subnet
            return
        if peer is None:
            log.info("peer %s is pending: it has not published how to reach it", node)
            self.pending.add(node)
            self._unusable[node] = lease.claim(self._version).subnet
        elif peer != self._wanted.get(node):
            log.log(level, "peer %s: %s", node, peer)
            self._wanted[node] = peer
