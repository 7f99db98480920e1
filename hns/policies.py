"""Endpoint policies in either spelling: v1 is flat, v2 nests renamed fields under Settings."""

from collections.abc import Mapping
from typing import Any

from hns.schema import Policy

PROTOCOLS = {"icmpv4": 1, "igmp": 2, "tcp": 6, "udp": 17, "icmpv6": 58, "sctp": 132}
MATCHES_EVERYTHING = (
    "HNS reads an empty or zero value as everything; leave the setting out to match everything, "
    "or the rule to match nothing"
)

_EXTERNAL_PORT_RESERVED = 4
_ANY_PROTOCOL = 256
_TCP = ("tcp", PROTOCOLS["tcp"])
_ACL_LISTS = ("Protocols", "LocalPorts", "RemotePorts")

# For each v2 type: its v1 name, its v2 settings, and the v1 fields that v2 renames.
_SPELLINGS: dict[str, tuple[str, tuple[str, ...], dict[str, str]]] = {
    "OutBoundNAT": (
        "OutBoundNAT",
        ("Exceptions", "VirtualIP", "Destinations", "MaxPortPoolUsage", "Flags"),
        {"ExceptionList": "Exceptions", "VIP": "VirtualIP"},
    ),
    "SDNRoute": ("ROUTE", ("DestinationPrefix", "NextHop", "NeedEncap"), {}),
    "ProviderAddress": ("PA", ("ProviderAddress",), {"PA": "ProviderAddress"}),
    "PortMapping": (
        "NAT",
        ("Protocol", "InternalPort", "ExternalPort", "VIP", "Flags", "ExternalPortReserved"),
        {},
    ),
    "ACL": (
        "ACL",
        (*_ACL_LISTS, "InternalPort", "ServiceName"),
        {"Protocol": "Protocols", "LocalPort": "LocalPorts", "RemotePort": "RemotePorts"},
    ),
    "L4Proxy": (
        "PROXY",
        ("IP", "Port", "Protocol", "Exceptions", "Destination", "OutboundNAT"),
        {"ExceptionList": "Exceptions", "OutboundNat": "OutboundNAT"},
    ),
}
_TYPES = {name.lower(): v2 for v2, (v1, _, _) in _SPELLINGS.items() for name in (v1, v2)}


def protocol_number(protocol: str | int) -> int:
    text = str(protocol).lower()
    if text in PROTOCOLS:
        return PROTOCOLS[text]
    if text.isdecimal() and len(text) < 4 and 0 < int(text) < 256:
        return int(text)
    raise ValueError(f"{protocol!r:.100} is not a protocol number or one of {', '.join(PROTOCOLS)}")


def to_v2(body: Mapping[str, Any]) -> Policy:
    """Read a policy in either spelling and any case. Unknown types and fields are kept."""
    by_name = {key.lower(): value for key, value in body.items()}
    written_type, nested = by_name.get("type"), by_name.get("settings") or {}
    if not written_type or not isinstance(written_type, str):
        raise ValueError('a policy needs a "Type", such as "OutBoundNAT"')
    if not isinstance(nested, dict):
        raise ValueError('"Settings" must be an object')
    flat = {key: value for key, value in body.items() if key.lower() not in ("type", "settings")}
    policy_type = _TYPES.get(written_type.lower())
    if policy_type is None:
        return Policy(written_type, flat | nested)
    settings = _renamed(policy_type, [*flat.items(), *nested.items()])
    if policy_type == "PortMapping":
        _convert_port_mapping(settings)
    elif policy_type == "ACL":
        _convert_acl(settings)
    return Policy(policy_type, settings)


def to_v1(policy: Policy) -> dict[str, Any]:
    """Spell a policy for the v1 API. Raises ValueError for a setting that v1 cannot express."""
    v1_type, _, renames = _SPELLINGS.get(policy.type, (policy.type, (), {}))
    settings = {key: value for key, value in policy.settings.items() if value}
    if policy.type == "PortMapping":
        _port_mapping_to_v1(settings)
    if "Flags" in settings:
        raise ValueError(f"{policy.type} with Flags {settings['Flags']} needs the v2 API")
    if policy.type == "L4Proxy" and settings.pop("Protocol", "tcp") not in _TCP:
        raise ValueError("an L4Proxy for any protocol but TCP needs the v2 API")
    # v1 takes an ACL's v2 fields too, and only those can hold lists and ranges.
    names = {} if policy.type == "ACL" else {v2: v1 for v1, v2 in renames.items()}
    return {"Type": v1_type, **{names.get(key, key): value for key, value in settings.items()}}


def _port_mapping_to_v1(settings: dict[str, Any]) -> None:
    if (host_ip := settings.pop("VIP", "")) not in ("", "0.0.0.0"):
        raise ValueError(f"a port mapping with hostIP {host_ip} needs the v2 API")
    if settings.get("Flags") == _EXTERNAL_PORT_RESERVED:
        settings["ExternalPortReserved"] = bool(settings.pop("Flags"))
    if number := settings.get("Protocol"):
        names = (name for name, known in PROTOCOLS.items() if known == number)
        settings["Protocol"] = next(names, str(number))


def v2_name(policy_type: str, key: str) -> str:
    """What `to_v2` calls a setting of this v2 type."""
    _, v2_keys, renames = _SPELLINGS.get(policy_type, ("", (), {}))
    names = {each.lower(): each for each in v2_keys} | {
        v1.lower(): v2 for v1, v2 in renames.items()
    }
    return names.get(key.lower(), key)


def _renamed(policy_type: str, written: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in written:
        name = v2_name(policy_type, key)
        if policy_type == "ACL" and value == []:
            raise ValueError(f"{key}: {MATCHES_EVERYTHING}")
        if policy_type == "ACL" and name in _ACL_LISTS:
            value = _acl_text(name, value)
        if value and settings.get(name) and settings[name] != value:
            raise ValueError(f"{name} is given twice, once as {key}; keep one")
        settings[name] = settings.get(name) or value
    return settings


def _convert_port_mapping(settings: dict[str, Any]) -> None:
    if settings.get("Protocol"):
        settings["Protocol"] = protocol_number(settings["Protocol"])
    if settings.pop("ExternalPortReserved", False):
        flags = settings.get("Flags") or 0
        if not isinstance(flags, int):
            raise ValueError(f"Flags must be a number, not {flags!r}")
        settings["Flags"] = flags | _EXTERNAL_PORT_RESERVED


def _convert_acl(settings: dict[str, Any]) -> None:
    for key in ("InternalPort", "ServiceName"):
        if settings.pop(key, None):
            raise ValueError(f"an ACL's {key} exists only in HNS's v1 API")
    for key in _ACL_LISTS:
        if not settings.get(key):
            settings.pop(key, None)


def _acl_text(name: str, value: Any) -> Any:
    """Convert an ACL value to v2's text. "Any" is zero in v1, and an absent key in v2."""
    if not isinstance(value, int):
        return value
    return "" if value == 0 or (name, value) == ("Protocols", _ANY_PROTOCOL) else str(value)
