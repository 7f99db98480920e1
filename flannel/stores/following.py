"""Following a store's leases."""

import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing

from flannel.clients.follower import Changes, ChangesLike, Follower, apply
from flannel.model.lease import Lease
from flannel.stores.interface import Store

_STOP_POLL_SECONDS = 0.1


class LeaseTable:
    """Each node's lease, as the store last gave it."""

    def __init__(self) -> None:
        self.leases: dict[str, Lease] = {}

    def apply(self, update: ChangesLike[Lease]) -> dict[str, Lease | None]:
        """Take in an update, and return the leases that it changed."""
        return apply(update, self.leases)


def snapshots(
    store: Store,
    *,
    stop: threading.Event | None = None,
    on_problem: Callable[[str], object] | None = None,
) -> Generator[Mapping[str, Lease], None, None]:
    """Every node's lease: the complete listing, and then a new mapping after each change.

    It retries until `stop` is set, and a caller that falls behind gets only the latest mapping.
    `on_problem` is called in the caller's thread: with the reason when the view becomes stale,
    and with an empty text when the view is current again.
    """
    table, has_listed = LeaseTable(), False
    with closing(_updates(store, stop, on_problem)) as updates:
        for update in updates:
            has_changed = table.apply(update)
            if has_changed if has_listed else update.is_complete:
                has_listed = True
                yield dict(table.leases)


def follow(
    store: Store,
    *,
    stop: threading.Event | None = None,
    on_problem: Callable[[str], object] | None = None,
) -> Generator[tuple[str, Lease | None], None, None]:
    """Like `snapshots`, but one node at a time. The lease is None once the node has gone."""
    table = LeaseTable()
    with closing(_updates(store, stop, on_problem)) as updates:
        for update in updates:
            for change in table.apply(update).items():
                if stop and stop.is_set():
                    return
                yield change


def _updates(
    store: Store, stop: threading.Event | None, on_problem: Callable[[str], object] | None
) -> Generator[Changes[Lease], None, None]:
    stop, problem, reported = stop or threading.Event(), "", ""

    def note(latest: str) -> None:
        nonlocal problem
        problem = latest

    follower: Follower[Lease] = Follower(store.watch, note, stop)
    follower.start()
    try:
        while True:
            # Read first, so that the caller has the fresh leases before it hears that all is well.
            current = problem
            update = follower.inbox.take(_STOP_POLL_SECONDS)
            if stop.is_set():
                return
            yield update
            if on_problem and current != reported:
                on_problem(reported := current)
    finally:
        follower.stop()
