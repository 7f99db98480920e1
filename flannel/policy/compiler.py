"""From Pods, Namespaces and NetworkPolicies to what each pod may do. No I/O.

Selectors become named groups of addresses, so a pod that comes or goes changes a group's members
and no rule. Every enforcer adds the same three exceptions: replies, a pod's own node as a client,
and a pod that reaches itself.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from cni.config import Prefix
from flannel.policy import addresses
from flannel.policy.groups import Directory, Selection
from flannel.policy.model import (
    DIRECTIONS,
    Allow,
    Direction,
    Isolation,
    Labels,
    Peer,
    Pod,
    Policy,
    PortName,
    Ports,
    Rule,
    Wanted,
    matches,
)


class Judgement(NamedTuple):
    """One direction of one connection."""

    policies: list[str]  # Those that isolate the pod. With none, it is open.
    allowed_by: list[tuple[str, int]]  # Each policy, and the index of its rule.

    @property
    def is_allowed(self) -> bool:
        return not self.policies or bool(self.allowed_by)


class Compiler:
    """Compiles for the node `node`, and keeps its results until a change outdates them."""

    def __init__(self, node: str = "") -> None:
        self._node = node
        self.directory = Directory(node)
        self._policies: dict[str, dict[str, Policy]] = {}  # By namespace, and then by name.
        self._local: dict[str, Pod] = {}
        self._compiled: dict[str, tuple[Isolation, set[Selection]]] = {}

    def update(
        self,
        pods: Mapping[str, Pod | None],
        namespaces: Mapping[str, Labels | None],
        policies: Mapping[str, Policy | None],
        attached: Mapping[str, Collection[int]],
    ) -> None:
        """Take in the objects that changed, by key, with None for those that have gone.

        `attached` is complete: every local pod whose addresses are known from its ADD.
        """
        if self.directory.update(pods, namespaces, attached):
            self._compiled.clear()
        for key, pod in pods.items():
            self._compiled.pop(key, None)
            self._local.pop(key, None)
            if pod and pod.node == self._node and pod.is_on_pod_network:
                self._local[key] = pod
        for key, policy in policies.items():
            namespace, _, name = key.partition("/")
            held = self._policies.pop(namespace, {})
            held.pop(name, None)
            if policy:
                held[name] = policy
            if held:
                self._policies[namespace] = held
            for pod_key, pod in self._local.items():
                if pod.namespace == namespace:
                    self._compiled.pop(pod_key, None)

    def isolation(self, key: str) -> Isolation:
        """That of a local pod."""
        if key not in self._compiled:
            self._compiled[key] = self._compile(self._local[key])
        return self._compiled[key][0]

    def wanted(self, subnets: Sequence[Prefix]) -> Wanted:
        pods, expected = {}, set()
        used: set[Selection] = set()
        for key in self._local:
            isolation = self.isolation(key)
            used |= self._compiled[key][1]
            owned = self.directory.addresses_owned_by(key)
            pods.update(dict.fromkeys(owned, isolation))
            if not owned:
                expected.add(isolation)
        self.directory.keep_only(used)
        groups = {name: members for each in used for name, members in each.groups().items()}
        return Wanted(subnets, pods, groups, frozenset(expected))

    def judge(
        self, pod: Pod, direction: Direction, peer: int, protocol: int, port: int
    ) -> Judgement:
        """Judge a connection by the rules that the pod's node would be given."""
        policies, allowed_by = self._isolating(pod, direction), []
        for policy in policies:
            for index, rule in enumerate(policy.rules[direction]):
                used: set[Selection] = set()
                allows = list(self._allows(pod, direction, rule, used))
                groups = {name: held for each in used for name, held in each.groups().items()}
                if any(permits(allow, groups, peer, protocol, port) for allow in allows):
                    allowed_by.append((f"{policy.namespace}/{policy.name}", index))
        return Judgement([f"{each.namespace}/{each.name}" for each in policies], allowed_by)

    def _isolating(self, pod: Pod, direction: Direction) -> list[Policy]:
        return [
            policy
            for _, policy in sorted(self._policies.get(pod.namespace, {}).items())
            if direction in policy.rules and matches(policy.pods, pod.labels)
        ]

    def _compile(self, pod: Pod) -> tuple[Isolation, set[Selection]]:
        used: set[Selection] = set()
        both = []
        for direction in DIRECTIONS:
            policies = self._isolating(pod, direction)
            rules = (rule for policy in policies for rule in policy.rules[direction])
            allows = (allow for rule in rules for allow in self._allows(pod, direction, rule, used))
            both.append(tuple(dict.fromkeys(allows)) if policies else None)
        return Isolation(*both), used

    def _allows(
        self, pod: Pod, direction: Direction, rule: Rule, used: set[Selection]
    ) -> Iterator[Allow]:
        """A port's name is looked up on the server: this pod for ingress, the peer for egress."""
        ports = [each for each in rule.ports if isinstance(each, Ports)]
        names = [each for each in rule.ports if isinstance(each, PortName)]
        if direction == "ingress":
            ports += [Ports(name.protocol, n, n) for name in names for n in pod.numbers_of(name)]
        if ports or not rule.ports:
            fewest = merged_ports(ports)
            blocks = addresses.merged(each for peer in rule.peers for each in peer.blocks or ())
            if blocks:
                yield Allow(blocks, fewest)
            for peer in rule.peers:
                if peer.blocks is None:
                    yield Allow(self._groups(peer, None, used)[0], fewest)
        if direction == "egress":
            for peer in rule.peers:
                for name in names:
                    for number, group in self._groups(peer, name, used).items():
                        yield Allow(group, (Ports(name.protocol, number, number),))

    def _groups(self, peer: Peer, port: PortName | None, used: set[Selection]) -> dict[int, str]:
        selection = self.directory.select(peer, port)
        used.add(selection)
        return selection.names()


def merged_ports(ports: Collection[Ports]) -> tuple[Ports, ...]:
    return tuple(
        Ports(protocol, first, last)
        for protocol in sorted({each.protocol for each in ports})
        for first, last in addresses.merged(p[1:] for p in ports if p.protocol == protocol)
    )


def permits(
    allow: Allow, groups: Mapping[str, frozenset[int]], peer: int, protocol: int, port: int
) -> bool:
    if allow.ports and not any(
        each.protocol == protocol and each.first <= port <= each.last for each in allow.ports
    ):
        return False
    if isinstance(allow.peers, str):
        return peer in groups[allow.peers]
    return addresses.holds(allow.peers, peer)
