"""A selftest's HNS calls as a file that is safe to publish. `hns.testing.replay` reads it."""

import json
import os
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_interface
from typing import Any
from uuid import UUID

import hns
from cni.config import Address
from flannel.tools.selftest.scratch import RANGE
from hns.native import Exchange

FORMAT = 1

_STAND_INS: dict[int, Address] = {4: IPv4Address("100.64.0.0"), 6: IPv6Address("2001:db8::")}
_MAC = r"(?i)(?<![0-9a-f])[0-9a-f]{2}([:-])(?:[0-9a-f]{2}\1){4}[0-9a-f]{2}(?![0-9a-f])"
_IPV6 = r"(?i)(?<![0-9a-z])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{0,4}(?:/\d+)?"
_IPV4 = r"(?<!\d)(?:\d{1,3}\.){3}\d{1,3}(?:/\d+)?"
_DOMAIN_KEYS = ("dnssuffix", "dnsdomain", "domain", "search", "hostname")


class Anonymiser:
    """Replaces host names, domains, addresses and MACs. Equal values get equal stand-ins."""

    def __init__(self, host_names: Iterable[str]) -> None:
        names = sorted(filter(None, host_names), key=len, reverse=True)
        self._names = "|".join(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])" for name in names)
        self._numbers: dict[object, int] = {}

    def cleaned(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.cleaned(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self.cleaned(each, key) for each in value]
        if not isinstance(value, str):
            return value
        if key.lower() in _DOMAIN_KEYS:
            return re.sub(r"[^,]+", self._domain, value)
        value = re.sub(_IPV4, self._address, value)
        value = re.sub(_IPV6, self._address, value)
        value = re.sub(_MAC, self._mac, value)
        if not self._names or key == "Type" or _is_guid(value):
            return value
        return re.sub(self._names, "host", value, flags=re.IGNORECASE)

    def _number(self, value: object) -> int:
        return self._numbers.setdefault(value, len(self._numbers) + 1)

    def _domain(self, found: re.Match[str]) -> str:
        is_ours = found[0] in ("a.test", "b.test")
        return found[0] if is_ours else f"domain{self._number(found[0].lower())}.test"

    def _mac(self, found: re.Match[str]) -> str:
        number = self._number(found[0].lower().replace("-", ":"))
        return (b"\2\0" + number.to_bytes(4)).hex(found[1]).upper()

    def _address(self, found: re.Match[str]) -> str:
        try:
            written = ip_interface(found[0])
        except ValueError:
            return found[0]
        if written.ip.is_unspecified or written.ip in RANGE:
            return found[0]
        stand_in = _STAND_INS[written.version] + self._number(written.ip)
        if "/" not in found[0]:
            return str(stand_in)
        return str(ip_interface((stand_in, written.network.prefixlen)).network)


def render(
    exchanges: Sequence[Exchange], version: hns.Version, adapter: str, address: Address | None
) -> bytes:
    """`adapter` and `address` are the host's way out, before the first call."""
    name = socket.gethostname()
    names = {name, *name.split(".", 1), *map(os.environ.get, ("COMPUTERNAME", "USERDNSDOMAIN"))}
    anonymiser = Anonymiser(each for each in names if each)
    document = {
        "format": FORMAT,
        "hnsVersion": list(version),
        "adapter": anonymiser.cleaned(adapter),
        "address": anonymiser.cleaned(str(address or "")),
        "calls": [
            {
                "function": each.function,
                "inputs": anonymiser.cleaned(list(map(_as_json, each.inputs))),
                "hresult": each.hresult,
                "output": anonymiser.cleaned(_as_json(each.output)),
                "error": anonymiser.cleaned(_as_json(each.error)),
            }
            for each in exchanges
        ],
    }
    return json.dumps(document, indent=1).encode()


def _as_json(value: str | UUID | int | None) -> Any:
    """A JSON text is parsed, so that no escape hides a name."""
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _is_guid(text: str) -> bool:
    with suppress(ValueError):
        return UUID(text) is not None
    return False
