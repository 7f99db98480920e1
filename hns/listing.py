"""The list of all endpoints, decoded only as far as the caller needs it."""

from _socket import AF_INET, AF_INET6, inet_pton  # `socket` is slow to import.
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from hns.document import shaped
from hns.schema import Address, EndpointSummary
from hns.v1 import V1, endpoint_summary

_ADDRESS_KEYS = (("IPAddress", AF_INET, IPv4Address), ("IPv6Address", AF_INET6, IPv6Address))


class EndpointListing:
    """Every endpoint at one moment, from one HNS call.

    kube-proxy makes a remote endpoint for each pod behind a Service, so there can be thousands.
    Most callers need nothing of those, or only their addresses.
    """

    def __init__(self, v1: V1) -> None:
        listed = shaped("HNSCall", v1.call("GET", "/endpoints/") or [], list)
        self._entries = [shaped("HNSCall", entry, dict) for entry in listed]
        self._keys: set[str] = set().union(*self._entries)

    def every(self) -> list[EndpointSummary]:
        return [endpoint_summary(entry) for entry in self._entries]

    def local(self) -> list[EndpointSummary]:
        entries = self._entries
        for key in self._spellings("IsRemoteEndpoint"):
            entries = [entry for entry in entries if not entry.get(key)]
        return [endpoint_summary(entry) for entry in entries]

    def named(self, name: str) -> list[EndpointSummary]:
        keys = self._spellings("Name")
        return [endpoint_summary(e) for key in keys for e in self._entries if e.get(key) == name]

    def addresses(self) -> set[Address]:
        """Those of local and remote endpoints, on every network."""
        found: set[Address] = set()
        for key, family, kind in _ADDRESS_KEYS:
            for text in self._values(key):
                try:
                    found.add(kind(inet_pton(family, text)))  # Faster than ipaddress's own parser.
                except (OSError, TypeError, ValueError):
                    continue  # Another program's odd endpoint must not fail the listing.
        return found

    def _values(self, key: str) -> Iterator[Any]:
        return (entry[k] for k in self._spellings(key) for entry in self._entries if k in entry)

    def _spellings(self, key: str) -> list[str]:
        """Keys match in any case, as in hcsshim."""
        return [each for each in self._keys if each.lower() == key.lower()]
