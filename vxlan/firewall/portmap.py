"""The rules that Go's portmap plugin, chained after ours, keeps for a pod until its DEL."""

import hashlib
import json
import subprocess
from functools import cached_property

from vxlan.firewall import iptables, iptables_nft
from vxlan.firewall.executables import find_nft

_JUMPS = "CNI-HOSTPORT-DNAT"
_NFT_TABLE = "cni_hostport"
_NFT_FAMILIES = {4: "ip", 6: "ip6"}


class HostPorts:
    """Left in place, a dead pod's host ports would lead to the next pod with its address."""

    def remove(self, network: str, container_id: str) -> None:
        chain = f"CNI-DN-{hashlib.sha512(f'{network}{container_id}'.encode()).hexdigest()[:21]}"
        for system in self._systems:
            rules = system.listing("nat", _JUMPS) or []
            if jumps := [rule for rule in rules if rule.endswith(f" -j {chain}")]:
                deletions = (jump.replace("-A", "-D", 1) for jump in jumps)
                system.restore("nat", [*deletions, f"-F {chain}", f"-X {chain}"])
        for version, family in _NFT_FAMILIES.items():
            if iptables_nft.has_chain(version, _NFT_TABLE, "hostports"):
                _remove_commented(family, container_id)

    @cached_property
    def _systems(self) -> list[iptables.System]:
        return [*iptables.systems(4), *iptables.systems(6)]


def _remove_commented(family: str, container_id: str) -> None:
    listed = json.loads(_nft(f"list table {family} {_NFT_TABLE}"))["nftables"]
    deletions = [
        f"delete rule {family} {_NFT_TABLE} {rule['chain']} handle {rule['handle']}"
        for entry in listed
        if (rule := entry.get("rule")) and rule.get("comment") == container_id
    ]
    if deletions:
        _nft("; ".join(deletions))


def _nft(commands: str) -> str:
    command = [find_nft(), "--json", commands]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"nft cannot {commands}: {' '.join(done.stderr.split())}")
    return done.stdout
