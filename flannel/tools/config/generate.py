"""Everything that a node needs written, and how its daemon is to run. Nothing is written here."""

import json
import ntpath
import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cni.config import Field
from cni.errors import ConfigError
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.tools.config import (
    chained,
    daemon_flags,
    documents,
    edge,
    existing,
    forgetting,
    remarks,
    sources,
)
from flannel.tools.config.checks import Context, check_conflist
from flannel.tools.config.daemon_flags import Flags, Flanneld
from flannel.tools.config.discover import Fact, Node, Survey
from flannel.tools.config.existing import Existing, Interface
from flannel.tools.config.presets import Layout
from flannel.tools.config.rehearsal import chain
from flannel.tools.config.settings import DEFAULT, FLAG, Facts, Settings, resolve, unpacked
from flannel.tools.config.target import Target as Target


class Generated(NamedTuple):
    files: dict[str, bytes]  # By absolute path on the node.
    bin_dir: str
    daemon_flags: list[str] | None  # None when the distribution runs the daemon.
    windows_port: int  # The UDP port that Windows Firewall must admit, or zero.
    notes: list[str]
    conflist: bytes
    net_conf: bytes
    cluster_plugins: Sequence[str] = ()


def generate(target: Target, flags: Mapping[str, str]) -> Generated:
    """`flags` holds the settings that were given, as written. Raises SetupError."""
    layout, cluster, notes = _layout(target), Survey([], []), list[str]()
    site = _site(target, flags)
    if target.discovers and not site:
        stock = target.preset.on(windows=target.windows)
        usual = (
            [layout.kubeconfig, stock.kubeconfig, stock.kubelet_kubeconfig] if target.host else []
        )
        cluster = sources.ask_cluster(target.kubeconfig, usual, notes)
    node = forgetting.node(_existing(target, layout, notes, site), target.forgotten)
    installed = _installed(target, layout, node, flags, notes)
    if not target.net_conf:
        installed = forgetting.facts(installed, target.forgotten)
    if target.net_conf:
        cluster = cluster._replace(facts=[*installed[1:], *cluster.facts])
    datapath = existing.in_use(node.datapaths, installed, flags)
    own = existing.tunnel_facts(datapath) if datapath and not target.net_conf else []
    given, interface = _given(target, flags), Interface({})
    if target.host:
        interface = existing.interface(target.host, node.flanneld, datapath, given, notes)
        own.append(Fact("node_ip", str(interface.address or ""), interface.source))
    late = list(existing.late_facts(node, installed, windows=target.windows))
    late = forgetting.facts(late, target.forgotten)
    if site:
        own[:0] = edge.identity(site)
    if site and not target.preset.has_kubernetes:
        late = [*edge.defaults(site, flags, is_local=bool(target.host)), *edge.usable(late)]
    try:
        facts = sources.gather(flags, cluster, installed, own, late, target.host, target.preset)
        if site:
            edge.check_network(site, facts["cluster_cidr"])
        settings = resolve(facts, cluster.nodes, windows=target.windows)
    except ConfigError as error:
        raise SetupError(str(error)) from error
    listed = next((each for each in cluster.nodes if each.name == settings.node_name), None)
    if not node.flanneld:
        interface = existing.with_published_ip(interface, datapath, listed, given)
    if not target.net_conf:
        backend = settings.net_conf["Backend"]
        has_net_conf = bool(facts.source("net_conf"))
        backend |= existing.other_backend_keys(datapath, Field(backend), has_net_conf=has_net_conf)
    configs = _as_the_daemon_reads(settings, facts, target)
    shared = None if target.windows else chained.find(cluster.facts, target.net_conf)
    conflist, taken = _conflist(settings, configs, target, node, shared)
    net_conf = _encoded(settings.net_conf)
    join = ntpath.join if target.windows else posixpath.join
    files = {join(layout.conf_dir, layout.conflist_name): conflist}
    if layout.net_conf_path and not target.net_conf:
        files[layout.net_conf_path] = net_conf
    if layout.drop_in:
        files[layout.drop_in] = f"flannel-conf: {json.dumps(layout.net_conf_path)}\n".encode()
    notes += remarks.origins(facts)
    notes += remarks.cautions(target, layout, settings, configs[0], cluster, site)
    if shared and taken:
        notes.append(f"from {shared.source}: the plugins {', '.join(taken)}")
    notes += remarks.kept(node, interface, facts, cluster)
    arguments = None
    if not target.preset.runs_daemon:
        arguments = _daemon_flags(layout, settings, facts, interface, node, listed, site)
        if target.windows:
            arguments.append(f"--cni-conf-dir={layout.conf_dir}")
    port = configs[0].windows_port
    return Generated(files, layout.bin_dir, arguments, port, notes, conflist, net_conf, taken)


def _site(target: Target, flags: Mapping[str, str]) -> edge.Site | None:
    preset, given = target.preset, daemon_flags.read(target.service_flags or (), os.environ)
    path = flags.get("nodes_file") or given.get("nodes-file", [""])[-1]
    if not path and not preset.has_kubernetes:
        raise SetupError(
            f"the {preset.name} preset needs --nodes-file, the list of the site's boxes"
        )
    if not path:
        return None
    if preset.runs_daemon:
        raise SetupError(
            f"{preset.name} takes its leases from Kubernetes, and from no --nodes-file"
        )
    if target.kubeconfig:
        raise SetupError("choose one lease store: --kubeconfig or --nodes-file")
    name = given.get("node-name", [flags.get("node_name", "")])[-1]
    return edge.read(path, name, target.host, target.client)


def _layout(target: Target) -> Layout:
    layout = target.preset.on(windows=target.windows)
    if target.conf_dir:
        is_absolute = ntpath.isabs if target.windows else posixpath.isabs
        directory = target.conf_dir
        layout = layout._replace(
            conf_dir=directory if is_absolute(directory) else os.path.abspath(directory)
        )
    if target.net_conf:
        layout = layout._replace(net_conf_path=os.path.abspath(target.net_conf))
    daemons = daemon_flags.read(target.service_flags or (), {}).get("kubeconfig-file", [""])[-1]
    kubeconfig = daemons or target.kubeconfig
    if kubeconfig and target.host:  # For another machine, it serves only discovery.
        layout = layout._replace(kubeconfig=os.path.abspath(kubeconfig))
    return layout


def _existing(target: Target, layout: Layout, notes: list[str], site: edge.Site | None) -> Existing:
    if not target.host:
        return Existing()
    node = existing.read(layout, target.host, target.client, notes)
    if target.earlier_flags and not node.flanneld:
        flags = daemon_flags.read(target.earlier_flags, {})
        node = node._replace(flanneld=Flanneld("the last install", flags))
    if target.service_flags is None or target.preset.runs_daemon or site:
        return node
    has_chosen = "kube-subnet-mgr" in daemon_flags.read(target.service_flags, os.environ)
    if node.flanneld and not node.flanneld.uses_kubernetes and not has_chosen:
        raise SetupError(
            f"{node.flanneld.source} takes no leases from Kubernetes, where this node may have "
            "another subnet; after --, pass --kube-subnet-mgr=false with its store's flags, "
            "or --kube-subnet-mgr to move"
        )
    return node


def _installed(
    target: Target, layout: Layout, node: Existing, flags: Mapping[str, str], notes: list[str]
) -> list[Fact]:
    """The node's net-conf.json. That of a DaemonSet is inside its container."""
    if target.net_conf:
        return unpacked(sources.read_given(target.net_conf, flags), windows=target.windows)
    if not (target.discovers and target.host):
        return []
    paths = [node.flanneld.net_conf_path if node.flanneld else None, layout.net_conf_path]
    present = [path for path in paths if path and os.path.isfile(path)]
    if len(present) == 2 and os.path.samefile(*present):
        del present[0]
    return sources.read_installed(next(iter(present), None), notes, windows=target.windows)


def _given(target: Target, flags: Mapping[str, str]) -> Flags:
    """The daemon's flags that the user sets now, in place of those that the node had."""
    given = {"iface": [flags["node_ip"]]} if "node_ip" in flags else {}
    if target.service_flags is None:
        return given
    return {**given, **daemon_flags.read(target.service_flags, os.environ)}


def _as_the_daemon_reads(settings: Settings, facts: Facts, target: Target) -> list[NetConf]:
    try:
        configs = netconf.parse(Field(settings.net_conf), windows=target.windows)
    except ConfigError as error:
        source = facts.source("vni")
        origin = "" if source in (FLAG, DEFAULT) else f". That is from {source}; {remarks.MOVING}"
        raise SetupError(f"{error}{origin}") from error
    config, layout = configs[0], target.preset.on(windows=target.windows)
    # Their kube-proxy looks for the network flannel.4096, and RKE2's daemon takes no other.
    is_fixed = target.preset.runs_daemon and (target.windows or not layout.net_conf_path)
    if is_fixed and (config.name, config.shared_settings().get("port")) != ("flannel.4096", 4789):
        raise SetupError(f"the {target.preset.name} preset needs vxlan with VNI 4096 and port 4789")
    if not layout.net_conf_path and facts.source("mtu"):
        raise SetupError(f"--mtu: {target.preset.name} writes its own net-conf.json; set it there")
    if settings.nat_exceptions and not target.windows:
        if target.preset.runs_daemon:
            raise SetupError(f"--nat-exception: {target.preset.name}'s own flanneld cannot do this")
        if target.net_conf:
            raise SetupError(f"--nat-exception: add it to NATExceptions in {target.net_conf}")
    return configs


def _conflist(
    settings: Settings, configs: list[NetConf], target: Target, node: Existing, shared: Fact | None
) -> tuple[bytes, Sequence[str]]:
    if target.windows:
        document = documents.for_windows(settings, configs[0])
    else:
        document = documents.for_linux(settings, target.preset.chained)
    source, remedy = "the conflist", ""
    if node.conflist:
        source, remedy = node.conflist_path, "; or move that file away, to have a new one"
        with reading(source):
            document = documents.keeping(node.conflist, document, windows=target.windows)
    taken = target.cluster_plugins
    if shared:
        flannel, *later = before = document["plugins"]
        later, taken = chained.merged(later if node.conflist else [], shared, taken)
        document["plugins"] = [chained.with_host_ports(flannel, before, later), *later]
    context = Context(target.windows, configs, settings.service_cidrs, settings.node_ip)
    for finding in check_conflist(Field(document), source, context):
        if finding.verdict == "fail":
            raise SetupError(f"{finding.cause}; {finding.remedy}{remedy}")
    return _encoded(document), taken


def _daemon_flags(
    layout: Layout,
    settings: Settings,
    facts: Facts,
    interface: Interface,
    node: Existing,
    listed: Node | None,
    site: edge.Site | None,
) -> list[str]:
    flags = ["--kube-subnet-mgr", "--ip-masq", f"--kubeconfig-file={layout.kubeconfig}"]
    if site:
        flags = [f"--nodes-file={site.path}", "--ip-masq"]
    flags.append(f"--net-config-path={layout.net_conf_path}")
    if settings.node_name:
        flags.append(f"--node-name={settings.node_name}")
    # The daemon finds the InternalIP or the default route itself, also after a change of address.
    kept = dict(interface.flags)
    if facts.source("node_ip") == FLAG:
        flags.append(f"--iface={settings.node_ip}")
    elif listed and list(kept.get("iface", ())) == listed.addresses[:1]:
        kept.pop("iface", None)
    flannel = chain(node.conflist)[0]
    paths = {"subnet-file": flannel["subnetFile"], "ipam-dir": flannel["ipam"]["dataDir"]}
    for name, path in paths.items():
        if path and os.path.abspath(path.text()) != os.path.abspath(layout.subnet_file):
            flags.append(f"--{name}={path.text()}")
    return [*flags, *daemon_flags.spelled(kept)]


def _encoded(document: object) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()
