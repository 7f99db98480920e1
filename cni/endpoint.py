"""What a config asks for, in terms that belong to neither system."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from cni.config import Address, InterfaceAddress, Prefix
from cni.result import Dns
from vxlan.port_mapping import PortMapping

if TYPE_CHECKING:
    import hns

Kind = Literal["bridge", "overlay"]


class Nat(NamedTuple):
    """Masquerade everything but the exceptions."""

    exceptions: Sequence[Prefix] = ()
    excepts_own_subnet: bool = False
    hns_settings: Mapping[str, Any] = {}

    def exceptions_for(self, addresses: Sequence[InterfaceAddress]) -> list[Prefix]:
        own = [address.network for address in addresses] if self.excepts_own_subnet else []
        return add_exceptions(self.exceptions, own)


class RoutePolicy(NamedTuple):
    destination: Prefix
    next_hop: Address | None
    need_encap: bool


class LinuxLink(NamedTuple):
    bridge: str = "cni0"
    mtu: int = 0
    is_gateway: bool = True
    default_route: bool = True
    hairpin: bool = True
    force_address: bool = False
    mac: bytes = b""
    serves_localhost: bool = False  # Whether host ports are open on 127.0.0.0/8 too.


class HnsPort(NamedTuple):
    # Whose gateway a pod gets: the HNS network's, IPAM's, or the host's own endpoint at .2.
    gateway: Literal["network", "ipam", "host"] = "network"
    forces_host_gateway: bool = False  # Also when HNS assigns the address.
    given_gateways: Sequence[Address] = ()  # They come before IPAM's.
    fallback_gateways: Sequence[Address] = ()
    derives_mac: bool = False
    reports_ifname: bool = False
    routes_mapped_ports_locally: bool = False
    allows_mapped_ports: bool = False


class Endpoint(NamedTuple):
    """What a config asks for one pod's interface. Each system's plan is made from this."""

    kind: Kind
    link: LinuxLink
    dns: Dns
    mac_prefix: bytes
    nat: Nat | None = None
    route_policies: Sequence[RoutePolicy] = ()
    port_mappings: Sequence[PortMapping] = ()
    provider_addresses: Sequence[Address] = ()
    loopback_dsr: bool = False
    hns_policies: Sequence["hns.Policy"] = ()  # Those that only HNS understands.
    port: HnsPort = HnsPort()

    def mac_for(self, address: Address) -> bytes:
        """Derive a MAC from an address. It stays the same from pod to pod, so ARP caches hold."""
        return self.mac_prefix + address.packed[-4:]


def add_exceptions(exceptions: Sequence[Prefix], more: Sequence[Prefix]) -> list[Prefix]:
    """The exceptions as written, and then those of `more` that they do not cover."""
    return [*exceptions, *(p for p in more if not any(covers(e, p) for e in exceptions))]


def covers(outer: Prefix, inner: Prefix) -> bool:
    return inner.prefixlen >= outer.prefixlen and inner.network_address in outer
