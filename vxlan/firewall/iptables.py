"""iptables, in either of the kernel's two rule systems: nf_tables and the legacy one.

A verdict in one system does not bind the other, so it matters which one a rule is in.
"""

import copy
import errno
import hashlib
import re
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from vxlan.firewall import iptables_nft
from vxlan.firewall.executables import find_program, is_legacy_table_loaded
from vxlan.firewall.nftables_elements import outside_changes

_WAIT = ["-w", "5"]
_STEMS = {4: "ip", 6: "ip6"}


class Refused(OSError):
    """The program or the kernel cannot do this, and trying again will not help."""


class System:
    """One rule system of one address family, as a program reads and writes it."""

    def __init__(self, program: str, version: int, *, is_legacy: bool, is_default: bool) -> None:
        self.name = f"{_STEMS[version]}tables-{'legacy' if is_legacy else 'nft'}"
        self._program, self._version = program, version
        self.is_legacy, self.is_default = is_legacy, is_default
        self._listings: dict[tuple[str, str], tuple[int, list[str] | None]] = {}
        self._legacy_listings: dict[tuple[str, str], list[str]] = {}

    def afresh(self) -> Self:
        """A copy for one pass. The legacy system cannot say when a listing has gone stale."""
        fresh = copy.copy(self)
        fresh._legacy_listings = {}
        return fresh

    def listing(self, table: str, chain: str) -> list[str] | None:
        """The chain as `iptables -S` prints it: empty if it is absent, None if it is unreadable.

        iptables cannot read a chain in which `nft` has written rules in its own terms.
        The legacy system lists the whole table if `chain` is empty.
        """
        if self.is_legacy:
            if (table, chain) not in self._legacy_listings:
                is_loaded = is_legacy_table_loaded(self._version, table)
                listed = self._list(table, chain) if is_loaded else None
                self._legacy_listings[table, chain] = listed or []
            return self._legacy_listings[table, chain]
        generation = outside_changes()  # While it stands, no process need be started.
        known = self._listings.get((table, chain))
        if known is None or known[0] != generation:
            exists = iptables_nft.has_chain(self._version, table, chain)
            known = generation, self._list(table, chain) if exists else []
            self._listings[table, chain] = known
        return known[1]

    def is_dormant(self, table: str) -> bool:
        return not self.is_legacy and iptables_nft.is_dormant(self._version, table)

    def restore(self, table: str, lines: Iterable[str]) -> None:
        """Make all of these changes or none. What they do not name stays."""
        self._legacy_listings.clear()
        script = "\n".join([f"*{table}", *lines, "COMMIT", ""])
        _output([f"{self._program}-restore", *_WAIT, "--noflush"], script)

    def tidy(self, table: str, chain: str) -> None:
        """Drop the table, if it has nothing but the built-in chain that iptables made with it."""
        if not self.is_legacy and self.listing(table, chain) == [f"-P {chain} ACCEPT"]:
            iptables_nft.drop_if_empty(self._version, table, chain)

    def _list(self, table: str, chain: str) -> list[str] | None:
        named = [chain] if chain else []
        try:
            return _output([self._program, *_WAIT, "-t", table, "-S", *named]).splitlines()
        except Refused:
            return None


def systems(version: int) -> list[System]:
    """The rule systems for which this host has programs."""
    stem, found = f"{_STEMS[version]}tables", {}
    for suffix, is_legacy in (("-nft", False), ("-legacy", True)):
        if program := _with_restore(stem + suffix):
            found[is_legacy] = System(program, version, is_legacy=is_legacy, is_default=False)
    if program := _with_restore(stem):
        with suppress(Refused):
            is_legacy = "nf_tables" not in _output([program, "--version"])
            found[is_legacy] = System(program, version, is_legacy=is_legacy, is_default=True)
    return list(found.values())


def programs(version: int, table: str = "filter") -> list[str]:
    """The iptables programs that may have something to list in this table."""
    stem = f"{_STEMS[version]}tables"
    found = [find_program(f"{stem}-nft") or find_program(stem)]
    if is_legacy_table_loaded(version, table):
        found.append(find_program(f"{stem}-legacy"))
    return [program for program in found if program]


def masquerade_removals(network_name: str, container_id: str) -> list[list[str]]:
    """The commands that remove the masquerade of a pod that Go's bridge plugin added."""
    digest = hashlib.sha512(f"{network_name}{container_id}".encode()).hexdigest()
    chain, commands = f"CNI-{digest[:24]}", []
    for program in (*programs(4, "nat"), *programs(6, "nat")):
        iptables = [program, *_WAIT, "-t", "nat"]
        with suppress(Refused):  # As a rule there is no such chain.
            _output([*iptables, "-S", chain])
            rules = _output([*iptables, "-S", "POSTROUTING"]).splitlines()
            jumps = [shlex.split(rule) for rule in rules if rule.endswith(f" -j {chain}")]
            doomed = [*(["-D", *jump[1:]] for jump in jumps), ["-F", chain], ["-X", chain]]
            commands += [[*iptables, *each] for each in doomed]
    return commands


def run(commands: list[list[str]]) -> None:
    for command in commands:
        _output(command)


def _with_restore(name: str) -> str | None:
    restore = find_program(f"{name}-restore")
    return restore and find_program(restore.removesuffix("-restore"))


def _output(command: list[str], script: str = "") -> str:
    done = subprocess.run(command, input=script, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return done.stdout
    message = f"{shlex.join(command)} failed: {' '.join(done.stderr.split())}"
    if done.returncode < 0 or re.search("xtables lock|temporarily|allocate memory", message):
        raise OSError(errno.EAGAIN, message)
    raise Refused(errno.EIO, message)
