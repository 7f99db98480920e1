"""The `bridge` delegate, with the keys that flannel and k3s use, and portmap's host ports."""

from functools import lru_cache

from cni.config import Field
from cni.endpoint import Endpoint, Nat
from cni.plugins.interface import InterfacePlugin
from cni.plugins.link import read_link, read_mac
from cni.request import Request
from cni.result import parse_dns
from vxlan.port_mapping import PortMapping

_MAC_PREFIX = bytes.fromhex("0a58")
# Upstream's other keys, with the values at which they ask for nothing.
_LEFT_TO_UPSTREAM = {
    "args": {},
    "disableContainerInterface": False,
    "enabledad": False,
    "ipMasqBackend": "nftables",
    "macspoofchk": False,
    "portIsolation": False,
    "promiscMode": False,
    "vlan": 0,
    "vlanTrunk": [],
}


@lru_cache(maxsize=4)
def can_serve(config: Field) -> bool:
    return all(config[key].value in (None, idle) for key, idle in _LEFT_TO_UPSTREAM.items())


def _read_config(request: Request) -> Endpoint:
    config = request.config
    default_route = config["isDefaultGateway"].flag()
    link = read_link(config)._replace(
        is_gateway=default_route or config["isGateway"].flag(),
        default_route=default_route,
        hairpin=config["hairpinMode"].flag(),
        # Unlike upstream, always: a node that has moved must not keep its old subnet.
        force_address=True,
        mac=read_mac(config["runtimeConfig"]["mac"] or request.args()["MAC"], "02:00:00:00:00:01"),
        serves_localhost=True,
    )
    nat = Nat(excepts_own_subnet=True) if config["ipMasq"].flag() else None
    dns, ports = parse_dns(config["dns"]), _port_mappings(config)
    return Endpoint("bridge", link, dns, _MAC_PREFIX, nat, port_mappings=ports)


def asks_for_host_ports(config: Field) -> bool:
    """Raises nothing, since DEL asks too."""
    runtime = config["runtimeConfig"]
    return isinstance(runtime.value, dict) and bool(runtime["portMappings"].value)


def _port_mappings(config: Field) -> list[PortMapping]:
    if not asks_for_host_ports(config):
        return []
    from cni.plugins.policies import read_port_mapping  # Slow to import, and few pods need it.

    items = config["runtimeConfig"]["portMappings"].items()
    return [read_port_mapping(i, "protocol", "hostPort", "containerPort", "hostIP") for i in items]


BRIDGE = InterfacePlugin(_read_config)
