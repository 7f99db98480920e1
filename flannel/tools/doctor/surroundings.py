"""Checks of what the rest of a Kubernetes cluster has, and pods on this node depend on."""

from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any

from cni import files, policy_gate, text
from cni.config import Field
from flannel.clients import kubeconfig
from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import CONFIG_MAPS, SERVICES, Object, Resource
from flannel.errors import FlannelError
from flannel.inputs.reading import reading
from flannel.model import netconf, settings
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey.node import NodeSurvey

_POLICIES = Resource("NetworkPolicy", "/apis/networking.k8s.io/v1", "networkpolicies", Object)
_FORBIDDEN, _ABSENT = 403, 404
_KUBE_PROXY_PORTS = (10249, 10256)  # Its metrics and its health, also inside k3s.
_LISTENING = "0A"


def config_map(node: NodeSurvey) -> Iterator[Problem]:
    with _cluster(node) as api:
        found = _net_conf(api)
    if not found:
        yield Problem("ok", "the cluster has no ConfigMap kube-flannel-cfg to differ from")
        return
    source, content = found
    with reading(source):
        document = Field(text.parse_json(content.encode(), source))
        theirs = _flat(netconf.parse(document, windows=node.client is not None))
    ours = _flat(node.configs)
    if set(theirs["NATExceptions"]) <= set(ours["NATExceptions"]):  # `install` may add some.
        theirs["NATExceptions"] = ours["NATExceptions"]
    differences = [
        f"{key} is {value} there, and {ours.get(key)} here"
        for key, value in theirs.items()
        if value != ours.get(key)
    ]
    if differences:
        cause = f"this node's settings differ from {source}: {some(differences, '; ')}"
        remedy = "run `pyflannel install` again, or restart this node's flannel pod"
        yield Problem("warn", cause, remedy)


def dns(node: NodeSurvey) -> Iterator[Problem]:
    written = (node.plugin["delegate"] or node.plugin)["dns"]["nameservers"].texts()
    if not (servers := [each for each in written if not ip_address(each).is_link_local]):
        yield Problem("ok", "the CNI config names no cluster DNS server")
        return
    with _cluster(node) as api:
        services = api.list(SERVICES.within("kube-system"), "k8s-app=kube-dns")
        actual = [each.spec.cluster_ip for each in services if each.spec.cluster_ip != "None"]
    if not actual:
        raise FlannelError(f"no kube-dns Service shows whether {some(servers)} is the DNS server")
    if set(actual).isdisjoint(servers):
        cause = f"the CNI config has the DNS server {some(servers)}, and the cluster {some(actual)}"
        # Pods get kubelet's servers on Linux, and on Windows with the capability.
        is_used = node.client and not node.plugin["capabilities"]["dns"].flag()
        remedy = f"run `pyflannel install --dns={actual[0]}`"
        yield Problem("fail" if is_used else "warn", cause, remedy)


def kube_proxy(node: NodeSurvey) -> Iterator[Problem]:
    remedy = "start kube-proxy, unless another program serves Services here"
    if node.client and node.client.load_balancers():
        yield Problem("ok", "HNS has load balancers for Services")
    elif node.client:
        yield Problem("warn", "HNS has no load balancer, so kube-proxy is not working", remedy)
    elif _listening_ports().isdisjoint(_KUBE_PROXY_PORTS):
        cause = "kube-proxy is not running: nothing listens on its ports, 10249 and 10256"
        yield Problem("warn", f"{cause}, so Services are out of reach or out of date", remedy)


def network_policies(node: NodeSurvey) -> Iterator[Problem]:
    if node.client:
        has_enforcer = any(each.policies_of("ACL") for each in node.client.endpoints())
    else:
        from flannel.tools.doctor.netfilter.host import Firewall  # Only Linux can import it.

        has_enforcer = Firewall(node.configs[0].network.version).has_enforcer
    if has_enforcer or policy_gate.is_on(node.subnet_file):
        yield Problem("ok", "this node has a NetworkPolicy enforcer")
        return
    with _cluster(node) as api:
        names = [each.metadata.key for each in api.list(_POLICIES)]
    if names:
        cause = f"nothing on this node enforces the NetworkPolicies {some(names)}"
        yield Problem("warn", cause, "start flanneld with --network-policy")


@contextmanager
def _cluster(node: NodeSurvey) -> Iterator[KubernetesClient]:
    _ = node.leases  # One wait for a dead server is enough.
    try:
        with kubeconfig.connect(node.flags.kubeconfig_file, node.flags.kube_api_url) as api:
            yield api
    except ApiError as error:
        if error.status != _FORBIDDEN:
            raise
        reason = "flannel's role may not read that; pass an administrator's --kubeconfig"
        raise FlannelError(reason) from error


def _net_conf(api: KubernetesClient) -> tuple[str, str] | None:
    """Where the cluster's is, and its text."""
    for namespace in ("kube-flannel", "kube-system"):
        maps = CONFIG_MAPS.within(namespace)
        try:
            if content := api.get(maps, "kube-flannel-cfg").data.get("net-conf.json"):
                return maps.describe("kube-flannel-cfg"), content
        except ApiError as error:
            if error.status != _ABSENT:
                raise
    return None


def _flat(configs: list[NetConf]) -> dict[str, Any]:
    """The settings in effect, with a port that is left to the kernel spelled out."""
    document = settings.net_conf(configs)
    backend = document.pop("Backend")
    if port := configs[0].shared_settings().get("port"):
        backend["Port"] = port
    return document | {f"Backend.{key}": value for key, value in backend.items()}


def _listening_ports() -> set[int]:
    tables = (files.read(f"/proc/thread-self/net/{name}") or b"" for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.decode().splitlines()[1:])
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
