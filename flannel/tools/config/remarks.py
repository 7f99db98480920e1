"""What `config` and `install` say about the settings that they chose."""

import os
from collections.abc import Iterator

from flannel.model.netconf import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.tools.config import conf_dir, daemon_flags, discover, edge
from flannel.tools.config.discover import Survey
from flannel.tools.config.existing import Existing, Interface
from flannel.tools.config.presets import Layout
from flannel.tools.config.settings import FLAG, Facts, Settings, flag_of, unpacked
from flannel.tools.config.target import Target

MOVING = "docs/migrating.md has the steps"


def kept(node: Existing, interface: Interface, facts: Facts, cluster: Survey) -> Iterator[str]:
    if node.conflist:
        yield f"the plugins and keys of {node.conflist_path} are kept"
    if interface.flags:
        yield f"kept for flanneld: {' '.join(daemon_flags.spelled(interface.flags))}"
    datapaths = [each.source for each in node.datapaths]
    for net_conf in (fact for fact in cluster.facts if fact.setting == "net_conf"):
        for setting, value, source in unpacked(net_conf, windows=False):
            if facts.source(setting) in datapaths and facts[setting].value != value:
                yield f"{source} has {setting} {value}; to move there, pass {flag_of(setting)}"


def origins(facts: Facts) -> Iterator[str]:
    by_source: dict[str, list[str]] = {}
    for setting, value, source in facts.used.values():
        if source != FLAG and setting not in ("net_conf", "kept_dns"):
            by_source.setdefault(source, []).append(f"{flag_of(setting)}={value}")
    for source, flags in by_source.items():
        yield f"from {source}: {' '.join(flags)}"


def cautions(
    target: Target,
    layout: Layout,
    settings: Settings,
    config: NetConf,
    cluster: Survey,
    site: edge.Site | None,
) -> Iterator[str]:
    yield from layout.notes
    if site:
        yield from edge.cautions(site, config, windows=target.windows)
    if not settings.service_cidrs and not settings.dns:
        yield "found no DNS server that pods can reach; if the site has one, pass --dns"
    shared = config.shared_settings()
    ours = {"backend": config.backend, "vni": str(shared.get("vni", ""))}
    for setting, value in ours.items():
        others = (
            f
            for f in discover.published(cluster.nodes)
            if f.setting == setting and f.value != value
        )
        if value and (other := next(others, None)):
            yield f"{other.source} has {setting} {other.value}, not {value}; {MOVING}"
    if objection := config.windows_objection():
        yield f"{objection}; {MOVING}"
    if target.windows and isinstance(config, HostGw):
        if settings.lan:
            yield f"hosts in {settings.lan} see pods' own addresses, and need a route back to them"
        else:
            yield "without --lan, pods reach the node's LAN under the node's address"
    if not target.host:
        return
    needs_cluster = not (target.preset.runs_daemon or site)
    if needs_cluster and not os.path.isfile(layout.kubeconfig):
        yield f"the daemon needs {layout.kubeconfig}: join the cluster first, or pass --kubeconfig"
    elif needs_cluster and target.discovers and not cluster.nodes:
        yield "no Node could be listed, and the daemon must; docs/joining.md has the role for that"
    for path in conf_dir.candidates_if_any(layout.conf_dir):
        if os.path.basename(path) < layout.conflist_name and not conf_dir.is_multus(path):
            yield f"move {path} away: the runtime uses only the first file by name"
