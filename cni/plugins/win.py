"""win-bridge and win-overlay, and Microsoft's dialect of them, sdnbridge and sdnoverlay."""

from functools import partial

from cni import nat_exceptions
from cni.config import Address, Field
from cni.endpoint import Endpoint, HnsPort, Kind, Nat, add_exceptions
from cni.plugins.interface import InterfacePlugin
from cni.plugins.link import read_link, read_mac
from cni.plugins.policies import read_port_mapping, sparing, with_policies
from cni.request import Request
from cni.result import Dns, parse_dns, parse_routes

_MAC_PREFIX = "0E-2A"


def _read_win(kind: Kind, request: Request) -> Endpoint:
    config, is_overlay = request.config, kind == "overlay"
    endpoint = _read_shared(kind, config, parse_dns(config["dns"]), config["policies"].items())
    port = HnsPort(gateway="network" if is_overlay else "host", derives_mac=is_overlay)
    return endpoint._replace(port=port, loopback_dsr=config["loopbackDSR"].flag())


def _read_sdn(kind: Kind, request: Request) -> Endpoint:
    config, flags = request.config, request.config["optionalFlags"]
    dns = parse_dns(config["dns"])
    if dns.search and (namespace := request.args()["K8S_POD_NAMESPACE"].text()):
        dns = dns._replace(search=[f"{namespace}.{dns.search[0]}", *dns.search[1:]])
    if config["policies"].items():
        request.warn(f"policies is not read; sdn{kind} takes them from AdditionalArgs")
    policies = []
    for entry in config["AdditionalArgs"].items():
        if entry["name"].text().strip().lower() == "networkpolicy":
            request.warn(f"{entry.path} is not read: this plugin does not create networks")
        else:
            policies.append(entry)
    port = HnsPort(
        gateway="host" if flags["forceBridgeGateway"].flag() else "ipam",
        fallback_gateways=_default_hops(config)
        if flags["gatewayFromAdditionalRoutes"].flag()
        else (),
        reports_ifname=True,
        routes_mapped_ports_locally=flags["localRoutedPortMapping"].flag(),
        allows_mapped_ports=flags["allowAclPortMapping"].flag(),
    )
    endpoint = _read_shared(kind, config, dns, policies)
    return endpoint._replace(port=port, loopback_dsr=flags["loopbackDSR"].flag())


def _read_shared(kind: Kind, config: Field, dns: Dns, policies: list[Field]) -> Endpoint:
    runtime = config["runtimeConfig"]
    endpoint = Endpoint(
        kind=kind,
        link=read_link(config),
        dns=_runtime_dns(runtime["dns"]).over(dns),
        mac_prefix=read_mac(config["endpointMacPrefix"] or Field(_MAC_PREFIX), _MAC_PREFIX),
        port_mappings=[
            read_port_mapping(item, "protocol", "hostPort", "containerPort", "hostIP")
            for item in runtime["portMappings"].items()
        ],
    )
    endpoint = with_policies(endpoint, policies)
    return endpoint._replace(nat=_with_masquerade(endpoint.nat, config))


def _default_hops(config: Field) -> list[Address]:
    routes = parse_routes(config["additionalRoutes"])
    return [route.gateway for route in routes if route.gateway and not route.destination.prefixlen]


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
