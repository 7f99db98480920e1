"""The address ranges of a host-local config."""

from collections.abc import Iterator
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_interface
from itertools import pairwise
from typing import NamedTuple

from cni.config import Address, Field, Prefix
from cni.errors import ConfigError
from cni.result import IpConfig

MOST_RANGES = 1024  # Each set costs files, and finding an address's range is a search.


class Range(NamedTuple):
    subnet: Prefix
    first: Address
    last: Address
    gateway: Address

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    def holds(self, address: Address) -> bool:
        return address in self.subnet and int(self.first) <= int(address) <= int(self.last)


class RangeSet:
    """Ranges of one family, from which each attachment gets one address."""

    def __init__(self, ranges: list[Range]) -> None:
        self.ranges = ranges
        self.version = ranges[0].subnet.version

    def __str__(self) -> str:
        return ", ".join(map(str, self.ranges))

    def __contains__(self, address: Address) -> bool:
        return any(span.holds(address) for span in self.ranges)

    def ip_config(self, address: Address) -> IpConfig:
        span = next(span for span in self.ranges if span.holds(address))
        return IpConfig(ip_interface((address, span.subnet.prefixlen)), span.gateway)

    def candidates(self, after: Address | None) -> Iterator[Address]:
        """Each address once, from just past `after`, so that a freed one rests the longest."""
        spans = [(int(span.first), int(span.last)) for span in self.ranges]
        for index, span in enumerate(self.ranges):
            if after is not None and span.holds(after):
                rest, start = (int(after) + 1, int(span.last)), (int(span.first), int(after))
                spans = [rest, *spans[index + 1 :], *spans[:index], start]
        gateways = {span.gateway for span in self.ranges}
        make_address = IPv4Address if self.version == 4 else IPv6Address
        for first, last in spans:
            for number in range(first, last + 1):
                if (address := make_address(number)) not in gateways:
                    yield address


@lru_cache(maxsize=4)
def parse(config: Field) -> list[RangeSet]:
    """The sets in upstream's order, which numbers the last_reserved_ip files."""
    ipam = config["ipam"].required()
    sets = [_parse_set(field) for field in config["runtimeConfig"]["ipRanges"].items(MOST_RANGES)]
    if ipam["subnet"]:
        sets.append(RangeSet([_parse_range(ipam)]))
    sets += [_parse_set(field) for field in ipam["ranges"].items(MOST_RANGES)]
    if not sets:
        raise ipam.error('give a "subnet" or "ranges" to allocate from')
    spans = [span for each in sets for span in each.ranges]
    if len(spans) > MOST_RANGES:
        raise ipam.error(f"{len(spans):,} ranges are more than the limit of {MOST_RANGES:,}")
    spans.sort(key=lambda span: (span.first.version, int(span.first)))
    for one, other in pairwise(spans):
        if one.holds(other.first):
            raise ConfigError(f"ipam: the ranges {one} and {other} overlap")
    return sets


def _parse_set(field: Field) -> RangeSet:
    ranges = [_parse_range(item) for item in field.items(MOST_RANGES)]
    if not ranges:
        raise field.error("a range set cannot be empty")
    if len({span.subnet.version for span in ranges}) > 1:
        raise field.error("a range set cannot mix IPv4 and IPv6; give each its own set")
    return RangeSet(ranges)


def _parse_range(field: Field) -> Range:
    subnet = field["subnet"].subnet()
    if subnet.max_prefixlen - subnet.prefixlen < 2:
        raise field["subnet"].error(f"{subnet} is too small to allocate from")
    first = _inside(subnet, field["rangeStart"], subnet[1])
    last = _inside(subnet, field["rangeEnd"], subnet[-2 if subnet.version == 4 else -1])
    if int(first) > int(last):
        raise field["rangeEnd"].error(f"{last} comes before rangeStart {first}")
    gateway = field["gateway"].optional_address() or subnet[1]
    if gateway.version != subnet.version:
        raise field["gateway"].error(f"{gateway} is not of the same family as {subnet}")
    return Range(subnet, first, last, gateway)


def _inside(subnet: Prefix, field: Field, default: Address) -> Address:
    address = field.optional_address() or default
    if address not in subnet:
        raise field.error(f"{address} is outside the subnet {subnet}")
    return address
