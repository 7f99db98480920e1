"""Which interface and address lead to other nodes, for one address family."""

import logging
import re
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple, Protocol

from cni.config import Address
from cni.endpoint import LinuxLink
from flannel.errors import FlannelError, SetupError
from flannel.model.lease import Claim, other_family
from flannel.model.options import Options
from hns import IpHelper

log = logging.getLogger(__name__)

# Our VTEPs, host-gw's endpoint on Windows, and the link that has kube-proxy's Service addresses.
_POD_NETWORK_DEVICE = re.compile(r"flannel(-v6)?\.\d+|vEthernet \(.*_ep\)( \d+)?|kube-ipvs0")
_SWITCH_ADAPTER = re.compile(r"vEthernet \((.*)\)(?: \d+)?")
_NOTHING_KNOWN = Claim()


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
    # The addresses that were added in the way that keepalived and kube-vip add theirs.
    floating: Callable[[], set[Address]] = set
    # The links that hold addresses and lead nowhere, such as lo.
    dead_ends: Callable[[], set[int]] = set


class Underlay(NamedTuple):
    name: str
    ifindex: int
    mtu: int
    address: Address
    public_ip: Address  # Where peers send; it differs from `address` behind NAT.


def windows_host(helper: IpHelper) -> Host:
    return Host(helper.adapters, partial(_windows_default_ifindex, helper))


def this_host() -> Host:
    if sys.platform == "win32":
        return windows_host(IpHelper())
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        from vxlan import adapters

        return Host(
            adapters.adapters, adapters.default_route_ifindex, adapters.floating, adapters.dead_ends
        )


class Locator:
    """Applies one rule at start-up, after a restart and when addresses change.

    The interface is chosen once, and is then followed by its address, or else by its name:
    choosing anew while a link is down could move the node to another network. The address is
    the best that this interface has, and the one in use stays the best while it does not float.
    """

    def __init__(self, host: Host, options: Options, version: int) -> None:
        self._host, self._options, self._version = host, options, version
        self._last: Underlay | None = None
        self._chosen_for: Address | None = None
        self._named: Address | None = None  # By a flag.
        self._first: Address | None = None  # The node returns to it if it comes back.
        self._floated: set[Address] = set()

    def locate(
        self, preferred_ip: Address | None = None, claim: Claim = _NOTHING_KNOWN
    ) -> Underlay:
        """`preferred_ip` takes the place of the public IP's flag. `claim` is this node's."""
        options, last = self._options, self._last
        public_ip = preferred_ip or (
            options.public_ip if self._version == 4 else options.public_ipv6
        )
        present = [a for a in self._host.adapters() if not _POD_NETWORK_DEVICE.fullmatch(a.name)]
        if last is None or self._chosen_for != public_ip:
            last, in_use = None, claim.public_ip
            candidates = list(self._candidates(present, public_ip, claim))
        else:
            is_back = any(self._first in each.addresses for each in present)
            in_use = self._first if is_back else last.address
            candidates = [(each, self._named) for each in present if in_use in each.addresses]
            candidates += [(each, self._named) for each in present if _is_named(each, last.name)]
        for adapter, named in candidates:
            if address := self._best_address(adapter, (named, public_ip), in_use, claim):
                found = Underlay(
                    adapter.name, adapter.ifindex, adapter.mtu, address, public_ip or address
                )
                if not last or (found.name, address) != (last.name, last.address):
                    log.info("reaching other nodes over %s (%s)", found.name, address)
                self._first = self._first if last else address
                self._last, self._chosen_for, self._named = found, public_ip, named
                return found
        if last:
            raise FlannelError(f"waiting for {last.name} to have an address; it had {last.address}")
        raise self._nothing_found(present, [adapter for adapter, _ in candidates])

    def _best_address(
        self,
        adapter: Adapter,
        asked_for: Sequence[Address | None],
        in_use: Address | None,
        claim: Claim,
    ) -> Address | None:
        held = self._addresses(adapter)
        if asked := [each for each in asked_for if each in held]:
            return asked[0]
        held = [each for each in held if not each.is_link_local]
        floating = self._host.floating().intersection(held)
        if floating != set(held):
            self._floated = floating
        # Alone on its link such an address is the host's own, unless we saw it float.
        floating &= self._floated
        internal = set(claim.internal_ips).intersection(held)
        if internal <= floating:  # The Node is known by no other, so it only looks floating.
            floating -= internal
        lasting = (each for each in held if each not in floating)
        return min(lasting, key=lambda a: (a != in_use, a not in claim.internal_ips), default=None)

    def _candidates(
        self, present: Sequence[Adapter], public_ip: Address | None, claim: Claim
    ) -> Iterator[tuple[Adapter, Address | None]]:
        """In upstream's order, each with the address that a flag named, of either family."""
        options = self._options
        versions = (self._version, other_family(self._version))
        defaults = [self._host.default_ifindex(version) for version in versions]
        # The pods' bridge is ours, unless the host's own traffic leaves by it.
        usable = [a for a in present if a.name != LinuxLink().bridge or a.ifindex in defaults]

        def holding(test: Callable[[Address], object]) -> Iterator[tuple[Adapter, Address]]:
            return ((each, a) for each in usable for a in each.addresses if test(a))

        for wanted in options.iface:
            yield from holding(_parsed(wanted).__eq__) if _parsed(wanted) else ()
            yield from ((each, None) for each in present if _is_named(each, wanted))
        for pattern in map(re.compile, options.iface_regex):
            for adapter, _ in holding(lambda address: pattern.search(str(address))):  # noqa: B023
                matching = [each for each in adapter.addresses if pattern.search(str(each))]
                yield adapter, min(matching, key=self._host.floating().__contains__)
            yield from ((each, None) for each in usable if pattern.search(each.name))
        if options.iface_can_reach:
            source = _source_towards(options.iface_can_reach)
            yield from holding(lambda address: address == source)
        if options.iface or options.iface_regex or options.iface_can_reach:
            return
        yield from holding(lambda address: address == public_ip)
        yield from holding(lambda address: address in (options.public_ip, options.public_ipv6))
        likely = [each for index in defaults for each in usable if each.ifindex == index]
        if not (public_ip or claim.overwrite_ip):  # The way through NAT is the default route.
            dead_ends = self._host.dead_ends() if claim.internal_ips else set()
            internal = (a for ip in claim.internal_ips for a in usable if ip in a.addresses)
            likely = [*(each for each in internal if each.ifindex not in dead_ends), *likely]
        # A node that works stays where it is, as after an upgrade or a swap from Go's flanneld.
        likely.sort(key=lambda each: claim.public_ip not in each.addresses)
        yield from ((each, None) for each in likely)

    def _nothing_found(self, present: Sequence[Adapter], matched: list[Adapter]) -> FlannelError:
        options, family = self._options, f"IPv{self._version}"
        asked = [
            *(f"--iface {each}" for each in options.iface),
            *(f"--iface-regex {each}" for each in options.iface_regex),
            *(f"--iface-can-reach {each}" for each in filter(None, [options.iface_can_reach])),
        ]
        usable = [each for each in present if self._addresses(each)]
        if not asked:  # An adapter that is still asking DHCP has no default route either.
            matched += [a for a in usable if all(ip.is_link_local for ip in self._addresses(a))]
        if matched:
            return FlannelError(f"waiting for {matched[0].name} to have an {family} address")
        problem = f"no interface with an {family} address has a default route, so pass --iface"
        if asked:
            problem = f"{', '.join(asked)} matches no interface with an {family} address"
        choices = ", ".join(f"{each.name} ({self._addresses(each)[0]})" for each in usable)
        return SetupError(f"{problem}; this host has: {choices or 'none'}")

    def _addresses(self, adapter: Adapter) -> list[Address]:
        return [address for address in adapter.addresses if address.version == self._version]


def _windows_default_ifindex(helper: IpHelper, version: int) -> int | None:
    """host-gw's own endpoint has a default route too, which Windows may think the best."""
    best = helper.default_ifindex()
    ours = {each.ifindex for each in helper.adapters() if _POD_NETWORK_DEVICE.fullmatch(each.name)}
    if best not in ours:
        return best
    defaults = (route for route in helper.routes() if str(route.destination) == "0.0.0.0/0")
    others = sorted((r.metric, r.ifindex) for r in defaults if r.ifindex not in ours)
    return others[0][1] if others else None


def _is_named(adapter: Adapter, name: str) -> bool:
    return _nic(adapter.name) == _nic(name)


def _nic(name: str) -> str:
    """Once HNS has built its switch, the address lives on an adapter named after the NIC."""
    return match[1] if (match := _SWITCH_ADAPTER.fullmatch(name)) else name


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
