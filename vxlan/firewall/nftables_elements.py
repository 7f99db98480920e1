"""Changing sets' elements by netlink, for a daemon that cannot wait for `nft` to start and end."""

import socket
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence

from vxlan.firewall import nftables
from vxlan.firewall.nftables_state import Element
from vxlan.netlink import (
    CREATE,
    NESTED,
    NETFILTER,
    Message,
    Socket,
    attribute,
    text_attribute,
)

_BATCH_BEGIN, _BATCH_END, _NEWSETELEM, _DELSETELEM = 0x10, 0x11, 0x0A0C, 0x0A0E
_NFGENMSG_INET, _NFGENMSG_NFTABLES = struct.pack("!BBH", 1, 0, 0), struct.pack("!BBH", 0, 0, 10)
_TABLE, _SET, _ELEMENTS, _LIST_ITEM = 1, 2, 3, 1
_KEY, _DATA, _VALUE, _VERDICT, _VERDICT_CODE, _VERDICT_CHAIN = 1, 2, 1, 2, 1, 2
_TIMEOUT = 4
_GOTO = struct.pack("!i", -4)
_SO_SNDBUFFORCE = 32
_ROOM = 64 << 10
_MOST_IN_A_MESSAGE = 400  # An attribute's length has 16 bits.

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
        self._table = table

    def change(self, *, delete: Elements, add: Elements, seconds: int = 0) -> None:
        """Delete and then add, in one transaction. An element's chain is a `goto`.

        With `seconds`, the added elements expire after that time.
        """
        messages = [
            *self._messages(_DELSETELEM, 0, delete),
            *self._messages(_NEWSETELEM, CREATE, add, seconds),
        ]
        if (size := sum(len(each.body) + 16 for each in messages)) > _ROOM:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, size + _ROOM)
        begin, end = (
            Message(kind, 0, _NFGENMSG_NFTABLES, f"change the nftables table {self._table}")
            for kind in (_BATCH_BEGIN, _BATCH_END)
        )
        with self.lock:
            self.write_transaction(begin, messages, end)
            ElementWriter.transactions += 1

    def _messages(
        self, kind: int, flags: int, elements: Elements, seconds: int = 0
    ) -> Iterator[Message]:
        for name, listed in elements.items():
            head = _NFGENMSG_INET + text_attribute(_TABLE, self._table) + text_attribute(_SET, name)
            for start in range(0, len(listed), _MOST_IN_A_MESSAGE):
                some = listed[start : start + _MOST_IN_A_MESSAGE]
                items = b"".join(_packed(element, seconds) for element in some)
                body = head + attribute(_ELEMENTS | NESTED, items)
                yield Message(kind, flags, body, "change the nftables set", subject=name)


def _packed(element: Element, seconds: int) -> bytes:
    fields = attribute(_KEY | NESTED, attribute(_VALUE, element.key))
    if seconds:
        fields += attribute(_TIMEOUT, struct.pack("!Q", seconds * 1000))
    if element.chain:
        verdict = attribute(_VERDICT_CODE, _GOTO) + text_attribute(_VERDICT_CHAIN, element.chain)
        fields += attribute(_DATA | NESTED, attribute(_VERDICT | NESTED, verdict))
    return attribute(_LIST_ITEM | NESTED, fields)
