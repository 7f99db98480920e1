"""Addresses of both families as numbers on one line, which are cheap to keep, sort and compare."""

import re
import socket
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network, summarize_address_range

from cni.config import Address, Prefix

Ranges = tuple[tuple[int, int], ...]  # First and last of each. Sorted, and none touches another.

_IPV6 = 1 << 128  # Added to every IPv6 address.
EVERYWHERE: Ranges = ((0, (1 << 32) - 1), (_IPV6, 2 * _IPV6 - 1))


def number(address: Address) -> int:
    return int(address) if address.version == 4 else _IPV6 + int(address)


def address(value: int) -> Address:
    return IPv4Address(value) if value < _IPV6 else IPv6Address(value - _IPV6)


def version(value: int) -> int:
    return 4 if value < _IPV6 else 6


def packed(value: int) -> bytes:
    return value.to_bytes(4) if value < _IPV6 else (value - _IPV6).to_bytes(16)


def spelled(value: int) -> str:
    return spelled_bytes(packed(value))


def spelled_bytes(raw: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(raw) == 4 else socket.AF_INET6, raw)


def parse(text: str) -> int:
    return number(ip_address(_without_leading_zeros(text)))


def parse_range(cidr: str) -> tuple[int, int]:
    """Host bits are masked, as Kubernetes does."""
    return span(ip_network(_without_leading_zeros(cidr), strict=False))


def span(prefix: Prefix) -> tuple[int, int]:
    return number(prefix.network_address), number(prefix.broadcast_address)


def holds(ranges: Iterable[tuple[int, int]], value: int) -> bool:
    return any(first <= value <= last for first, last in ranges)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    found: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if found and first <= found[-1][1] + 1:
            found[-1] = (found[-1][0], max(last, found[-1][1]))
        else:
            found.append((first, last))
    return tuple(found)


def without(whole: tuple[int, int], holes: Iterable[tuple[int, int]]) -> Ranges:
    (start, end), found = whole, []
    for first, last in merged(holes):
        found.append((start, min(first - 1, end)))
        start = max(start, last + 1)
    return tuple((first, last) for first, last in (*found, (start, end)) if first <= last)


def as_cidrs(ranges: Ranges) -> Iterator[str]:
    """A single address has no length."""
    for first, last in ranges:
        if first == last:
            yield spelled(first)
        else:
            for prefix in summarize_address_range(address(first), address(last)):
                yield str(prefix if prefix.num_addresses > 1 else prefix.network_address)


def _without_leading_zeros(text: str) -> str:
    """Kubernetes has accepted 010.0.0.1, and reads it as decimal."""
    return re.sub(r"\b0+(?=\d)", "", text)
