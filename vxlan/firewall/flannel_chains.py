"""Upstream's iptables chains, FLANNEL-POSTRTG and FLANNEL-FWD.

Go's flanneld finds its rules by their exact text, so ours have the same, as `iptables -S` prints
it. The daemons of several networks share each chain, and each keeps the others' rules.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

from vxlan.firewall.iptables import Refused, System
from vxlan.links import Prefix

_MULTICAST = {4: "224.0.0.0/4", 6: "ff00::/8"}
_ADDRESS = re.compile(r" -([sd]) ([0-9a-f.:]+/\d+)(?= )")
_PLAIN_RULE = re.compile(r'-A [\w ./:!-]*("flanneld \w+")?[\w ./:-]*')
_EXEMPTION = re.compile(r" -j (ACCEPT|RETURN|SNAT)\b")


class SharedChain(NamedTuple):
    """One of the two chains, with the built-in chain that jumps to it."""

    table: str
    parent: str
    name: str
    comment: str
    first_match: str = ""  # Of a RETURN that comes before every network's rules.

    def rule(self, match: str, target: str) -> str:
        return f'-A {self.name} {match} -m comment --comment "{self.comment}" -j {target}'

    def is_usable(self, system: System) -> bool:
        is_readable = system.listing(self.table, self.parent) is not None
        return is_readable and not system.is_dormant(self.table)

    def jumps(self, system: System) -> list[str]:
        """The unconditional jumps to the chain. Saving with `nft` loses their comments."""
        jump = rf'-A {self.parent}( -m comment --comment ("[^"]*"|\S+))? -j {self.name}'
        listed = system.listing(self.table, self.parent) or []
        return [line for line in listed if re.fullmatch(jump, line)]

    def holds(self, system: System, network: Prefix, rules: Sequence[str]) -> bool:
        """Whether the chain is reached, and has just these rules beside other networks'."""
        held, head = self._rules(system), self._head()
        others = _of_other_networks(held, [network])
        own = [rule for rule in held[len(head) :] if rule not in others]
        return held[: len(head)] == head and own == list(rules) and bool(self.jumps(system))

    def write(self, system: System, networks: Collection[Prefix], rules: Sequence[str]) -> None:
        """Replace these networks' rules. A jump stays where it is: its place is the operator's."""
        lines = self._filled(_of_other_networks(self._rules(system), networks), rules)
        if not self.jumps(system):
            lines.append(f'-A {self.parent} -m comment --comment "{self.comment}" -j {self.name}')
        system.restore(self.table, lines)

    def has_rules_of(self, system: System, networks: Collection[Prefix]) -> bool:
        if system.listing(self.table, self.name) is None:
            return True  # `nft` has loaded a saved copy, for who knows which subnet.
        return any(_mentions(rule, networks) for rule in self._rules(system))

    def is_empty(self, system: System) -> bool:
        """Whether the chain exists, and has no network's rules."""
        return bool(system.listing(self.table, self.name)) and self._rules(system) in (
            [],
            self._head(),
        )

    def remove(self, system: System, networks: Collection[Prefix]) -> None:
        """Remove these networks' rules, and the chain unless another network has rules in it."""
        if others := _of_other_networks(self._rules(system), networks):
            system.restore(self.table, self._filled(others, []))
            return
        jumps = [jump.replace("-A", "-D", 1) for jump in self.jumps(system)]
        system.restore(self.table, [f":{self.name} - [0:0]", *jumps])
        with suppress(Refused):  # Somebody else's rule leads to it, so it stays, empty.
            system.restore(self.table, [f"-X {self.name}"])
        system.tidy(self.table, self.parent)

    def _head(self) -> list[str]:
        return [self.rule(self.first_match, "RETURN")] if self.first_match else []

    def _filled(self, others: Sequence[str], own: Sequence[str]) -> list[str]:
        return [f":{self.name} - [0:0]", *self._head(), *others, *own]  # The first empties it.

    def _rules(self, system: System) -> list[str]:
        return (system.listing(self.table, self.name) or [])[1:]


# kube-proxy masquerades what it has marked.
POSTRTG = SharedChain(
    "nat", "POSTROUTING", "FLANNEL-POSTRTG", "flanneld masq", "-m mark --mark 0x4000/0x4000"
)
FWD = SharedChain("filter", "FORWARD", "FLANNEL-FWD", "flanneld forward")


def masquerading(network: Prefix, subnet: Prefix, randomises_ports: bool) -> list[str]:
    masquerade = "MASQUERADE --random-fully" if randomises_ports else "MASQUERADE"
    return [
        POSTRTG.rule(f"-s {subnet} -d {network}", "RETURN"),
        POSTRTG.rule(f"-s {network} -d {subnet}", "RETURN"),
        POSTRTG.rule(f"! -s {network} -d {subnet}", "RETURN"),
        POSTRTG.rule(f"-s {network} ! -d {_MULTICAST[network.version]}", masquerade),
        POSTRTG.rule(f"! -s {network} -d {network}", masquerade),
    ]


def forwarding(network: Prefix) -> list[str]:
    return [FWD.rule(f"{end} {network}", "ACCEPT") for end in ("-s", "-d")]


def system_in_use(systems: Sequence[System]) -> System | None:
    """The rule system that the node's operator and its other programs use for NAT.

    The default program decides only if nothing else does: in a container it is the image's.
    """

    def evidence(system: System) -> tuple[bool, ...]:
        listed = system.listing(POSTRTG.table, POSTRTG.parent)
        jumps = POSTRTG.jumps(system)
        foreign = [line for line in (listed or [])[1:] if line not in jumps]
        has_exemptions = any(map(_EXEMPTION.search, foreign))
        has_our_jump = bool(jumps or FWD.jumps(system))
        return has_exemptions, bool(foreign) or listed is None, has_our_jump, system.is_default

    return max(systems, key=evidence, default=None)


def drops_by_default(system: System) -> bool:
    return "-P FORWARD DROP" in (system.listing(FWD.table, FWD.parent) or [])


def _of_other_networks(rules: Sequence[str], ours: Collection[Prefix]) -> list[str]:
    """The rules that belong to other flannel networks.

    A network's rules name it both as a source and as a destination; a stray rule does not.
    """
    foreign = [rule for rule in rules if _PLAIN_RULE.fullmatch(rule) and not _mentions(rule, ours)]
    ends = {end for rule in foreign for end in _ADDRESS.findall(rule)}
    networks = [ip_network(to) for end, to in ends if end == "d" and ("s", to) in ends]
    return [rule for rule in foreign if _mentions(rule, networks)]


def _mentions(rule: str, networks: Collection[Prefix]) -> bool:
    named = (ip_network(address) for _, address in _ADDRESS.findall(rule))
    return any(prefix.overlaps(network) for prefix in named for network in networks)
