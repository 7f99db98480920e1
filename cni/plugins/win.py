"""win-bridge and win-overlay, and Microsoft's dialect of them, sdnbridge and sdnoverlay."""

from collections.abc import Sequence
from functools import partial

from cni import nat_exceptions
from cni.config import Address, Field
from cni.endpoint import Endpoint, HnsPort, Kind, Nat, add_exceptions
from cni.plugins.interface import InterfacePlugin
from cni.plugins.link import read_link, read_mac
from cni.plugins.policies import read_port_mapping, sparing, with_policies
from cni.request import Request
from cni.result import Dns, parse_dns, parse_routes
from hns import Policy

_MAC_PREFIX = "0E-2A"
_QOS_RATE = "MaximumOutgoingBandwidthInBytes"
_U64 = 2**64 - 1
_NO_BURST_LIMIT = 2**31 - 1  # Runtimes send this, or more, beside every rate.


def _read_win(kind: Kind, request: Request) -> Endpoint:
    config, is_overlay = request.config, kind == "overlay"
    endpoint = _read_shared(kind, request, parse_dns(config["dns"]), config["policies"].items())
    _warn_of_routes(request, ())
    port = endpoint.port._replace(
        gateway="network" if is_overlay else "host", derives_mac=is_overlay
    )
    return endpoint._replace(port=port, loopback_dsr=config["loopbackDSR"].flag())


def _read_sdn(kind: Kind, request: Request) -> Endpoint:
    config, flags = request.config, request.config["optionalFlags"]
    dns = parse_dns(config["dns"])
    if dns.search and (namespace := request.args()["K8S_POD_NAMESPACE"].text()):
        dns = dns._replace(search=[f"{namespace}.{dns.search[0]}", *dns.search[1:]])
    policies = []
    for entry in config["AdditionalArgs"].items():
        if entry["name"].text().strip().lower() == "networkpolicy":
            request.warn(f"{entry.path} is not read: this plugin does not create networks")
        else:
            policies.append(entry)
    endpoint = _read_shared(kind, request, dns, policies)
    is_forced = flags["forceBridgeGateway"].flag()
    given = [] if is_forced else _given_gateways(config["ipam"])
    _warn_of_routes(request, given)
    port = endpoint.port._replace(
        gateway="host" if is_forced else "ipam",
        forces_host_gateway=is_forced,
        given_gateways=given,
        fallback_gateways=_default_hops(request)
        if flags["gatewayFromAdditionalRoutes"].flag()
        else (),
        reports_ifname=True,
    )
    return endpoint._replace(port=port, loopback_dsr=flags["loopbackDSR"].flag())


def _read_shared(kind: Kind, request: Request, dns: Dns, policies: list[Field]) -> Endpoint:
    config = request.config
    runtime, flags = config["runtimeConfig"], config["optionalFlags"]
    endpoint = Endpoint(
        kind=kind,
        link=read_link(config),
        dns=_runtime_dns(runtime["dns"]).over(dns),
        mac_prefix=read_mac(config["endpointMacPrefix"] or Field(_MAC_PREFIX), _MAC_PREFIX),
        port_mappings=[
            read_port_mapping(item, "protocol", "hostPort", "containerPort", "hostIP")
            for item in runtime["portMappings"].items()
        ],
        port=HnsPort(
            routes_mapped_ports_locally=flags["localRoutedPortMapping"].flag(),
            allows_mapped_ports=flags["allowAclPortMapping"].flag(),
        ),
    )
    endpoint = with_policies(endpoint, policies)
    if request.on_windows:
        endpoint = _with_bandwidth(endpoint, runtime["bandwidth"], request)
    return endpoint._replace(nat=_with_masquerade(endpoint.nat, config))


def _default_hops(request: Request) -> list[Address]:
    field, hops = request.config["additionalRoutes"], []
    for item, route in zip(field.items(), parse_routes(field), strict=True):
        if route.gateway and not route.destination.prefixlen:
            hops.append(route.gateway)
        else:
            request.warn(f"{item.path} is not read: only a default route's gateway is")
    return hops


def _given_gateways(ipam: Field) -> list[Address]:
    """Those of default routes. With no IPAM plugin, Microsoft's takes the first route's too."""
    routes = parse_routes(ipam["routes"])
    chosen = [route for route in routes if not route.destination.prefixlen]
    chosen += [] if ipam["type"] else routes[:1]
    return [route.gateway for route in chosen if route.gateway]


def _warn_of_routes(request: Request, gateways: Sequence[Address]) -> None:
    """A route with no gateway of its own is served by the default route."""
    ipam = request.config["ipam"]
    if request.on_windows and ipam["type"].text("host-local") == "host-local":
        for index, route in enumerate(parse_routes(ipam["routes"])):
            if route.gateway not in (None, *gateways):
                remedy = "the pod gets only its default route; use an SDNRoute policy"
                request.warn(f"ipam.routes[{index}] via {route.gateway} is not read: {remedy}")


def _with_bandwidth(endpoint: Endpoint, bandwidth: Field, request: Request) -> Endpoint:
    """Rates are in bits a second. A lower limit in the config's own QOS policy stays."""
    if bandwidth["ingressRate"].number(0, _U64):
        request.warn("runtimeConfig.bandwidth.ingressRate is not read: HNS limits only egress")
    for key in ("ingressBurst", "egressBurst"):
        if 0 < bandwidth[key].number(0, _U64) < _NO_BURST_LIMIT:
            request.warn(f"runtimeConfig.bandwidth.{key} is not read: HNS has no burst size")
    if not (bits := bandwidth["egressRate"].number(0, _U64)):
        return endpoint
    others = [policy for policy in endpoint.hns_policies if policy.type != "QOS"]
    own = [policy.settings.get(_QOS_RATE) for policy in endpoint.hns_policies]
    rate = min([max(bits // 8, 1), *filter(None, own)])
    return endpoint._replace(hns_policies=[*others, Policy("QOS", {_QOS_RATE: rate})])


def _runtime_dns(dns: Field) -> Dns:
    servers = dns["servers"].nameservers()
    return Dns(servers, search=dns["searches"].texts(), options=dns["options"].texts())


def _with_masquerade(nat: Nat | None, config: Field) -> Nat | None:
    """Fold ipMasq and ipMasqNetwork into the one OutBoundNAT."""
    cluster = config["ipMasqNetwork"]
    masquerade = config["ipMasq"].flag(default=bool(cluster))
    if nat is None and not masquerade:
        return None
    nat = nat or Nat()
    if cluster:
        return nat._replace(exceptions=add_exceptions(nat.exceptions, [cluster.prefix()]))
    return nat._replace(excepts_own_subnet=masquerade)


def _read(name: str, request: Request) -> Endpoint:
    kind: Kind = "overlay" if name.endswith("overlay") else "bridge"
    endpoint = _read_sdn(kind, request) if name.startswith("sdn") else _read_win(kind, request)
    # On Linux, flanneld holds the cluster's exceptions in one chain for all pods.
    if request.on_windows and request.subnet_file and request.command in ("ADD", "CHECK"):
        return sparing(endpoint, nat_exceptions.load(request.subnet_file))
    return endpoint


def plugin(name: str) -> InterfacePlugin:
    return InterfacePlugin(partial(_read, name))
