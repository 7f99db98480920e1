"""Checks of a Linux node's kernel."""

from collections.abc import Iterator
from ipaddress import ip_interface

from cni import files, plugins
from cni.attach import linux_plan
from cni.attach.linux_pod import Names
from cni.attach.linux_rules import are_in_place
from cni.plugins.interface import InterfacePlugin
from cni.request import Request
from cni.result import IpConfig, Result
from flannel.backends.linux.rules import masquerades
from flannel.errors import FlannelError
from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey import pods
from flannel.tools.survey.addresses import Addresses, Reservation, record_of
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from vxlan import links, rivals
from vxlan.netlink import Socket


def rival_devices(node: NodeSurvey) -> Iterator[Problem]:
    for config in node.configs:
        shared, device = config.shared_settings(), node.device(config)
        if "vni" in shared and not (device and device.is_up):
            for cause in rivals.of(
                config.name, shared["vni"], shared["port"], config.network.version
            ):
                yield Problem("fail", cause, rivals.REMEDY)


def forwarding(node: NodeSurvey) -> Iterator[Problem]:
    for version in _versions(node):
        settings = ["ipv6/conf/all/forwarding"]
        if version == 4:
            config = if_known(lambda: node.configs[0])
            own = if_known(lambda: node.underlay(node.configs[0]))
            names = (*(each.name for each in (own, config) if each), pods.bridge_name(node))
            settings = ["ipv4/ip_forward", *(f"ipv4/conf/{name}/forwarding" for name in names)]
        if off := next((each for each in settings if _sysctl(each) == "0"), None):
            # The first pod's ADD turns it on.
            has_pods = any(each.state == "live" for each in Addresses(node).listed())
            cause = f"net/{off} is 0" + ("" if has_pods else ", which no pod minds yet")
            remedy = f"run `sysctl -w net/{off}=1`, and set it in /etc/sysctl.d"
            yield Problem("fail" if has_pods else "warn", cause, remedy)


def br_netfilter(node: NodeSurvey) -> Iterator[Problem]:
    for version in _versions(node):
        setting = f"bridge/bridge-nf-call-{'ip' if version == 4 else 'ip6'}tables"
        if (value := _sysctl(setting)) != "1":
            state = f"net/{setting} is {value}" if value else "br_netfilter is not loaded"
            cause = f"{state}, so a pod cannot reach a Service's pods on its own node"
            remedy = f"run `modprobe br_netfilter` and `sysctl -w net/{setting}=1`, at each boot"
            # Only Kubernetes has Services.
            is_moot = node.has_store and not node.flags.kube_subnet_mgr
            yield Problem("warn" if is_moot else "fail", cause, remedy)


def masquerade(node: NodeSurvey) -> Iterator[Problem]:
    if not node.env.ip_masq:
        yield Problem("ok", "flanneld is not asked to masquerade")
        return
    for config in node.configs:
        if masquerades(config.network, node.subnet(config)):
            continue
        if not node.daemon.is_running:
            raise FlannelError("our flanneld is not running, and Go's may have other rules")
        cause = f"the masquerade rules of {config.network} are gone or wrong, and pods need them"
        yield Problem("fail", cause, "flanneld restores them; find what rewrites the firewall")


def pod_rules(node: NodeSurvey) -> Iterator[Problem]:
    with Socket() as socket:
        veths = {link.name for link in links.veths(socket)}
    by_veth: dict[str, list[Reservation]] = {}
    for each in Addresses(node).listed():
        # A pod that Go's plugins attached has another veth, and its rules in iptables.
        if (veth := Names(each.network, each.owner).veth) in veths:
            by_veth.setdefault(veth, []).append(each)
    lost = [
        f"{held[0].pod or held[0].owner.container_id} ({held[0].address})"
        for held in by_veth.values()
        if not _has_its_rules(node, held)
    ]
    if lost:
        remedy = "flanneld restores them; find what changes nftables"
        yield Problem("fail", f"the NAT rules of {some(lost)} are gone or changed", remedy)


def _has_its_rules(node: NodeSurvey, held: list[Reservation]) -> bool:
    network, owner = held[0].network, held[0].owner
    config = record_of(node, network, owner) or node.plugin
    plugin = plugins.built_in(config["type"].text())
    if not isinstance(plugin, InterfacePlugin):
        raise FlannelError(f"nothing records which rules {owner.container_id} was given")
    request = Request("CHECK", "1.0.0", network, owner, "", config, {}, [], None)
    # The pod's record has its real prefix, so any prefix will do that leaves room for a gateway.
    ips = [IpConfig(ip_interface((each.address, each.address.max_prefixlen - 2))) for each in held]
    plan = linux_plan.make(Names(network, owner).key, plugin.read_config(request), Result(ips=ips))
    return not plan.nat or are_in_place(plan.nat)


def _versions(node: NodeSurvey) -> list[int]:
    return if_known(lambda: [each.network.version for each in node.configs]) or [4]


def _sysctl(setting: str) -> str:
    return (files.read(f"/proc/sys/net/{setting}") or b"").decode().strip()
