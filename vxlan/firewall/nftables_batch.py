"""Changing an `inet` table by netlink, where starting `nft` would take too long."""

import errno
import struct
from collections.abc import Iterable, Mapping, Sequence

from vxlan.firewall import expressions
from vxlan.firewall.expressions import Field, Rule
from vxlan.firewall.nftables import Table
from vxlan.firewall.nftables_state import ACCEPT, HOOK_NAMES, Element, Hook
from vxlan.netlink import (
    CREATE,
    NESTED,
    Message,
    Refusal,
    attribute,
    be32_attribute,
    text_attribute,
)

_BATCH_BEGIN, _BATCH_END = 0x10, 0x11
_NEWTABLE, _DELTABLE, _NEWCHAIN, _DELCHAIN = 0x0A00, 0x0A02, 0x0A03, 0x0A05
_NEWRULE, _DELRULE, _NEWSET, _NEWSETELEM, _DELSETELEM = 0x0A06, 0x0A08, 0x0A09, 0x0A0C, 0x0A0E
_APPEND = 0x800
_REQUESTS = {  # Each one's flags and purpose.
    _NEWTABLE: (CREATE, "add the nftables table"),
    _DELTABLE: (0, "delete the nftables table"),
    _NEWCHAIN: (CREATE, "add the nftables chain"),
    _DELCHAIN: (0, "delete the nftables chain"),
    _NEWRULE: (CREATE | _APPEND, "add a rule to the nftables chain"),
    _DELRULE: (0, "flush the nftables chain"),
    _NEWSET: (CREATE, "add the nftables map"),
    _NEWSETELEM: (CREATE, "change the nftables set"),
    _DELSETELEM: (0, "change the nftables set"),
}
_NFGENMSG_INET, _NFGENMSG_NFTABLES = struct.pack("!BBH", 1, 0, 0), struct.pack("!BBH", 0, 0, 10)
_TABLE, _TABLE_FLAGS = 1, 2
_CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE = 3, 4, 5, 7
_HOOK_NUMBER, _HOOK_PRIORITY = 1, 2
_RULE_CHAIN, _RULE_EXPRESSIONS = 2, 4
_SET_NAME, _SET_FLAGS, _SET_KEY_TYPE, _SET_KEY_SIZE, _SET_DATA_TYPE, _SET_ID = 2, 3, 4, 5, 6, 10
_IS_MAP, _VERDICTS, _BITS_OF_A_TYPE = 0x8, 0xFFFFFF00, 6
_ELEMENTS, _LIST_ITEM, _KEY, _DATA, _TIMEOUT = 3, 1, 1, 2, 4
_MOST_IN_A_MESSAGE = 400  # An attribute's length has 16 bits.


class Batch:
    """Changes to one table, which `commit` applies in order, and whole or not at all."""

    def __init__(self, table: Table) -> None:
        self._table, self._head = table, _NFGENMSG_INET + text_attribute(_TABLE, table.name)
        self._messages: list[Message] = []

    def add_table(self) -> None:
        """Make the table, or wake it if it is dormant."""
        self._add(_NEWTABLE, self._table.name, be32_attribute(_TABLE_FLAGS, 0))

    def delete_table(self) -> None:
        """The table may have just gone."""
        self._add(_NEWTABLE, self._table.name, b"")
        self._add(_DELTABLE, self._table.name, b"")

    def replace_chains(
        self, chains: Mapping[str, Sequence[Rule]], hooks: Mapping[str, Hook]
    ) -> None:
        """Make the chains, whatever rules they had. Those with a hook get the policy accept."""
        for name in chains:  # First, since they may jump to each other.
            self._add_empty_chain(name, hooks.get(name))
        for name, rules in chains.items():
            chain = text_attribute(_RULE_CHAIN, name)
            for rule in rules:
                fields = chain + attribute(_RULE_EXPRESSIONS | NESTED, rule)
                self._add(_NEWRULE, name, fields)

    def delete_chains(self, names: Sequence[str]) -> None:
        """The chains may jump to each other, and may have just gone."""
        for name in names:
            self._add_empty_chain(name)
        for name in names:
            self._add(_DELCHAIN, name, text_attribute(_CHAIN_NAME, name))

    def add_verdict_map(self, name: str, key: Sequence[Field]) -> None:
        datatype = 0
        for field in key:
            datatype = datatype << _BITS_OF_A_TYPE | field.datatype
        numbers = {
            _SET_FLAGS: _IS_MAP,
            _SET_KEY_TYPE: datatype,
            _SET_KEY_SIZE: 4 * sum(field.words for field in key),
            _SET_DATA_TYPE: _VERDICTS,
            _SET_ID: len(self._messages),
        }
        fields = b"".join(be32_attribute(*each) for each in numbers.items())
        self._add(_NEWSET, name, text_attribute(_SET_NAME, name) + fields)

    def add_elements(
        self, name: str, elements: Sequence[Element], *, verdict: int, seconds: int = 0
    ) -> None:
        """`verdict` is how an element leads to its chain. With `seconds`, the elements expire."""
        items = [_packed(element, verdict, seconds) for element in elements]
        self._change_set(_NEWSETELEM, name, items)

    def delete_elements(self, name: str, keys: Iterable[bytes]) -> None:
        self._change_set(_DELSETELEM, name, [_packed(Element(key), 0, 0) for key in keys])

    def commit(self) -> bool:
        """Return whether there was anything to send."""
        if not self._messages:
            return False
        begin, end = (
            Message(kind, 0, _NFGENMSG_NFTABLES, f"change the nftables table {self._table.name}")
            for kind in (_BATCH_BEGIN, _BATCH_END)
        )
        try:
            with self._table.connected() as socket:
                socket.write_transaction(begin, self._messages, end)
        except Refusal as refusal:
            if refusal.errno == errno.ENOENT and refusal.request.kind in (_NEWCHAIN, _NEWRULE):
                refusal.strerror = f"{refusal.strerror}; the kernel may lack an nft_ module"
            raise
        return True

    def _add_empty_chain(self, name: str, hook: Hook | None = None) -> None:
        fields = text_attribute(_CHAIN_NAME, name)
        if hook:
            place = be32_attribute(_HOOK_NUMBER, HOOK_NAMES.index(hook.name))
            place += attribute(_HOOK_PRIORITY, struct.pack("!i", hook.priority))
            fields += attribute(_CHAIN_HOOK | NESTED, place)
            fields += be32_attribute(_CHAIN_POLICY, ACCEPT) + text_attribute(_CHAIN_TYPE, hook.kind)
        self._add(_NEWCHAIN, name, fields)
        self._add(_DELRULE, name, text_attribute(_RULE_CHAIN, name))

    def _change_set(self, kind: int, name: str, items: Sequence[bytes]) -> None:
        for start in range(0, len(items), _MOST_IN_A_MESSAGE):
            some = b"".join(items[start : start + _MOST_IN_A_MESSAGE])
            fields = text_attribute(_SET_NAME, name) + attribute(_ELEMENTS | NESTED, some)
            self._add(kind, name, fields)

    def _add(self, kind: int, name: str, fields: bytes) -> None:
        flags, purpose = _REQUESTS[kind]
        self._messages.append(Message(kind, flags, self._head + fields, purpose, subject=name))


def _packed(element: Element, verdict: int, seconds: int) -> bytes:
    fields = attribute(_KEY | NESTED, expressions.value(element.key))
    if seconds:
        fields += attribute(_TIMEOUT, struct.pack("!Q", seconds * 1000))
    if element.chain:
        fields += attribute(_DATA | NESTED, expressions.verdict(verdict, element.chain))
    return attribute(_LIST_ITEM | NESTED, fields)
