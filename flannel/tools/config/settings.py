"""A node's settings, each from the first source that has it: a flag, the cluster, the preset."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from cni import text
from cni.config import Address, Field, Prefix
from cni.endpoint import add_exceptions, covers
from flannel.errors import SetupError
from flannel.inputs.reading import comma_separated, ipv4_address, pod_network, reading, subnets
from flannel.model import netconf
from flannel.model.netconf.vxlan import KERNEL_PORT, MAX_VNI, WINDOWS_PORT, WINDOWS_VNIS
from flannel.tools.config.discover import Fact, Node

FLAG, DEFAULT = "a flag", "the defaults"
_BACKENDS = {"vxlan": "vxlan", "overlay": "vxlan", "host-gw": "host-gw", "bridge": "host-gw"}
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_DNS_OFFSET = 10  # Where all four distributions put cluster DNS in the service range.


class Settings(NamedTuple):
    net_conf: dict[str, Any]
    service_cidrs: list[Prefix]
    dns: list[Address]
    domain: str
    node_name: str
    node_ip: Address | None
    lan: Prefix | None
    nat_exceptions: list[Prefix]
    cni_version: str


class Facts:
    """Remembers which facts were used, to say where each setting came from."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self._first: dict[str, Fact] = {}
        self.used: dict[str, Fact] = {}
        for fact in facts:
            self.offer(*fact)

    def offer(self, setting: str, value: object, source: str) -> None:
        if value not in (None, ""):
            self._first.setdefault(setting, Fact(setting, str(value), source))

    def source(self, setting: str) -> str:
        return self._first[setting].source if setting in self._first else ""

    def __getitem__(self, setting: str) -> Field:
        flag = flag_of(setting)
        if not (fact := self._first.get(setting)):
            return Field(None, flag)
        self.used[setting] = fact
        return Field(fact.value, flag if fact.source == FLAG else f"{flag} (from {fact.source})")


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def unpacked(net_conf: Fact, *, windows: bool) -> list[Fact]:
    """A net-conf.json settles several settings, with the defaults of the system that reads it."""
    with reading(net_conf.source):
        configs = netconf.parse(_document(net_conf.value, net_conf.source), windows=windows)
    first, networks = configs[0], ",".join(str(each.network) for each in configs)
    values = {"cluster_cidr": networks, "backend": first.backend}
    values |= {setting: str(value) for setting, value in first.shared_settings().items()}
    return [net_conf, *(Fact(setting, value, net_conf.source) for setting, value in values.items())]


def resolve(facts: Facts, nodes: Iterable[Node], *, windows: bool) -> Settings:
    """Raises ConfigError, naming the flag that puts it right."""
    networks, services = _networks(facts["cluster_cidr"]), subnets(facts["service_cidr"])
    _check_ranges(facts, networks, services, nodes)
    _check_lan(facts, services)
    net_conf = _net_conf(facts, networks)
    node_ip = ipv4_address(facts["node_ip"]) if facts["node_ip"] else None
    dns, domain, lan = list[Address](), "", None
    exceptions = [each.prefix() for each in comma_separated(facts["nat_exception"])]
    if exceptions and not windows:  # A Windows node has them in its conflist.
        net_conf = _with_exceptions(Field(net_conf), exceptions)
    if windows or not services:
        dns = _dns(facts, services)
    if windows:
        domain = _dns_name(facts["domain"]) if facts["domain"] else ""
        if net_conf["Backend"]["Type"] == "host-gw":
            lan = _lan(facts, node_ip)
    return Settings(
        net_conf=net_conf,
        service_cidrs=services,
        dns=dns,
        domain=domain,
        node_name=_node_name(facts),
        node_ip=node_ip,
        lan=lan,
        nat_exceptions=exceptions,
        cni_version=facts["cni_version"].text(),
    )


def _document(content: str, source: str) -> Field:
    return Field(text.parse_json(content.encode(), source))


def _networks(field: Field) -> list[Prefix]:
    networks = [pod_network(each, each.subnet().version) for each in comma_separated(field)]
    if len({each.version for each in networks}) != len(networks) or not networks:
        raise field.error("give one range, or one of each family")
    return sorted(networks, key=lambda each: each.version)


def _check_ranges(
    facts: Facts, networks: list[Prefix], services: list[Prefix], nodes: Iterable[Node]
) -> None:
    field = facts["cluster_cidr"]
    for network in networks:
        for service in services:
            if covers(network, service) or covers(service, network):
                other = facts["service_cidr"].path
                raise field.error(f"{network} overlaps {service}, which is {other}; correct one")
        if facts["node_ip"] and facts["node_ip"].address() in network:
            raise field.error(f"{network} holds the node's own address {facts['node_ip'].value}")
    for node in nodes:
        for cidr in node.pod_cidrs:
            if not any(covers(network, Field(cidr).prefix()) for network in networks):
                raise field.error(
                    f"{field.value} lacks {cidr}, the podCIDR of the Node {node.name}; "
                    "give the range that kube-controller-manager has"
                )


def _check_lan(facts: Facts, services: list[Prefix]) -> None:
    """Pods would send what is meant for the LAN's hosts to kube-proxy, or to other pods."""
    if facts.source("lan") != FLAG:
        return
    lan = facts["lan"].prefix()
    for setting, ranges in (
        ("service_cidr", services),
        ("cluster_cidr", _networks(facts["cluster_cidr"])),
    ):
        for other in ranges:
            if covers(other, lan):
                raise facts["lan"].error(
                    f"{lan} is inside {other}, which is {facts[setting].path}; correct one"
                )


def _net_conf(facts: Facts, networks: list[Prefix]) -> dict[str, Any]:
    """One that was found keeps the keys that we have no flag for."""
    base = _document(facts["net_conf"].text("{}"), facts.source("net_conf"))
    if not (backend := _BACKENDS.get(facts["backend"].text().lower())):
        problem = f"{facts['backend'].value!r} is not vxlan or host-gw"
        raise facts["backend"].error(f"{problem}; all nodes need the same one of those two")
    keys: dict[str, Any] = {"Type": backend}
    if backend == "vxlan":
        vni = facts["vni"].number(1, MAX_VNI)
        # Nodes do not publish their port, and nearly every cluster has one of these two pairs.
        facts.offer(
            "port",
            WINDOWS_PORT if vni >= WINDOWS_VNIS.start else KERNEL_PORT,
            DEFAULT,
        )
        keys |= {"VNI": vni, "Port": facts["port"].number(1, 65535)}
        if facts["mtu"]:
            keys["MTU"] = facts["mtu"].number(1, 65535)
    elif flagged := [each for each in ("vni", "port", "mtu") if facts.source(each) == FLAG]:
        raise facts[flagged[0]].error("only vxlan has this; remove it")
    by_family = {each.version: str(each) for each in networks}
    return base.replaced(
        {
            "Network": by_family.get(4),
            "EnableIPv4": None if 4 in by_family else False,
            "EnableIPv6": True if 6 in by_family else None,
            "IPv6Network": by_family.get(6),
            "Backend": base["Backend"].replaced(keys),
        }
    )


def _with_exceptions(net_conf: Field, exceptions: list[Prefix]) -> dict[str, Any]:
    listed = [each.prefix() for each in net_conf["NATExceptions"].items()]
    return net_conf.replaced({"NATExceptions": list(map(str, add_exceptions(listed, exceptions)))})


def _dns(facts: Facts, services: list[Prefix]) -> list[Address]:
    if not services:  # With no Kubernetes, pods use the site's servers.
        return [each.address() for each in comma_separated(facts["dns"])]
    ranges = [each for each in services if each.version == 4]
    if not ranges:
        raise facts["service_cidr"].error("a Windows node needs an IPv4 range")
    if facts.source("kept_dns") == facts.source("service_cidr"):  # It goes with that range.
        kept = (each.address() for each in comma_separated(facts["kept_dns"]))
        usable = [a for a in kept if a.is_link_local or any(a in each for each in services)]
        facts.offer("dns", ",".join(map(str, usable)), facts.source("kept_dns"))
    if ranges[0].num_addresses > _DNS_OFFSET:
        facts.offer("dns", ranges[0][_DNS_OFFSET], "the service range's tenth address")
    servers = [each.address() for each in comma_separated(facts["dns"].required())]
    for server in servers:
        if not server.is_link_local and not any(server in each for each in services):
            service = facts["service_cidr"]
            raise facts["dns"].error(
                f"{server} is outside {service.value}, which is {service.path}; correct one"
            )
    return servers


def _lan(facts: Facts, node_ip: Address | None) -> Prefix | None:
    if not node_ip:
        raise SetupError("host-gw on Windows needs --node-ip, the address of that node")
    if not facts["lan"]:
        return None
    if node_ip not in (lan := facts["lan"].prefix()):
        raise facts["lan"].error(f"{lan} does not hold the node's address {node_ip}")
    return lan


def _node_name(facts: Facts) -> str:
    field = facts["node_name"]
    is_free = facts.source("nodes_file") or not field  # A list of nodes takes any name.
    return field.text() if is_free else _dns_name(field)


def _dns_name(field: Field) -> str:
    name = field.text().strip().lower().rstrip(".")
    if not re.fullmatch(_DNS_NAME, name):
        raise field.error(f"{field.value!r} must hold only letters, digits, dots and dashes")
    return name
