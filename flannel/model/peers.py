"""Each node's last good lease in one address family, as a peer to program."""

import logging
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from cni.config import Address, Prefix
from cni.endpoint import covers
from cni.errors import CniError
from flannel.errors import FlannelError
from flannel.inputs.reading import has_room
from flannel.model.clashes import Claims, Clash
from flannel.model.lease import Claim, Lease, VtepData
from flannel.model.netconf import NetConf
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_LOGGED = 100  # Of peers that arrive together, as at start-up. The pass logs their count.


def peer_of(lease: Lease, config: NetConf) -> Peer | None:
    """None while the node is still starting. Raises if the lease cannot work here."""
    version = config.network.version
    subnet, public_ip, backend_data, *_ = lease.claim(version)
    if not lease.backend_type:
        return None
    if lease.backend_type != config.backend:
        raise FlannelError(f"its backend is {lease.backend_type!r:.100}, and ours {config.backend}")
    if subnet is None:
        raise FlannelError(f"it has no IPv{version} podCIDR")
    if not covers(config.network, subnet):
        raise FlannelError(f"its subnet {subnet} is outside the network {config.network}")
    if not has_room(subnet):
        raise FlannelError(f"its subnet {subnet} is too small for a gateway and a pod")
    is_host = public_ip and not (public_ip.is_unspecified or public_ip.is_multicast)
    if not public_ip or not is_host or public_ip.version != version:
        raise FlannelError(f"its public IP is missing or is not a host's IPv{version} address")
    if public_ip in subnet:
        raise FlannelError(f"its subnet {subnet} holds its own public IP {public_ip}")
    if not config.is_vxlan:
        return Peer(subnet, public_ip, b"")
    try:
        data = VtepData.parse(backend_data)
    except CniError as error:
        raise FlannelError(str(error)) from error
    if data.vni not in (None, config.vni):
        raise FlannelError(f"its VNI is {data.vni}, and ours {config.vni}")
    return Peer(subnet, public_ip, data.mac) if data.mac else None


class PeerTable:
    """In a clash over a subnet or a MAC this node wins, and then whoever was here first."""

    def __init__(self, config: NetConf) -> None:
        self._config, self._version = config, config.network.version
        self._wanted: dict[str, Peer] = {}  # Oldest claim first.
        self._bad_leases: dict[str, str] = {}
        self._unusable: dict[str, Prefix | None] = {}  # The subnets of pending and bad leases.
        self._addresses: dict[str, list[bytes]] = {}
        self._claims: Claims | None = None
        self._clashes: dict[str, Clash] = {}
        self._dirty: set[str] = set()
        self._unreachable: dict[str, str] = {}
        self.programmed: set[str] = set()
        self.pending: set[str] = set()

    @property
    def faults(self) -> dict[str, str]:
        clashes = {node: clash.reason for node, clash in self._clashes.items()}
        return self._bad_leases | clashes | self._unreachable

    def update(self, leases: Mapping[str, Lease | None]) -> None:
        level = logging.INFO if len(leases) <= _MOST_LOGGED else logging.DEBUG
        for node, lease in leases.items():
            known = self._wanted.get(node)
            self._bad_leases.pop(node, None)
            self._unusable.pop(node, None)
            self.pending.discard(node)
            self._addresses.pop(node, None)
            if lease and self._is_of_the_other_family(lease):
                lease = None
            # Last good data describes a subnet; it must not outlive the node's claim to it.
            if known and (lease is None or lease.claim(self._version).subnet != known.subnet):
                log.info("peer %s: %s is withdrawn", node, known.subnet)
                del self._wanted[node]
            if lease is not None:
                self._admit(node, lease, level)
            if self._wanted.get(node) != known:
                self._dirty.add(node)
            if leased := leases[node]:
                self._note_addresses(node, leased.claim(self._version))

    def awaited(self) -> set[Prefix]:
        """The subnets of the nodes whose leases cannot be used as they are now."""
        return set(filter(None, self._unusable.values()))

    def senders(self) -> set[bytes]:
        """Every address that another node is known by, packed."""
        return set(chain.from_iterable(self._addresses.values()))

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
                self._addresses[node].append(peer.public_ip.packed)

    def peers(self, own: Peer, host_address: Address) -> list[Peer]:
        claims = Claims(own, host_address)
        clashes = {n: clash for n, peer in self._wanted.items() if (clash := claims.admit(n, peer))}
        for node, (_, reason, is_kept) in clashes.items() - self._clashes.items():
            log.warning("peer %s is %s: %s", node, "kept" if is_kept else "left out", reason)
        self._claims, self._clashes, self._dirty = claims, clashes, set()
        self.programmed = set(claims.peers)
        return list(claims.peers.values())

    def changes(self) -> tuple[list[Peer], list[Peer]] | None:
        """The peers that have gone and come since it or `peers` was last called.

        None if others may be affected too; then call `peers`.
        """
        claims, dirty, self._dirty = self._claims, self._dirty, set()
        rivals = (clash.rival for clash in self._clashes.values())
        if claims is None or not dirty.isdisjoint([*self._clashes, *rivals, *self._unreachable]):
            return None
        old = [claims.release(node) for node in dirty if node in claims.peers]
        new = {node: self._wanted[node] for node in dirty if node in self._wanted}
        if any(claims.admit(node, peer) for node, peer in new.items()):
            return None
        self.programmed -= dirty
        self.programmed.update(new)
        return old, list(new.values())

    def note_unreachable(self, reasons: Mapping[Peer, str]) -> None:
        """What the OS made of the last `peers`."""
        found = (
            {node: reasons[peer] for node, peer in self._wanted.items() if peer in reasons}
            if reasons
            else {}
        )
        for node, reason in found.items() - self._unreachable.items():
            log.warning("peer %s is left out: %s", node, reason)
        self._unreachable = found
        self.programmed -= found.keys()

    def _note_addresses(self, node: str, claim: Claim) -> None:
        last_good = self._wanted.get(node)
        known = (claim.public_ip, last_good and last_good.public_ip, *claim.other_addresses)
        self._addresses[node] = list({a.packed for a in known if a and a.version == self._version})

    def _is_of_the_other_family(self, lease: Lease) -> bool:
        """As a Windows node is, in a dual-stack cluster. That is no fault."""
        ours, other = lease.claim(self._version), lease.claim(10 - self._version)
        return bool(other.public_ip and not ours.public_ip and ours.backend_data in ("", "null"))

    def _admit(self, node: str, lease: Lease, level: int) -> None:
        try:
            peer = peer_of(lease, self._config)
        except FlannelError as error:
            outcome = "keeps its last good entries" if node in self._wanted else "is left out"
            log.warning("peer %s %s: %s", node, outcome, error)
            self._bad_leases[node] = str(error)
            self._unusable[node] = lease.claim(self._version).subnet
            return
        if peer is None:
            log.info("peer %s is pending: it has not published how to reach it", node)
            self.pending.add(node)
            self._unusable[node] = lease.claim(self._version).subnet
        elif peer != self._wanted.get(node):
            log.log(level, "peer %s: %s", node, peer)
            self._wanted[node] = peer
