"""Everything that a node needs written, and how its daemon is to run. Nothing is written here."""

import json
import ntpath
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import hns
from cni.config import Field
from cni.errors import ConfigError
from flannel.backends.underlay import Host
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.model.netconf.vxlan import Vxlan
from flannel.tools.config import conf_dir, daemon_flags, discover, documents, existing, sources
from flannel.tools.config.checks import Context, check_conflist
from flannel.tools.config.daemon_flags import Flags, Flanneld
from flannel.tools.config.discover import Fact, Survey
from flannel.tools.config.existing import Existing, Interface
from flannel.tools.config.presets import Layout, Preset
from flannel.tools.config.rehearsal import chain
from flannel.tools.config.settings import DEFAULT, FLAG, Facts, Settings, flag_of, resolve, unpacked

_MOVING = "docs/migrating.md has the steps"


class Target(NamedTuple):
    preset: Preset
    windows: bool
    host: Host | None  # None unless the node is this machine.
    kubeconfig: str | None = None
    conf_dir: str | None = None
    discovers: bool = True
    net_conf: str | None = None  # The path of one that is given, and so not written.
    client: hns.Client | None = None  # This machine's, if it is a Windows node.
    service_flags: Sequence[str] | None = None  # The user's, if the daemon is to be a service.
    earlier_flags: Sequence[str] = ()  # Those of the service that an earlier install made.


class Generated(NamedTuple):
    files: dict[str, bytes]  # By absolute path on the node.
    bin_dir: str
    daemon_flags: list[str] | None  # None when the distribution runs the daemon.
    windows_port: int  # The UDP port that Windows Firewall must admit, or zero.
    notes: list[str]
    conflist: bytes
    net_conf: bytes


def generate(target: Target, flags: Mapping[str, str]) -> Generated:
    """`flags` holds the settings that were given, as written. Raises SetupError."""
    layout, cluster, notes = _layout(target), Survey([], []), list[str]()
    if target.discovers:
        stock = target.preset.on(windows=target.windows)
        usual = [stock.kubeconfig, stock.kubelet_kubeconfig] if target.host else []
        cluster = sources.ask_cluster(target.kubeconfig, usual, notes)
    node = _existing(target, layout, notes)
    installed = _installed(target, layout, node, flags, notes)
    if target.net_conf:
        cluster = cluster._replace(facts=[*installed[1:], *cluster.facts])
    datapath = existing.in_use(node.datapaths, installed, flags)
    own = existing.tunnel_facts(datapath) if datapath and not target.net_conf else []
    given, interface = _given(target, flags), Interface({})
    if target.host:
        interface = existing.interface(target.host, node.flanneld, datapath, given, notes)
        own.append(Fact("node_ip", str(interface.address or ""), interface.source))
    late = list(existing.late_facts(node, installed, windows=target.windows))
    try:
        facts = sources.gather(flags, cluster, installed, own, late, target.host, target.preset)
        settings = resolve(facts, cluster.nodes, windows=target.windows)
    except ConfigError as error:
        raise SetupError(str(error)) from error
    if not node.flanneld:
        listed = next((each for each in cluster.nodes if each.name == settings.node_name), None)
        interface = existing.with_published_ip(interface, datapath, listed, given)
    if not target.net_conf:
        backend = settings.net_conf["Backend"]
        has_net_conf = bool(facts.source("net_conf"))
        backend |= existing.other_backend_keys(datapath, Field(backend), has_net_conf=has_net_conf)
    configs = _as_the_daemon_reads(settings, facts, target)
    conflist = _conflist(settings, configs, target, node)
    net_conf = _encoded(settings.net_conf)
    join = ntpath.join if target.windows else posixpath.join
    files = {join(layout.conf_dir, layout.conflist_name): conflist}
    if layout.net_conf_path and not target.net_conf:
        files[layout.net_conf_path] = net_conf
    if layout.drop_in:
        files[layout.drop_in] = f"flannel-conf: {json.dumps(layout.net_conf_path)}\n".encode()
    notes += _origins(facts)
    notes += _cautions(target, layout, settings, configs[0], cluster)
    notes += _kept(node, interface, facts, cluster)
    arguments = None
    if not target.preset.runs_daemon:
        arguments = _daemon_flags(layout, settings, facts, interface, node)
    port = configs[0].windows_port
    return Generated(files, layout.bin_dir, arguments, port, notes, conflist, net_conf)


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
    if target.kubeconfig and target.host:  # For another machine, it serves only discovery.
        layout = layout._replace(kubeconfig=os.path.abspath(target.kubeconfig))
    return layout


def _existing(target: Target, layout: Layout, notes: list[str]) -> Existing:
    if not target.host:
        return Existing()
    node = existing.read(layout, target.host, target.client, notes)
    if target.earlier_flags and not node.flanneld:
        flags = daemon_flags.read(target.earlier_flags, {})
        node = node._replace(flanneld=Flanneld("the last install", flags))
    if target.service_flags is None or target.preset.runs_daemon:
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
        origin = "" if source in (FLAG, DEFAULT) else f". That is from {source}; {_MOVING}"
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


def _conflist(settings: Settings, configs: list[NetConf], target: Target, node: Existing) -> bytes:
    if target.windows:
        document = documents.for_windows(settings, configs[0])
    else:
        document = documents.for_linux(settings, target.preset.chained)
    source, remedy = "the conflist", ""
    if node.conflist:
        source, remedy = node.conflist_path, "; or move that file away, to have a new one"
        with reading(source):
            document = documents.keeping(node.conflist, document, windows=target.windows)
    context = Context(target.windows, configs, settings.service_cidrs, settings.node_ip)
    for finding in check_conflist(Field(document), source, context):
        if finding.verdict == "fail":
            raise SetupError(f"{finding.cause}; {finding.remedy}{remedy}")
    return _encoded(document)


def _daemon_flags(
    layout: Layout, settings: Settings, facts: Facts, interface: Interface, node: Existing
) -> list[str]:
    flags = ["--kube-subnet-mgr", "--ip-masq", f"--kubeconfig-file={layout.kubeconfig}"]
    flags.append(f"--net-config-path={layout.net_conf_path}")
    if settings.node_name:
        flags.append(f"--node-name={settings.node_name}")
    # Left to find the default route itself, the daemon also survives a change of address.
    if settings.node_ip and facts.source("node_ip") not in (
        sources.DEFAULT_ROUTE,
        interface.source,
    ):
        flags.append(f"--iface={settings.node_ip}")
    flannel = chain(node.conflist)[0]
    paths = {"subnet-file": flannel["subnetFile"], "ipam-dir": flannel["ipam"]["dataDir"]}
    for name, path in paths.items():
        if path and os.path.abspath(path.text()) != os.path.abspath(layout.subnet_file):
            flags.append(f"--{name}={path.text()}")
    return [*flags, *daemon_flags.spelled(interface.flags)]


def _kept(node: Existing, interface: Interface, facts: Facts, cluster: Survey) -> Iterator[str]:
    if node.conflist:
        yield f"the plugins and keys of {node.conflist_path} are kept"
    if interface.flags:
        yield f"kept for flanneld: {' '.join(daemon_flags.spelled(interface.flags))}"
    datapaths = [each.source for each in node.datapaths]
    for net_conf in (fact for fact in cluster.facts if fact.setting == "net_conf"):
        for setting, value, source in unpacked(net_conf, windows=False):
            if facts.source(setting) in datapaths and facts[setting].value != value:
                yield f"{source} has {setting} {value}; to move there, pass {flag_of(setting)}"


def _origins(facts: Facts) -> Iterator[str]:
    by_source: dict[str, list[str]] = {}
    for setting, value, source in facts.used.values():
        if source != FLAG and setting not in ("net_conf", "kept_dns"):
            by_source.setdefault(source, []).append(f"{flag_of(setting)}={value}")
    for source, flags in by_source.items():
        yield f"from {source}: {' '.join(flags)}"


def _cautions(
    target: Target, layout: Layout, settings: Settings, config: NetConf, cluster: Survey
) -> Iterator[str]:
    yield from layout.notes
    shared = config.shared_settings()
    ours = {"backend": config.backend, "vni": str(shared.get("vni", ""))}
    for setting, value in ours.items():
        others = (
            f
            for f in discover.published(cluster.nodes)
            if f.setting == setting and f.value != value
        )
        if value and (other := next(others, None)):
            yield f"{other.source} has {setting} {other.value}, not {value}; {_MOVING}"
    if isinstance(config, Vxlan) and (config.vni < 4096 or config.port != 4789):
        yield f"Windows nodes cannot join VNI {config.vni} on port {config.port}; {_MOVING}"
    if target.windows and isinstance(config, HostGw):
        if settings.lan:
            yield f"hosts in {settings.lan} see pods' own addresses, and need a route back to them"
        else:
            yield "without --lan, pods reach the node's LAN under the node's address"
    if not target.host:
        return
    if not target.preset.runs_daemon and not os.path.isfile(layout.kubeconfig):
        yield f"the daemon needs {layout.kubeconfig}: join the cluster first, or pass --kubeconfig"
    elif not target.preset.runs_daemon and target.discovers and not cluster.nodes:
        yield "no Node could be listed, and the daemon must; docs/joining.md has the role for that"
    for path in conf_dir.candidates_if_any(layout.conf_dir):
        if os.path.basename(path) < layout.conflist_name:
            yield f"move {path} away: the runtime uses only the first file by name"


def _encoded(document: object) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()
