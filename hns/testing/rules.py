"""The shapes that the simulator accepts. Anything else is the caller's bug."""

import json
import re
from collections.abc import Callable
from ipaddress import ip_address, ip_network
from typing import Any
from uuid import UUID

Predicate = Callable[[Any], object]
Shape = dict[str, Any]


class Violation(Exception):
    """A request that no caller should make."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Violation(problem)


def validate(value: Any, shape: Any, where: str) -> None:
    """A shape is a dict of optional keys, a list of one shape, a type or a predicate."""
    if isinstance(shape, dict):
        require(isinstance(value, dict), f"{where} is not an object")
        for key, item in value.items():
            require(key in shape, f"{where} has the unknown key {key}")
            validate(item, shape[key], f"{where}.{key}")
    elif isinstance(shape, list):
        require(isinstance(value, list), f"{where} is not a list")
        for item in value:
            validate(item, shape[0], f"{where}[]")
    elif isinstance(shape, type):
        require(type(value) is shape, f"{where} is not of type {shape.__name__}: {value!r}")
    else:
        try:
            accepted = shape(value)
        except (ValueError, TypeError, AttributeError):
            accepted = False
        require(accepted, f"{where} has the bad value {value!r}")


def parse(text: str, shape: Shape) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(text)
    except ValueError as error:
        raise Violation(f"bad JSON: {error}") from error
    validate(document, shape, "request")
    require("SchemaVersion" in document or "SchemaVersion" not in shape, "no SchemaVersion")
    return document


def address(text: Any) -> object:
    return isinstance(text, str) and ip_address(text)


def prefix(text: Any) -> object:
    return "/" in text and ip_network(text)


def mac(text: Any) -> object:
    return re.fullmatch(r"(?i)[0-9a-f]{2}([:-][0-9a-f]{2}){5}", text)


def guid(text: Any) -> object:
    return str(UUID(text)) == text.lower()


def u16(number: Any) -> bool:
    return type(number) is int and 0 <= number <= 65535


def one_of(*choices: object) -> Predicate:
    return lambda value: value in choices


def policy(types: dict[str, Shape]) -> Predicate:
    def check(body: Any) -> bool:
        if body == {"Type": "L2Driver"}:  # As HNS shows it, and so as an Update sends it back.
            return "L2Driver" in types
        require(set(body) == {"Type", "Settings"}, f"{body} is not in the v2 spelling")
        require(body["Type"] in types, f"{body['Type']} is not a policy type here")
        validate(body["Settings"], types[body["Type"]], body["Type"])
        return True

    return check


def v1_policy(body: Any) -> bool:
    require(body["Type"] in V1_POLICIES, f"{body['Type']} is not a v1 policy type here")
    validate(body, {"Type": str, **V1_POLICIES[body["Type"]]}, body["Type"])
    return True


ENDPOINT_POLICY = policy(
    {
        "OutBoundNAT": {
            "Exceptions": [prefix],
            "Destinations": [address],
            "VirtualIP": address,
            "MaxPortPoolUsage": u16,
            "Flags": int,
        },
        "SDNRoute": {"DestinationPrefix": prefix, "NextHop": address, "NeedEncap": bool},
        "ProviderAddress": {"ProviderAddress": address},
        "PortMapping": {
            "Protocol": u16,
            "InternalPort": u16,
            "ExternalPort": u16,
            "VIP": lambda text: text == "" or address(text),
            "Flags": int,
        },
        "ACL": {
            **dict.fromkeys(("Id", "Protocols", "LocalAddresses", "RemoteAddresses"), str),
            **dict.fromkeys(("LocalPorts", "RemotePorts"), str),
            "Action": one_of("Allow", "Block", "Pass"),
            "Direction": one_of("In", "Out"),
            "RuleType": one_of("Host", "Switch"),
            "Priority": u16,
        },
        "L2Driver": {},
        "EncapOverhead": {"Overhead": u16},
        "QOS": {"MaximumOutgoingBandwidthInBytes": int},
    }
)
NETWORK_POLICY = policy(
    {
        "NetAdapterName": {"NetworkAdapterName": str},
        "DrMacAddress": {"Address": mac},
        "HostRoute": {},
        "RemoteSubnetRoute": {
            "DestinationPrefix": prefix,
            "IsolationId": lambda number: u16(number) and number >= 4096,
            "ProviderAddress": address,
            "DistributedRouterMacAddress": mac,
        },
    }
)

SCHEMA = one_of({"Major": 2, "Minor": 0})
ROUTE = {"NextHop": address, "DestinationPrefix": prefix, "Metric": u16}
COMMON = {
    "SchemaVersion": SCHEMA,
    "Name": str,
    "Flags": int,
    "Health": dict,
    "Dns": {"Domain": str, "Search": [str], "ServerList": [address], "Options": [str]},
}
SUBNET = {
    "IpAddressPrefix": prefix,
    "Routes": [ROUTE],
    "Policies": [policy({"VSID": {"IsolationId": int}, "VLAN": {"IsolationId": int}})],
}
OBJECTS: dict[str, Shape] = {
    "Network": {
        **COMMON,
        "Type": one_of("NAT", "L2Bridge", "L2Tunnel", "Overlay", "Transparent"),
        "MacPool": dict,
        "Ipams": [{"Type": one_of("Static"), "Subnets": [SUBNET]}],
        "Policies": [NETWORK_POLICY],
    },
    "Endpoint": {
        **COMMON,
        "HostComputeNetwork": guid,
        "IpConfigurations": [{"IpAddress": address, "PrefixLength": u16}],
        "MacAddress": mac,
        "Routes": [ROUTE],
        "Policies": [ENDPOINT_POLICY],
    },
    "Namespace": {"SchemaVersion": SCHEMA, "Type": one_of("Host", "Guest")},
    "LoadBalancer": {
        "SchemaVersion": SCHEMA,
        "HostComputeEndpoints": [guid],
        "SourceVIP": address,
        "FrontendVIPs": [address],
        "PortMappings": [
            dict.fromkeys(
                ("Protocol", "InternalPort", "ExternalPort", "DistributionType", "Flags"), u16
            )
        ],
        "Flags": int,
    },
}
QUERY = {"SchemaVersion": SCHEMA, "Flags": int, "Filter": str}
MODIFY = {
    kind: {
        "ResourceType": one_of(resource),
        "RequestType": one_of("Add", "Remove", "Update")
        if kind == "Endpoint"
        else one_of("Add", "Remove"),
        "Settings": body,
    }
    for kind, resource, body in [
        ("Network", "Policy", {"Policies": [NETWORK_POLICY]}),
        ("Endpoint", "Policy", {"Policies": [ENDPOINT_POLICY]}),
        ("Namespace", "Endpoint", {"EndpointId": guid}),
    ]
}

V1_POLICIES: dict[str, Shape] = {
    "OutBoundNAT": {"ExceptionList": [prefix], "Destinations": [address], "VIP": address},
    "ROUTE": {"DestinationPrefix": prefix, "NextHop": address, "NeedEncap": bool},
    "PA": {"PA": address},
    "NAT": {"Protocol": str, "InternalPort": u16, "ExternalPort": u16},
}
V1_NETWORK = {
    **dict.fromkeys(("Name", "NetworkAdapterName", "DNSServerList"), str),
    "Type": one_of("L2Bridge"),
    "Subnets": [{"AddressPrefix": prefix, "GatewayAddress": address}],
}
V1_ENDPOINT = {
    **dict.fromkeys(("Name", "DNSServerList", "DNSSuffix", "DNSDomain"), str),
    **dict.fromkeys(("IPAddress", "IPv6Address", "GatewayAddress", "GatewayAddressV6"), address),
    "VirtualNetwork": guid,
    "MacAddress": mac,
    "IsRemoteEndpoint": bool,
    "Policies": [v1_policy],
}
HOT_ATTACH = {
    "ResourceType": one_of("Network"),
    "RequestType": one_of("Add", "Remove"),
    "Settings": guid,
}
