"""Pods and policies as the compiler reads them, and the rules that it makes of them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cni.config import Prefix
from flannel.policy.addresses import Ranges

Labels = Mapping[str, str]
Direction = Literal["ingress", "egress"]
DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")
PROTOCOLS = {"TCP": 6, "UDP": 17, "SCTP": 132}
LAST_PORT = 65535


class Requirement(NamedTuple):
    """A label has one of `values`, or with None any value. `is_negated` turns that round."""

    key: str
    values: tuple[str, ...] | None
    is_negated: bool = False


Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Labels) -> bool:
    for key, values, is_negated in selector:
        if (key in labels and (values is None or labels[key] in values)) == is_negated:
            return False
    return True


class PortName(NamedTuple):
    protocol: int
    name: str


class Ports(NamedTuple):
    protocol: int
    first: int = 0
    last: int = LAST_PORT


class Pod(NamedTuple):
    """All that a verdict can depend on. An update that leaves this equal changes nothing."""

    namespace: str
    name: str
    uids: tuple[str, ...]  # A mirror Pod also has its static pod's.
    node: str
    labels: Labels
    addresses: tuple[int, ...]
    named_ports: tuple[tuple[PortName, int], ...]
    created: str
    is_terminating: bool
    is_on_host_network: bool
    has_finished: bool

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_on_pod_network(self) -> bool:
        """A finished Pod still shows the address that it has given back."""
        return not (self.is_on_host_network or self.has_finished)

    def numbers_of(self, port: PortName) -> list[int]:
        return [number for name, number in self.named_ports if name == port]


class Peer(NamedTuple):
    """Pods, by their labels and their namespace's; or, with `blocks`, addresses."""

    namespaces: Selector | str = ()  # A string is one namespace's name.
    pods: Selector = ()
    blocks: Ranges | None = None


class Rule(NamedTuple):
    peers: tuple[Peer, ...]
    ports: tuple[Ports | PortName, ...]  # Empty for every protocol.


class Policy(NamedTuple):
    namespace: str
    name: str
    pods: Selector
    rules: Mapping[Direction, tuple[Rule, ...]]  # Only the directions that it isolates.


class Allow(NamedTuple):
    """Some addresses, with some ports of the connection's server."""

    peers: str | Ranges  # A string names a group of pods' addresses.
    ports: tuple[Ports, ...]  # Empty for every protocol.


class Isolation(NamedTuple):
    """All that a pod may do in each direction. None is open, and an empty tuple is closed."""

    ingress: tuple[Allow, ...] | None
    egress: tuple[Allow, ...] | None


OPEN, CLOSED = Isolation(None, None), Isolation((), ())


class Wanted(NamedTuple):
    """What one node enforces. An address in `subnets` that `pods` lacks is closed."""

    subnets: Sequence[Prefix]
    pods: Mapping[int, Isolation]
    groups: Mapping[str, frozenset[int]]
    expected: frozenset[Isolation] = frozenset()  # Of the pods that have no address yet.
