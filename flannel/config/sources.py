"""Gathering the facts for a node: from the flags, its cluster, the host and the preset."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from cni.config import Field
from flannel.config import discover
from flannel.config.discover import Fact, Node, Survey
from flannel.config.presets import Preset
from flannel.config.settings import DEFAULT, FLAG, Facts, with_net_conf_unpacked
from flannel.errors import FlannelError, SetupError
from flannel.options import Options
from flannel.reading import ipv4_address
from flannel.stores import kubeconfig
from flannel.underlay import Host, Locator

DEFAULT_ROUTE = "this host's default route"


def ask_cluster(named: str | None, usual: Sequence[str], notes: list[str]) -> Survey:
    """A kubeconfig that was named must work. The usual ones add what they can."""
    found = Survey([], [])
    for path in dict.fromkeys(filter(None, [named, *filter(os.path.isfile, usual)])):
        try:
            with kubeconfig.connect(path) as api:
                facts, nodes = discover.survey(api)
            found = Survey(found.facts + facts, found.nodes or nodes)
        except FlannelError as error:
            if path == named:
                raise SetupError(f"{error}; to go on without it, pass --no-discovery") from error
            notes.append(f"{path} was no help: {error}")
    return found


def gather(flags: Mapping[str, str], cluster: Survey, host: Host | None, preset: Preset) -> Facts:
    """`host` is None unless the config is for this machine."""
    given = [Fact(setting, value, FLAG) for setting, value in flags.items()]
    discovered = with_net_conf_unpacked(cluster.facts)
    if "vni" in flags:  # The cluster is moving, so the port that it has now says nothing.
        discovered = [fact for fact in discovered if fact.setting != "port"]
    facts = Facts([*given, *discovered, *_identity(flags, cluster.nodes, host)])
    for setting in ("cluster_cidr", "service_cidr"):
        facts.offer(setting, getattr(preset, setting), f"the {preset.name} preset, unconfirmed")
    defaults = {"backend": "vxlan", "vni": 4096, "domain": "cluster.local", "cni_version": "1.0.0"}
    for setting, value in defaults.items():
        facts.offer(setting, value, DEFAULT)
    return facts


def _identity(flags: Mapping[str, str], nodes: list[Node], host: Host | None) -> Iterator[Fact]:
    """The node's name and address. A Node that has either gives the other."""
    name, address, routed = flags.get("node_name", "").lower(), flags.get("node_ip"), None
    held = (
        {str(each) for adapter in host.adapters() for each in adapter.addresses} if host else None
    )
    if host and address:
        wanted = str(ipv4_address(Field(address, "--node-ip")))
        if held is not None and wanted not in held:
            raise SetupError(f"--node-ip: this host has {', '.join(sorted(held))}, not {wanted}")
    elif host:
        with suppress(FlannelError):
            routed = str(Locator(host, Options(), 4).locate().address)
    for node in nodes:
        own = [each for each in node.addresses if "." in each and (held is None or each in held)]
        is_this = node.name == name if name else address in own if address else bool(held and own)
        if is_this:
            yield Fact("node_name", node.name, "the Node with this address")
            if own and routed not in own:
                yield Fact("node_ip", own[0], f"the Node {node.name}")
    if routed:
        yield Fact("node_ip", routed, DEFAULT_ROUTE)
    if host:
        yield Fact("node_name", socket.gethostname().lower(), "this host's name")
