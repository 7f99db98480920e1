"""The kinds of object that we ask Kubernetes for.

Each struct has the fields that we use, and no others: most of a Node is its list of images.
"""

from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar
from urllib.parse import quote

from msgspec import Raw, Struct, field

_METADATA = {"version": "resourceVersion", "next_page": "continue", "created": "creationTimestamp"}


class Metadata(Struct, rename=_METADATA):
    name: str = ""
    namespace: str = ""
    version: str = ""
    next_page: str = ""
    created: str | None = None
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}

    @property
    def key(self) -> str:
        """What tells an object from all others of its kind."""
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Object(Struct):
    """A subclass gives every field a default, since a watch's bookmarks have only metadata."""

    metadata: Metadata


_O = TypeVar("_O", bound=Object)


@dataclass(frozen=True)
class Resource(Generic[_O]):
    """Where the API server keeps one kind of object, and the struct to decode it into."""

    kind: str  # As messages name it.
    api: str
    plural: str
    struct: type[_O]
    namespace: str | None = None  # None for the whole cluster.

    def within(self, namespace: str) -> Self:
        return replace(self, namespace=namespace)

    def path(self, name: str | None = None, subresource: str = "") -> str:
        parts = [self.plural]
        if self.namespace is not None:
            parts = ["namespaces", self.namespace, *parts]
        if name is not None:
            parts.append(name)
        if subresource:
            parts.append(subresource)
        return "/".join([self.api, *(quote(part, safe="") for part in parts)])

    def describe(self, name: str) -> str:
        return f"the {self.kind} {Metadata(name, self.namespace or '').key}"


class Page(Struct, Generic[_O]):
    metadata: Metadata
    items: list[_O]


class Event(Struct):
    type: str
    object: Raw


class Failure(Struct):
    message: str = ""
    code: int = 0


class NodeSpec(Struct, rename={"cidr": "podCIDR", "cidrs": "podCIDRs"}):
    cidr: str = ""
    cidrs: list[str] = []


class Condition(Struct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class NodeAddress(Struct):
    type: str = ""
    address: str = ""


class NodeStatus(Struct):
    addresses: list[NodeAddress] = []
    conditions: list[Condition] = []


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Container(Struct):
    command: list[str] = []
    args: list[str] = []


class PodSpec(Struct, rename={"node": "nodeName"}):
    node: str = ""
    containers: list[Container] | None = None  # A bookmark has null here.


class PodAddress(Struct):
    ip: str = ""


class PodStatus(Struct, rename={"ips": "podIPs"}):
    ips: list[PodAddress] = []


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)


class ConfigMap(Object):
    data: dict[str, str] = {}


class ServiceSpec(Struct, rename={"cluster_ip": "clusterIP"}):
    cluster_ip: str = ""


class Service(Object):
    spec: ServiceSpec = field(default_factory=ServiceSpec)


class ServiceCidrSpec(Struct):
    cidrs: list[str] = []


class ServiceCidr(Object):
    spec: ServiceCidrSpec = field(default_factory=ServiceCidrSpec)


NODES = Resource("Node", "/api/v1", "nodes", Node)
PODS = Resource("pod", "/api/v1", "pods", Pod)
CONFIG_MAPS = Resource("ConfigMap", "/api/v1", "configmaps", ConfigMap)
SERVICES = Resource("Service", "/api/v1", "services", Service)
SERVICE_CIDRS = Resource("ServiceCIDR", "/apis/networking.k8s.io/v1", "servicecidrs", ServiceCidr)
BETA_SERVICE_CIDRS = replace(SERVICE_CIDRS, api="/apis/networking.k8s.io/v1beta1")
