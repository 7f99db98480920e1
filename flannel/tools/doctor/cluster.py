"""Checks that this node and the others agree."""

from collections import defaultdict
from collections.abc import Iterator, Set

from cni.endpoint import covers
from flannel.model.faults import FaultKind
from flannel.tools.doctor.check import START_FLANNELD, Problem, some
from flannel.tools.survey import own_entry, peers
from flannel.tools.survey.node import NodeSurvey

_ONE_NET_CONF = "give every node the same net-conf.json, and restart flanneld where it changes"
_CIDR_FAULTS = {
    FaultKind.NO_SUBNET,
    FaultKind.SUBNET_OUTSIDE_NETWORK,
    FaultKind.SUBNET_TOO_SMALL,
    FaultKind.SUBNET_HOLDS_OWN_IP,
    FaultKind.SUBNET_HOLDS_OUR_IP,
    FaultKind.SUBNET_OVERLAP,
}
# Every kind that has no check of its own, and a fault that was reported without a kind.
_LEASE_FAULTS = {*FaultKind, None} - {FaultKind.OTHER_BACKEND, FaultKind.OTHER_VNI, *_CIDR_FAULTS}


def lease(node: NodeSurvey) -> Iterator[Problem]:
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
    if found := own_entry.mismatch(node):
        remedy = "correct the entry in every copy of the list; behind NAT, pass --public-ip"
        yield Problem("fail" if found.is_sure else "warn", found.text, remedy)


def backends(node: NodeSurvey) -> Iterator[Problem]:
    return _disagreements(node, {FaultKind.OTHER_BACKEND}, _ONE_NET_CONF)


def vnis(node: NodeSurvey) -> Iterator[Problem]:
    return _disagreements(node, {FaultKind.OTHER_VNI}, _ONE_NET_CONF)


def cidrs(node: NodeSurvey) -> Iterator[Problem]:
    remedy = "make Network the cluster CIDR on every node; delete and rejoin a Node that is amiss"
    return _disagreements(node, _CIDR_FAULTS, remedy)


def peer_leases(node: NodeSurvey) -> Iterator[Problem]:
    if pending := sorted({each.name for each in peers.of(node) if each.state == "pending"}):
        cause = f"nothing is published yet of how to reach {some(pending)}"
        yield Problem("warn", cause, "if that lasts, run `pyflannel doctor` there")
    remedy = "run `pyflannel doctor` there, or delete the Node if it is gone"
    yield from _disagreements(node, _LEASE_FAULTS, remedy)


def peer_entries(node: NodeSurvey) -> Iterator[Problem]:
    _require_leases(node)
    listed = peers.of(node)
    if missing := [f"{p.name} ({p.subnet})" for p in listed if p.state == "missing"]:
        yield Problem("fail", f"this node has no path to {some(missing)}", START_FLANNELD)
    if stale := [str(peer.subnet) for peer in listed if peer.state == "stale"]:
        remedy = "a running flanneld removes its own routes; if Go's left this one, delete it"
        yield Problem("warn", f"no lease explains the path to {some(stale)}", remedy)


def _disagreements(
    node: NodeSurvey, kinds: Set[FaultKind | None], remedy: str
) -> Iterator[Problem]:
    names_by_fault = defaultdict(list)
    for peer in peers.of(node):
        if peer.state == "faulty" and peer.fault_kind in kinds:
            names_by_fault[peer.fault_kind, peer.reason].append(peer.name)
    causes: list[str] = []
    harmless: list[str] = []
    for (kind, reason), names in names_by_fault.items():
        # The daemon keeps both peers that share an IP, since one is most likely a leftover Node.
        listed = harmless if kind in (FaultKind.SHARED_PUBLIC_IP, FaultKind.STALE) else causes
        listed.append(f"{some(names)}: {reason}")
    if causes:
        yield Problem("fail", some(causes, "; "), remedy)
    if harmless:
        yield Problem("warn", some(harmless, "; "), remedy)
    if not node.daemon.is_ready:  # A ready one is watching the store, and has named them.
        _require_leases(node)


def _require_leases(node: NodeSurvey) -> None:
    """Raises the store's error, for without it the peers are only those that the OS holds."""
    node.claim(node.configs[0])
