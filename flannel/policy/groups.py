"""Which pod has each address, and which addresses each selector selects. No I/O.

A selector is matched against every pod once. After that, only against the addresses that change.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from flannel.policy import addresses
from flannel.policy.model import Labels, Peer, Pod, PortName, matches


class Selection:
    """The addresses of the pods that a peer selects.

    With a port's name they form one group for each number that the name has. Without a name they
    form one group, under the number 0, even if it is empty.
    """

    def __init__(self, peer: Peer, port: PortName | None) -> None:
        self.peer, self.port = peer, port
        self._stem = hashlib.sha256(repr((peer, port)).encode()).hexdigest()[:20]
        self._members: dict[int, set[int]] = {} if port else {0: set()}
        self._groups: dict[str, frozenset[int]] | None = None

    def names(self) -> dict[int, str]:
        """Each group's name, by port number. A name depends on no member, so it is stable."""
        return {number: f"{self._stem}-{number}" for number in sorted(self._members)}

    def groups(self) -> Mapping[str, frozenset[int]]:
        if self._groups is None:
            self._groups = {name: frozenset(self._members[n]) for n, name in self.names().items()}
        return self._groups

    def covers(self, namespace: str, labels: Labels | None) -> bool:
        """`labels` is None for a namespace that we have not heard of yet."""
        wanted = self.peer.namespaces
        if isinstance(wanted, str):
            return wanted == namespace
        return not wanted if labels is None else matches(wanted, labels)

    def add(self, address: int, pod: Pod) -> None:
        """Add the address if its pod, which is in a namespace that we cover, is selected."""
        peer = self.peer
        if matches(peer.pods, pod.labels) and (
            peer.blocks is None or addresses.holds(peer.blocks, address)
        ):
            for number in pod.numbers_of(self.port) if self.port else (0,):
                self._members.setdefault(number, set()).add(address)
                self._groups = None

    def discard(self, changed: set[int]) -> None:
        for number, members in list(self._members.items()):
            if not members.isdisjoint(changed):
                members -= changed
                self._groups = None
                if self.port and not members:
                    del self._members[number]


class Directory:
    """The cluster's pods and namespaces, as the node `node` sees them."""

    def __init__(self, node: str) -> None:
        self._node = node
        self.pods: dict[str, Pod] = {}
        self.owners: dict[int, Pod] = {}
        self._namespaces: dict[str, Labels] = {}
        self._attached: Mapping[str, Collection[int]] = {}
        self._claims: dict[int, tuple[str, ...]] = {}
        self._by_namespace: defaultdict[str, dict[int, Pod]] = defaultdict(dict)
        self._selections: dict[tuple[Peer, PortName | None], Selection] = {}

    def select(self, peer: Peer, port: PortName | None) -> Selection:
        if (peer, port) not in self._selections:
            selection = self._selections[peer, port] = Selection(peer, port)
            self._fill(selection, self._by_namespace)
        return self._selections[peer, port]

    def addresses_owned_by(self, key: str) -> list[int]:
        return [each for each in self._addresses_of(key) if self.owners[each] is self.pods[key]]

    def keep_only(self, used: Iterable[Selection]) -> None:
        self._selections = {(each.peer, each.port): each for each in used}

    def update(
        self,
        pods: Mapping[str, Pod | None],
        namespaces: Mapping[str, Labels | None],
        attached: Mapping[str, Collection[int]],
    ) -> bool:
        """Take in changes. Return whether a port's name has gained or lost a number.

        `attached` has the addresses that ADD gave to local pods. They replace those in the status.
        """
        changed: set[int] = set()
        moved = {
            k for k in (*attached, *self._attached) if attached.get(k) != self._attached.get(k)
        }
        for key in moved | pods.keys():
            for address in self._addresses_of(key):
                self._claims[address] = tuple(k for k in self._claims[address] if k != key)
                changed.add(address)
        self._attached = attached
        for key in moved | pods.keys():
            if pod := pods.get(key):
                self.pods[key] = pod
            elif key in pods:
                self.pods.pop(key, None)
            for address in self._addresses_of(key):
                self._claims[address] = (*self._claims.get(address, ()), key)
                changed.add(address)
        for name, labels in namespaces.items():
            changed.update(self._by_namespace.get(name, ()))
            if labels is None:
                self._namespaces.pop(name, None)
            else:
                self._namespaces[name] = labels
        return self._reselect(changed) if changed else False

    def _reselect(self, changed: set[int]) -> bool:
        owned: defaultdict[str, dict[int, Pod]] = defaultdict(dict)
        for address in changed:
            if old := self.owners.pop(address, None):
                del self._by_namespace[old.namespace][address]
                if not self._by_namespace[old.namespace]:
                    del self._by_namespace[old.namespace]
            if claims := self._claims[address]:
                pod = self.owners[address] = self.pods[max(claims, key=self._rank)]
                owned[pod.namespace][address] = self._by_namespace[pod.namespace][address] = pod
            else:
                del self._claims[address]
        has_other_numbers = False
        for selection in self._selections.values():
            before = selection.port and selection.names()
            selection.discard(changed)
            self._fill(selection, owned)
            has_other_numbers |= before != (selection.port and selection.names())
        return has_other_numbers

    def _fill(self, selection: Selection, owned: Mapping[str, Mapping[int, Pod]]) -> None:
        for namespace, pods in owned.items():
            if selection.covers(namespace, self._namespaces.get(namespace)):
                for address, pod in pods.items():
                    selection.add(address, pod)

    def _addresses_of(self, key: str) -> Collection[int]:
        pod = self.pods.get(key)
        return self._attached.get(key, pod.addresses) if pod and pod.is_on_pod_network else ()

    def _rank(self, key: str) -> tuple[bool, bool, bool, str, str]:
        """Two Pods can show one address, for a while after it is reused. The higher has it."""
        pod = self.pods[key]
        is_local = pod.node == self._node
        return key in self._attached, is_local, not pod.is_terminating, pod.created, key
