"""Leases in Kubernetes: a Node's podCIDRs, and upstream's annotations on it."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_network
from typing import Any

from flannel.clients import kubeconfig
from flannel.clients.kubernetes_types import NODES, PODS, Node
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import address_or_none
from flannel.model.lease import LARGEST_LEASE, Claim, Lease, Update
from flannel.model.report import CONDITION, Report
from flannel.stores.interface import Store

DEFAULT_PREFIX = "flannel.alpha.coreos.com"

_READY = {"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"}
# By family: the public IP, the backend's data, the preferred IP and the one to publish instead.
_KEYS = {
    4: ("public-ip", "backend-data", "node-public-ip", "public-ip-overwrite"),
    6: ("public-ipv6", "backend-v6-data", "node-public-ipv6", "public-ipv6-overwrite"),
}


class KubernetesStore(Store):
    """Reads every node's lease from its Node, and publishes this node's as annotations.

    With no kubeconfig, it uses the pod's service account.
    """

    def __init__(
        self,
        kubeconfig_file: str | None = None,
        *,
        api_url: str | None = None,
        annotation_prefix: str = DEFAULT_PREFIX,
        set_node_network_unavailable: bool = True,
    ) -> None:
        self._reader = NodeReader(annotation_prefix)
        self._prefix, self._keys = self._reader.prefix, self._reader.keys
        self._api = kubeconfig.connect(kubeconfig_file, api_url)
        self._announces = set_node_network_unavailable
        self._announced: set[str] = set()
        self._reports: dict[str, Report | None] = {}

    def node_of_pod(self, namespace: str, pod: str) -> str:
        node = self._api.get(PODS.within(namespace), pod).spec.node
        if not node:
            raise FlannelError(f"the pod {namespace}/{pod} is on no node")
        return node

    def watch(self) -> Iterator[Update]:
        for leases, is_complete in self._api.watch(NODES, self._observe):
            for gone in (node for node, lease in leases.items() if lease is None):
                self._announced.discard(gone)
                self._reports.pop(gone, None)
            yield Update(leases, is_complete)

    def publish(self, node: str, lease: Lease) -> None:
        annotations: dict[str, str | None] = {
            f"{self._prefix}backend-type": lease.backend_type,
            f"{self._prefix}kube-subnet-manager": "true",
        }
        for version, (address_key, data_key, *_) in self._keys.items():
            claim = lease.claim(version)
            annotations[address_key] = str(claim.public_ip) if claim.public_ip else None
            annotations[data_key] = claim.backend_data or None
        self._patch(node, {"metadata": {"annotations": annotations}})

    def announce_ready(self, node: str) -> None:
        if self._announces and node not in self._announced:
            times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), _now())
            condition = {**_READY, **times, "message": "Flannel is running on this node"}
            self._patch(node, {"status": {"conditions": [condition]}})
            self._announced.add(node)

    def report(self, node: str, report: Report) -> bool:
        if self._reports.get(node) == report:
            return False
        earlier = self._reports.pop(node, None)  # A request that fails may still take effect.
        condition = {"type": CONDITION, "status": str(report.is_healthy), **report._asdict()}
        condition["lastHeartbeatTime"] = _now()
        if earlier is None or earlier.is_healthy != report.is_healthy:
            condition["lastTransitionTime"] = condition["lastHeartbeatTime"]
        self._patch(node, {"status": {"conditions": [condition]}})
        self._reports[node] = report
        return True

    def _observe(self, node: Node) -> Lease:
        """Return the Node's lease, and note what the Node already says of flannel."""
        conditions = [[each.type, each.status, each.reason] for each in node.status.conditions]
        if list(_READY.values()) in conditions:
            self._announced.add(node.metadata.name)
        else:
            self._announced.discard(node.metadata.name)
        self._reports[node.metadata.name] = report_of(node)
        return self._reader.lease(node)

    def _patch(self, node: str, document: dict[str, Any]) -> None:
        # Upstream's RBAC allows patching only the status, and that also takes annotations.
        self._api.patch(NODES, node, document, "status")


class NodeReader:
    """Reads leases from Nodes whose annotations have this prefix."""

    def __init__(self, annotation_prefix: str) -> None:
        self.prefix = _checked_prefix(annotation_prefix)
        self.keys = {v: [self.prefix + key for key in keys] for v, keys in _KEYS.items()}

    def lease(self, node: Node) -> Lease:
        annotations, claims = node.metadata.annotations, {4: Claim(), 6: Claim()}
        is_managed = annotations.get(f"{self.prefix}kube-subnet-manager") == "true"
        for cidr in node.spec.cidrs or [node.spec.cidr]:
            with suppress(ValueError):
                subnet = ip_network(cidr, strict=False)
                claims[subnet.version] = Claim(subnet)
        listed = [each.address for each in node.status.addresses if each.type.endswith("IP")]
        internal = [each.address for each in node.status.addresses if each.type == "InternalIP"]
        for version, keys in self.keys.items():
            address, data, preferred, overwrite = (annotations.get(key, "") for key in keys)
            others = (address_or_none(a, version) for a in listed if a != address or not is_managed)
            claims[version] = Claim(
                claims[version].subnet,
                address_or_none(address, version) if is_managed else None,
                data[: LARGEST_LEASE + 1] if is_managed else "",  # Enough to be refused.
                address_or_none(preferred, version),
                address_or_none(overwrite, version),
                tuple(filter(None, others)),
                tuple(filter(None, (address_or_none(each, version) for each in internal))),
            )
        backend_type = annotations.get(f"{self.prefix}backend-type", "") if is_managed else ""
        is_alive = any((c.type, c.status) == ("Ready", "True") for c in node.status.conditions)
        return Lease(claims[4], claims[6], backend_type[:LARGEST_LEASE], is_alive)


def report_of(node: Node) -> Report | None:
    found = (each for each in node.status.conditions if each.type == CONDITION)
    return next((Report(each.reason, sys.intern(each.message)) for each in found), None)


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _checked_prefix(written: str) -> str:
    prefix = written if "/" in written else f"{written}/"
    prefix += "" if prefix.endswith(("/", "-")) else "-"
    if not re.fullmatch(r"([a-z0-9_-]+\.)+[a-z0-9_-]+/([a-z0-9_-]+-)?", prefix):
        raise SetupError(
            f"the annotation prefix {written!r} is not like example.com or example.com/stem"
        )
    return prefix
