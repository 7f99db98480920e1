"""A packet's way through chains. Where a rule may or may not match, both ways are followed."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from cni.config import Address

Match = bool | None  # None where we cannot tell.

_CLIENT_PORT = 45678


class Packet(NamedTuple):
    """The first of its connection, or the answer to that, as one hook sees it."""

    hook: str
    source: Address
    destination: Address
    protocol: str
    port: int  # The server's.
    inbound: str = ""
    outbound: str = ""
    state: str = "new"  # An answer is "established".
    layer: str = "ip"  # Or "bridge" or "netdev", as nftables' families.

    @property
    def ports(self) -> tuple[int, int]:
        """The source's and the destination's."""
        return (_CLIENT_PORT, self.port) if self.state == "new" else (self.port, _CLIENT_PORT)


class Fate(NamedTuple):
    drops: Match
    rule: str = ""  # The one that drops the packet, if that is certain.


class Step(NamedTuple):
    """A rule, as it bears on one packet."""

    match: Match
    action: str  # accept, drop, return, jump, goto, or "unknown", which may accept or drop.
    target: str = ""
    text: str = ""


def all_of(matches: Iterable[Match]) -> Match:
    found = set(matches)
    return False if False in found else None if None in found else True


def any_of(matches: Iterable[Match]) -> Match:
    found = set(matches)
    return True if True in found else None if None in found else False


def is_named(interface: str, pattern: str, wildcard: str) -> bool:
    return interface.startswith(pattern[:-1]) if pattern[-1:] == wildcard else interface == pattern


def fate(chain: str, policy: str, steps_of: Callable[[str], Iterable[Step]]) -> Fate:
    dropping = []

    @cache
    def fates(name: str) -> frozenset[str]:
        found: set[str] = set()
        for match, action, target, text in steps_of(name):
            if match is False:
                continue
            if match and action == "drop":
                dropping.append(text)
            ends = {"accept", "drop"} if action == "unknown" else {action}
            if action in ("jump", "goto"):
                ends = set(fates(target))
            comes_back = action == "jump" and "return" in ends
            found |= ends - {"return"} if comes_back else ends
            if match and not comes_back:
                return frozenset(found)
        return frozenset(found | {"return"})

    ends = {policy if each == "return" else each for each in fates(chain)}
    if ends == {"drop"}:
        return Fate(
            True, dropping[-1] if dropping else "no rule accepts it, and the policy is drop"
        )
    return Fate(None if "drop" in ends else False)
