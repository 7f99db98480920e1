"""The NAT exceptions that an existing HNS endpoint should have, worked out without calling HNS."""

from collections.abc import Sequence
from dataclasses import replace

import hns
from cni.config import Field, InterfaceAddress, Prefix
from cni.endpoint import Endpoint

_IPV6 = 2  # A flag of NAT policies.


def updated(
    policies: Sequence[hns.Policy], config: Endpoint, own: Sequence[InterfaceAddress]
) -> list[hns.Policy]:
    """The policies, with the config's exceptions in each OutBoundNAT.

    `own` are the pod's addresses. A policy that needs no change is returned as it is. No pod gains
    or loses its NAT.
    """

    def update(policy: hns.Policy) -> hns.Policy:
        wanted = _wanted(policy, config, own) if _masquerades(policy) else None
        if wanted is None or set(wanted) == set(_exceptions(policy)):
            return policy
        others = {k: v for k, v in policy.settings.items() if k.lower() != "exceptions"}
        return replace(policy, settings=others | {"Exceptions": list(map(str, wanted))})

    return list(map(update, policies))


def difference(
    policies: Sequence[hns.Policy], config: Endpoint, own: Sequence[InterfaceAddress]
) -> str:
    """How the policies' exceptions differ from the config's. Empty if they do not."""
    lacking: set[Prefix] = set()
    surplus: set[Prefix] = set()
    for old, new in zip(policies, updated(policies, config, own), strict=True):
        if old is not new:
            held, wanted = set(_exceptions(old)), set(_exceptions(new))
            lacking |= wanted - held
            surplus |= held - wanted
    parts = (("lacks", lacking), ("still has", surplus))
    return " and ".join(f"{verb} {_some(prefixes)}" for verb, prefixes in parts if prefixes)


def _wanted(
    policy: hns.Policy, config: Endpoint, own: Sequence[InterfaceAddress]
) -> list[Prefix] | None:
    """None if the config has no such policy."""
    for written in filter(_masquerades, config.hns_policies):
        if _identity(written) == _identity(policy):
            return _exceptions(written)
    if config.nat is None:
        return None
    version = 6 if _identity(policy)[1] & _IPV6 else 4
    spared = [each for each in config.nat.exceptions_for(own) if each.version == version]
    return spared if spared or version == 4 else None


def _masquerades(policy: hns.Policy) -> bool:
    """An OutBoundNAT with Destinations is the loopback rule."""
    return policy.type.lower() == "outboundnat" and not Field(policy.settings)["Destinations"].value


def _identity(policy: hns.Policy) -> tuple[str, int]:
    settings = Field(policy.settings)
    return settings["VirtualIP"].text(), settings["Flags"].number(0, 2**32 - 1)


def _exceptions(policy: hns.Policy) -> list[Prefix]:
    return [each.prefix() for each in Field(policy.settings)["Exceptions"].items()]


def _some(prefixes: set[Prefix]) -> str:
    shown = sorted(map(str, prefixes))
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if shown[3:] else "")
