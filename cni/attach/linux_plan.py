"""What an endpoint comes to on Linux, worked out without touching the kernel."""

from ipaddress import ip_interface, ip_network
from typing import NamedTuple

from cni.config import InterfaceAddress
from cni.endpoint import Endpoint
from cni.errors import CniError, Code, ConfigError
from cni.request import Request
from cni.result import IpConfig, Result, Route
from vxlan.firewall.pod_nat import PROTOCOLS, PodNat

_EVERYWHERE = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}


class Plan(NamedTuple):
    mac: bytes
    ips: list[IpConfig]
    gateways: list[InterfaceAddress]  # For the bridge.
    routes: list[Route]
    nat: PodNat | None  # None if the pod needs no rules.

    def with_gateway(self, route: Route) -> Route:
        """A route that names no gateway goes through its family's, unless its scope is the link."""
        if route.gateway or route.options.get("scope"):
            return route
        family = [ip for ip in self.ips if ip.address.version == route.destination.version]
        return route._replace(gateway=family[0].gateway)


def refuse_what_linux_cannot_do(request: Request, endpoint: Endpoint) -> None:
    if not request.config["ipam"]["type"]:
        raise ConfigError("ipam.type is missing, and only HNS can assign addresses without it")
    problems = [
        f"the {policy.type} policy with {', '.join(policy.settings) or 'no settings'}"
        for policy in endpoint.hns_policies
    ]
    for mapping in endpoint.port_mappings:
        if mapping.protocol not in PROTOCOLS:
            problems.append(f"a port mapping for protocol {mapping.protocol}")
        host = mapping.host_ip
        if host and host.is_loopback and not (endpoint.link.serves_localhost and host.version == 4):
            problems.append(f"a port mapping with hostIP {host}")
    if problems:
        raise CniError(Code.UNSUPPORTED_FIELD, f"Linux cannot honour {'; '.join(problems)}")


def make(key: str, endpoint: Endpoint, addresses: Result) -> Plan:
    if not addresses.ips:
        raise ConfigError("the IPAM plugin gave no address")
    ips, gateways = [], []
    for address, gateway, _ in addresses.ips:
        if endpoint.link.is_gateway:
            gateway = gateway or address.network[1]
            gateways.append(ip_interface((gateway, address.network.prefixlen)))
        ips.append(IpConfig(address, gateway))
    own = [ip.address for ip in ips]
    exceptions = endpoint.nat.exceptions_for(own) if endpoint.nat else None
    forwards = list(endpoint.port_mappings)
    mac = endpoint.link.mac or endpoint.mac_for(own[0].ip)
    nat = PodNat(
        key, own, exceptions, forwards, mac, serves_localhost=endpoint.link.serves_localhost
    )
    return Plan(
        mac=mac,
        ips=ips,
        gateways=gateways,
        routes=_routes(endpoint, ips, addresses),
        nat=nat if endpoint.nat or any(nat.served()) else None,
    )


def _routes(endpoint: Endpoint, ips: list[IpConfig], addresses: Result) -> list[Route]:
    gateways = {ip.address.version: ip.gateway for ip in reversed(ips)}
    policies = {p.destination: Route(p.destination, p.next_hop) for p in endpoint.route_policies}
    from_ipam = (route for route in addresses.routes if route.destination not in policies)
    routes = [r for r in (*from_ipam, *policies.values()) if r.destination.version in gateways]
    if endpoint.link.default_route:
        for version in sorted(gateways):
            if all(route.destination != _EVERYWHERE[version] for route in routes):
                routes.append(Route(_EVERYWHERE[version], gateways[version]))
    return routes
