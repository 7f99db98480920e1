"""The matches and actions of pods' nftables rules, as the kernel takes them.

A rule is their concatenation. To have `nft` compile it would cost as much as the rest of an ADD.
The numbers are those of linux/netfilter/nf_tables.h.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vxlan.links import FAMILIES, Address, Prefix
from vxlan.netlink import NESTED, attribute, be32_attribute, text_attribute

Rule = bytes

JUMP, GOTO, _RETURN, _DROP = -3, -4, -5, 0
_VERDICT_REGISTER, _REGISTER, _SECOND_REGISTER = 0, 1, 2
_FIRST_WORD = 8  # The same place as _REGISTER, in the numbering by 32-bit words.
_EQUAL, _NOT_EQUAL = 0, 1
_LINK_HEADER, _NETWORK_HEADER, _TRANSPORT_HEADER = 0, 1, 2
_META_MARK, _META_NFPROTO, _META_L4PROTO, _META_IIFKIND = 3, 15, 16, 26
_CT_STATUS, _CT_PROTO_DST, _STATUS_DNAT = 2, 12, 0x20
_FIB_ADDRESS_TYPE, _FIB_DADDR, _FIB_IIF, _LOCAL = 3, 0x2, 0x8, 2
_SNAT, _DNAT, _PORT_IS_GIVEN, _FULLY_RANDOM = 0, 1, 0x2, 0x10


def value(content: bytes) -> bytes:
    return attribute(1, content)


def verdict(code: int, chain: str = "") -> bytes:
    fields = attribute(1, struct.pack("!i", code)) + (text_attribute(2, chain) if chain else b"")
    return attribute(2 | NESTED, fields)


@lru_cache(maxsize=256)  # Most of a rule is the same for every pod.
def _expression(name: str, *fields: int | bytes) -> Rule:
    """The numbers become attributes 1, 2 and so on. Other attributes come packed, after them."""
    packed = (
        be32_attribute(kind, field) if isinstance(field, int) else field
        for kind, field in enumerate(fields, 1)
    )
    return attribute(1 | NESTED, text_attribute(1, name) + attribute(2 | NESTED, b"".join(packed)))


def _compare(expected: bytes, operator: int = _EQUAL) -> Rule:
    return _expression("cmp", _REGISTER, operator, attribute(3 | NESTED, value(expected)))


def _mask(mask: bytes) -> Rule:
    and_xor = attribute(4 | NESTED, value(mask)), attribute(5 | NESTED, value(bytes(len(mask))))
    return _expression("bitwise", _REGISTER, _REGISTER, len(mask), *and_xor)


def _immediate(register: int, data: bytes) -> Rule:
    return _expression("immediate", register, attribute(2 | NESTED, data))


def _u32(number: int) -> bytes:
    return struct.pack("=I", number)


class Field(NamedTuple):
    """A part of a packet that a rule compares, or looks up in a map."""

    expression: str
    selector: tuple[int, ...]
    size: int
    datatype: int  # The number by which `nft` knows how to show a map's keys.

    @property
    def words(self) -> int:
        return (self.size + 3) // 4

    def load(self, register: int = _REGISTER) -> Rule:
        return _expression(self.expression, register, *self.selector)

    def within(self, wanted: Address | Prefix) -> Rule:
        if isinstance(wanted, Address):
            return self.load() + _compare(wanted.packed)
        return self.load() + _mask(wanted.netmask.packed) + _compare(wanted.network_address.packed)


SADDR = {
    4: Field("payload", (_NETWORK_HEADER, 12, 4), 4, 7),
    6: Field("payload", (_NETWORK_HEADER, 8, 16), 16, 8),
}
DADDR = {
    4: Field("payload", (_NETWORK_HEADER, 16, 4), 4, 7),
    6: Field("payload", (_NETWORK_HEADER, 24, 16), 16, 8),
}
L4PROTO = Field("meta", (_META_L4PROTO,), 1, 12)
DPORT = Field("payload", (_TRANSPORT_HEADER, 2, 2), 2, 13)


def ip(
    version: int, *, saddr: Address | Prefix | None = None, daddr: Address | Prefix | None = None
) -> Rule:
    """Match a packet of this family, and its addresses if they are given."""
    rule = _expression("meta", _REGISTER, _META_NFPROTO) + _compare(bytes([FAMILIES[version]]))
    if saddr is not None:
        rule += SADDR[version].within(saddr)
    if daddr is not None:
        rule += DADDR[version].within(daddr)
    return rule


def dport(protocol: int, port: int, *, before_nat: bool = False) -> Rule:
    load = DPORT.load()
    if before_nat:
        load = _expression("ct", _REGISTER, _CT_PROTO_DST, attribute(3, b"\0"))
    return L4PROTO.load() + _compare(bytes([protocol])) + load + _compare(port.to_bytes(2))


def has_mark(bits: int) -> Rule:
    return _expression("meta", _REGISTER, _META_MARK) + _mask(_u32(bits)) + _compare(_u32(bits))


def was_dnated() -> Rule:
    status = _expression("ct", _REGISTER, _CT_STATUS)
    return status + _mask(_u32(_STATUS_DNAT)) + _compare(_u32(0), _NOT_EQUAL)


def not_from_mac(mac: bytes) -> Rule:
    return _expression("payload", _REGISTER, _LINK_HEADER, 6, 6) + _compare(mac, _NOT_EQUAL)


def from_a_bridge() -> Rule:
    return _expression("meta", _REGISTER, _META_IIFKIND) + _compare(b"bridge".ljust(16, b"\0"))


def to_local_address(*, of_incoming_link: bool = False) -> Rule:
    flags = _FIB_DADDR | (_FIB_IIF if of_incoming_link else 0)
    return _expression("fib", _REGISTER, _FIB_ADDRESS_TYPE, flags) + _compare(_u32(_LOCAL))


def vmap(name: str, key: Sequence[Field]) -> Rule:
    """Look these fields up in a map, and jump to the chain that it gives."""
    rule, register = b"", _FIRST_WORD
    for field in key:
        rule += field.load(register)
        register += field.words
    registers = be32_attribute(2, _REGISTER), be32_attribute(3, _VERDICT_REGISTER)
    return rule + _expression("lookup", text_attribute(1, name), *registers)


def jump(chain: str) -> Rule:
    return _immediate(_VERDICT_REGISTER, verdict(JUMP, chain))


RETURN = _immediate(_VERDICT_REGISTER, verdict(_RETURN))
DROP = _immediate(_VERDICT_REGISTER, verdict(_DROP))
MASQUERADE = _expression("masq")
MASQUERADE_FULLY_RANDOM = _expression("masq", _FULLY_RANDOM)


def snat(address: Address) -> Rule:
    nat = _expression("nat", _SNAT, FAMILIES[address.version], _REGISTER)
    return _immediate(_REGISTER, value(address.packed)) + nat


def dnat(address: Address, port: int) -> Rule:
    to = _immediate(_REGISTER, value(address.packed))
    to += _immediate(_SECOND_REGISTER, value(port.to_bytes(2)))
    of_port = be32_attribute(5, _SECOND_REGISTER), be32_attribute(7, _PORT_IS_GIVEN)
    return to + _expression("nat", _DNAT, FAMILIES[address.version], _REGISTER, *of_port)
