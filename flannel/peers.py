"""Each node's last good lease in one address family, as a peer to program."""

import logging
from bisect import bisect_left
from collections.abc import Mapping

from cni.config import Address, Prefix
from cni.endpoint import covers
from cni.errors import CniError
from flannel.errors import FlannelError
from flannel.lease import Lease, VtepData
from flannel.netconf import NetConf
from flannel.reading import has_room
from vxlan.peers import Peer

log = logging.getLogger(__name__)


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
        self._clashes: dict[str, str] = {}
        self._unreachable: dict[str, str] = {}
        self.programmed: set[str] = set()
        self.pending: set[str] = set()

    @property
    def faults(self) -> dict[str, str]:
        return self._bad_leases | self._clashes | self._unreachable

    def update(self, leases: Mapping[str, Lease | None]) -> None:
        for node, lease in leases.items():
            known = self._wanted.get(node)
            self._bad_leases.pop(node, None)
            self.pending.discard(node)
            if lease and self._is_of_the_other_family(lease):
                lease = None
            # Last good data describes a subnet; it must not outlive the node's claim to it.
            if known and (lease is None or lease.claim(self._version).subnet != known.subnet):
                log.info("peer %s: %s is withdrawn", node, known.subnet)
                del self._wanted[node]
            if lease is not None:
                self._admit(node, lease)

    def peers(self, own: Peer, host_address: Address) -> list[Peer]:
        spans = [(*_span(own.subnet), "this node")]
        macs = {own.mac: "this node"}
        hosts: dict[Address, str] = {}
        peers, clashes = {}, {}
        for node, peer in self._wanted.items():
            first, last = _span(peer.subnet)
            at = bisect_left(spans, (last + 1,))
            if at and spans[at - 1][1] >= first:
                clashes[node] = f"its subnet {peer.subnet} overlaps that of {spans[at - 1][2]}"
            elif host_address in peer.subnet:  # Its route would take the place of the LAN's.
                clashes[node] = f"its subnet {peer.subnet} holds this host's address {host_address}"
            elif peer.public_ip in (own.public_ip, host_address):
                clashes[node] = f"its public IP {peer.public_ip} is that of this node"
            elif peer.mac and macs.setdefault(peer.mac, node) != node:
                clashes[node] = f"its VtepMAC {peer.mac.hex(':')} is that of {macs[peer.mac]}"
            else:
                spans.insert(at, (first, last, node))
                peers[node] = peer
                # Both stay: the older may be the stale one, and neither's entries harm the other.
                if (other := hosts.setdefault(peer.public_ip, node)) != node:
                    clashes[node] = f"its public IP {peer.public_ip} is also that of {other}"
        for node, reason in clashes.items() - self._clashes.items():
            log.warning("peer %s is %s: %s", node, "kept" if node in peers else "left out", reason)
        self._clashes, self.programmed = clashes, set(peers)
        return list(peers.values())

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

    def _is_of_the_other_family(self, lease: Lease) -> bool:
        """As a Windows node is, in a dual-stack cluster. That is no fault."""
        ours, other = lease.claim(self._version), lease.claim(10 - self._version)
        return bool(other.public_ip and not ours.public_ip and ours.backend_data in ("", "null"))

    def _admit(self, node: str, lease: Lease) -> None:
        try:
            peer = peer_of(lease, self._config)
        except FlannelError as error:
            outcome = "keeps its last good entries" if node in self._wanted else "is left out"
            log.warning("peer %s %s: %s", node, outcome, error)
            self._bad_leases[node] = str(error)
            return
        if peer is None:
            log.info("peer %s is pending: it has not published how to reach it", node)
            self.pending.add(node)
        elif peer != self._wanted.get(node):
            log.info("peer %s: %s", node, peer)
            self._wanted[node] = peer


def _span(subnet: Prefix) -> tuple[int, int]:
    return int(subnet.network_address), int(subnet.broadcast_address)
