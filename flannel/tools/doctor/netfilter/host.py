"""All of a host's rules. A packet has to pass both of the kernel's rule systems."""

import json
import subprocess

from flannel.errors import FlannelError
from flannel.tools.doctor.netfilter.iptables import Filter
from flannel.tools.doctor.netfilter.nft import Ruleset
from flannel.tools.doctor.netfilter.walk import Match, Packet
from vxlan.firewall.executables import find_nft
from vxlan.firewall.iptables import programs as iptables_programs


class Firewall:
    def __init__(self, version: int) -> None:
        self._family, self._filters = "ip" if version == 4 else "ip6", {}
        try:
            self._ruleset = Ruleset(json.loads(_output(find_nft(), "--json", "list", "ruleset")))
        except ValueError as error:
            raise FlannelError(f"nft's listing is not JSON: {error}") from error
        for program in iptables_programs(version):
            # It refuses a table that nft has written in its own terms, and nft then lists that.
            listing = _output(program, "-w", "5", "-S", check=program.endswith("legacy"))
            self._filters[program.rpartition("/")[2]] = Filter(listing)

    def drops(self, packet: Packet) -> dict[str, Match]:
        """By the chain's name."""
        hook, found = packet.hook.upper(), {}
        native = self._ruleset.drops(packet)
        for program, table in self._filters.items():
            if hook in table.policies:
                found[f"{program} {hook}"] = table.drops(packet)
                if not program.endswith("legacy"):  # nft lists it too, less its matches.
                    native.pop(f"{self._family} filter {hook}", None)
        return found | {f"nftables {chain}": match for chain, match in native.items()}


def _output(*command: str, check: bool = True) -> str:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode and check:
        raise FlannelError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return "" if done.returncode else done.stdout.decode(errors="replace")
