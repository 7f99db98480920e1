"""What an nftables table holds, as netlink reports it."""

from collections.abc import Mapping
from typing import NamedTuple

from vxlan.netlink import as_text, attributes

_CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE = 4, 5, 7
_HOOK_NUMBER, _HOOK_PRIORITY = 1, 2
_ELEMENT_KEY, _ELEMENT_DATA, _ELEMENT_FLAGS, _INTERVAL_END = 1, 2, 3, 1
_DATA_VALUE, _DATA_VERDICT, _VERDICT_CHAIN = 1, 2, 2
ACCEPT = 1
HOOK_NAMES = ("prerouting", "input", "forward", "output", "postrouting")

Expression = tuple[str, object]


class Element(NamedTuple):
    """In network byte order. Each field of a concatenation is padded to four bytes."""

    key: bytes
    value: bytes = b""
    chain: str = ""  # Where a verdict map jumps to.
    ends_interval: bool = False  # The key is the first one after an interval.


class Hook(NamedTuple):
    """Where a base chain sees packets."""

    name: str
    priority: int
    kind: str = "nat"


class ChainState(NamedTuple):
    hook: Hook | None
    policy: int
    rules: list[tuple[Expression, ...]]


class Snapshot(NamedTuple):
    """What the kernel holds, less handles and counts: equal snapshots treat packets alike."""

    is_active: bool  # The table exists and is not dormant.
    chains: dict[str, ChainState]
    sets: dict[str, frozenset[Element]]


def parse_hook(chain: Mapping[int, bytes]) -> Hook | None:
    if _CHAIN_HOOK not in chain:
        return None
    hook = attributes(chain[_CHAIN_HOOK])
    number, priority = int.from_bytes(hook[_HOOK_NUMBER]), hook[_HOOK_PRIORITY]
    name = HOOK_NAMES[number] if number < len(HOOK_NAMES) else "ingress"
    return Hook(name, int.from_bytes(priority, signed=True), as_text(chain[_CHAIN_TYPE]))


def parse_policy(chain: Mapping[int, bytes]) -> int:
    return int.from_bytes(chain.get(_CHAIN_POLICY, b""))


def parse_element(raw: bytes) -> Element:
    fields = attributes(raw)
    data = attributes(fields.get(_ELEMENT_DATA, b""))
    return Element(
        key=attributes(fields.get(_ELEMENT_KEY, b"")).get(_DATA_VALUE, b""),
        value=data.get(_DATA_VALUE, b""),
        chain=as_text(attributes(data.get(_DATA_VERDICT, b"")).get(_VERDICT_CHAIN)),
        ends_interval=bool(int.from_bytes(fields.get(_ELEMENT_FLAGS, b"")) & _INTERVAL_END),
    )
