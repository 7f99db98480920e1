"""Checks that this node and the others agree."""

from collections import defaultdict
from collections.abc import Iterator

from cni.endpoint import covers
from flannel.model.lease import Lease, VtepData
from flannel.model.netconf import KERNEL_PORT, WINDOWS_PORT, WINDOWS_VNIS
from flannel.tools.doctor.check import START_FLANNELD, Problem, some
from flannel.tools.survey import peers
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import Node

_ONE_NET_CONF = "give every node the same net-conf.json, and restart flanneld where it changes"
_FOR_WINDOWS = 'set "VNI": 4096 and "Port": 4789 in every node\'s Backend, and restart flanneld'
# How the reason that the peer table gives begins. Others are faults of that one lease.
_KINDS = {
    "its backend is": "backend",
    "its VNI is": "VNI",
    "its subnet": "CIDR",
    "it has no IPv": "CIDR",
}


def lease(node: Node) -> Iterator[Problem]:
    if node.name not in node.leases:
        yield Problem("fail", f"the store has no node {node.name}", "set NODE_NAME to its name")
        return
    for config in node.configs:
        subnet, network = node.claim(config).subnet, config.network
        if subnet is None:
            remedy = "give kube-controller-manager --allocate-node-cidrs and --cluster-cidr"
            yield Problem("fail", f"{node.name} has no IPv{network.version} podCIDR", remedy)
        elif not covers(network, subnet):
            cause = f"{node.name}'s podCIDR {subnet} is outside the Network {network}"
            yield Problem("fail", cause, "set net-conf.json's Network to the cluster CIDR")
        elif not node.claim(config).public_ip:
            cause = f"{node.name} has not published how to reach {subnet}"
            yield Problem("fail", cause, "start flanneld, and see its log")


def linux_defaults(node: Node) -> Iterator[Problem]:
    config = node.configs[0]
    if not config.is_vxlan:
        yield Problem("ok", "host-gw has no VNI and no port")
    elif node.client:
        if names := sorted(name for name, each in node.leases.items() if _vni(each) == 1):
            cause = f"Linux's default VNI 1, which Windows cannot use, is set on {some(names)}"
            yield Problem("fail", cause, _FOR_WINDOWS)
    else:
        end = node.end(config)
        port = end.port if end else config.port or KERNEL_PORT
        wrong = [f"VNI {config.vni}"] * (config.vni not in WINDOWS_VNIS)
        wrong += [f"port {port}"] * (port != WINDOWS_PORT)
        if wrong and (names := sorted(node.windows_nodes)):
            cause = f"this node uses {' and '.join(wrong)}, which Windows cannot: {some(names)}"
            yield Problem("fail", cause, _FOR_WINDOWS)
        elif wrong:
            yield Problem("ok", "the cluster has no Windows node")


def backends(node: Node) -> Iterator[Problem]:
    return _disagreements(node, "backend", _ONE_NET_CONF)


def vnis(node: Node) -> Iterator[Problem]:
    return _disagreements(node, "VNI", _ONE_NET_CONF)


def cidrs(node: Node) -> Iterator[Problem]:
    remedy = "make Network the cluster CIDR on every node; delete and rejoin a Node that is amiss"
    return _disagreements(node, "CIDR", remedy)


def peer_leases(node: Node) -> Iterator[Problem]:
    if pending := sorted({each.name for each in peers.of(node) if each.state == "pending"}):
        cause = f"nothing is published yet of how to reach {some(pending)}"
        yield Problem("warn", cause, "if that lasts, run `pyflannel doctor` there")
    remedy = "run `pyflannel doctor` there, or delete the Node if it is gone"
    yield from _disagreements(node, "", remedy)


def peer_entries(node: Node) -> Iterator[Problem]:
    _require_leases(node)
    listed = peers.of(node)
    if missing := [f"{p.name} ({p.subnet})" for p in listed if p.state == "missing"]:
        yield Problem("fail", f"this node has no path to {some(missing)}", START_FLANNELD)
    if stale := [str(peer.subnet) for peer in listed if peer.state == "stale"]:
        remedy = "a running flanneld removes its own routes; if Go's left this one, delete it"
        yield Problem("warn", f"no lease explains the path to {some(stale)}", remedy)


def _disagreements(node: Node, kind: str, remedy: str) -> Iterator[Problem]:
    by_reason = defaultdict(list)
    for peer in peers.of(node):
        found = next((k for start, k in _KINDS.items() if peer.reason.startswith(start)), "")
        if peer.state == "faulty" and found == kind:
            by_reason[peer.reason].append(peer.name)
    causes = {why: f"{some(names)}: {why}" for why, names in by_reason.items()}
    # The daemon keeps both of two such peers, since one is most likely a Node that was left behind.
    harmless = [causes.pop(why) for why in by_reason if "is also that of" in why]
    if causes:
        yield Problem("fail", some(list(causes.values()), "; "), remedy)
    if harmless:
        yield Problem("warn", some(harmless, "; "), remedy)
    if not node.daemon.is_ready:  # A ready one is watching the store, and has named them.
        _require_leases(node)


def _vni(lease: Lease) -> int | None:
    return if_known(lambda: VtepData.parse(lease.ipv4.backend_data).vni)


def _require_leases(node: Node) -> None:
    """Raises the store's error, for without it the peers are only those that the OS holds."""
    node.claim(node.configs[0])
