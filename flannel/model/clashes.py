"""Who holds each subnet, MAC and public IP, so that a newcomer is checked without a full search."""

from bisect import bisect_left, insort
from typing import NamedTuple

from cni.config import Address, Prefix
from vxlan.peers import Peer

_SELF = "this node"


class Clash(NamedTuple):
    rival: str
    reason: str
    is_kept: bool = False


class Claims:
    def __init__(self, own: Peer, host_address: Address) -> None:
        self.peers: dict[str, Peer] = {}
        self._host_address, self._own_ips = host_address, {own.public_ip, host_address}
        self._spans = [(*_span(own.subnet), _SELF)]
        self._macs = {own.mac: _SELF}
        self._hosts: dict[Address, str] = {}

    def admit(self, node: str, peer: Peer) -> Clash | None:
        first, last = _span(peer.subnet)
        at = bisect_left(self._spans, (last + 1,))
        if at and self._spans[at - 1][1] >= first:
            rival = self._spans[at - 1][2]
            return Clash(rival, f"its subnet {peer.subnet} overlaps that of {rival}")
        if first <= int(host := self._host_address) <= last:  # Its route would hide the LAN's.
            return Clash(_SELF, f"its subnet {peer.subnet} holds this host's address {host}")
        if peer.public_ip in self._own_ips:
            return Clash(_SELF, f"its public IP {peer.public_ip} is that of {_SELF}")
        if peer.mac and (rival := self._macs.setdefault(peer.mac, node)) != node:
            return Clash(rival, f"its VtepMAC {peer.mac.hex(':')} is that of {rival}")
        insort(self._spans, (first, last, node), at)
        self.peers[node] = peer
        # Both stay: the older may be the stale one, and neither's entries harm the other.
        if (rival := self._hosts.setdefault(peer.public_ip, node)) != node:
            return Clash(rival, f"its public IP {peer.public_ip} is also that of {rival}", True)
        return None

    def release(self, node: str) -> Peer:
        """Only for a node that is party to no clash."""
        peer = self.peers.pop(node)
        del self._spans[bisect_left(self._spans, _span(peer.subnet))]
        del self._hosts[peer.public_ip]
        self._macs.pop(peer.mac, None)
        return peer


def _span(subnet: Prefix) -> tuple[int, int]:
    first = int(subnet.network_address)
    return first, first + (1 << subnet.max_prefixlen - subnet.prefixlen) - 1
