"""What a cluster says about its network. What RBAC forbids is simply not found."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import httpx2
import lightkube

from cni import text
from cni.config import Field, Prefix
from cni.errors import CniError
from flannel.errors import FlannelError
from flannel.inputs.reading import parse_yaml, reading, subnets
from flannel.stores.kubernetes import DEFAULT_PREFIX

_SYSTEM = "/api/v1/namespaces/kube-system"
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


def service_cidrs(api: httpx2.Client) -> list[Prefix]:
    """Empty if the cluster will not say. Raises FlannelError if it cannot be asked."""
    with reading("the cluster"):
        for source in (_service_ranges, _kubeadm, _controller_manager):
            for setting, value, origin in source(api):
                if setting == "service_cidr" and value:
                    return subnets(Field(value, origin))
    return []


def survey(api: httpx2.Client) -> Survey:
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


def _flannel(api: httpx2.Client) -> Iterator[Fact]:
    for namespace in ("kube-flannel", "kube-system"):
        found = _get(api, f"/api/v1/namespaces/{namespace}/configmaps/kube-flannel-cfg")
        net_conf = Field(found["data"].mapping().get("net-conf.json")).text()
        yield Fact("net_conf", net_conf, f"the ConfigMap {namespace}/kube-flannel-cfg")


def _service_ranges(api: httpx2.Client) -> Iterator[Fact]:
    for version in ("v1", "v1beta1"):
        items = _get(api, f"/apis/networking.k8s.io/{version}/servicecidrs")["items"].items()
        # The DNS address is derived from the first range, which must be the original one.
        items.sort(key=lambda item: item["metadata"]["name"].text() != "kubernetes")
        if cidrs := [cidr for item in items for cidr in item["spec"]["cidrs"].texts()]:
            yield Fact("service_cidr", ",".join(cidrs), "the cluster's ServiceCIDRs")
            return


def _kubeadm(api: httpx2.Client) -> Iterator[Fact]:
    content = _get(api, f"{_SYSTEM}/configmaps/kubeadm-config")["data"]["ClusterConfiguration"]
    networking = Field(parse_yaml(content.text()), "kubeadm-config")["networking"]
    keys = {"cluster_cidr": "podSubnet", "service_cidr": "serviceSubnet", "domain": "dnsDomain"}
    for setting, key in keys.items():
        yield Fact(setting, networking[key].text(), "the ConfigMap kube-system/kubeadm-config")


def _controller_manager(api: httpx2.Client) -> Iterator[Fact]:
    for label in ("component", "k8s-app"):  # kops uses the second.
        pods = _get(api, f"{_SYSTEM}/pods", labelSelector=f"{label}=kube-controller-manager")
        for pod in pods["items"].items():
            for container in pod["spec"]["containers"].items():
                words = container["command"].texts() + container["args"].texts()
                yield from _from_flags(words, f"the pod {pod['metadata']['name'].text()}")


def _dns_service(api: httpx2.Client) -> Iterator[Fact]:
    services = _get(api, f"{_SYSTEM}/services", labelSelector="k8s-app=kube-dns")
    for service in services["items"].items():
        name, address = service["metadata"]["name"].text(), service["spec"]["clusterIP"].text()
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


def _nodes(api: httpx2.Client) -> Iterator[Node]:
    query = {"limit": "500"}
    while True:
        page = _get(api, "/api/v1/nodes", **query)
        for item in page["items"].items():
            metadata, listed = item["metadata"], item["status"]["addresses"].items()
            own = [each["address"].text() for each in listed if each["type"].text() == "InternalIP"]
            cidrs = item["spec"]["podCIDRs"].texts()
            yield Node(metadata["name"].text(), own, cidrs, metadata["annotations"])
        if not page["metadata"]["continue"]:
            return
        query["continue"] = page["metadata"]["continue"].text()


def _get(api: httpx2.Client, path: str, **query: str) -> Field:
    failed = f"cannot ask the API server at {api.base_url.netloc.decode()}"
    try:
        response = api.get(path, params=query)
    except (httpx2.LocalProtocolError, ValueError):
        # Not the error's own text, which can quote the token.
        raise FlannelError(f"{failed}: the token is malformed") from None
    except (httpx2.HTTPError, lightkube.ConfigError) as error:
        raise FlannelError(f"{failed}: {str(error) or type(error).__name__}") from error
    if response.status_code in _FORBIDDEN_OR_ABSENT:
        return Field(None)
    if not response.is_success:
        raise FlannelError(f"{failed}: {response.status_code} {response.reason_phrase}")
    return Field(text.parse_json(response.content, f"the answer to {path}"))
