"""What the daemon asks of a store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from flannel.model.lease import Lease, Update
from flannel.model.report import Report


class Store(ABC):
    """Where leases are kept. Raise FlannelError or OSError for a failure worth retrying."""

    is_read_only = False  # If so, this node must match its lease, since it cannot change it.

    @abstractmethod
    def watch(self) -> Iterator[Update]:
        """A complete listing, oldest lease first, then changes. If it ends, it is called again.

        An empty update says that the watch is alive. Its thread can end only when it yields, so
        yield one at least twice a second.
        """

    @abstractmethod
    def publish(self, node: str, lease: Lease) -> None:
        """Store what this node has set up. Called only when that differs from the store's."""

    def announce_ready(self, node: str) -> None:  # noqa: B027
        """Called after every pass that leaves the node ready for pods."""

    def report(self, node: str, report: Report) -> bool:
        """Store this node's health, unless the store has that already. Return whether it wrote.

        With `report_status`, this is called twice a second, from a thread of its own.
        """
        return False
