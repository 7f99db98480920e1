"""win-bridge and win-overlay."""

from functools import partial
from typing import Literal

from cni.attach import InterfacePlugin
from cni.config import Field
from cni.endpoint import Endpoint, Nat, sparing
from cni.plugins.link import read_link, read_mac
from cni.plugins.policies import read_port_mapping, with_policies
from cni.request import Request
from cni.result import Dns, parse_dns

_MAC_PREFIX = "0E-2A"


def _read_config(kind: Literal["bridge", "overlay"], request: Request) -> Endpoint:
    config = request.config
    runtime = config["runtimeConfig"]
    endpoint = Endpoint(
        kind=kind,
        link=read_link(config),
        dns=_runtime_dns(runtime["dns"]).over(parse_dns(config["dns"])),
        mac_prefix=read_mac(config["endpointMacPrefix"] or Field(_MAC_PREFIX), _MAC_PREFIX),
        port_mappings=[
            read_port_mapping(item, "protocol", "hostPort", "containerPort", "hostIP")
            for item in runtime["portMappings"].items()
        ],
        loopback_dsr=config["loopbackDSR"].flag(),
    )
    endpoint = with_policies(endpoint, config["policies"])
    return endpoint._replace(nat=_with_masquerade(endpoint.nat, config))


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
        return nat._replace(exceptions=sparing(nat.exceptions, [cluster.prefix()]))
    return nat._replace(spare_own_subnet=masquerade)


WIN_BRIDGE = InterfacePlugin(partial(_read_config, "bridge"))
WIN_OVERLAY = InterfacePlugin(partial(_read_config, "overlay"))
