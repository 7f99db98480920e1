"""What a node's policy comes to in nftables, worked out without calling it.

A new flow is looked up by its source in one map, and by its destination in another. Each map leads
to a chain of what that pod may do. Such a chain is named by its content and never changes, so pods
with the same rules share it. The groups of peers are sets.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from cni.config import Prefix
from flannel.policy import addresses
from flannel.policy.model import DIRECTIONS, LAST_PORT, Allow, Direction, Ports
from vxlan.firewall.nftables import Chain, Set

TABLE = "pyflannel-policy"
OPEN_CHAIN = "open"  # For a pod that no policy isolates in that direction.

_IP = {4: "ip", 6: "ip6"}
_OWN = {"egress": "saddr", "ingress": "daddr"}
_PEER = {"egress": "daddr", "ingress": "saddr"}
_AFTER_OTHER_FILTERS = 10  # So kube-proxy still rejects a Service that has no endpoints.
_AFTER_IPVS = 110  # IPVS takes a Service's packets out of input, and sends them through output.
_NEIGHBOURS_AND_MULTICAST_LISTENERS = "icmpv6 type { 130-137, 143 }"
_BRIDGE_FILTER = -200  # Before br_netfilter hands the packet to the other table.
_BETWEEN_OPEN_PORTS = 0x1017  # A whole mark, with none of kube-proxy's and portmap's bits.
_FROM_LINK_LOCAL = "ip6 saddr fe80::/10"
_TO_NO_ONE_POD = ("ip daddr { 224.0.0.0/4, 255.255.255.255 }", "ip6 daddr { fe80::/10, ff00::/8 }")


def map_name(direction: Direction, version: int) -> str:
    return f"{direction}-pods{version}"


def hairpin_name(version: int) -> str:
    return f"hairpin{version}"


def group_name(group: str, version: int) -> str:
    return f"peers{version}-{group}"


def group_set(version: int) -> Set:
    return Set(f"type ipv{version}_addr;")


def shared_sets(versions: Collection[int]) -> dict[str, Set]:
    sets = {}
    for version in versions:
        kind = f"ipv{version}_addr"
        sets[hairpin_name(version)] = Set(f"type {kind} . {kind};")
        sets |= {map_name(each, version): Set(f"type {kind} : verdict;") for each in DIRECTIONS}
    return sets


def shared_chains(
    subnets: Sequence[Prefix], versions: Collection[int], bridges: Collection[str]
) -> dict[str, Chain]:
    links = _any_of([f'"{name}"' for name in sorted(bridges)])
    passed = [
        "ct state established,related accept",
        f"{_NEIGHBOURS_AND_MULTICAST_LISTENERS} accept",
    ]
    both = [
        *(
            f"ct status dnat {_IP[v]} saddr . {_IP[v]} daddr @{hairpin_name(v)} accept"
            for v in versions
        ),
        "jump egress",
        "jump ingress",
    ]
    chains = {
        "forward": Chain("forward", _AFTER_OTHER_FILTERS, [*passed, *both], "filter"),
        "input": Chain("input", _AFTER_IPVS, [*passed, 'iifname != "lo" jump egress'], "filter"),
        # What the node itself sends passes. What it sends for another, as IPVS does, is judged.
        "output": Chain(
            "output",
            _AFTER_OTHER_FILTERS,
            [*passed, "fib saddr type local accept", *both],
            "filter",
        ),
    }
    # These addresses name no pod, and would be a way round every rule.
    unnamed = {
        "egress": [f"iifname {links} {_FROM_LINK_LOCAL} drop"],
        "ingress": [f"oifname {links} {match} drop" for match in _TO_NO_ONE_POD],
    }
    marked = f"meta mark {_BETWEEN_OPEN_PORTS} return"
    for direction in DIRECTIONS:
        own = _OWN[direction]
        known = (f"{_IP[v]} {own} vmap @{map_name(direction, v)}" for v in versions)
        unknown = (f"{_IP[subnet.version]} {own} {subnet} drop" for subnet in subnets)
        chains[direction] = Chain.regular([*known, marked, *unknown, *unnamed[direction]])
    return chains


def port_chains(subnets: Sequence[Prefix]) -> dict[str, Chain]:
    """The bridge's chains, for `linux_ports`."""
    mark = f"meta mark set {_BETWEEN_OPEN_PORTS}"
    broadcasts = (f"ip daddr {each.broadcast_address}" for each in subnets if each.version == 4)
    matches = (_FROM_LINK_LOCAL, *_TO_NO_ONE_POD, *broadcasts)
    to_pods = [f"{match} iif @open-egress oif @open-ingress {mark}" for match in matches]
    to_the_node = [f"{_FROM_LINK_LOCAL} iif @open-egress {mark}"]
    return {
        "forward": Chain("forward", _BRIDGE_FILTER, to_pods, "filter"),
        "input": Chain("input", _BRIDGE_FILTER, to_the_node, "filter"),
    }


@lru_cache(maxsize=1024)
def pod_chain(
    direction: Direction, allows: tuple[Allow, ...] | None, versions: tuple[int, ...]
) -> tuple[str, Chain]:
    if allows is None:
        return OPEN_CHAIN, Chain.regular(["return"])
    rules = [
        f"{ports}{peers}return"
        for allow in allows
        for ports in _ports(allow.ports)
        for peers in _peers(allow.peers, _PEER[direction], versions)
    ]
    digest = hashlib.sha256("\n".join(rules).encode()).hexdigest()[:20]
    return f"{direction}-{digest}", Chain.regular([*rules, "drop"])


def _ports(ports: tuple[Ports, ...]) -> Iterator[str]:
    if not ports:
        yield ""
    for protocol, grouped in groupby(ports, lambda each: each.protocol):
        spans = [_span(each.first, each.last) for each in grouped]
        numbers = "" if spans == [_span(0, LAST_PORT)] else f"th dport {_any_of(spans)} "
        yield f"meta l4proto {protocol} {numbers}"


def _peers(peers: str | addresses.Ranges, field: str, versions: tuple[int, ...]) -> Iterator[str]:
    if peers == addresses.EVERYWHERE:
        yield ""
        return
    for version in versions:
        if isinstance(peers, str):
            yield f"{_IP[version]} {field} @{group_name(peers, version)} "
        elif own := [each for each in peers if addresses.version(each[0]) == version]:
            spans = [_span(*map(addresses.spelled, each)) for each in own]
            yield f"{_IP[version]} {field} {_any_of(spans)} "


def _span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _any_of(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"{{ {', '.join(values)} }}"
