"""One of iptables' tables, as `iptables -S` prints it."""

import shlex
from collections.abc import Iterator
from functools import cache
from ipaddress import ip_network

from flannel.tools.doctor.netfilter import walk
from flannel.tools.doctor.netfilter.walk import Fate, Match, Packet, Step

_ACTIONS = {"ACCEPT": "accept", "DROP": "drop", "REJECT": "drop", "RETURN": "return"}
_QUEUES = ("NFQUEUE", "QUEUE")
_NEUTRAL = ("-m", "--comment")
# Matches that are all in their name, or in options that are not ours to judge.
_OPAQUE = ("limit", "hashlimit", "socket", "statistic")


class Filter:
    def __init__(self, listing: str) -> None:
        self._sets_marks = " -j MARK " in listing or " -j CONNMARK " in listing
        self.policies: dict[str, str] = {}
        self._chains: dict[str, list[str]] = {}
        for line in listing.splitlines():
            verb, name, rest = (*line.split(" ", 2), "", "")[:3]
            if verb == "-P":
                self.policies[name] = rest.lower()
            elif verb in ("-N", "-A"):
                self._chains.setdefault(name, []).append(rest)

    def fate(self, packet: Packet) -> Fate:
        def steps(chain: str) -> Iterator[Step]:
            for rule in self._chains.get(chain, []):
                yield self._step(rule, packet)._replace(text=f"the rule `-A {chain} {rule}`")

        chain = packet.hook.upper()
        return walk.fate(chain, self.policies.get(chain, "accept"), steps)

    def _step(self, rule: str, packet: Packet) -> Step:
        try:
            words = list(_words(rule))
        except ValueError:  # A comment with a line break in it.
            return Step(None, "unknown")
        matches: list[Match] = []
        while words:
            is_negated = words[-1] == "!" and bool(words.pop())
            option = words.pop()
            has_value = words and (option in _NEUTRAL or words[-1][:1] not in ("-", "!"))
            value = words.pop() if has_value else ""
            if option in ("-j", "-g"):
                return self._action(walk.all_of(matches), option, value)
            match = self._match(option, value, packet)
            matches.append(match if match is None else match != is_negated)
        return Step(False, "")

    def _action(self, match: Match, option: str, target: str) -> Step:
        if target in self._chains:
            return Step(match, "jump" if option == "-j" else "goto", target)
        if target in _ACTIONS or target in _QUEUES:
            return Step(match, _ACTIONS.get(target, "unknown"))
        return Step(False, "")  # LOG and the like decide nothing.

    def _match(self, option: str, value: str, packet: Packet) -> Match:
        match option:
            case "-m" | "--comment":
                return None if option == "-m" and value in _OPAQUE else True
            case "-s" | "-d" if value.count(".") < 4:  # And not a mask with gaps.
                address = packet.source if option == "-s" else packet.destination
                return address in ip_network(value, strict=False)
            case "-i" | "-o":
                name = packet.inbound if option == "-i" else packet.outbound
                return walk.is_named(name, value, "+")
            case "-p":
                return value == packet.protocol
            case "--dport" | "--dports" | "--sport" | "--sports":
                port = packet.ports[0 if option.startswith("--s") else 1]
                spans = (each.split(":") for each in value.split(","))
                return any(int(span[0]) <= port <= int(span[-1]) for span in spans)
            case "--ctstate" | "--state":
                return packet.state.upper() in value.split(",")
            case "--dst-type":
                if packet.hook == "prerouting":
                    return None
                return ("LOCAL" if packet.hook == "input" else "UNICAST") in value.split(",")
            case "--mark" if not self._sets_marks:
                return int(value.partition("/")[0], 0) == 0
        return None


@cache
def _words(rule: str) -> tuple[str, ...]:
    """The last comes first."""
    return tuple(reversed(shlex.split(rule)))
