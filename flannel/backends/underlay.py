"""The host's interface to other nodes, for one address family."""

import logging
import re
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Protocol

from cni.config import Address
from flannel.errors import FlannelError, SetupError
from flannel.model.options import Options
from hns import IpHelper

log = logging.getLogger(__name__)


class Adapter(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def ifindex(self) -> int: ...
    @property
    def mtu(self) -> int: ...
    @property
    def addresses(self) -> Sequence[Address]: ...


class Host(NamedTuple):
    adapters: Callable[[], Sequence[Adapter]]
    default_ifindex: Callable[[int], int | None]


class Underlay(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    address: Address
    public_ip: Address  # Where peers send; it differs from `address` behind NAT.


def windows_host(helper: IpHelper) -> Host:
    return Host(helper.adapters, lambda version: helper.default_ifindex())


def this_host() -> Host:
    if sys.platform == "win32":
        return windows_host(IpHelper())
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        from vxlan import adapters

        return Host(adapters.adapters, adapters.default_route_ifindex)


class Locator:
    """Chooses once, and from then on follows that address, or else that interface.

    Choosing anew while a link is down could move the node to another network.
    """

    def __init__(self, host: Host, options: Options, version: int) -> None:
        self._host, self._options, self._version = host, options, version
        self._chosen: tuple[Address | None, Underlay] | None = None
        self._last: Underlay | None = None

    def locate(self, preferred_ip: Address | None = None) -> Underlay:
        """`preferred_ip` takes the place of the public IP's flag."""
        options, present = self._options, self._host.adapters()
        flagged = options.public_ip if self._version == 4 else options.public_ipv6
        public_ip = preferred_ip or flagged
        if self._chosen is None or self._chosen[0] != public_ip:
            self._chosen = (public_ip, self._choose(present, public_ip))
        found = self._follow(present, self._chosen[1], public_ip)
        if not self._last or (found.name, found.address) != (self._last.name, self._last.address):
            log.info("reaching other nodes over %s (%s)", found.name, found.address)
        self._last = found
        return found

    def _follow(
        self, present: Sequence[Adapter], chosen: Underlay, public_ip: Address | None
    ) -> Underlay:
        for adapter in present:
            if chosen.address in adapter.addresses:
                return _underlay(adapter, chosen.address, public_ip)
        for adapter in present:
            others = [each for each in self._addresses(adapter) if not each.is_link_local]
            if others and _is_named(adapter, chosen.name):
                return _underlay(adapter, others[0], public_ip)
        raise FlannelError(f"waiting for {chosen.name} to have an address; it had {chosen.address}")

    def _choose(self, present: Sequence[Adapter], public_ip: Address | None) -> Underlay:
        usable = [adapter for adapter in present if self._addresses(adapter)]
        for adapter, named in self._candidates(usable, public_ip):
            best = min(
                self._addresses(adapter),
                key=lambda each: (each != named, each != public_ip, each.is_link_local),
            )
            return _underlay(adapter, best, public_ip)
        options, family = self._options, f"IPv{self._version}"
        asked = [
            *(f"--iface {each}" for each in options.iface),
            *(f"--iface-regex {each}" for each in options.iface_regex),
            *(f"--iface-can-reach {each}" for each in filter(None, [options.iface_can_reach])),
        ]
        problem = f"no interface with an {family} address has a default route, so pass --iface"
        if asked:
            problem = f"{', '.join(asked)} matches no interface with an {family} address"
        choices = ", ".join(f"{each.name} ({self._addresses(each)[0]})" for each in usable)
        raise SetupError(f"{problem}; this host has: {choices or 'none'}")

    def _candidates(
        self, usable: Sequence[Adapter], public_ip: Address | None
    ) -> Iterator[tuple[Adapter, Address | None]]:
        """In upstream's order, each with the address that named it, of either family."""
        options = self._options

        def holding(test: Callable[[Address], object]) -> Iterator[tuple[Adapter, Address]]:
            return ((each, a) for each in usable for a in each.addresses if test(a))

        for wanted in options.iface:
            yield from holding(_parsed(wanted).__eq__) if _parsed(wanted) else ()
            yield from ((each, None) for each in usable if _is_named(each, wanted))
        for pattern in map(re.compile, options.iface_regex):
            yield from holding(lambda address: pattern.search(str(address)))  # noqa: B023
            yield from ((each, None) for each in usable if pattern.search(each.name))
        if options.iface_can_reach:
            source = _source_towards(options.iface_can_reach)
            yield from holding(lambda address: address == source)
        if not (options.iface or options.iface_regex or options.iface_can_reach):
            yield from holding(lambda address: address == public_ip)
            yield from holding(lambda address: address in (options.public_ip, options.public_ipv6))
            for version in (self._version, 10 - self._version):
                default = self._host.default_ifindex(version)
                yield from ((each, None) for each in usable if each.ifindex == default)

    def _addresses(self, adapter: Adapter) -> list[Address]:
        return [address for address in adapter.addresses if address.version == self._version]


def _underlay(adapter: Adapter, address: Address, public_ip: Address | None) -> Underlay:
    return Underlay(adapter.name, adapter.ifindex, adapter.mtu, address, public_ip or address)


def _is_named(adapter: Adapter, name: str) -> bool:
    # Once HNS has built its switch, the address lives on an adapter named after the NIC.
    return adapter.name in (name, f"vEthernet ({name})") or name == f"vEthernet ({adapter.name})"


def _parsed(text: str) -> Address | None:
    with suppress(ValueError):
        return ip_address(text)
    return None


def _source_towards(target: Address) -> Address | None:
    """Connecting a UDP socket picks a route, and sends nothing."""
    family = socket.AF_INET if target.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(target), 9))
        return _parsed(probe.getsockname()[0])
    return None
