"""Each node's last good lease, as a peer to program."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from ipaddress import IPv4Network

from cni.errors import CniError
from flannel.errors import FlannelError
from flannel.lease import BACKEND_TYPE, Lease, VtepData
from flannel.netconf import NetConf
from vxlan.peers import Peer

log = logging.getLogger(__name__)


def peer_of(lease: Lease, config: NetConf) -> Peer | None:
    """None while the node is still starting. Raises if the lease cannot work here."""
    if not lease.backend_type:
        return None
    if lease.backend_type != BACKEND_TYPE:
        raise FlannelError(f"its backend is {lease.backend_type!r:.100}, and ours {BACKEND_TYPE}")
    if lease.subnet is None:
        raise FlannelError("it has no IPv4 podCIDR")
    if not lease.subnet.subnet_of(config.network):
        raise FlannelError(f"its subnet {lease.subnet} is outside the network {config.network}")
    if lease.public_ip is None:
        raise FlannelError("its public IP is missing or is not an IPv4 address")
    try:
        data = VtepData.parse(lease.backend_data)
    except CniError as error:
        raise FlannelError(str(error)) from error
    if data.vni not in (None, config.vni):
        raise FlannelError(f"its VNI is {data.vni}, and ours {config.vni}")
    return Peer(lease.subnet, lease.public_ip, data.mac) if data.mac else None


class PeerTable:
    """When two subnets overlap, this node's wins, and then the one that was here first."""

    def __init__(self, config: NetConf) -> None:
        self._config = config
        self._wanted: dict[str, Peer] = {}  # Oldest claim first.
        self._overlaps: dict[str, str] = {}

    def update(self, leases: Mapping[str, Lease | None]) -> None:
        for node, lease in leases.items():
            known = self._wanted.get(node)
            # Last good data describes a subnet; it must not outlive the node's claim to it.
            if known and (lease is None or lease.subnet != known.subnet):
                log.info("peer %s: %s is withdrawn", node, known.subnet)
                del self._wanted[node]
            if lease is not None:
                self._admit(node, lease)

    def peers(self, own_subnet: IPv4Network) -> list[Peer]:
        claims = [(*_span(own_subnet), "this node")]
        peers, overlaps = [], {}
        for node, peer in self._wanted.items():
            first, last = _span(peer.subnet)
            at = bisect_left(claims, (last + 1,))
            if at and claims[at - 1][1] >= first:
                overlaps[node] = f"its subnet {peer.subnet} overlaps that of {claims[at - 1][2]}"
            else:
                claims.insert(at, (first, last, node))
                peers.append(peer)
        for node, reason in overlaps.items() - self._overlaps.items():
            log.warning("peer %s is left out: %s", node, reason)
        self._overlaps = overlaps
        return peers

    def _admit(self, node: str, lease: Lease) -> None:
        try:
            peer = peer_of(lease, self._config)
        except FlannelError as error:
            outcome = "keeps its last good entries" if node in self._wanted else "is left out"
            log.warning("peer %s %s: %s", node, outcome, error)
            return
        if peer is None:
            log.info("peer %s is pending: it has not published a VTEP", node)
        elif peer != self._wanted.get(node):
            log.info("peer %s: %s at %s, %s", node, peer.subnet, peer.public_ip, peer.mac.hex(":"))
            self._wanted[node] = peer


def _span(subnet: IPv4Network) -> tuple[int, int]:
    return int(subnet.network_address), int(subnet.broadcast_address)
