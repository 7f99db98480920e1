"""HNS's objects."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any, Self, TypeVar
from uuid import UUID

from hns.document import NO_ID, Document, member, wire, wire_list

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network

_T = TypeVar("_T")
_REMOTE = 1
_ATTACHED = (2, 3)  # An endpoint's states: attached, and shared.


def _guid(text: str) -> UUID | None:
    guid = UUID(text)
    return guid if guid.int else None


@dataclass
class Policy(Document):
    """A network, subnet or endpoint policy. `settings` uses HNS's own key names."""

    type: str = wire("Type", str, "")
    settings: dict[str, Any] = field(
        default_factory=dict, metadata={"key": "Settings", "parse": dict}
    )

    def to_json(self) -> dict[str, Any]:
        # HostRoute has no settings, and is sent with empty ones.
        return {**super().to_json(), "Settings": self.settings}


def _of_type(policies: Iterable[Policy], policy_type: str) -> list[Policy]:
    return [policy for policy in policies if policy.type.lower() == policy_type.lower()]


def _setting(policies: Iterable[Policy], policy_type: str, key: str) -> Any:
    return next((member(policy.settings, key) for policy in _of_type(policies, policy_type)), None)


def _if_readable(parse: Callable[[str], _T], value: Any) -> _T | None:
    with suppress(ValueError):
        return parse(str(value)) if value not in (None, "") else None
    return None


@dataclass(kw_only=True)
class Route(Document):
    next_hop: Address | None = wire("NextHop", ip_address)
    destination: Prefix | None = wire("DestinationPrefix", ip_network)
    metric: int = wire("Metric", int, 0)

    @classmethod
    def default(cls, gateway: Address) -> Self:
        return cls(next_hop=gateway, destination=ip_network((type(gateway)(0), 0)))


def _gateway(routes: Iterable[Route]) -> Address | None:
    defaults = (r for r in routes if r.destination and r.destination.prefixlen == 0)
    return next((route.next_hop for route in defaults if route.next_hop), None)


@dataclass(kw_only=True)
class Dns(Document):
    domain: str = wire("Domain", str, "")
    search: list[str] = wire_list("Search", str)
    servers: list[str] = wire_list("ServerList", str)
    options: list[str] = wire_list("Options", str)


@dataclass(kw_only=True)
class Subnet(Document):
    prefix: Prefix | None = wire("IpAddressPrefix", ip_network)
    routes: list[Route] = wire_list("Routes", Route.from_json)
    policies: list[Policy] = wire_list("Policies", Policy.from_json)

    @property
    def gateway(self) -> Address | None:
        return _gateway(self.routes)

    @property
    def vni(self) -> int | None:
        return _if_readable(int, _setting(self.policies, "VSID", "IsolationId"))


@dataclass(kw_only=True)
class Ipam(Document):
    type: str = wire("Type", str, "Static")
    subnets: list[Subnet] = wire_list("Subnets", Subnet.from_json)


@dataclass(kw_only=True)
class NetworkSummary(Document):
    """A network as the v1 API describes it."""

    id: UUID = wire("ID", UUID, NO_ID)
    name: str = wire("Name", str, "")
    management_ip: Address | None = wire("ManagementIP", ip_address)
    router_mac: str = wire("DrMacAddress", str, "")


@dataclass(kw_only=True)
class Network(Document):
    """An HNS network, as the v2 API describes it."""

    id: UUID = wire("ID", UUID, NO_ID)
    name: str = wire("Name", str, "")
    type: str = wire("Type", str, "NAT")  # HNS omits zero values, and NAT is type zero.
    ipams: list[Ipam] = wire_list("Ipams", Ipam.from_json)
    policies: list[Policy] = wire_list("Policies", Policy.from_json)
    dns: Dns | None = wire("Dns", Dns.from_json)
    flags: int = wire("Flags", int, 0)
    # The client fills this in if v2 leaves out the host's address or the router's MAC.
    summary: NetworkSummary = field(default_factory=NetworkSummary, repr=False)

    @property
    def subnets(self) -> list[Subnet]:
        return [subnet for ipam in self.ipams for subnet in ipam.subnets]

    @property
    def provider_address(self) -> Address | None:
        """The host's address on this network. HNS fills it in some time after creation."""
        address = _setting(self.policies, "ProviderAddress", "ProviderAddress")
        return _if_readable(ip_address, address) or self.summary.management_ip

    @property
    def router_mac(self) -> str | None:
        """An overlay's distributed router, which is the VTEP that other nodes send to."""
        mac = _if_readable(str, _setting(self.policies, "DrMacAddress", "Address"))
        return mac or self.summary.router_mac or None

    def policies_of(self, policy_type: str) -> list[Policy]:
        return _of_type(self.policies, policy_type)


@dataclass(kw_only=True)
class IpConfig(Document):
    address: Address | None = wire("IpAddress", ip_address)
    prefix_length: int = wire("PrefixLength", int, 0)


@dataclass(kw_only=True)
class Endpoint(Document):
    """An HNS endpoint, as the v2 API describes it: a pod's port, or a remote pod's entry."""

    id: UUID = wire("ID", UUID, NO_ID)
    name: str = wire("Name", str, "")
    network_id: UUID | None = wire("HostComputeNetwork", _guid)
    namespace_id: UUID | None = wire("HostComputeNamespace", _guid)
    ip_configs: list[IpConfig] = wire_list("IpConfigurations", IpConfig.from_json)
    mac: str = wire("MacAddress", str, "")
    routes: list[Route] = wire_list("Routes", Route.from_json)
    policies: list[Policy] = wire_list("Policies", Policy.from_json)
    dns: Dns | None = wire("Dns", Dns.from_json)
    flags: int = wire("Flags", int, 0)

    @classmethod
    def remote(
        cls, network_id: UUID, address: Address, mac: str, node: Address, *, name: str = ""
    ) -> Self:
        """A pod on another node of an overlay, which is at the address `node`."""
        return cls(
            name=name,
            network_id=network_id,
            ip_configs=[IpConfig(address=address)],
            mac=mac,
            policies=[Policy("ProviderAddress", {"ProviderAddress": str(node)})],
            flags=_REMOTE,
        )

    @property
    def is_remote(self) -> bool:
        return bool(self.flags & _REMOTE)

    @property
    def gateway(self) -> Address | None:
        return _gateway(self.routes)

    def policies_of(self, policy_type: str) -> list[Policy]:
        return _of_type(self.policies, policy_type)


@dataclass(kw_only=True)
class EndpointSummary(Document):
    """An endpoint as the v1 API lists it."""

    id: UUID = wire("ID", UUID, NO_ID)
    name: str = wire("Name", str, "")
    network_id: UUID | None = wire("VirtualNetwork", _guid)
    ipv4: IPv4Address | None = wire("IPAddress", IPv4Address)
    ipv6: IPv6Address | None = wire("IPv6Address", IPv6Address)
    is_remote: bool = wire("IsRemoteEndpoint", bool, False)
    mac: str = wire("MacAddress", str, "")
    ipv4_gateway: IPv4Address | None = wire("GatewayAddress", IPv4Address)
    ipv6_gateway: IPv6Address | None = wire("GatewayAddressV6", IPv6Address)
    dns_servers: str = wire("DNSServerList", str, "")
    dns_search: str = wire("DNSSuffix", str, "")
    dns_domain: str = wire("DNSDomain", str, "")
    containers: list[str] = wire_list("SharedContainers", str)

    @property
    def is_attached(self) -> bool:
        """Whether a container, a namespace or the host has this endpoint."""
        namespace = _if_readable(_guid, member(member(self.extra, "Namespace"), "ID"))
        return bool(self.containers or namespace) or member(self.extra, "State") in _ATTACHED

    @property
    def addresses(self) -> list[Address]:
        return [address for address in (self.ipv4, self.ipv6) if address]

    def as_endpoint(self) -> Endpoint:
        """Convert to a v2 endpoint, without policies or namespace."""
        servers, search = (
            list(filter(None, joined.split(","))) for joined in (self.dns_servers, self.dns_search)
        )
        return Endpoint(
            id=self.id,
            name=self.name,
            network_id=self.network_id,
            ip_configs=[IpConfig(address=address) for address in self.addresses],
            mac=self.mac,
            routes=[Route.default(hop) for hop in (self.ipv4_gateway, self.ipv6_gateway) if hop],
            dns=Dns(domain=self.dns_domain, search=search, servers=servers),
            flags=_REMOTE if self.is_remote else 0,
        )


@dataclass(kw_only=True)
class Namespace(Document):
    id: UUID = wire("ID", UUID, NO_ID)
    type: str = wire("Type", str, "Host")
    resources: list[dict[str, Any]] = wire_list("Resources", dict)

    @property
    def endpoint_ids(self) -> list[UUID]:
        endpoints = (member(r, "Data") for r in self.resources if member(r, "Type") == "Endpoint")
        return [guid for data in endpoints if (guid := _if_readable(UUID, member(data, "ID")))]

    @property
    def is_hosts_own(self) -> bool:
        return self.type.lower() == "hostdefault"


@dataclass(kw_only=True)
class LoadBalancerPort(Document):
    protocol: int = wire("Protocol", int, 0)
    internal_port: int = wire("InternalPort", int, 0)
    external_port: int = wire("ExternalPort", int, 0)
    distribution: int = wire("DistributionType", int, 0)
    flags: int = wire("Flags", int, 0)


@dataclass(kw_only=True)
class LoadBalancer(Document):
    id: UUID = wire("ID", UUID, NO_ID)
    endpoint_ids: list[UUID] = wire_list("HostComputeEndpoints", UUID)
    source_vip: Address | None = wire("SourceVIP", ip_address)
    frontend_vips: list[Address] = wire_list("FrontendVIPs", ip_address)
    ports: list[LoadBalancerPort] = wire_list("PortMappings", LoadBalancerPort.from_json)
    flags: int = wire("Flags", int, 0)
