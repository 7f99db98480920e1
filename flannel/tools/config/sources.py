"""Gathering the facts for a node: from the flags, its cluster, the host and the preset."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cni import text
from flannel.backends.underlay import Host, Locator
from flannel.clients import kubeconfig
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import ipv4_address, reading
from flannel.model.options import Options
from flannel.tools.config import discover
from flannel.tools.config.discover import Fact, Node, Survey
from flannel.tools.config.presets import Preset
from flannel.tools.config.settings import DEFAULT, FLAG, Facts, flag_of, unpacked

DEFAULT_ROUTE = "this host's default route"
_DEFAULTS = {"backend": "vxlan", "vni": 4096, "domain": "cluster.local", "cni_version": "1.0.0"}


def ask_cluster(named: str | None, usual: Sequence[str | None], notes: list[str]) -> Survey:
    """A kubeconfig that was named must work. The usual ones add what they can."""
    found = Survey([], [])
    present = (path for path in usual if path and os.path.isfile(path))
    for path in dict.fromkeys(filter(None, [named, *present])):
        try:
            with kubeconfig.connect(path) as api:
                facts, nodes = discover.survey(api)
            found = Survey(found.facts + facts, found.nodes or nodes)
        except FlannelError as error:
            if path == named:
                raise SetupError(f"{error}; to go on without it, pass --no-discovery") from error
            notes.append(f"{path} was no help: {error}")
    return found


def read_installed(path: str | None, notes: list[str], *, windows: bool) -> list[Fact]:
    """The net-conf.json that this node has, from Go's flannel or from an earlier install."""
    if path and os.path.isfile(path):
        try:
            with reading(path):
                return unpacked(Fact("net_conf", text.read(path), path), windows=windows)
        except SetupError as error:
            notes.append(f"no settings are kept from {error}")
    return []


def read_given(path: str, flags: Mapping[str, str]) -> Fact:
    """A net-conf.json that is not ours to change."""
    for setting in flags.keys() & {"backend", "cluster_cidr", "vni", "port", "mtu"}:
        raise SetupError(f"{flag_of(setting)} cannot be given with --net-config-path; edit {path}")
    with reading(path):
        return Fact("net_conf", text.read(path), path)


def gather(
    flags: Mapping[str, str],
    cluster: Survey,
    installed: list[Fact],
    own: list[Fact],
    late: list[Fact],
    host: Host | None,
    preset: Preset,
) -> Facts:
    """`host` is None unless the config is for this machine.

    What the node is seen to use, `own`, comes before the cluster's word, and `late` after it.
    """
    found = [*own]
    for fact in cluster.facts:
        found += unpacked(fact, windows=False) if fact.setting == "net_conf" else [fact]
    found += [*installed, *discover.published(cluster.nodes), *late]
    if "vni" in flags:  # The port that goes with another VNI says nothing: the cluster is moving.
        agreeing = {f.source for f in found if (f.setting, f.value) == ("vni", flags["vni"])}
        found = [fact for fact in found if fact.setting != "port" or fact.source in agreeing]
    facts = Facts([*(Fact(setting, value, FLAG) for setting, value in flags.items()), *found])
    _identify(facts, cluster.nodes, host)
    for setting in ("cluster_cidr", "service_cidr"):
        facts.offer(setting, getattr(preset, setting), f"the {preset.name} preset, unconfirmed")
    for setting, value in _DEFAULTS.items():
        if preset.has_kubernetes or setting != "domain":
            facts.offer(setting, value, DEFAULT)
    return facts


def _identify(facts: Facts, nodes: list[Node], host: Host | None) -> None:
    """The node's name and address. A Node that has either gives the other."""
    name = facts["node_name"].text().lower()
    addresses, routed = _on_host(host) if host else (set(), None)
    if facts.source("node_ip") == FLAG:
        given = str(ipv4_address(facts["node_ip"]))
        if host and given not in addresses:
            raise facts["node_ip"].error(
                f"this host has {', '.join(sorted(addresses))}, not {given}"
            )
        addresses = {given}
    for node in nodes:
        own = [each for each in node.addresses if each in addresses]
        if node.name == name or (own and not name):
            facts.offer("node_name", node.name, "the Node with this address")
            usable = own if host else [each for each in node.addresses if "." in each]
            if usable and routed not in usable:
                facts.offer("node_ip", usable[0], f"the Node {node.name}")
    if host:
        facts.offer("node_ip", routed, DEFAULT_ROUTE)
        facts.offer("node_name", socket.gethostname().lower(), "this host's name")


def _on_host(host: Host) -> tuple[set[str], str | None]:
    """Its IPv4 addresses, and the one that the daemon would choose."""
    held = (address for adapter in host.adapters() for address in adapter.addresses)
    addresses = {str(address) for address in held if address.version == 4}
    with suppress(FlannelError):
        return addresses, str(Locator(host, Options(), 4).locate().address)
    return addresses, None
