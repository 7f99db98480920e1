"""The addresses from which nodes may send into the tunnel."""

from collections.abc import Set


class Senders:
    """Each node's packed addresses. Two nodes may have one, as behind a NAT gateway.

    A change costs the same in a cluster of any size.
    """

    def __init__(self) -> None:
        self._by_node: dict[str, tuple[bytes, ...]] = {}
        self._counts: dict[bytes, int] = {}
        self._changed: set[bytes] = set()

    @property
    def addresses(self) -> Set[bytes]:
        """A view, which follows later changes."""
        return self._counts.keys()

    def of(self, node: str) -> tuple[bytes, ...]:
        return self._by_node.get(node, ())

    def note(self, node: str, addresses: Set[bytes]) -> None:
        """These replace the node's earlier addresses."""
        earlier = self._by_node.pop(node, ())
        if addresses:
            self._by_node[node] = tuple(addresses)
        for address in addresses:
            self._counts[address] = self._counts.get(address, 0) + 1
        for address in earlier:
            self._counts[address] -= 1
            if not self._counts[address]:
                del self._counts[address]
        self._changed.update(addresses, earlier)

    def take_changed(self) -> set[bytes]:
        """The addresses that may have come or gone since the last call."""
        changed, self._changed = self._changed, set()
        return changed
