"""The kernel's word that something we programmed may have changed."""

import errno
import struct
from collections.abc import Collection, Iterable
from ipaddress import ip_address

from vxlan import routes
from vxlan.links import FAMILIES, Prefix
from vxlan.netlink import Socket, attributes
from vxlan.peers import Peer

_LINKS, _NEIGHBOURS = 0x1, 0x4
_ADDRESSES_AND_ROUTES = {4: 0x10 | 0x40, 6: 0x100 | 0x400}
_NEWLINK, _NEWADDR, _NEWROUTE, _NEWNEIGH = 16, 20, 24, 28  # Each deletion is the next number.
_INDEXED = struct.Struct("=3xBi")  # Links, addresses and neighbours all begin so.
_LINK_FLAGS, _IFF_UP = struct.Struct("=8xI"), 1
_ROUTE = struct.Struct("=BBxxxB")
_IFADDR_SIZE, _IFA_ADDRESS, _IFA_LOCAL = 8, 1, 2
_SCOPE_LINK, _RTPROT_KERNEL = 253, 2
_PACKETS_AT_A_TIME = 1000


class Expected:
    """What we have asked for. Our own writes come back as events too, and are no news."""

    def __init__(self) -> None:
        self.underlay = self.vtep = self.bridge = 0
        self.by_subnet: dict[bytes, tuple[Peer, bool]] = {}  # And whether it is tunnelled.
        self.by_mac: dict[bytes, Peer] = {}
        # The node's own, packed. None while any address on any link may matter.
        self.addresses: Collection[bytes] | None = None
        self.are_peers_suspect = True  # Something may have changed them since they were compared.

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

    def is_drift(self, kind: int, body: bytes) -> bool:
        """Whether this message about a route, or about an entry of the VTEP, undoes our work."""
        is_deletion = bool(kind & 1)
        if kind & ~1 == _NEWROUTE:
            return self.is_route_drift(*routes.parse_route(body), is_deletion)
        entry, is_permanent = routes.parse_neighbour(body)
        if body[0] == routes.FDB.family:
            peer = self.by_mac.get(entry.mac)
            is_wanted = peer and peer.public_ip.packed == entry.address
        else:
            peer, is_tunnelled = self.by_subnet.get(entry.address, (None, False))
            peer = peer if is_tunnelled else None
            is_wanted = peer and peer.mac == entry.mac
        return not is_wanted if is_permanent and not is_deletion else peer is not None

    def is_route_drift(self, ifindex: int, route: routes.Route, is_deletion: bool) -> bool:
        is_wanted = False
        if found := self.by_subnet.get(route.destination):
            peer, is_tunnelled = found
            if is_tunnelled:
                is_wanted = (ifindex, route) == (self.vtep, peer.route)
            else:
                is_wanted = route == peer.direct
        return is_wanted == is_deletion


class Monitor(Socket):
    """Pods coming and going, and ARP and Services' addresses on other links, do not count."""

    def __init__(self, network: Prefix, expected: Expected) -> None:
        super().__init__(groups=_LINKS | _NEIGHBOURS | _ADDRESSES_AND_ROUTES[network.version])
        self._network, self._expected = network, expected

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_news(self) -> bool:
        """Whether any of the events that are waiting matters."""
        try:
            for _ in range(_PACKETS_AT_A_TIME):
                # Every event is read, since a later one may cast doubt on the peers.
                if [event for event in self.events(0) if self._matters(*event)]:
                    return True
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            return self._suspect_peers()  # Events were lost, and any of them might have mattered.
        return False

    def _matters(self, event: int, body: bytes) -> bool:
        kind, is_deletion = event & ~1, bool(event & 1)
        if kind == _NEWROUTE:
            return self._route_matters(body, is_deletion) and self._suspect_peers()
        expected, (scope, ifindex) = self._expected, _INDEXED.unpack_from(body)
        if kind == _NEWNEIGH:
            matters = ifindex == expected.vtep and expected.is_drift(event, body)
            return matters and self._suspect_peers()
        if kind not in (_NEWLINK, _NEWADDR) or (kind == _NEWADDR and scope == _SCOPE_LINK):
            return False
        if ifindex in (expected.underlay, expected.vtep):
            expected.addresses = None  # The node's address may return on another link.
            return self._suspect_peers()  # The kernel drops a link's IPv4 routes with no event.
        if kind == _NEWADDR:
            return ifindex == expected.bridge or self._address_matters(body)
        return ifindex == expected.bridge and not _LINK_FLAGS.unpack_from(body)[0] & _IFF_UP

    def _suspect_peers(self) -> bool:
        self._expected.are_peers_suspect = True
        return True

    def _address_matters(self, body: bytes) -> bool:
        own, fields = self._expected.addresses, attributes(body, _IFADDR_SIZE)
        address = fields.get(_IFA_LOCAL) or fields[_IFA_ADDRESS]
        return own is None or address in own or ip_address(address) in self._network

    def _route_matters(self, body: bytes, is_deletion: bool) -> bool:
        family, length, protocol = _ROUTE.unpack_from(body)
        if family != FAMILIES[self._network.version] or protocol == _RTPROT_KERNEL or not length:
            return False
        ifindex, route = routes.parse_route(body)
        if ip_address(route.destination) not in self._network:
            return False
        # One with no gateway may be the blackhole.
        return not route.gateway or self._expected.is_route_drift(ifindex, route, is_deletion)
