"""Following a store's leases."""

from collections.abc import Iterator

from flannel.clients.follower import ChangesLike, Follower, apply
from flannel.model.lease import Lease
from flannel.stores.interface import Store


class LeaseTable:
    """Each node's lease, as the store last gave it."""

    def __init__(self) -> None:
        self.leases: dict[str, Lease] = {}

    def apply(self, update: ChangesLike[Lease]) -> dict[str, Lease | None]:
        """Take in an update, and return the leases that it changed."""
        return apply(update, self.leases)


def follow(store: Store) -> Iterator[tuple[str, Lease | None]]:
    """Each node's lease, and then each change to one; None once the node has gone.

    It retries for ever, and a caller that falls behind gets only each node's latest.
    """
    follower: Follower[Lease] = Follower(store.watch, lambda problem: None)
    table = LeaseTable()
    follower.start()
    try:
        while True:
            yield from table.apply(follower.inbox.take(1)).items()
    finally:
        follower.stop()
