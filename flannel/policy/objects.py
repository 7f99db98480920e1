"""Pods, Namespaces and NetworkPolicies as the API server sends them, and what we keep of each."""

from contextlib import suppress
from sys import intern

from msgspec import Struct, field

from flannel.clients.kubernetes_types import Metadata, Object, Resource
from flannel.policy import addresses, model
from flannel.policy.model import PROTOCOLS, Peer, PortName, Ports, Requirement

_MIRROR_OF = "kubernetes.io/config.mirror"
_EVERYONE = (Peer(blocks=addresses.EVERYWHERE),)


class _Metadata(Metadata):
    uid: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    deleted: str | None = field(default=None, name="deletionTimestamp")


class _Labelled(Object):
    metadata: _Metadata


class _ContainerPort(Struct, rename="camel"):
    container_port: int = 0
    name: str = ""
    protocol: str = "TCP"


class _Container(Struct, rename="camel"):
    ports: list[_ContainerPort] = []
    restart_policy: str = ""


class _PodSpec(Struct, rename="camel"):
    node_name: str = ""
    host_network: bool = False
    containers: list[_Container] | None = None  # A bookmark has null here.
    init_containers: list[_Container] = []


class _PodIp(Struct):
    ip: str = ""


class _PodStatus(Struct, rename={"ips": "podIPs"}):
    phase: str = ""
    ips: list[_PodIp] = []


class _Pod(_Labelled):
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)


class _Expression(Struct):
    key: str
    operator: str
    values: list[str] = []


class _Selector(Struct, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: list[_Expression] = []


class _Block(Struct, rename={"excepted": "except"}):
    cidr: str
    excepted: list[str] = []


class _Peer(Struct, rename="camel"):
    pod_selector: _Selector | None = None
    namespace_selector: _Selector | None = None
    ip_block: _Block | None = None


class _Port(Struct, rename="camel"):
    protocol: str = "TCP"
    port: int | str | None = None
    end_port: int | None = None


class _Rule(Struct, rename={"sources": "from", "destinations": "to"}):
    sources: list[_Peer] = []
    destinations: list[_Peer] = []
    ports: list[_Port] = []


class _PolicySpec(Struct, rename="camel"):
    pod_selector: _Selector | None = None
    policy_types: list[str] = []
    ingress: list[_Rule] = []
    egress: list[_Rule] = []


class _Policy(Object):
    spec: _PolicySpec = field(default_factory=_PolicySpec)


PODS = Resource("pod", "/api/v1", "pods", _Pod)
NAMESPACES = Resource("namespace", "/api/v1", "namespaces", _Labelled)
POLICIES = Resource(
    "NetworkPolicy object", "/apis/networking.k8s.io/v1", "networkpolicies", _Policy
)


def labels(found: _Labelled) -> model.Labels:
    return {intern(key): intern(value) for key, value in found.metadata.labels.items()}


def pod(found: _Pod) -> model.Pod:
    metadata, spec, held = found.metadata, found.spec, []
    for each in found.status.ips:
        with suppress(ValueError):
            held.append(addresses.parse(each.ip))
    sidecars = [each for each in spec.init_containers if each.restart_policy == "Always"]
    ports = (port for each in (*(spec.containers or ()), *sidecars) for port in each.ports)
    return model.Pod(
        namespace=intern(metadata.namespace),
        name=metadata.name,
        uids=tuple(filter(None, (metadata.uid, metadata.annotations.get(_MIRROR_OF)))),
        node=intern(spec.node_name),
        labels=labels(found),
        addresses=tuple(held),
        named_ports=tuple(
            (PortName(PROTOCOLS[port.protocol], intern(port.name)), port.container_port)
            for port in ports
            if port.name and port.protocol in PROTOCOLS
        ),
        created=metadata.created or "",
        is_terminating=metadata.deleted is not None,
        is_on_host_network=spec.host_network,
        has_finished=found.status.phase in ("Succeeded", "Failed"),
    )


def policy(found: _Policy) -> model.Policy:
    namespace, spec = found.metadata.namespace, found.spec
    types = spec.policy_types or (["Ingress", "Egress"] if spec.egress else ["Ingress"])
    rules: dict[model.Direction, tuple[model.Rule, ...]] = {}
    if "Ingress" in types:
        rules["ingress"] = tuple(_rule(r.sources, r.ports, namespace) for r in spec.ingress)
    if "Egress" in types:
        rules["egress"] = tuple(_rule(r.destinations, r.ports, namespace) for r in spec.egress)
    return model.Policy(namespace, found.metadata.name, _selector(spec.pod_selector), rules)


def _rule(peers: list[_Peer], ports: list[_Port], namespace: str) -> model.Rule:
    """What we cannot read, as from a later Kubernetes, allows nothing."""
    known_ports = tuple(_port(each) for each in ports if each.protocol in PROTOCOLS)
    if ports and not known_ports:
        return model.Rule((), ())
    known_peers = []
    for each in peers:
        with suppress(ValueError):
            known_peers.append(_peer(each, namespace))
    return model.Rule(tuple(known_peers) if peers else _EVERYONE, known_ports)


def _peer(peer: _Peer, namespace: str) -> Peer:
    if block := peer.ip_block:
        holes = map(addresses.parse_range, block.excepted)
        return Peer(blocks=addresses.without(addresses.parse_range(block.cidr), holes))
    if peer.namespace_selector is not None:
        return Peer(_selector(peer.namespace_selector), _selector(peer.pod_selector))
    if peer.pod_selector is not None:
        return Peer(namespace, _selector(peer.pod_selector))
    raise ValueError("a peer of an unknown kind")


def _port(port: _Port) -> Ports | PortName:
    protocol = PROTOCOLS[port.protocol]
    if port.port is None:
        return Ports(protocol)
    if isinstance(port.port, str):
        return PortName(protocol, port.port)
    return Ports(protocol, port.port, port.end_port or port.port)


def _selector(selector: _Selector | None) -> model.Selector:
    if selector is None:
        return ()
    found = [Requirement(key, (value,)) for key, value in sorted(selector.match_labels.items())]
    for each in selector.match_expressions:
        values = None if each.operator in ("Exists", "DoesNotExist") else tuple(each.values)
        found.append(Requirement(each.key, values, each.operator in ("NotIn", "DoesNotExist")))
    return tuple(found)
