"""All that the nftables table should hold, in a form that is quick to compare."""

from collections.abc import Collection
from typing import NamedTuple

from flannel.policy import addresses, linux_rules
from flannel.policy.model import CLOSED, DIRECTIONS, OPEN, Wanted
from vxlan.firewall.nftables import Chain
from vxlan.firewall.nftables_state import Element


class Plan(NamedTuple):
    shared: dict[str, Chain]
    versions: tuple[int, ...]
    chains: dict[str, Chain]  # The pods'.
    lookups: dict[str, frozenset[Element]]  # The shared maps' and sets' elements.
    groups: dict[str, tuple[int, frozenset[int]]]  # Each set's family, and both families' members.

    def elements(self, name: str) -> Collection[Element]:
        return self.lookups[name] if name in self.lookups else members_of(*self.groups[name])


def make(wanted: Wanted, bridges: Collection[str]) -> Plan:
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
    return Plan(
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


def members_of(version: int, members: Collection[int]) -> list[Element]:
    return [Element(addresses.packed(a)) for a in members if addresses.version(a) == version]


def spelled(element: Element) -> str:
    key = element.key
    parts = [key] if len(key) in (4, 16) else [key[: len(key) // 2], key[len(key) // 2 :]]
    text = " . ".join(map(addresses.spelled_bytes, parts))
    return f"{text} : goto {element.chain}" if element.chain else text
