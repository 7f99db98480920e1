"""The fields that we decode, and no others: most of a Node is its list of images."""

import msgspec

_METADATA = {"version": "resourceVersion", "next_page": "continue", "created": "creationTimestamp"}


class Metadata(msgspec.Struct, rename=_METADATA):
    name: str = ""
    version: str = ""
    next_page: str = ""
    created: str | None = None
    annotations: dict[str, str] = {}


class Spec(msgspec.Struct, rename={"cidr": "podCIDR", "cidrs": "podCIDRs", "node": "nodeName"}):
    cidr: str = ""
    cidrs: list[str] = []
    node: str = ""


class Condition(msgspec.Struct):
    type: str = ""
    status: str = ""
    reason: str = ""


class NodeAddress(msgspec.Struct):
    type: str = ""
    address: str = ""


class Status(msgspec.Struct):
    addresses: list[NodeAddress] = []
    conditions: list[Condition] = []


class Node(msgspec.Struct):
    metadata: Metadata
    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = msgspec.field(default_factory=Status)


class Pod(msgspec.Struct):
    spec: Spec


class NodeList(msgspec.Struct):
    metadata: Metadata
    items: list[Node]


class Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Failure(msgspec.Struct):
    message: str = ""
    code: int = 0
