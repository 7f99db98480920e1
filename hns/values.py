"""The values of policies' settings. Each function checks one, and spells it as HNS wants."""

import re
from collections.abc import Callable, Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network, summarize_address_range
from typing import Any

from hns.policies import MATCHES_EVERYTHING, PROTOCOLS, protocol_number
from hns.schema import Policy

Convert = Callable[[Any], Any]

WITH_PORTS = {PROTOCOLS[name] for name in ("tcp", "udp", "sctp")}


def exactly(kind: type) -> Convert:
    def convert(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(f"{value!r} is not of type {kind.__name__}")
        return value

    return convert


def one_of(*choices: str) -> Convert:
    def convert(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return convert


def number(lowest: int, highest: int) -> Convert:
    """HNS reads zero as a setting that was left out, so `lowest` is often 1."""

    def convert(value: Any) -> Any:
        if not lowest <= exactly(int)(value) <= highest:
            raise ValueError(f"{value} is not from {lowest} to {highest}")
        return value

    return convert


port = number(1, 65535)


def address(value: Any) -> str:
    return _without_zone(ip_address(str(value).strip()))


def prefix(value: Any) -> str:
    return _without_zone(ip_network(str(value).strip()))


def _without_zone(value: object) -> str:
    if "%" in str(value):
        raise ValueError(f"{value} has a zone, which HNS does not take")
    return str(value)


def mac(value: Any) -> Any:
    if not re.fullmatch(r"(?i)[0-9a-f]{2}([:-][0-9a-f]{2}){5}", exactly(str)(value)):
        raise ValueError(f"{value!r} is not a MAC like 0e:2a:0a:f4:02:05")
    return value


def protocol_with_ports(value: Any) -> int:
    if (protocol := protocol_number(value)) not in WITH_PORTS:
        raise ValueError(f"{value!r} has no ports; use tcp, udp or sctp")
    return protocol


def items(value: Any) -> list[Any]:
    """One value or many. Some single values can be iterated too."""
    is_single = isinstance(value, str | bytes | range | Mapping | IPv4Network | IPv6Network)
    return list(value) if isinstance(value, Iterable) and not is_single else [value]


def list_of(convert: Convert) -> Convert:
    return lambda value: [convert(item) for item in items(value)]


def joined(value: Any) -> str:
    return ",".join(map(str, items(value)))


def not_empty(convert: Convert) -> Convert:
    def checked(value: Any) -> Any:
        if not (converted := convert(value)):
            raise ValueError(MATCHES_EVERYTHING)
        return converted

    return checked


def _condition(convert: Convert) -> Convert:
    """What a rule matches, joined by commas. HNS takes an empty one, or zero, for no condition."""

    def checked(value: Any) -> str:
        parts: list[Any] = []
        for item in items(value):
            parts += map(str.strip, item.split(",")) if isinstance(item, str) else [item]
        if not parts or any(part is None or not str(part).strip("0") for part in parts):
            raise ValueError(MATCHES_EVERYTHING)
        return joined(map(convert, parts))

    return checked


def _address_term(value: Any) -> str:
    if isinstance(value, Policy) and value.type == "SetPolicy" and value.settings.get("Id"):
        return str(value.settings["Id"])
    if "/" in str(value):
        return prefix(value)
    ends = [ip_address(address(each)) for each in str(value).split("-", 1)]
    if len(ends) == 1:
        if ends[0].is_unspecified:
            raise ValueError(f"{value} is no host's address; for every address, write {value}/0")
        return str(ends[0])
    if ends[0].version != ends[1].version or int(ends[0]) > int(ends[1]):
        raise ValueError(f"{value} is not a range from a lower to a higher address")
    return joined(summarize_address_range(*ends))  # HNS is only known to take prefixes.


def _port_term(value: Any) -> str:
    if isinstance(value, range):
        if not value:
            raise ValueError(MATCHES_EVERYTHING)
        return _port_term(f"{value[0]}-{value[-1]}") if value.step == 1 else str(ports(list(value)))
    if not (found := re.fullmatch(r"([0-9]{1,9})(?: *- *([0-9]{1,9}))?", str(value))):
        raise ValueError(f"{value!r} is not a port, or a range like 8000-8080")
    first, last = int(found[1]), port(int(found[2] or found[1]))
    if first > last:
        raise ValueError(f"{value} is not a range from a lower to a higher port")
    return str(first) if first == last else f"{first}-{last}"


addresses = _condition(_address_term)
ports = _condition(_port_term)
protocols = _condition(protocol_number)
