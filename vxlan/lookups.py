"""Asking the kernel where it would send a packet, and listing what it decides by."""

import struct
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from vxlan.links import FAMILIES, Address, Prefix
from vxlan.netlink import Message, Socket, as_text, as_u32, attribute, attributes, u32_attribute
from vxlan.routes import MAIN_TABLE, Route, parse_route

UNICAST, LOCAL = 1, 2
REFUSALS = {6: "blackhole", 7: "unreachable", 8: "prohibit"}  # Of routes and of rules.
LOCAL_TABLE = 255

_GETROUTE, _GETNEIGH, _GETRULE = 26, 30, 34
_RTMSG = struct.Struct("=BBBBBBBBI")  # A rule's header has the same shape.
_NDMSG = struct.Struct("=BxxxiHBB")
_DST, _SRC, _IIF = 1, 2, 3  # Of routes and of rules.
_FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE = 6, 10, 15
_NDA_LLADDR = 2
_TYPE_AT = 7
_LOOKUP_TABLE = 0x1000  # The reply names the table that decided.
_FIB_RULE_INVERT = 2
_NUD_PERMANENT = 0x80
_USUAL_RULES = {(0, LOCAL_TABLE), (32766, MAIN_TABLE), (32767, 253)}


class Entry(NamedTuple):
    """A route of any kind, or the answer to a lookup."""

    kind: int
    ifindex: int
    route: Route

    @property
    def gateway(self) -> Address | None:
        return ip_address(self.route.gateway) if self.route.gateway else None


class Rule(NamedTuple):
    text: str  # Much as `ip rule` shows it.
    source: Prefix
    destination: Prefix
    is_inverted: bool
    table: int  # Zero if the rule itself refuses the packet.

    def may_match(self, source: Address, destination: Address) -> bool:
        return self.is_inverted or (source in self.source and destination in self.destination)


class Neighbour(NamedTuple):
    mac: str  # Empty if the address did not answer.
    is_permanent: bool


def route_to(
    socket: Socket, destination: Address, source: Address | None = None, inbound: int = 0
) -> Entry:
    """As `ip route get`. With `inbound`, for a packet that arrives on that link.

    Raises OSError if the kernel would drop the packet.
    """
    bits = destination.max_prefixlen
    family, source_bits = FAMILIES[destination.version], bits if source else 0
    flags = _LOOKUP_TABLE if destination.version == 4 else 0
    body = _RTMSG.pack(family, bits, source_bits, 0, 0, 0, 0, 0, flags)
    body += attribute(_DST, destination.packed)
    if source:
        body += attribute(_SRC, source.packed)
    if inbound:
        body += u32_attribute(_IIF, inbound)
    return _entry(socket.get(Message(_GETROUTE, 0, body, "route to", subject=destination)) or b"")


def every_route(socket: Socket, version: int) -> list[Entry]:
    return list(map(_entry, socket.dump(Message(_GETROUTE, 0, _every(version), "list routes"))))


def added_rules(socket: Socket, version: int) -> list[Rule]:
    """The routing rules, less the three that every namespace starts with."""
    found, empty = [], bytes(4 if version == 4 else 16)
    for row in socket.dump(Message(_GETRULE, 0, _every(version), "list routing rules")):
        _, to_bits, from_bits, _, _, _, _, action, flags = _RTMSG.unpack_from(row)
        fields = attributes(row, _RTMSG.size)
        priority, table = as_u32(fields.get(_FRA_PRIORITY)), as_u32(fields.get(_FRA_TABLE))
        if (priority, table) in _USUAL_RULES:
            continue
        source = ip_network((fields.get(_SRC, empty), from_bits), strict=False)
        destination = ip_network((fields.get(_DST, empty), to_bits), strict=False)
        is_inverted = bool(flags & _FIB_RULE_INVERT)
        words = [
            f"{priority}:",
            "not" if is_inverted else "",
            f"from {source if from_bits else 'all'}",
            f"to {destination}" if to_bits else "",
            f"iif {as_text(fields[_IIF])}" if _IIF in fields else "",
            f"fwmark {as_u32(fields[_FRA_FWMARK]):#x}" if _FRA_FWMARK in fields else "",
            REFUSALS.get(action) or f"lookup {table}",
        ]
        text, table = " ".join(filter(None, words)), 0 if action in REFUSALS else table
        found.append(Rule(text, source, destination, is_inverted, table))
    return found


def neighbours(socket: Socket, version: int) -> dict[tuple[int, Address], Neighbour]:
    """By link and address."""
    request, found = _NDMSG.pack(FAMILIES[version], 0, 0, 0, 0), {}
    for row in socket.dump(Message(_GETNEIGH, 0, request, "list neighbours")):
        _, ifindex, state, _, _ = _NDMSG.unpack_from(row)
        fields = attributes(row, _NDMSG.size)
        mac = fields.get(_NDA_LLADDR, b"").hex(":")
        found[ifindex, ip_address(fields[_DST])] = Neighbour(mac, bool(state & _NUD_PERMANENT))
    return found


def _every(version: int) -> bytes:
    return _RTMSG.pack(FAMILIES[version], 0, 0, 0, 0, 0, 0, 0, 0)


def _entry(row: bytes) -> Entry:
    return Entry(row[_TYPE_AT], *parse_route(row))
