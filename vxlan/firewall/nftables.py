"""An nftables table: read by netlink, and written as text, through `nft`, in one transaction."""

import errno
import re
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from vxlan.firewall.executables import find_nft
from vxlan.firewall.nftables_state import (
    ChainState,
    Element,
    Expression,
    Hook,
    Snapshot,
    parse_element,
    parse_hook,
    parse_policy,
)
from vxlan.netlink import (
    NETFILTER,
    Message,
    Socket,
    as_text,
    attribute_list,
    attributes,
    text_attribute,
)

_GETTABLE, _GETCHAIN, _GETRULE, _GETSET, _GETSETELEM = 0x0A01, 0x0A04, 0x0A07, 0x0A0A, 0x0A0D
_GETGEN = 0x0A10
_FAMILIES = {"inet": 1, "ip": 2, "bridge": 7, "ip6": 10}
_NFGENMSG = struct.Struct("=B3x")
_TABLE, _TABLE_FLAGS, _DORMANT = 1, 2, 1
_CHAIN_NAME = 3
_RULE_CHAIN, _RULE_EXPRESSIONS = 2, 4
_EXPRESSION_NAME, _EXPRESSION_DATA, _LOOKUP_SET = 1, 2, 1
_SET_NAME, _SET_ELEMENTS = 2, 3
_GEN_ID = 1
_NO_NFTABLES = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


class Chain(NamedTuple):
    """A base chain, whose policy is accept. With no hook, a regular chain."""

    hook: str
    priority: int
    rules: Sequence[str]
    kind: str = "nat"

    @classmethod
    def regular(cls, rules: Sequence[str]) -> "Chain":
        return cls("", 0, rules, "")

    @property
    def place(self) -> Hook | None:
        return Hook(self.hook, self.priority, self.kind) if self.hook else None


class Set(NamedTuple):
    """A named set or map."""

    definition: str  # Such as "type ipv4_addr; flags interval;".
    elements: Collection[str] | None = None  # None leaves those that it has.

    @property
    def keyword(self) -> str:
        return "map" if " : " in self.definition else "set"


def generation() -> int:
    """A number that changes with every transaction in this network namespace, on any table."""
    try:
        with Socket(NETFILTER) as socket:
            row = socket.get(Message(_GETGEN, 0, _NFGENMSG.pack(0), "read nftables' generation"))
    except OSError as error:
        if error.errno in _NO_NFTABLES:
            return 0
        raise
    return int.from_bytes(attributes(row or b"", _NFGENMSG.size)[_GEN_ID])


class Table(NamedTuple):
    """One table. Names and rules must be the program's own text."""

    name: str
    family: str = "inet"
    socket: Socket | None = None  # Without it, each request opens one.

    def __str__(self) -> str:
        return f"{self.family} {self.name}"

    def connected(self) -> AbstractContextManager[Socket]:
        return nullcontext(self.socket) if self.socket else Socket(NETFILTER)

    def exists(self) -> bool:
        return self._flags() is not None

    def is_dormant(self) -> bool:
        return bool((self._flags() or 0) & _DORMANT)

    def chain_names(self) -> set[str]:
        return set(self.raw_chains())

    def raw_chains(self) -> dict[str, dict[int, bytes]]:
        """Each chain's attributes, for `parse_hook` and `parse_policy`."""
        return {as_text(chain[_CHAIN_NAME]): chain for chain in self._dump(_GETCHAIN)}

    def set_names(self) -> set[str]:
        names = (as_text(row[_SET_NAME]) for row in self._dump(_GETSET))
        return {name for name in names if not name.startswith("__")}

    def elements(self, set_name: str) -> list[Element]:
        """The set's elements, or none if there is no such set."""
        rows = self._dump(_GETSETELEM, text_attribute(_SET_NAME, set_name))
        found = (
            parse_element(e) for row in rows for e in attribute_list(row.get(_SET_ELEMENTS, b""))
        )
        # Only at times does `nft` close the gap that comes before the first interval.
        return [element for element in found if any(element.key) or not element.ends_interval]

    def rules(self, chain_name: str) -> list[tuple[Expression, ...]]:
        raw = self.raw_rules(chain_name).get(chain_name, [])
        return [tuple(map(self._expression, attribute_list(rule))) for rule in raw]

    def raw_rules(self, chain_name: str = "") -> dict[str, list[bytes]]:
        """The unparsed rules of one chain or of all.

        They can be compared as bytes if they have no counter and no anonymous set.
        """
        found: dict[str, list[bytes]] = {}
        selector = text_attribute(_RULE_CHAIN, chain_name) if chain_name else b""
        for row in self._dump(_GETRULE, selector):
            found.setdefault(as_text(row[_RULE_CHAIN]), []).append(row.get(_RULE_EXPRESSIONS, b""))
        return found

    def listing(self, option: str = "--numeric") -> str:
        """The table as `nft` shows it. By default with numbers in place of names."""
        return self._nft([option, "list", "table", self.family, self.name], "")

    def listed_rules(self, chain_name: str) -> list[str]:
        """A chain's rules as `nft` shows them, less the zeros that pad hexadecimal numbers."""
        if not self._chains([chain_name]):
            return []
        listed = self._nft(["list", "chain", self.family, self.name, chain_name], "")
        lines = re.findall(r"(?m)^\t\t(?!type )(.+)$", listed)
        return [re.sub(r"\b0x0+\B", "0x", line) for line in lines]

    def snapshot(self, chain_names: Iterable[str], set_names: Iterable[str] = ()) -> Snapshot:
        """Read these chains and sets, to compare with a later reading. Omits a missing chain."""
        flags = self._flags()
        chains = {
            name: ChainState(parse_hook(chain), parse_policy(chain), self.rules(name))
            for name, chain in self._chains(chain_names).items()
        }
        sets = {name: frozenset(self.elements(name)) for name in set_names}
        return Snapshot(flags is not None and not flags & _DORMANT, chains, sets)

    def write(
        self,
        chains: Mapping[str, Chain],
        sets: Mapping[str, Set] | None = None,
        *,
        then: Iterable[str] = (),
    ) -> None:
        """Make these chains and sets as given, and run the commands `then`, in one transaction."""
        if self.is_dormant():
            # The kernel will not wake a table and add a base chain in one transaction.
            self.run([f"add table {self}"])
        # A chain's hook, priority and type cannot be changed.
        misplaced = [
            name
            for name, found in self._chains(chains).items()
            if parse_hook(found) != chains[name].place
        ]
        self.run([*self.deletions(misplaced), *self.definitions(chains, sets or {}), *then])

    def delete(self, chain_names: Iterable[str], set_names: Iterable[str] = ()) -> None:
        """Delete chains, and then those of the sets that exist."""
        commands = self.deletions(chain_names)
        if sets := set(set_names):
            commands += [f"delete set {self} {name}" for name in sets & self.set_names()]
        if commands:
            self.run(commands)

    def drop_if_empty(self) -> None:
        if self.exists() and not self.chain_names():
            self.run([f"delete table {self}"])

    def definitions(self, chains: Mapping[str, Chain], sets: Mapping[str, Set]) -> list[str]:
        """Commands that make the table, and these chains and sets, whatever they held before."""
        commands = [f"add table {self}"]
        for name, chain in chains.items():
            hook = f"type {chain.kind} hook {chain.hook} priority {chain.priority}; policy accept;"
            commands.append(f"add chain {self} {name} {{ {hook if chain.hook else ''} }}")
            commands.append(f"flush chain {self} {name}")
        for name, wanted in sets.items():
            commands.append(f"add {wanted.keyword} {self} {name} {{ {wanted.definition} }}")
            if wanted.elements is not None:
                commands.append(f"flush {wanted.keyword} {self} {name}")
                commands += self.element_commands("add", name, wanted.elements)
        for name, chain in chains.items():
            commands += [f"add rule {self} {name} {rule}" for rule in chain.rules]
        return commands

    def deletions(self, chain_names: Iterable[str]) -> list[str]:
        """Commands that delete these chains, which may jump to each other."""
        names = list(chain_names)
        verbs = ("add", "flush", "delete")  # The first, in case another call has deleted it.
        return [f"{verb} chain {self} {name}" for verb in verbs for name in names]

    def element_commands(self, verb: str, set_name: str, elements: Collection[str]) -> list[str]:
        if not elements:
            return []
        return [f"{verb} element {self} {set_name} {{ {', '.join(elements)} }}"]

    def run(self, commands: Iterable[str]) -> None:
        """Run `nft` commands as one transaction."""
        self._nft(["-f", "-"], "\n".join(commands) + "\n")

    def _nft(self, arguments: list[str], script: str) -> str:
        import subprocess

        command = [find_nft(), *arguments]
        done = subprocess.run(command, input=script, capture_output=True, text=True)
        if done.returncode:
            raise OSError(errno.EIO, f"nft refused the rules: {done.stderr.strip()}")
        return done.stdout

    def _flags(self) -> int | None:
        tables = self._ask(_GETTABLE, b"", dump=False)
        return int.from_bytes(tables[0][_TABLE_FLAGS]) if tables else None

    def _chains(self, names: Iterable[str]) -> dict[str, dict[int, bytes]]:
        """Read these chains one by one, since a listing would have every chain of every table."""
        asked = {name: text_attribute(_CHAIN_NAME, name) for name in names}
        found = {name: self._ask(_GETCHAIN, asked[name], dump=False) for name in asked}
        return {name: rows[0] for name, rows in found.items() if rows}

    def _expression(self, raw: bytes) -> Expression:
        fields = attributes(raw)
        name, data = as_text(fields[_EXPRESSION_NAME]), fields.get(_EXPRESSION_DATA, b"")
        if name == "counter":
            return name, b""
        if name == "lookup":
            lookup = attributes(data)
            # An anonymous set's name is a serial number, which says nothing of what it holds.
            if (set_name := as_text(lookup.pop(_LOOKUP_SET))).startswith("__"):
                return name, (lookup, frozenset(self.elements(set_name)))
        return name, data

    def _dump(self, kind: int, selector: bytes = b"") -> list[dict[int, bytes]]:
        return self._ask(kind, selector, dump=True)

    def _ask(self, kind: int, selector: bytes, *, dump: bool) -> list[dict[int, bytes]]:
        body = _NFGENMSG.pack(_FAMILIES[self.family]) + text_attribute(_TABLE, self.name) + selector
        request = Message(kind, 0, body, f"list nftables table {self.name}", (errno.ENOENT,))
        try:
            with self.connected() as socket:
                rows = socket.dump(request) if dump else [socket.get(request) or b""]
        except OSError as error:
            if error.errno in _NO_NFTABLES:
                return []
            raise
        listed = (attributes(row, _NFGENMSG.size) for row in rows)
        return [fields for fields in listed if as_text(fields.get(_TABLE)) == self.name]
