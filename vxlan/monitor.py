"""The kernel's word that something we programmed may have changed."""

import errno
import struct
import time
from collections.abc import Collection, Iterable
from ipaddress import ip_address

from vxlan import routes
from vxlan.links import FAMILIES, Prefix
from vxlan.netlink import Socket
from vxlan.peers import Peer

_LINKS, _NEIGHBOURS = 0x1, 0x4
_ADDRESSES_AND_ROUTES = {4: 0x10 | 0x40, 6: 0x100 | 0x400}
_NEWLINK, _NEWADDR, _NEWROUTE, _NEWNEIGH = 16, 20, 24, 28  # Each deletion is the next number.
_INDEXED = struct.Struct("=BxxBi")  # Links, addresses and neighbours all begin so.
_LINK_FLAGS, _IFF_UP = struct.Struct("=8xI"), 1
_ROUTE = struct.Struct("=BBxxxB")
_SCOPE_LINK, _RTPROT_KERNEL = 253, 2


class Expected:
    """What we have asked for. Our own writes come back as events too, and are no news."""

    def __init__(self) -> None:
        self.underlay = self.vtep = self.bridge = 0
        self.by_subnet: dict[bytes, tuple[Peer, bool]] = {}  # And whether it is tunnelled.
        self.by_mac: dict[bytes, Peer] = {}

    def replace(
        self, old: Iterable[Peer] | None, direct: Collection[Peer], tunnelled: Collection[Peer]
    ) -> list[Peer]:
        """Watch these peers in place of `old`.

        With `old` None, they replace all peers, and the peers that have gone are returned.
        """
        by_subnet = {peer.subnet.network_address.packed: (peer, False) for peer in direct}
        by_subnet |= {peer.subnet.network_address.packed: (peer, True) for peer in tunnelled}
        by_mac = {peer.mac: peer for peer in tunnelled}
        if old is None:
            ended = [self.by_subnet[key][0] for key in self.by_subnet.keys() - by_subnet.keys()]
            self.by_subnet, self.by_mac = by_subnet, by_mac
            return ended
        for peer in old:
            self.by_subnet.pop(peer.subnet.network_address.packed, None)
            self.by_mac.pop(peer.mac, None)
        self.by_subnet |= by_subnet
        self.by_mac |= by_mac
        return []


class Monitor(Socket):
    """Pods coming and going, and ARP on other links, do not count."""

    def __init__(self, network: Prefix, expected: Expected) -> None:
        super().__init__(groups=_LINKS | _NEIGHBOURS | _ADDRESSES_AND_ROUTES[network.version])
        self._network, self._expected = network, expected

    def wait(self, seconds: float) -> bool:
        """Whether anything that matters happened in time."""
        deadline = time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0:
                if any(self._matters(*event) for event in self.events(left)):
                    return True
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            return True  # Events were lost, and any of them might have mattered.
        return False

    def _matters(self, kind: int, body: bytes) -> bool:
        kind, is_deletion = kind & ~1, bool(kind & 1)
        if kind == _NEWROUTE:
            return self._route_matters(body, is_deletion)
        if kind == _NEWADDR:  # On any link, since the node's address may return on a new one.
            return body[3] != _SCOPE_LINK
        family, _, ifindex = _INDEXED.unpack_from(body)
        if kind == _NEWNEIGH:
            return ifindex == self._expected.vtep and self._entry_matters(family, body, is_deletion)
        if kind == _NEWLINK and ifindex == self._expected.bridge:
            return not _LINK_FLAGS.unpack_from(body)[0] & _IFF_UP
        return kind == _NEWLINK and ifindex in (self._expected.underlay, self._expected.vtep)

    def _route_matters(self, body: bytes, is_deletion: bool) -> bool:
        family, length, protocol = _ROUTE.unpack_from(body)
        if family != FAMILIES[self._network.version] or protocol == _RTPROT_KERNEL or not length:
            return False
        ifindex, route = routes.parse_route(body)
        if ip_address(route.destination) not in self._network:
            return False
        if not route.gateway:  # Such as the blackhole.
            return True
        expected, is_wanted = self._expected, False
        if found := expected.by_subnet.get(route.destination):
            peer, is_tunnelled = found
            if is_tunnelled:
                is_wanted = (ifindex, route) == (expected.vtep, peer.route)
            else:
                is_wanted = route == peer.direct
        return is_wanted == is_deletion

    def _entry_matters(self, family: int, body: bytes, is_deletion: bool) -> bool:
        entry, is_permanent = routes.parse_neighbour(body)
        if family == routes.FDB.family:
            peer = self._expected.by_mac.get(entry.mac)
            is_wanted = peer and peer.public_ip.packed == entry.address
        else:
            peer, is_tunnelled = self._expected.by_subnet.get(entry.address, (None, False))
            peer = peer if is_tunnelled else None
            is_wanted = peer and peer.mac == entry.mac
        return not is_wanted if is_permanent and not is_deletion else peer is not None
