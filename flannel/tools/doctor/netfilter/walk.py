"""A packet's way through chains. Where a rule may or may not match, both ways are followed."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Literal, NamedTuple

from cni.config import Address

Match = bool | None  # None where we cannot tell.


class Packet(NamedTuple):
    """The first of its connection."""

    hook: Literal["input", "forward", "output"]
    source: Address
    destination: Address
    protocol: Literal["tcp", "udp"]
    port: int
    inbound: str = ""
    outbound: str = ""


class Step(NamedTuple):
    """A rule, as it bears on one packet."""

    match: Match
    action: str  # accept, drop, return, jump, goto, or "unknown", which may accept or drop.
    target: str = ""


def all_of(matches: Iterable[Match]) -> Match:
    found = set(matches)
    return False if False in found else None if None in found else True


def any_of(matches: Iterable[Match]) -> Match:
    found = set(matches)
    return True if True in found else None if None in found else False


def is_named(interface: str, pattern: str, wildcard: str) -> bool:
    return interface.startswith(pattern[:-1]) if pattern[-1:] == wildcard else interface == pattern


def drops(chain: str, policy: str, steps_of: Callable[[str], Iterable[Step]]) -> Match:
    @cache
    def fates(name: str) -> frozenset[str]:
        found: set[str] = set()
        for match, action, target in steps_of(name):
            if match is False:
                continue
            ends = {"accept", "drop"} if action == "unknown" else {action}
            if action in ("jump", "goto"):
                ends = set(fates(target))
            comes_back = action == "jump" and "return" in ends
            found |= ends - {"return"} if comes_back else ends
            if match and not comes_back:
                return frozenset(found)
        return frozenset(found | {"return"})

    ends = {policy if each == "return" else each for each in fates(chain)}
    return "drop" in ends if len(ends) == 1 else None
