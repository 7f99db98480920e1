"""Changing sets' elements by netlink, for a daemon that cannot wait for `nft` to start and end."""

import threading
from collections.abc import Mapping, Sequence

from vxlan.firewall import nftables
from vxlan.firewall.expressions import GOTO
from vxlan.firewall.nftables_batch import Batch
from vxlan.firewall.nftables_state import Element
from vxlan.netlink import NETFILTER, Socket

Elements = Mapping[str, Sequence[Element]]  # By set name.


def outside_changes() -> int:
    """Like `nftables.generation`, but this process's changes of elements do not count."""
    with ElementWriter.lock:
        return nftables.generation() - ElementWriter.transactions


class ElementWriter(Socket):
    """Keep it open: closing a netfilter socket waits for the kernel to clean up after a write."""

    lock, transactions = threading.Lock(), 0  # Of all writers together.

    def __init__(self, table: str) -> None:
        super().__init__(NETFILTER)
        self._table = nftables.Table(table, socket=self)

    def change(self, *, delete: Elements, add: Elements, seconds: int = 0) -> None:
        """Delete and then add, in one transaction. An element's chain is a `goto`.

        With `seconds`, the added elements expire after that time.
        """
        batch = Batch(self._table)
        for name, elements in delete.items():
            batch.delete_elements(name, (element.key for element in elements))
        for name, elements in add.items():
            batch.add_elements(name, elements, verdict=GOTO, seconds=seconds)
        with self.lock:
            if batch.commit():
                ElementWriter.transactions += 1
