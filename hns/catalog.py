"""The v2 policy types and their settings. HNS ignores a misspelt setting; `policy` does not."""

from collections.abc import Callable, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any

from hns.policies import MATCHES_EVERYTHING, protocol_number
from hns.schema import Policy

_Convert = Callable[[Any], Any]


def _exactly(kind: type) -> _Convert:
    def convert(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(f"{value!r} is not of type {kind.__name__}")
        return value

    return convert


def _one_of(*choices: str) -> _Convert:
    def convert(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return convert


def _u16(value: Any) -> int:
    if not 0 <= _NUMBER(value) <= 65535:
        raise ValueError(f"{value} is not from 0 to 65535")
    return int(value)


def _address(value: Any) -> str:
    return str(ip_address(str(value)))


def _prefix(value: Any) -> str:
    return str(ip_network(str(value)))


def _items(value: Any) -> list[Any]:
    is_single = isinstance(value, str | IPv4Network | IPv6Network)  # These can be iterated too.
    return list(value) if isinstance(value, Iterable) and not is_single else [value]


def _list_of(convert: _Convert) -> _Convert:
    return lambda value: [convert(item) for item in _items(value)]


def _joined(value: Any) -> str:
    return ",".join(map(str, _items(value)))


def _condition(value: Any) -> str:
    """What a rule matches. HNS takes an empty one, or zero, for no condition at all."""
    joined = _joined("" if item is None else item for item in _items(value))
    if any(not part.strip().strip("0") for part in joined.split(",")):
        raise ValueError(MATCHES_EVERYTHING)
    return joined


def _conditions(value: Any) -> dict[str, Any]:
    """An object that has conditions among its members."""
    checked = dict(_OBJECT(value))
    for name, held in value.items():
        if held is not None and name.lower().endswith(("addresses", "ports", "protocols")):
            try:
                checked[name] = _condition(held)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
    return checked


def _not_empty(convert: _Convert) -> _Convert:
    def checked(value: Any) -> Any:
        if not (converted := convert(value)):
            raise ValueError(MATCHES_EVERYTHING)
        return converted

    return checked


def _protocols(value: Any) -> str:
    return _joined([protocol_number(item) for item in _condition(value).split(",")])


_TEXT, _NUMBER, _FLAG, _OBJECT = map(_exactly, (str, int, bool, dict))
_ACL = {
    "Id": _TEXT,
    "Action": _one_of("Allow", "Block", "Pass"),
    "Direction": _one_of("In", "Out"),
    "RuleType": _one_of("Host", "Switch"),
    "Priority": _u16,
    "Protocols": _protocols,
    **dict.fromkeys(("LocalAddresses", "RemoteAddresses", "LocalPorts", "RemotePorts"), _condition),
}
_SETTINGS: dict[str, dict[str, _Convert]] = {
    # On endpoints.
    "ACL": _ACL,
    "EncapOverhead": {"Overhead": _u16},
    "InterfaceParameters": {"Mtu": _NUMBER},
    "Iov": dict.fromkeys(
        ("IovOffloadWeight", "QueuePairsRequested", "InterruptModeration"), _NUMBER
    ),
    "L2Driver": {},
    "L4Proxy": {
        "IP": _address,
        "Port": _condition,
        "Protocol": protocol_number,
        "Exceptions": _list_of(str),
        "Destination": _not_empty(_joined),
        "OutboundNAT": _FLAG,
    },
    "L4WFPPROXY": {
        **dict.fromkeys(("InboundProxyPort", "OutboundProxyPort"), _joined),
        "FilterTuple": _not_empty(_conditions),
        **dict.fromkeys(("InboundExceptions", "OutboundExceptions"), _OBJECT),
        "UserSID": _TEXT,
    },
    "OutBoundNAT": {
        "Exceptions": _list_of(_prefix),
        "Destinations": _not_empty(_list_of(_address)),
        "VirtualIP": _address,
        "MaxPortPoolUsage": _u16,
        "Flags": _NUMBER,
    },
    "PortMapping": {
        "Protocol": protocol_number,
        "InternalPort": _u16,
        "ExternalPort": _u16,
        "VIP": _address,
        "Flags": _NUMBER,
    },
    "PortName": {"Name": _TEXT},
    "ProviderAddress": {"ProviderAddress": _address},
    "QOS": {"MaximumOutgoingBandwidthInBytes": _NUMBER},
    "SDNRoute": {"DestinationPrefix": _prefix, "NextHop": _address, "NeedEncap": _FLAG},
    "TierAcl": {
        "Name": _TEXT,
        "Direction": _ACL["Direction"],
        "Order": _u16,
        "TierAclRules": _list_of(_conditions),
    },
    # On subnets.
    "VLAN": {"IsolationId": _NUMBER},
    "VSID": {"IsolationId": _NUMBER},
    # On networks.
    "AutomaticDNS": {"Enable": _FLAG},
    "DrMacAddress": {"Address": _TEXT},
    "HostRoute": {},
    "InterfaceConstraint": {
        **dict.fromkeys(("InterfaceGuid", "InterfaceAlias", "InterfaceDescription"), str),
        **dict.fromkeys(("InterfaceLuid", "InterfaceIndex", "InterfaceMediaType"), _NUMBER),
    },
    "LayerConstraint": {"LayerId": str},
    "NetAdapterName": {"NetworkAdapterName": _TEXT},
    "NetworkACL": _ACL,
    "RemoteSubnetRoute": {
        "DestinationPrefix": _prefix,
        "IsolationId": _u16,
        "ProviderAddress": _address,
        "DistributedRouterMacAddress": _TEXT,
    },
    "SetPolicy": {
        "Id": _TEXT,
        "Name": _TEXT,
        "PolicyType": _one_of("IPSET", "NESTEDIPSET"),
        "Values": _joined,
    },
    "SourceMacAddress": {"SourceMacAddress": _TEXT},
    "VSwitchExtension": {"ExtensionID": str, "Enable": _FLAG},
    "VxlanPort": {"Port": _u16},
}


def policy(policy_type: str, /, **settings: Any) -> Policy:
    """A policy whose names and values are checked, and spelt as HNS wants. None is left out."""
    if policy_type not in _SETTINGS:
        raise ValueError(f"{policy_type!r} is not one of {', '.join(_SETTINGS)}")
    known, converted = _SETTINGS[policy_type], {}
    for name, value in settings.items():
        if name not in known:
            raise ValueError(f"{policy_type} has no {name}; it has {', '.join(known) or 'none'}")
        try:
            if value is not None:
                converted[name] = known[name](value)
        except ValueError as error:
            raise ValueError(f"{policy_type}.{name}: {error}") from error
    return Policy(policy_type, converted)
