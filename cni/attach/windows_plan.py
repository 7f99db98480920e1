"""What an endpoint comes to in HNS, and back again as a result, worked out without calling it."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_interface
from itertools import zip_longest

import hns
from cni.config import Address, InterfaceAddress
from cni.endpoint import Endpoint, Nat
from cni.errors import CniError, Code, ConfigError
from cni.request import Request
from cni.result import Dns, Interface, IpConfig, Result, without_empty

_LOCAL_ROUTED_VIP, _IPV6 = 1, 2  # Flags of NAT policies.
_MAPPED_PORT_PRIORITY = 1000


def gateways(endpoint: Endpoint, network: hns.Network) -> set[Address]:
    """The addresses that belong to the network itself, whether or not an endpoint holds them."""
    held = {*(subnet.gateway for subnet in network.subnets), *endpoint.port.given_gateways}
    if endpoint.kind == "bridge":
        held.update(map(_host_gateway, network.subnets))
    return set(filter(None, held))


def usable(request: Request, endpoint: Endpoint, network: hns.Network, given: Result) -> Result:
    """IPAM's result, IPv4 first, with only the addresses that this network can carry."""
    ips = sorted(given.ips, key=lambda ip: ip.address.version)
    families = [ip.address.version for ip in ips]
    if families not in ([], [4]) and (families != [4, 6] or endpoint.kind == "overlay"):
        takes = "one IPv4 address" + (", and one IPv6" if endpoint.kind == "bridge" else "")
        listed = ", ".join(str(ip.address) for ip in ips)
        message = f"ipam gave {listed}; an HNS {endpoint.kind} endpoint takes {takes}"
        raise CniError(Code.UNSUPPORTED_FIELD, message)
    if 6 in families and not any(s.prefix and s.prefix.version == 6 for s in network.subnets):
        request.warn(f"{ips.pop().address} is unused: the HNS network has no IPv6 subnet")
    return given._replace(ips=ips)


def make(
    request: Request, name: str, endpoint: Endpoint, network: hns.Network, addresses: Result
) -> hns.Endpoint:
    """Build the HNS endpoint to create.

    With no addresses, HNS assigns one, and on a bridge network the gateway too.
    """
    dns, ips = endpoint.dns.over(addresses.dns), addresses.ips
    subnets = [_subnet_of(ip.address.ip, network) for ip in ips] or [_subnet_of(None, network)]
    hops = [_gateway(endpoint, subnet, ip) for subnet, ip in zip_longest(subnets, ips)]
    wanted = hns.Endpoint(
        name=name,
        network_id=network.id,
        ip_configs=[hns.IpConfig(address=ip.address.ip) for ip in ips],
        routes=[hns.Route.default(hop) for hop in hops if hop],
        dns=hns.Dns(
            domain=dns.domain,
            search=list(dns.search),
            servers=list(dns.nameservers),
            options=list(dns.options),
        ),
    )
    if ips and endpoint.port.derives_mac:
        mac = endpoint.mac_for(ips[0].address.ip).hex("-")
        wanted.mac = mac[:5].upper() + mac[5:]  # As upstream spells it.
    is_external = request.config["ipam"]["type"].text() != "host-local"
    for route in addresses.routes:  # host-local's are in the config, whose reader has named them.
        if is_external and route.gateway not in (None, *hops):
            request.warn(f"the IPAM route to {route.destination} via {route.gateway} is ignored")
    if endpoint.nat and (node := network.provider_address):
        for lan in endpoint.nat.exceptions:
            if node in lan and lan.num_addresses > 1:
                request.warn(f"NAT spares the node's LAN: hosts in {lan} need a route back to pods")
    own = [ip.address for ip in ips] or [ip_interface(str(subnets[0].prefix))]
    wanted.policies = list(_policies(endpoint, own))
    if ips and endpoint.loopback_dsr:
        wanted.policies.append(loopback_dsr(ips[0].address.ip))
    return wanted


def loopback_dsr(address: Address) -> hns.Policy:
    return hns.Policy("OutBoundNAT", {"Destinations": [str(address)]})


def result(endpoint: hns.Endpoint, network: hns.Network, ifname: str | None) -> Result:
    """Describe an HNS endpoint as a CNI result.

    Addresses refer to the interface only if `ifname` is given: containerd wants it to be eth0.
    """
    defaults = (r for r in endpoint.routes if r.destination and not r.destination.prefixlen)
    hops = {route.next_hop.version: route.next_hop for route in defaults if route.next_hop}
    ips = []
    for config in endpoint.ip_configs:
        if address := config.address:
            subnet = _subnet_of(address, network)
            length = subnet.prefix.prefixlen if subnet.prefix else config.prefix_length
            gateway = hops.get(address.version, subnet.gateway)
            ips.append(IpConfig(ip_interface((address, length)), gateway, 0 if ifname else None))
    if not ips:
        raise CniError(Code.IO_FAILURE, f"HNS gave the endpoint {endpoint.name} no address")
    dns = endpoint.dns or hns.Dns()
    interfaces = [Interface(ifname or endpoint.name, endpoint.mac)]
    return Result(interfaces, ips, dns=Dns(dns.servers, dns.domain, dns.search, dns.options))


def _subnet_of(address: Address | None, network: hns.Network) -> hns.Subnet:
    """The subnet that holds the address; with no address, the one that HNS will assign from."""
    for subnet in network.subnets:
        if subnet.prefix and (address in subnet.prefix if address else subnet.prefix.version == 4):
            return subnet
    subnets = ", ".join(str(subnet.prefix) for subnet in network.subnets) or "no subnet"
    wanted = address or "an IPv4 address"
    raise ConfigError(f"the HNS network {network.name!r} has {subnets}, which lacks {wanted}")


def _host_gateway(subnet: hns.Subnet) -> Address | None:
    """The host's own endpoint on a bridge network, which routes for pods."""
    return subnet.prefix.network_address + 2 if subnet.prefix else None


def _gateway(endpoint: Endpoint, subnet: hns.Subnet, ip: IpConfig | None) -> Address | None:
    port = endpoint.port
    if port.gateway == "host" and (ip or port.forces_host_gateway):
        return _host_gateway(subnet)
    family = ip.address.version if ip else 4
    if given := next((hop for hop in port.given_gateways if hop.version == family), None):
        if subnet.prefix and family == 4 and given not in subnet.prefix:
            raise ConfigError(f"ipam.routes: the gateway {given} is outside {subnet.prefix}")
        return given
    if ip and ip.gateway and port.gateway == "ipam":
        return ip.gateway
    fallback = next((hop for hop in port.fallback_gateways if hop.version == family), None)
    return fallback or (subnet.gateway if ip or endpoint.kind == "overlay" else None)


def _policies(endpoint: Endpoint, own: Sequence[InterfaceAddress]) -> Iterator[hns.Policy]:
    if endpoint.nat:
        yield from _nat(endpoint.nat, own)
    for route in endpoint.route_policies:
        settings = {
            "DestinationPrefix": str(route.destination),
            "NextHop": route.next_hop and str(route.next_hop),
            "NeedEncap": route.need_encap,
        }
        yield hns.Policy("SDNRoute", without_empty(settings))
    yield from _port_mappings(endpoint, [address.version for address in own])
    yield from endpoint.hns_policies
    for address in endpoint.provider_addresses:
        yield hns.Policy("ProviderAddress", {"ProviderAddress": str(address)})


def _nat(nat: Nat, own: Sequence[InterfaceAddress]) -> Iterator[hns.Policy]:
    """One policy for each family. IPv6 is translated only if it has exceptions of its own."""
    for address in own:
        spared = [str(p) for p in nat.exceptions_for([address]) if p.version == address.version]
        if spared or address.version == 4:
            flags = _IPV6 if address.version == 6 else 0
            settings = {"Exceptions": spared, "Flags": flags, **nat.hns_settings}
            yield hns.Policy("OutBoundNAT", without_empty(settings))


def _port_mappings(endpoint: Endpoint, families: list[int]) -> Iterator[hns.Policy]:
    port = endpoint.port
    for protocol, host_port, pod_port, host_ip in endpoint.port_mappings:
        # A dual-stack runtime lists both families' wildcards, whatever the pod has.
        if host_ip and host_ip.version not in families and not host_ip.is_unspecified:
            message = f"a port mapping has hostIP {host_ip}, and the pod no address of its family"
            raise CniError(Code.UNSUPPORTED_FIELD, message)
        for family in (each for each in families if not host_ip or each == host_ip.version):
            settings = {
                "InternalPort": pod_port,
                "ExternalPort": host_port,
                "Protocol": protocol,
                "VIP": str(host_ip or ""),
            }
            flags = _LOCAL_ROUTED_VIP if port.routes_mapped_ports_locally else 0
            if family == 6:
                flags |= _IPV6
            yield hns.Policy("PortMapping", settings | without_empty({"Flags": flags}))
        if port.allows_mapped_ports:
            allow = {"Action": "Allow", "Direction": "In", "Priority": _MAPPED_PORT_PRIORITY}
            match = {"Protocols": str(protocol), "LocalPorts": str(pod_port)}
            yield hns.Policy("ACL", match | allow)
