"""All of a host's rules. A packet has to pass both of the kernel's rule systems."""

import json
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from flannel.errors import FlannelError
from flannel.policy import linux_rules
from flannel.tools.doctor.netfilter.iptables import Filter
from flannel.tools.doctor.netfilter.nft import POLICY_TABLES, Ruleset
from flannel.tools.doctor.netfilter.walk import Fate, Packet
from vxlan.firewall.executables import find_nft
from vxlan.firewall.iptables import programs as iptables_programs

_TABLES = ("raw", "mangle", "filter", "security")  # iptables cannot drop in nat.
# By the name of an iptables chain or of an nftables table.
_OTHER_ENFORCERS = {
    "KUBE-ROUTER-FORWARD": "kube-router (which k3s has built in)",
    "kube-router-filter-ipv4": "kube-router",
    "kube-network-policies": "kube-network-policies",
    "cali-FORWARD": "Calico",
    "calico": "Calico",
    "CILIUM_FORWARD": "Cilium",
}


class Firewall:
    def __init__(self, version: int) -> None:
        self._family = "ip" if version == 4 else "ip6"
        try:
            listing = json.loads(_output(find_nft(), "--json", "list", "ruleset"))
        except ValueError as error:
            raise FlannelError(f"nft's listing is not JSON: {error}") from error
        self._ruleset = Ruleset(listing)
        objects = [body for entry in listing["nftables"] for body in entry.values()]
        tables = {(each.get("family"), each["table"]) for each in objects if "table" in each}
        texts = {}
        for table in _TABLES:
            for program in iptables_programs(version, table):
                is_legacy = program.endswith("legacy")
                if is_legacy or (self._family, table) in tables:
                    # It refuses a table that nft has written in its own terms. nft lists that.
                    text = _output(program, "-w", "5", "-t", table, "-S", check=is_legacy)
                    texts[program.rpartition("/")[2], table] = text
        self._filters = {where: Filter(text) for where, text in texts.items()}
        foreign = [each for each in objects if not each.get("table", "").startswith("pyflannel")]
        self._words = _words(json.dumps(foreign), *texts.values())
        marks = {name for _, name in tables}
        marks.update(re.findall(r"^-N (\S+)$", "\n".join(texts.values()), re.MULTILINE))
        self.other_enforcers = {_OTHER_ENFORCERS[each] for each in marks & _OTHER_ENFORCERS.keys()}
        self.has_enforcer = bool(self.other_enforcers or marks.intersection(POLICY_TABLES))
        enforcers = {*POLICY_TABLES, *_OTHER_ENFORCERS} - {linux_rules.TABLE}
        self._isolated = _words(
            *_isolated_by_us(listing),
            json.dumps([each for each in objects if each.get("table") in enforcers]),
            *(text for text in texts.values() if _words(text) & enforcers),
        )

    def names(self, *words: str) -> bool:
        """Whether another program's rule or set has one of these addresses or names in it."""
        return not self._words.isdisjoint(words)

    def may_isolate(self, address: str, veth: str) -> bool:
        """Whether a NetworkPolicy may apply to this pod. Cilium's rules name no pod."""
        return not self._isolated.isdisjoint((address, veth, "CILIUM_FORWARD"))

    def fates(self, packet: Packet) -> dict[str, Fate]:
        """By the chain's name."""
        hook, found = packet.hook.upper(), {}
        native = self._ruleset.fates(packet)
        for (program, name), table in self._filters.items():
            if packet.layer == "ip" and hook in table.policies:
                chain = hook if name == "filter" else f"{name} {hook}"
                found[f"{program} {chain}"] = table.fate(packet)
                if not program.endswith("legacy"):  # nft lists it too, less its matches.
                    native.pop(f"{self._family} {name} {hook}", None)
        return found | {f"nftables {chain}": fate for chain, fate in native.items()}


def _isolated_by_us(listing: dict[str, Any]) -> Iterator[str]:
    """Our enforcer's maps list every pod, also the open ones."""
    for each in (entry["map"] for entry in listing["nftables"] if "map" in entry):
        if each["table"] == linux_rules.TABLE:
            for address, verdict in each.get("elem", ()):
                if verdict != {"goto": {"target": linux_rules.OPEN_CHAIN}}:
                    yield str(address)


def _words(*texts: str) -> set[str]:
    return set(re.findall(r"[\w.:-]+", " ".join(texts)))


def _output(*command: str, check: bool = True) -> str:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode and check:
        raise FlannelError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return "" if done.returncode else done.stdout.decode(errors="replace")
