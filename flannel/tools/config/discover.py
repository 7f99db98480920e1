"""What a cluster says about its network. What RBAC forbids is simply not found."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from cni.config import Field, Prefix
from cni.errors import CniError
from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import (
    BETA_SERVICE_CIDRS,
    CONFIG_MAPS,
    NODES,
    PODS,
    SERVICE_CIDRS,
    SERVICES,
    Object,
    Resource,
)
from flannel.inputs.reading import parse_yaml, reading, subnets
from flannel.stores.kubernetes import DEFAULT_PREFIX

_O = TypeVar("_O", bound=Object)
_SYSTEM = "kube-system"
_FORBIDDEN_OR_ABSENT = (403, 404)
_RANGE_FLAGS = {
    "--cluster-cidr": "cluster_cidr",
    "--service-cidr": "service_cidr",
    "--service-cluster-ip-range": "service_cidr",
    "--cluster-dns": "dns",
    "--cluster-domain": "domain",
}


class Fact(NamedTuple):
    setting: str  # As the flag of `pyflannel config` that overrides it.
    value: str
    source: str


class Node(NamedTuple):
    name: str
    addresses: list[str]
    pod_cidrs: list[str]
    annotations: Field


class Survey(NamedTuple):
    facts: list[Fact]  # The more trustworthy first.
    nodes: list[Node]


def service_cidrs(api: KubernetesClient) -> list[Prefix]:
    """Empty if the cluster will not say. Raises FlannelError if it cannot be asked."""
    with reading("the cluster"):
        for source in (_service_ranges, _kubeadm, _controller_manager):
            for setting, value, origin in source(api):
                if setting == "service_cidr" and value:
                    return subnets(Field(value, origin))
    return []


def survey(api: KubernetesClient) -> Survey:
    with reading("the cluster"):
        nodes = list(_nodes(api))
        facts = [
            *_flannel(api),
            *_service_ranges(api),
            *_kubeadm(api),
            *_controller_manager(api),
            *_dns_service(api),
        ]
    return Survey([fact for fact in facts if fact.value], nodes)


def published(nodes: list[Node]) -> list[Fact]:
    """What Nodes say of themselves, which can differ while a cluster is changing."""
    return [fact for node in nodes for fact in _published(node) if fact.value]


def _flannel(api: KubernetesClient) -> Iterator[Fact]:
    for namespace in ("kube-flannel", "kube-system"):
        held = _config_map(api, namespace, "kube-flannel-cfg")
        source = f"the ConfigMap {namespace}/kube-flannel-cfg"
        yield Fact("net_conf", held.get("net-conf.json", ""), source)
        yield Fact("cni_conf", held.get("cni-conf.json", ""), f"cni-conf.json in {source}")


def _service_ranges(api: KubernetesClient) -> Iterator[Fact]:
    for resource in (SERVICE_CIDRS, BETA_SERVICE_CIDRS):
        items = _list(api, resource)
        # The DNS address is derived from the first range, which must be the original one.
        items.sort(key=lambda item: item.metadata.name != "kubernetes")
        if cidrs := [cidr for item in items for cidr in item.spec.cidrs]:
            yield Fact("service_cidr", ",".join(cidrs), "the cluster's ServiceCIDRs")
            return


def _kubeadm(api: KubernetesClient) -> Iterator[Fact]:
    content = _config_map(api, _SYSTEM, "kubeadm-config").get("ClusterConfiguration", "")
    networking = Field(parse_yaml(content), "kubeadm-config")["networking"]
    keys = {"cluster_cidr": "podSubnet", "service_cidr": "serviceSubnet", "domain": "dnsDomain"}
    for setting, key in keys.items():
        yield Fact(setting, networking[key].text(), "the ConfigMap kube-system/kubeadm-config")


def _controller_manager(api: KubernetesClient) -> Iterator[Fact]:
    for label in ("component", "k8s-app"):  # kops uses the second.
        for pod in _list(api, PODS.within(_SYSTEM), f"{label}=kube-controller-manager"):
            for container in pod.spec.containers or []:
                words = container.command + container.args
                yield from _from_flags(words, f"the pod {pod.metadata.name}")


def _dns_service(api: KubernetesClient) -> Iterator[Fact]:
    for service in _list(api, SERVICES.within(_SYSTEM), "k8s-app=kube-dns"):
        name, address = service.metadata.name, service.spec.cluster_ip
        # NodeLocal DNSCache's way to reach CoreDNS is not the address for pods.
        if address != "None" and not name.endswith("-upstream"):
            yield Fact("dns", address, f"the Service kube-system/{name}")


def _published(node: Node) -> Iterator[Fact]:
    source, annotations = f"the Node {node.name}", node.annotations
    yield Fact("backend", annotations[f"{DEFAULT_PREFIX}/backend-type"].text(), source)
    # One Node's garbage is for its daemon's peers to report.
    with suppress(CniError, ValueError):
        data = json.loads(annotations[f"{DEFAULT_PREFIX}/backend-data"].text())
        yield Fact("vni", str(Field(data)["VNI"].required().value), source)
    for program in ("k3s", "rke2"):
        with suppress(CniError, ValueError):
            words = Field(json.loads(annotations[f"{program}.io/node-args"].text())).texts()
            yield from _from_flags(words, source)


def _from_flags(words: list[str], source: str) -> Iterator[Fact]:
    values: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in _RANGE_FLAGS:
            values.setdefault(_RANGE_FLAGS[flag], []).append(value if equals else following)
    for setting, listed in values.items():
        yield Fact(setting, ",".join(listed), source)


def _nodes(api: KubernetesClient) -> Iterator[Node]:
    with _if_available():
        for node in api.list(NODES):
            own = [each.address for each in node.status.addresses if each.type == "InternalIP"]
            annotations = Field(node.metadata.annotations, "metadata.annotations")
            yield Node(node.metadata.name, own, node.spec.cidrs, annotations)


def _config_map(api: KubernetesClient, namespace: str, name: str) -> dict[str, str]:
    with _if_available():
        return api.get(CONFIG_MAPS.within(namespace), name).data
    return {}


def _list(api: KubernetesClient, resource: Resource[_O], labels: str = "") -> list[_O]:
    with _if_available():
        return list(api.list(resource, labels))
    return []


@contextmanager
def _if_available() -> Iterator[None]:
    """Skip the rest of the block if RBAC forbids its request, or there is no such thing."""
    try:
        yield
    except ApiError as error:
        if error.status not in _FORBIDDEN_OR_ABSENT:
            raise
