"""The v2 policy types and their settings. HNS ignores a misspelt setting; `policy` does not."""

from typing import Any

from hns import values
from hns.policies import protocol_number
from hns.schema import Policy
from hns.values import (
    Convert,
    address,
    joined,
    list_of,
    mac,
    not_empty,
    number,
    one_of,
    port,
    prefix,
)

_TEXT, _FLAG, _OBJECT = map(values.exactly, (str, bool, dict))
_U16, _U32, _U64 = (number(0, 2**bits - 1) for bits in (16, 32, 64))
_PRIORITY = number(1, 65535)


def _members(known: dict[str, Convert]) -> Convert:
    """An object inside a setting."""

    def convert(value: Any) -> dict[str, Any]:
        return _converted("", known, _OBJECT(value))

    return convert


_CONDITIONS: dict[str, Convert] = {
    "Protocols": values.protocols,
    **dict.fromkeys(("LocalAddresses", "RemoteAddresses"), values.addresses),
    **dict.fromkeys(("LocalPorts", "RemotePorts"), values.ports),
    "Priority": _PRIORITY,
}
_ACTION = one_of("Allow", "Block", "Pass")
_PROXY_EXCEPTIONS = {
    "IpAddressExceptions": list_of(values.addresses),
    "PortExceptions": list_of(values.ports),
}
_ACL = {
    "Id": _TEXT,
    "Action": _ACTION,
    "Direction": one_of("In", "Out"),
    "RuleType": one_of("Host", "Switch"),
    **_CONDITIONS,
}
_SETTINGS: dict[str, dict[str, Convert]] = {
    # On endpoints.
    "ACL": _ACL,
    "EncapOverhead": {"Overhead": _U16},
    "InterfaceParameters": {"Mtu": _U32},
    "Iov": dict.fromkeys(("IovOffloadWeight", "QueuePairsRequested", "InterruptModeration"), _U32),
    "L2Driver": {},
    "L4Proxy": {
        "IP": address,
        "Port": values.ports,
        "Protocol": protocol_number,
        "Exceptions": list_of(str),
        "Destination": not_empty(joined),
        "OutboundNAT": _FLAG,
    },
    "L4WFPPROXY": {
        **dict.fromkeys(("InboundProxyPort", "OutboundProxyPort"), values.ports),
        "FilterTuple": not_empty(_members(_CONDITIONS)),
        **dict.fromkeys(("InboundExceptions", "OutboundExceptions"), _members(_PROXY_EXCEPTIONS)),
        "UserSID": _TEXT,
    },
    "OutBoundNAT": {
        "Exceptions": list_of(prefix),
        "Destinations": not_empty(list_of(address)),
        "VirtualIP": address,
        "MaxPortPoolUsage": _U16,
        "Flags": _U32,
    },
    "PortMapping": {
        "Protocol": values.protocol_with_ports,
        "InternalPort": port,
        "ExternalPort": port,
        "VIP": address,
        "Flags": _U32,
    },
    "PortName": {"Name": _TEXT},
    "ProviderAddress": {"ProviderAddress": address},
    "QOS": {"MaximumOutgoingBandwidthInBytes": number(1, 2**64 - 1)},
    "SDNRoute": {"DestinationPrefix": prefix, "NextHop": address, "NeedEncap": _FLAG},
    "TierAcl": {
        "Name": _TEXT,
        "Direction": _ACL["Direction"],
        "Order": _U16,
        "TierAclRules": list_of(
            _members({"Id": _TEXT, "TierAclRuleAction": _ACTION, **_CONDITIONS})
        ),
    },
    # On subnets.
    "VLAN": {"IsolationId": number(0, 4094)},
    "VSID": {"IsolationId": number(1, 2**24 - 1)},
    # On networks.
    "AutomaticDNS": {"Enable": _FLAG},
    "DrMacAddress": {"Address": mac},
    "HostRoute": {},
    "InterfaceConstraint": {
        **dict.fromkeys(("InterfaceGuid", "InterfaceAlias", "InterfaceDescription"), str),
        **dict.fromkeys(("InterfaceLuid", "InterfaceIndex", "InterfaceMediaType"), _U64),
    },
    "LayerConstraint": {"LayerId": str},
    "NetAdapterName": {"NetworkAdapterName": _TEXT},
    "NetworkACL": _ACL,
    "RemoteSubnetRoute": {
        "DestinationPrefix": prefix,
        "IsolationId": _U16,
        "ProviderAddress": address,
        "DistributedRouterMacAddress": mac,
    },
    "SetPolicy": {
        "Id": _TEXT,
        "Name": _TEXT,
        "PolicyType": one_of("IPSET", "NESTEDIPSET"),
        "Values": joined,
    },
    "SourceMacAddress": {"SourceMacAddress": mac},
    "VSwitchExtension": {"ExtensionID": str, "Enable": _FLAG},
    "VxlanPort": {"Port": port},
}


def policy(policy_type: str, /, **settings: Any) -> Policy:
    """A policy whose names and values are checked, and spelt as HNS wants. None is left out."""
    if policy_type not in _SETTINGS:
        raise ValueError(f"{policy_type!r} is not one of {', '.join(_SETTINGS)}")
    return Policy(policy_type, _converted(policy_type, _SETTINGS[policy_type], settings))


def _converted(owner: str, known: dict[str, Convert], settings: dict[str, Any]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in known:
            raise ValueError(f"{owner or 'it'} has no {name}; it has {', '.join(known) or 'none'}")
        try:
            if value is not None:
                converted[name] = known[name](value)
        except ValueError as error:
            raise ValueError(f"{owner}.{name}: {error}".lstrip(".")) from error
    try:
        _check_together(converted)
    except ValueError as error:
        raise ValueError(f"{owner}.{error}".lstrip(".")) from error
    return converted


def _check_together(settings: dict[str, Any]) -> None:
    """Settings whose meaning depends on another's."""
    protocols = {int(each) for each in settings.get("Protocols", "").split(",") if each}
    for name in ("LocalPorts", "RemotePorts"):
        if name in settings and (others := protocols - values.WITH_PORTS):
            raise ValueError(f"{name}: protocol {min(others)} has no ports")
    if settings.get("PolicyType") == "IPSET" and settings.get("Values"):
        try:
            settings["Values"] = values.addresses(settings["Values"])
        except ValueError as error:
            raise ValueError(f"Values: {error}") from error
