"""Netlink messages for routes, neighbours and FDB entries. Addresses are packed, for speed."""

import errno
import struct
from _socket import AF_INET, AF_INET6, inet_ntop
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from vxlan.links import FAMILIES, Address, Prefix
from vxlan.netlink import (
    CREATE,
    EXCLUSIVE,
    REPLACE,
    Message,
    Socket,
    as_u32,
    attribute,
    attributes,
    u32_attribute,
)

MAIN_TABLE = 254
SCOPE_LINK = 253
ANY_LINK = 0
OUR_PROTOCOL = 102  # No routing daemon that iproute2 or the kernel lists has this number.
BOOT_PROTOCOL = 3  # The default, which Go's flanneld uses.

_NEWROUTE, _DELROUTE, _GETROUTE = 24, 25, 26
_NEWNEIGH, _DELNEIGH, _GETNEIGH = 28, 29, 30
_RTMSG = struct.Struct("=BBBBBBBBI")
_LENGTH_AT, _PROTOCOL_AT, _TYPE_AT = 1, 5, 7
_NDMSG = struct.Struct("=BxxxiHBB")
_AF_BRIDGE = 7
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY, _RTA_METRICS, _RTA_TABLE = 1, 4, 5, 6, 8, 15
_RTA_MULTIPATH, _RTA_VIA = 9, 18
# No route, or one of the types unreachable, prohibit and blackhole.
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL)
_RTAX_MTU, _RTAX_ADVMSS = 2, 8
_RTPROT_KERNEL = 2
_RTN_UNICAST, _RTN_BLACKHOLE = 1, 6
_USUAL_PRIORITY = {4: 0, 6: 1024}
_LAST_RESORT = 2**32 - 1
_RTNH_F_ONLINK = 4
_NDA_DST, _NDA_LLADDR, _NDA_PORT, _NDA_VNI = 1, 2, 6, 7
_NUD_PERMANENT = 0x80
_NTF_SELF = 2


class Route(NamedTuple):
    """A route, without its link. Addresses are packed."""

    destination: bytes
    prefix_length: int
    gateway: bytes  # Empty for a route straight onto the link.
    onlink: bool = False
    priority: int = 0
    table: int = MAIN_TABLE
    scope: int = 0

    def __str__(self) -> str:
        via = f" via {_show(self.gateway)}" if self.gateway else ""
        return f"{_show(self.destination)}/{self.prefix_length}{via}"

    @property
    def prefix(self) -> Prefix:
        return ip_network((self.destination, self.prefix_length))

    def is_plain(self) -> bool:
        """Whether it is in the main table with the default metric, as flannel's routes are."""
        version = 4 if len(self.destination) == 4 else 6
        return self.table == MAIN_TABLE and self.priority == _USUAL_PRIORITY[version]

    def leads_into(self, network: Prefix) -> bool:
        """Whether it leads to a part of the network, and not to the whole."""
        return self.prefix_length > network.prefixlen and ip_address(self.destination) in network


class Neighbour(NamedTuple):
    """An address and a MAC: the next hop's in a neighbour entry, the remote host's in the FDB."""

    address: bytes
    mac: bytes

    def __str__(self) -> str:
        return f"{self.mac.hex(':')} at {_show(self.address)}"


def via(destination: Prefix, gateway: Address, *, onlink: bool = False) -> Route:
    """A route as the kernel will list it."""
    prefix = (destination.network_address.packed, destination.prefixlen)
    return Route(*prefix, gateway.packed, onlink, _USUAL_PRIORITY[destination.version])


def ensure_blackhole(socket: Socket, subnet: Prefix) -> bool:
    """Add a blackhole route to the subnet. Return whether it was missing.

    Every other route to the subnet, such as the bridge's, takes precedence.
    """
    route = Route(subnet.network_address.packed, subnet.prefixlen, b"", priority=_LAST_RESORT)
    if route in routes(socket, subnet.version, kind=_RTN_BLACKHOLE):
        return False
    body = _route(ANY_LINK, route, BOOT_PROTOCOL, _RTN_BLACKHOLE)
    socket.write(Message(_NEWROUTE, CREATE | REPLACE, body, f"add blackhole route {route}"))
    return True


def remove_blackholes(socket: Socket, network: Prefix) -> None:
    for route in routes(socket, network.version, kind=_RTN_BLACKHOLE):
        if route.priority == _LAST_RESORT and route.leads_into(network):
            body = _route(ANY_LINK, route, BOOT_PROTOCOL, _RTN_BLACKHOLE)
            socket.write(Message(_DELROUTE, 0, body, "delete route", (errno.ESRCH,), route))


def routes(
    socket: Socket, version: int, ifindex: int | None = None, *, kind: int = _RTN_UNICAST
) -> dict[Route, int]:
    """The routes that programs have added, through one link or any, with each one's protocol."""
    request = _RTMSG.pack(FAMILIES[version], 0, 0, 0, 0, 0, 0, 0, 0)
    found = {}
    for row in socket.dump(Message(_GETROUTE, 0, request, "list routes")):
        if row[_TYPE_AT] == kind and row[_PROTOCOL_AT] != _RTPROT_KERNEL:
            link, route = parse_route(row)
            if ifindex in (None, link):
                found[route] = row[_PROTOCOL_AT]
    return found


def default_ifindex(socket: Socket, version: int) -> int | None:
    request = _RTMSG.pack(FAMILIES[version], 0, 0, 0, 0, 0, 0, 0, 0)
    found: list[tuple[int, int, int]] = []
    for row in socket.dump(Message(_GETROUTE, 0, request, "list routes")):
        if not row[_LENGTH_AT] and row[_TYPE_AT] == _RTN_UNICAST:
            ifindex, route = parse_route(row)
            hops = attributes(row, _RTMSG.size).get(_RTA_MULTIPATH, b"")
            if route.table == MAIN_TABLE and (ifindex := ifindex or as_u32(hops[4:8])):
                found.append((route.priority, len(found), ifindex))
    return min(found)[2] if found else None


def is_on_link(socket: Socket, address: Address) -> bool:
    """Whether the kernel would send to the address with no gateway, as `ip route get` tells."""
    body = _RTMSG.pack(FAMILIES[address.version], address.max_prefixlen, 0, 0, 0, 0, 0, 0, 0)
    body += attribute(_RTA_DST, address.packed)
    row = socket.get(Message(_GETROUTE, 0, body, "look up the route to", _NO_ROUTE, address))
    if row is None or row[_TYPE_AT] != _RTN_UNICAST:
        return False
    return attributes(row, _RTMSG.size).keys().isdisjoint((_RTA_GATEWAY, _RTA_VIA))


def parse_route(row: bytes) -> tuple[int, Route]:
    """Parse a route, and return it with the index of its link."""
    family, length, _, _, table, _, scope, _, flags = _RTMSG.unpack_from(row)
    fields = attributes(row, _RTMSG.size)
    return as_u32(fields.get(_RTA_OIF)), Route(
        fields.get(_RTA_DST) or bytes(4 if family == AF_INET else 16),
        length,
        fields.get(_RTA_GATEWAY, b""),
        bool(flags & _RTNH_F_ONLINK),
        as_u32(fields.get(_RTA_PRIORITY)),
        as_u32(fields.get(_RTA_TABLE)) or table,
        scope,
    )


def parse_neighbour(row: bytes) -> tuple[Neighbour, bool]:
    """Parse a neighbour or FDB entry, and say whether it could be flannel's.

    Flannel's entries are permanent, and have no port or VNI of their own.
    """
    fields, state = attributes(row, _NDMSG.size), _NDMSG.unpack_from(row)[2]
    entry = Neighbour(fields.get(_NDA_DST, b""), fields.get(_NDA_LLADDR, b""))
    is_special = _NDA_PORT in fields or _NDA_VNI in fields
    return entry, bool(state & _NUD_PERMANENT) and all(entry) and not is_special


def add_route(ifindex: int, route: Route, *, mtu: int = 0, advmss: int = 0) -> Message:
    """Add the route unless the destination has one, as when another interface holds the default."""
    body = _route(ifindex, route, BOOT_PROTOCOL)
    metrics = {_RTAX_MTU: mtu, _RTAX_ADVMSS: advmss}
    if packed := b"".join(u32_attribute(kind, value) for kind, value in metrics.items() if value):
        body += attribute(_RTA_METRICS, packed)
    return Message(_NEWROUTE, CREATE | EXCLUSIVE, body, "add route", (errno.EEXIST,), route)


def replace_route(ifindex: int, route: Route) -> Message:
    body = _route(ifindex, route, OUR_PROTOCOL)
    return Message(_NEWROUTE, CREATE | REPLACE, body, "set route", subject=route)


def delete_route(ifindex: int, route: Route, protocol: int = 0) -> Message:
    body = _route(ifindex, route, protocol)  # Zero matches whoever added it.
    return Message(_DELROUTE, 0, body, "delete route", (errno.ESRCH,), route)


class NeighbourTable(NamedTuple):
    """The permanent entries of a neighbour table or of the FDB, which take the same messages."""

    name: str
    family: int
    flags: int

    def entries(self, socket: Socket, ifindex: int) -> set[Neighbour]:
        request = _NDMSG.pack(self.family, 0, 0, 0, 0)
        rows = socket.dump(Message(_GETNEIGH, 0, request, f"list {self.name} entries"))
        on_link = (parse_neighbour(row) for row in rows if _NDMSG.unpack_from(row)[1] == ifindex)
        return {entry for entry, is_permanent in on_link if is_permanent}

    def replace(self, ifindex: int, entry: Neighbour) -> Message:
        body = self._body(ifindex, entry)
        return Message(_NEWNEIGH, CREATE | REPLACE, body, f"set {self.name} entry", subject=entry)

    def delete(self, ifindex: int, entry: Neighbour) -> Message:
        purpose = f"delete {self.name} entry"
        return Message(_DELNEIGH, 0, self._body(ifindex, entry), purpose, (errno.ENOENT,), entry)

    def _body(self, ifindex: int, entry: Neighbour) -> bytes:
        header = _NDMSG.pack(self.family, ifindex, _NUD_PERMANENT, self.flags, 0)
        return header + attribute(_NDA_DST, entry.address) + attribute(_NDA_LLADDR, entry.mac)


NEIGHBOURS = {version: NeighbourTable("neighbour", FAMILIES[version], 0) for version in (4, 6)}
FDB = NeighbourTable("FDB", _AF_BRIDGE, _NTF_SELF)


def _route(ifindex: int, route: Route, protocol: int, kind: int = _RTN_UNICAST) -> bytes:
    family = FAMILIES[4 if len(route.destination) == 4 else 6]
    flags = _RTNH_F_ONLINK if route.onlink else 0
    body = _RTMSG.pack(family, route.prefix_length, 0, 0, 0, protocol, route.scope, kind, flags)
    body += attribute(_RTA_DST, route.destination) + u32_attribute(_RTA_OIF, ifindex)
    body += u32_attribute(_RTA_TABLE, route.table)
    if route.gateway:
        body += attribute(_RTA_GATEWAY, route.gateway)
    if route.priority:
        body += u32_attribute(_RTA_PRIORITY, route.priority)
    return body


def _show(packed: bytes) -> str:
    return inet_ntop(AF_INET if len(packed) == 4 else AF_INET6, packed)
