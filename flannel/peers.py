"""Each node's last good lease, as a peer to program."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from cni.errors import CniError
from flannel.errors import FlannelError
from flannel.lease import Lease, VtepData
from flannel.netconf import NetConf
from flannel.reading import LONGEST_PREFIX
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_MOST_NAMED = 100  # In the status document, which stays small.


def peer_of(lease: Lease, config: NetConf) -> Peer | None:
    """None while the node is still starting. Raises if the lease cannot work here."""
    if not lease.backend_type:
        return None
    if lease.backend_type != config.backend:
        raise FlannelError(f"its backend is {lease.backend_type!r:.100}, and ours {config.backend}")
    if lease.subnet is None:
        raise FlannelError("it has no IPv4 podCIDR")
    if not lease.subnet.subnet_of(config.network):
        raise FlannelError(f"its subnet {lease.subnet} is outside the network {config.network}")
    if lease.subnet.prefixlen > LONGEST_PREFIX:
        raise FlannelError(f"its subnet {lease.subnet} is too small for a gateway and a pod")
    if lease.public_ip is None or lease.public_ip.is_unspecified or lease.public_ip.is_multicast:
        raise FlannelError("its public IP is missing or is not a host's IPv4 address")
    if not config.is_vxlan:
        return Peer(lease.subnet, lease.public_ip, b"")
    try:
        data = VtepData.parse(lease.backend_data)
    except CniError as error:
        raise FlannelError(str(error)) from error
    if data.vni not in (None, config.vni):
        raise FlannelError(f"its VNI is {data.vni}, and ours {config.vni}")
    return Peer(lease.subnet, lease.public_ip, data.mac) if data.mac else None


class PeerTable:
    """In a clash over a subnet or a MAC this node wins, and then whoever was here first."""

    def __init__(self, config: NetConf) -> None:
        self._config = config
        self._wanted: dict[str, Peer] = {}  # Oldest claim first.
        self._clashes: dict[str, str] = {}
        self._faults: dict[str, str] = {}
        self._pending: set[str] = set()

    def status(self) -> dict[str, Any]:
        faults = self._faults | self._clashes
        return {
            "programmed": len(self._wanted.keys() - self._clashes.keys()),
            "pending": len(self._pending),
            "faulty": len(faults),
            "pendingNodes": sorted(self._pending)[:_MOST_NAMED],
            "faults": dict(sorted(faults.items())[:_MOST_NAMED]),
        }

    def update(self, leases: Mapping[str, Lease | None]) -> None:
        for node, lease in leases.items():
            known = self._wanted.get(node)
            self._faults.pop(node, None)
            self._pending.discard(node)
            # Last good data describes a subnet; it must not outlive the node's claim to it.
            if known and (lease is None or lease.subnet != known.subnet):
                log.info("peer %s: %s is withdrawn", node, known.subnet)
                del self._wanted[node]
            if lease is not None:
                self._admit(node, lease)

    def peers(self, own: Peer, host_address: IPv4Address) -> list[Peer]:
        spans = [(*_span(own.subnet), "this node")]
        macs = {own.mac: "this node"}
        peers, clashes = [], {}
        for node, peer in self._wanted.items():
            first, last = _span(peer.subnet)
            at = bisect_left(spans, (last + 1,))
            if at and spans[at - 1][1] >= first:
                clashes[node] = f"its subnet {peer.subnet} overlaps that of {spans[at - 1][2]}"
            elif host_address in peer.subnet:  # Its route would take the place of the LAN's.
                clashes[node] = f"its subnet {peer.subnet} holds this host's address {host_address}"
            elif peer.mac and macs.setdefault(peer.mac, node) != node:
                clashes[node] = f"its VtepMAC {peer.mac.hex(':')} is that of {macs[peer.mac]}"
            else:
                spans.insert(at, (first, last, node))
                peers.append(peer)
        for node, reason in clashes.items() - self._clashes.items():
            log.warning("peer %s is left out: %s", node, reason)
        self._clashes = clashes
        return peers

    def _admit(self, node: str, lease: Lease) -> None:
        try:
            peer = peer_of(lease, self._config)
        except FlannelError as error:
            outcome = "keeps its last good entries" if node in self._wanted else "is left out"
            log.warning("peer %s %s: %s", node, outcome, error)
            self._faults[node] = str(error)
            return
        if peer is None:
            log.info("peer %s is pending: it has not published how to reach it", node)
            self._pending.add(node)
        elif peer != self._wanted.get(node):
            log.info("peer %s: %s", node, peer)
            self._wanted[node] = peer


def _span(subnet: IPv4Network) -> tuple[int, int]:
    return int(subnet.network_address), int(subnet.broadcast_address)
