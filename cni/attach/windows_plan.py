"""What an endpoint comes to in HNS, and back again as a result, worked out without calling it."""

from collections.abc import Iterator
from ipaddress import IPv4Network, ip_interface

import hns
from cni.config import Address, InterfaceAddress
from cni.endpoint import Endpoint
from cni.errors import CniError, Code, ConfigError
from cni.request import Request
from cni.result import Dns, Interface, IpConfig, Result, without_empty


def gateways(endpoint: Endpoint, network: hns.Network) -> set[Address]:
    """The addresses that belong to the network itself, whether or not an endpoint holds them."""
    held = (a for s in network.subnets for a in (s.gateway, _gateway(endpoint, s)))
    return set(filter(None, held))


def make(
    request: Request, name: str, endpoint: Endpoint, network: hns.Network, addresses: Result
) -> hns.Endpoint:
    """With no addresses, HNS assigns one, and on a bridge network the gateway too."""
    dns = endpoint.dns.over(addresses.dns)
    wanted = hns.Endpoint(
        name=name,
        network_id=network.id,
        dns=hns.Dns(
            domain=dns.domain,
            search=list(dns.search),
            servers=list(dns.nameservers),
            options=list(dns.options),
        ),
    )
    address = _only_address(addresses)
    subnet = _subnet_of(address.ip if address else None, network)
    gateway = _gateway(endpoint, subnet)
    if address or endpoint.kind == "overlay":
        wanted.routes = [hns.Route(next_hop=gateway, destination=IPv4Network("0.0.0.0/0"))]
    if address:
        wanted.ip_configs = [hns.IpConfig(address=address.ip)]
        if endpoint.kind == "overlay":
            mac = endpoint.mac_for(address.ip).hex("-")
            wanted.mac = mac[:5].upper() + mac[5:]  # As upstream spells it.
    for route in addresses.routes:
        if route.gateway not in (None, gateway):
            request.warn(f"the IPAM route to {route.destination} via {route.gateway} is ignored")
    wanted.policies = list(_policies(endpoint, address or ip_interface(str(subnet.prefix))))
    wanted.policies += _provider_addresses(request, endpoint, network)
    if address and endpoint.loopback_dsr:
        wanted.policies.append(loopback_dsr(address.ip))
    return wanted


def loopback_dsr(address: Address) -> hns.Policy:
    return hns.Policy("OutBoundNAT", {"Destinations": [str(address)]})


def result(endpoint: hns.Endpoint, network: hns.Network) -> Result:
    ips = []
    for config in endpoint.ip_configs:
        if config.address:
            subnet = _subnet_of(config.address, network)
            length = subnet.prefix.prefixlen if subnet.prefix else config.prefix_length
            gateway = endpoint.gateway or subnet.gateway
            # No interface index: containerd would then want the interface to be named eth0.
            ips.append(IpConfig(ip_interface((config.address, length)), gateway))
    if not ips:
        raise CniError(Code.IO_FAILURE, f"HNS gave the endpoint {endpoint.name} no address")
    dns = endpoint.dns or hns.Dns()
    interfaces = [Interface(endpoint.name, endpoint.mac)]
    return Result(interfaces, ips, dns=Dns(dns.servers, dns.domain, dns.search, dns.options))


def _only_address(addresses: Result) -> InterfaceAddress | None:
    given = [ip.address for ip in addresses.ips]
    if len(given) > 1 or any(address.version == 6 for address in given):
        message = f"ipam gave {', '.join(map(str, given))}; an HNS endpoint takes one IPv4 address"
        raise CniError(Code.UNSUPPORTED_FIELD, message)
    return given[0] if given else None


def _subnet_of(address: Address | None, network: hns.Network) -> hns.Subnet:
    """The subnet that holds the address; with no address, the one that HNS will assign from."""
    for subnet in network.subnets:
        if subnet.prefix and (address in subnet.prefix if address else subnet.prefix.version == 4):
            return subnet
    subnets = ", ".join(str(subnet.prefix) for subnet in network.subnets) or "no subnet"
    wanted = address or "an IPv4 address"
    raise ConfigError(f"the HNS network {network.name!r} has {subnets}, which lacks {wanted}")


def _gateway(endpoint: Endpoint, subnet: hns.Subnet) -> Address | None:
    if endpoint.kind == "bridge" and subnet.prefix:
        return subnet.prefix.network_address + 2  # The host's own endpoint, which routes for pods.
    return subnet.gateway


def _policies(endpoint: Endpoint, address: InterfaceAddress) -> Iterator[hns.Policy]:
    if endpoint.nat:
        exceptions = [str(prefix) for prefix in endpoint.nat.exceptions_for([address])]
        settings = {"Exceptions": exceptions, **endpoint.nat.hns_settings}
        yield hns.Policy("OutBoundNAT", without_empty(settings))
    for route in endpoint.route_policies:
        settings = {
            "DestinationPrefix": str(route.destination),
            "NextHop": route.next_hop and str(route.next_hop),
            "NeedEncap": route.need_encap,
        }
        yield hns.Policy("SDNRoute", without_empty(settings))
    for mapping in endpoint.port_mappings:
        settings = {
            "InternalPort": mapping.pod_port,
            "ExternalPort": mapping.host_port,
            "Protocol": mapping.protocol,
            "VIP": str(mapping.host_ip or ""),
        }
        yield hns.Policy("PortMapping", settings)
    yield from endpoint.hns_policies


def _provider_addresses(
    request: Request, endpoint: Endpoint, network: hns.Network
) -> list[hns.Policy]:
    addresses = list(endpoint.provider_addresses)
    actual = network.provider_address
    if endpoint.kind == "overlay" and actual and actual not in addresses:
        if addresses:
            request.warn(f"ProviderAddress is {addresses[0]}, but HNS has {actual} for this node")
        addresses.append(actual)
    return [hns.Policy("ProviderAddress", {"ProviderAddress": str(a)}) for a in addresses]
