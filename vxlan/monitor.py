"""The kernel's word that something we programmed may have changed."""

import errno
import struct
import time
from collections.abc import Callable
from ipaddress import ip_address

from vxlan.links import FAMILIES, Prefix
from vxlan.netlink import Socket, attributes

_LINKS, _NEIGHBOURS = 0x1, 0x4
_ADDRESSES_AND_ROUTES = {4: 0x10 | 0x40, 6: 0x100 | 0x400}
_NEWLINK, _NEWADDR, _NEWROUTE, _NEWNEIGH = 16, 20, 24, 28  # Each deletion is the next number.
_INDEXED = struct.Struct("=BxxBiH")  # Links, addresses and neighbours all begin so.
_ROUTE = struct.Struct("=BBxxxB6x")
_SCOPE_LINK, _NUD_NOARP, _RTPROT_KERNEL, _RTA_DST = 253, 0x40, 2, 1


class Monitor(Socket):
    """Pods coming and going, and ARP on other links, do not count.

    `links` gives the indexes of the underlay and the VTEP, as they are at the time.
    """

    def __init__(self, network: Prefix, links: Callable[[], tuple[int, int]]) -> None:
        super().__init__(groups=_LINKS | _NEIGHBOURS | _ADDRESSES_AND_ROUTES[network.version])
        self._network, self._links = network, links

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
        kind &= ~1
        if kind == _NEWROUTE:
            family, length, protocol = _ROUTE.unpack_from(body)
            destination = attributes(body, _ROUTE.size).get(_RTA_DST)
            if family != FAMILIES[self._network.version] or protocol == _RTPROT_KERNEL:
                return False
            return bool(length and destination and ip_address(destination) in self._network)
        if kind == _NEWADDR:  # On any link, since the node's address may return on a new one.
            return body[3] != _SCOPE_LINK
        _, _, ifindex, state = _INDEXED.unpack_from(body)
        underlay, vtep = self._links()
        if kind == _NEWNEIGH:
            return bool(ifindex == vtep and state != _NUD_NOARP)
        return kind == _NEWLINK and ifindex in (underlay, vtep)
