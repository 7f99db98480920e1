"""Who holds each subnet, MAC and public IP, so that a newcomer is checked without a full search."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Set
from typing import NamedTuple

from cni.config import Address, Prefix
from flannel.model.faults import Fault, FaultKind
from vxlan.peers import Peer

_SELF = "this node"


class Clash(NamedTuple):
    rival: str
    fault: Fault
    is_kept: bool = False  # Whether the peer is programmed in spite of the clash.


def superseded(peers: Mapping[str, Peer], alive: Set[str]) -> list[str]:
    """The nodes whose MAC a newer lease has, as when their host has joined again. Newest first.

    A node that is known to be alive is not among them: the newer lease is then a clone's.
    """
    newest = {peer.mac: node for node, peer in peers.items() if peer.mac}
    outdone = (node for node in reversed(list(peers)) if newest.get(peers[node].mac, node) != node)
    return [node for node in outdone if node not in alive]


class PeerIndex:
    """The admitted peers, indexed by subnet, MAC and public IP."""

    def __init__(self, own: Peer, host_address: Address) -> None:
        self.peers: dict[str, Peer] = {}
        self._host_address, self._own_ips = host_address, {own.public_ip, host_address}
        self._spans = [(*_span(own.subnet), _SELF)]
        self._macs = {own.mac: _SELF}
        self._hosts: dict[Address, str] = {}

    def admit(self, node: str, peer: Peer, *, is_superseded: bool = False) -> Clash | None:
        """Add the peer, unless it clashes with an earlier one. Returns the clash, if any."""
        first, last = _span(peer.subnet)
        at = bisect_left(self._spans, (last + 1,))
        if at and self._spans[at - 1][1] >= first:
            rival = self._spans[at - 1][2]
            return Clash(rival, Fault(FaultKind.SUBNET_OVERLAP, subnet=peer.subnet, rival=rival))
        if first <= int(host := self._host_address) <= last:  # Its route would hide the LAN's.
            return Clash(
                _SELF, Fault(FaultKind.SUBNET_HOLDS_OUR_IP, subnet=peer.subnet, address=host)
            )
        if peer.public_ip in self._own_ips:
            return Clash(_SELF, Fault(FaultKind.OUR_PUBLIC_IP, address=peer.public_ip))
        clash = None
        if peer.mac and (rival := self._macs.setdefault(peer.mac, node)) != node:
            # The FDB has one address for a MAC, so both can stay only if they agree on it.
            is_kept = rival != _SELF and self.peers[rival].public_ip == peer.public_ip
            fault = Fault(FaultKind.SHARED_MAC, mac=peer.mac.hex(":"), rival=rival)
            if is_superseded and rival != _SELF:
                fault = Fault(FaultKind.STALE, rival=rival)
            elif is_kept:
                fault = Fault(FaultKind.SHARED_PUBLIC_IP, address=peer.public_ip, rival=rival)
            clash = Clash(rival, fault, is_kept)
        if clash and not clash.is_kept:
            return clash
        insort(self._spans, (first, last, node), at)
        self.peers[node] = peer
        # Both stay: the older may be the stale one, and neither's entries harm the other.
        if (rival := self._hosts.setdefault(peer.public_ip, node)) != node and not clash:
            fault = Fault(FaultKind.SHARED_PUBLIC_IP, address=peer.public_ip, rival=rival)
            clash = Clash(rival, fault, is_kept=True)
        return clash

    def release(self, node: str) -> Peer:
        """Remove a node and return its peer. The node must not be part of a clash."""
        peer = self.peers.pop(node)
        del self._spans[bisect_left(self._spans, _span(peer.subnet))]
        del self._hosts[peer.public_ip]
        self._macs.pop(peer.mac, None)
        return peer


def _span(subnet: Prefix) -> tuple[int, int]:
    first = int(subnet.network_address)
    return first, first + (1 << subnet.max_prefixlen - subnet.prefixlen) - 1
