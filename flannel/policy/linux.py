"""NetworkPolicy on Linux: one nftables table, written by difference and repaired."""

import logging
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cni import files
from cni.config import Prefix
from cni.endpoint import LinuxLink
from flannel.errors import SetupError
from flannel.policy import addresses, linux_rules
from flannel.policy.model import CLOSED, DIRECTIONS, OPEN, Wanted
from vxlan import links
from vxlan.firewall import nftables
from vxlan.firewall.executables import find_nft
from vxlan.firewall.nftables import Chain, Set, Table
from vxlan.firewall.nftables_elements import ElementWriter
from vxlan.firewall.nftables_state import Element, Snapshot
from vxlan.netlink import Socket

log = logging.getLogger(__name__)

_AUDIT_SHARE = 0.05  # Of one core, at most: other programs' writes also make an audit due.


class _Plan(NamedTuple):
    shared: dict[str, Chain]
    versions: tuple[int, ...]
    chains: dict[str, Chain]  # The pods'.
    lookups: dict[str, frozenset[Element]]  # The shared maps' and sets' elements.
    groups: dict[str, tuple[int, frozenset[int]]]  # Each set's family, and both families' members.

    def elements(self, name: str) -> Collection[Element]:
        return self.lookups[name] if name in self.lookups else _elements(*self.groups[name])


class LinuxEnforcer:
    """Keeps the table. No step between two states allows what neither state allows."""

    def __init__(self) -> None:
        self._table, self._writer = Table(linux_rules.TABLE), ElementWriter(linux_rules.TABLE)
        self._held: _Plan | None = None  # None if the table must be written whole.
        self._rules: dict[str, list[bytes]] = {}  # As the kernel had them after our write.
        self._hooks: Snapshot | None = None
        self._bridges: set[str] = set()
        self._subnets: Sequence[Prefix] = ()
        self._generation = 0  # What nftables' own is, unless another program has written.
        self._next_audit = 0.0

    def check(self) -> None:
        find_nft()
        for name in (
            ("iptables", "ip6tables") if os.path.exists("/proc/sys/net/ipv6") else ("iptables",)
        ):
            value = files.read(f"/proc/sys/net/bridge/bridge-nf-call-{name}")
            if value is None or value.strip() == b"0":
                remedy = f"sysctl -w net.bridge.bridge-nf-call-{name}=1"
                raise SetupError(
                    "NetworkPolicy needs br_netfilter, or pods on one bridge would not be "
                    f"filtered; run `{'modprobe br_netfilter' if value is None else remedy}`"
                )

    def apply(self, wanted: Wanted) -> None:
        if wanted.subnets != self._subnets:
            self._subnets, self._bridges = wanted.subnets, _bridges(wanted.subnets)
        plan = _plan(wanted, {LinuxLink().bridge, *self._bridges})
        held, self._held = self._held, None
        if held and held.shared == plan.shared:
            try:
                self._change(held, plan)
            except OSError as error:
                log.warning("writing the NetworkPolicy table again: %s", error)
                self._write_whole(plan)
        else:
            self._write_whole(plan)
        self._held = plan

    def admit(self, wanted: Wanted, addresses: Collection[int]) -> None:
        self.check()
        self._bridges = self._bridges or _bridges(wanted.subnets)
        if self._held and self._table.snapshot(self._held.shared) != self._hooks:
            self._held = None  # The audit would find it too, but only after the pod has started.
        self.apply(wanted)

    def audit(self) -> None:
        if (began := time.monotonic()) < self._next_audit or not self._held:
            return
        self._bridges = _bridges(self._subnets) or self._bridges
        if (generation := nftables.generation()) != self._generation:
            if not self._is_intact(self._held):
                log.warning("the NetworkPolicy table was changed by another program; repairing it")
                self._held = None
            self._generation = generation
        self._next_audit = began + (time.monotonic() - began) / _AUDIT_SHARE

    def remove(self) -> None:
        self._held = None
        if self._table.exists():
            self._table.run([f"delete table inet {self._table.name}"])

    def close(self) -> None:
        self._writer.__exit__()

    def _change(self, held: _Plan, plan: _Plan) -> None:
        """Make the new chains and sets, switch over in one transaction, and remove the old."""
        chains = {name: plan.chains[name] for name in plan.chains.keys() - held.chains.keys()}
        sets = {
            name: linux_rules.group_set(plan.groups[name][0])
            for name in plan.groups.keys() - held.groups.keys()
        }
        if chains or sets:
            self._table.run(self._table.definitions(chains, sets))
            self._generation += 1
            self._remember(chains)
        add, delete = {}, {}
        for name, new in plan.lookups.items():
            if new != (old := held.lookups[name]):
                add[name], delete[name] = list(new - old), [Element(e.key) for e in old - new]
        for name, (version, members) in plan.groups.items():
            if members is not (before := held.groups.get(name, (version, frozenset()))[1]):
                add[name] = _elements(version, members - before)
                delete[name] = _elements(version, before - members)
        if any(add.values()) or any(delete.values()):
            self._writer.change(delete=delete, add=add)
            self._generation += 1
        stale = held.chains.keys() - plan.chains.keys()
        if commands := self._deletions(stale, held.groups.keys() - plan.groups.keys()):
            self._table.run(commands)
            self._generation += 1
            self._rules = {name: rules for name, rules in self._rules.items() if name not in stale}

    def _write_whole(self, plan: _Plan) -> None:
        chains, table = plan.shared | plan.chains, self._table
        sets = linux_rules.shared_sets(plan.versions)
        sets |= {name: linux_rules.group_set(version) for name, (version, _) in plan.groups.items()}
        sets = {
            name: Set(each.definition, [_spelled(element) for element in plan.elements(name)])
            for name, each in sets.items()
        }
        stale_sets = table.set_names() - sets.keys()
        stale = self._deletions(table.chain_names() - chains.keys(), stale_sets)
        self._generation = nftables.generation() + 1
        try:
            # In place, so that the hooks stay registered throughout.
            table.write(chains, sets, then=stale)
        except OSError:  # Such as for a set of our name and of another type.
            afresh = [f"{verb} table inet {table.name}" for verb in ("add", "delete")]
            table.run([*afresh, *table.definitions(chains, sets)])
        self._rules, self._hooks = {}, table.snapshot(plan.shared)
        self._remember(chains)

    def _deletions(self, chains: Collection[str], sets: Collection[str]) -> list[str]:
        doomed = (f"delete set inet {self._table.name} {name}" for name in sets)
        return [*self._table.deletions(chains), *doomed]

    def _remember(self, chains: Mapping[str, Chain]) -> None:
        found = self._table.raw_rules() if chains else {}
        for name, chain in chains.items():
            if len(found.get(name, ())) != len(chain.rules):
                raise OSError(f"the nftables chain {name} changed as soon as it was written")
            self._rules[name] = found[name]

    def _is_intact(self, held: _Plan) -> bool:
        table = self._table
        return (
            table.snapshot(held.shared) == self._hooks
            and table.chain_names() == self._rules.keys()
            and table.raw_rules() == self._rules
            and all(
                set(table.elements(name)) == set(held.elements(name))
                for name in (*held.lookups, *held.groups)
            )
        )


def _plan(wanted: Wanted, bridges: Collection[str]) -> _Plan:
    families = {*(each.version for each in wanted.subnets), *map(addresses.version, wanted.pods)}
    versions = tuple(sorted(families))
    chains: dict[str, Chain] = {}
    names = {}
    # Chains for pods that are yet to start, so that their ADD only adds elements.
    for isolation in {*wanted.pods.values(), *wanted.expected, OPEN, CLOSED}:
        both = [linux_rules.pod_chain(way, getattr(isolation, way), versions) for way in DIRECTIONS]
        chains.update(both)
        names[isolation] = [name for name, _ in both]
    lookups: dict[str, set[Element]] = {name: set() for name in linux_rules.shared_sets(versions)}
    for address, isolation in wanted.pods.items():
        key, version = addresses.packed(address), addresses.version(address)
        lookups[linux_rules.hairpin_name(version)].add(Element(key + key))
        for direction, name in zip(DIRECTIONS, names[isolation], strict=True):
            lookups[linux_rules.map_name(direction, version)].add(Element(key, chain=name))
    return _Plan(
        linux_rules.shared_chains(wanted.subnets, versions, bridges),
        versions,
        chains,
        {name: frozenset(elements) for name, elements in lookups.items()},
        {
            linux_rules.group_name(group, version): (version, members)
            for group, members in wanted.groups.items()
            for version in versions
        },
    )


def _elements(version: int, members: Collection[int]) -> list[Element]:
    return [Element(addresses.packed(a)) for a in members if addresses.version(a) == version]


def _spelled(element: Element) -> str:
    key = element.key
    parts = [key] if len(key) in (4, 16) else [key[: len(key) // 2], key[len(key) // 2 :]]
    text = " . ".join(map(addresses.spelled_bytes, parts))
    return f"{text} : goto {element.chain}" if element.chain else text


def _bridges(subnets: Sequence[Prefix]) -> set[str]:
    """The links that hold the pods' gateway, whatever the CNI config calls them."""
    gateways = {subnet[1] for subnet in subnets}
    with Socket() as socket:
        held = [ifindex for ifindex, ip in links.lasting_addresses(socket) if ip in gateways]
        found = filter(None, (links.find(socket, ifindex) for ifindex in held))
        # The name goes into a rule.
        return {link.name for link in found if re.fullmatch(r"[\w.:@+-]+", link.name, re.ASCII)}
