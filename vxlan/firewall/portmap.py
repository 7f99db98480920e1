"""The rules that Go's portmap plugin, chained after ours, keeps for a pod until its DEL.

Left in place, a dead pod's host ports would lead to the next pod with its address.
"""

import hashlib
import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from vxlan.firewall.executables import is_legacy_table_loaded
from vxlan.firewall.nat import IP
from vxlan.firewall.nftables import Table
from vxlan.links import Address

if TYPE_CHECKING:
    from vxlan.firewall.iptables import System

_JUMPS = "CNI-HOSTPORT-DNAT"
_POD_CHAIN = "CNI-DN-[0-9a-f]{21}"
_NFT_TABLE = "cni_hostport"


def remove(network: str, container_id: str) -> None:
    """Remove one container's host ports."""
    chain = f"CNI-DN-{hashlib.sha512(f'{network}{container_id}'.encode()).hexdigest()[:21]}"
    for version, family in IP.items():
        for system in _systems(version):
            _remove_chain(system, chain)
        if (table := Table(_NFT_TABLE, family=family)).exists():
            _remove_commented(table, {container_id})


def remove_leading_to(address: Address) -> None:
    """Remove the host ports that lead to this address, whoever had it.

    As a rule there are none. Only iptables-legacy needs a process to find that out.
    """
    table = Table(_NFT_TABLE, family=IP[address.version])
    if address.packed in _raw(table):
        to_it = (
            rule
            for rule in _rules(table)
            if any(step.get("dnat", {}).get("addr") == str(address) for step in rule["expr"])
        )
        _remove_commented(table, {rule["comment"] for rule in to_it if "comment" in rule})
    nat = Table("nat", family=table.family)
    jumps = _raw(nat, _JUMPS).decode("latin-1")
    chains = set(re.findall(_POD_CHAIN, jumps)) if jumps else ()
    suspects = [chain for chain in chains if address.packed in _raw(nat, chain)]
    if not suspects and not is_legacy_table_loaded(address.version, "nat"):
        return
    dnat = rf"(?m)^-A ({_POD_CHAIN}) .* --to-destination \[?{re.escape(str(address))}\]?:\d+$"
    for system in _systems(address.version):
        listings = (
            system.listing("nat", c) or [] for c in ([""] if system.is_legacy else suspects)
        )
        for chain in set(re.findall(dnat, "\n".join(r for rules in listings for r in rules))):
            _remove_chain(system, chain)


def has_ipv4_host_ports() -> bool:
    places = (("nat", _JUMPS), (_NFT_TABLE, "hostports"), (_NFT_TABLE, "hostip_hostports"))
    if any(_raw(Table(name, family="ip"), chain) for name, chain in places):
        return True
    legacy = (s for s in _systems(4) if s.is_legacy) if is_legacy_table_loaded(4, "nat") else ()
    return any(" -j CNI-DN-" in rule for s in legacy for rule in s.listing("nat", _JUMPS) or [])


def _systems(version: int) -> list["System"]:
    from vxlan.firewall import iptables  # Slow to import, and ADD seldom needs it.

    return iptables.systems(version)


def _remove_chain(system: "System", chain: str) -> None:
    rules = system.listing("nat", _JUMPS) or []
    if jumps := [rule for rule in rules if rule.endswith(f" -j {chain}")]:
        deletions = (jump.replace("-A", "-D", 1) for jump in jumps)
        system.restore("nat", [*deletions, f"-F {chain}", f"-X {chain}"])


def _remove_commented(table: Table, container_ids: Collection[str]) -> None:
    if doomed := [rule for rule in _rules(table) if rule.get("comment") in container_ids]:
        table.run(f"delete rule {table} {each['chain']} handle {each['handle']}" for each in doomed)


def _rules(table: Table) -> list[dict[str, Any]]:
    listed = json.loads(table.listing("--json"))["nftables"]
    return [entry["rule"] for entry in listed if "rule" in entry]


def _raw(table: Table, chain: str = "") -> bytes:
    return b"".join(rule for rules in table.raw_rules(chain).values() for rule in rules)
