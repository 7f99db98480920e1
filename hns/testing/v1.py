"""The v1 API, and the compute service's hot attach, over the same objects as v2."""

import json
import re
from uuid import UUID

from hns.testing import documents, rules
from hns.testing.documents import (
    ATTACHED,
    NOT_FOUND,
    Document,
    Refusal,
    addresses,
    default_route,
    gateways,
)
from hns.testing.objects import Objects
from hns.testing.rules import require, validate

_CREATED, _ATTACHED_STATE = 1, 2


def call(hns: Objects, method: str, path: str, body: str) -> object:
    request = json.loads(body) if body else {}
    parts = re.fullmatch(r"/(\w+)/([^/]*)/?(\w*)", path)
    kind, object_id, verb = parts.groups() if parts else ("", "", "")
    match method, kind, bool(object_id), verb, bool(request):
        case "GET", "globals", True, "", False:
            return hns.version
        case "GET", "endpoints", False, "", False:
            return [_listed(hns, endpoint) for endpoint in hns.objects["Endpoint"].values()]
        case "POST", "networks", False, "", True:
            return _shown(hns.create("Network", _network(request)))
        case "GET", "networks", True, "", False:
            return _shown(hns.existing("Network", UUID(object_id)))
        case "POST", "endpoints", False, "", True:
            validate(request, rules.V1_ENDPOINT, "request")
            network = hns.existing("Network", UUID(request["VirtualNetwork"]))
            return _listed(hns, hns.create("Endpoint", _endpoint(request), network))
        case "DELETE", "endpoints", True, "", False:
            hns.delete("Endpoint", UUID(object_id))
        case "POST", "endpoints", True, "attach", True:
            require(request == {"SystemType": "Host", "CompartmentId": 1}, f"attach {request}")
            _attach(hns, object_id, "host", adding=True)
        case "POST", "endpoints", True, "detach", True:
            validate(request, {"SystemType": rules.one_of("Container"), "ContainerId": str}, verb)
            _attach(hns, object_id, request["ContainerId"], adding=False)
        case _:
            raise rules.Violation(f"{method} {path} is not simulated")
    return None


def modify_container(hns: Objects, container: str, text: str) -> None:
    request = json.loads(text)
    validate(request, rules.HOT_ATTACH, "request")
    _attach(hns, request["Settings"], container, adding=request["RequestType"] == "Add")


def _attach(hns: Objects, endpoint_id: str, holder: str, *, adding: bool) -> None:
    endpoint = hns.existing("Endpoint", UUID(endpoint_id))
    if adding and hns.network_of(endpoint).get("_lost_switch"):
        raise Refusal(documents.NO_SWITCH_PORT)
    attached = endpoint.setdefault("_attached", [])
    if adding == (holder in attached):
        raise Refusal(ATTACHED if adding else NOT_FOUND)
    if adding:
        attached.append(holder)
    else:
        attached.remove(holder)


def _network(request: Document) -> Document:
    validate(request, rules.V1_NETWORK, "request")
    subnets = [
        {
            "IpAddressPrefix": each["AddressPrefix"],
            "Routes": [default_route(each["GatewayAddress"])],
        }
        for each in request["Subnets"]
    ]
    network = {key: request[key] for key in ("Name", "Type")}
    network["Ipams"] = [{"Type": "Static", "Subnets": subnets}]
    if adapter := request.get("NetworkAdapterName"):
        named = {"NetworkAdapterName": adapter}
        network["Policies"] = [{"Type": "NetAdapterName", "Settings": named}]
    if servers := request.get("DNSServerList"):
        network["Dns"] = {"ServerList": servers.split(",")}
    return network


def _endpoint(request: Document) -> Document:
    def given(*keys: str) -> list[str]:
        return [request[key] for key in keys if key in request]

    def split(key: str) -> list[str]:
        return [item for joined in given(key) for item in joined.split(",")]

    dns = {"ServerList": split("DNSServerList"), "Search": split("DNSSuffix")}
    optional = {
        "IpConfigurations": [{"IpAddress": each} for each in given("IPAddress", "IPv6Address")],
        "Routes": [default_route(each) for each in given("GatewayAddress", "GatewayAddressV6")],
        "MacAddress": request.get("MacAddress"),
        "Flags": int(request.get("IsRemoteEndpoint", False)),
    }
    return {
        "Name": request.get("Name", ""),
        "HostComputeNetwork": request["VirtualNetwork"],
        "SchemaVersion": {"Major": 2, "Minor": 0},
        "Dns": dns | ({"Domain": request["DNSDomain"]} if "DNSDomain" in request else {}),
        "_v1Policies": request.get("Policies", []),
        **{key: value for key, value in optional.items() if value},
    }


def _shown(network: Document) -> Document:
    """v1 has fields for what v2 keeps in policies."""
    fields = {
        "ManagementIP": ("ProviderAddress", "ProviderAddress"),
        "DrMacAddress": ("DrMacAddress", "Address"),
        "NetworkAdapterName": ("NetAdapterName", "NetworkAdapterName"),
    }
    return {
        "ID": network["ID"],
        "Name": network["Name"],
        "Type": "nat" if network["Type"] == "NAT" else network["Type"],
        "Flags": network.get("Flags", 0),
        "State": _CREATED,
        "Subnets": [
            {"AddressPrefix": each["IpAddressPrefix"], "GatewayAddress": gateways(each)[0]}
            for each in documents.subnets(network)
        ],
        **{
            field: settings[key]
            for field, (policy_type, key) in fields.items()
            for settings in documents.settings(network, policy_type)
        },
    }


def _listed(hns: Objects, endpoint: Document) -> Document:
    dns, network = endpoint.get("Dns", {}), hns.network_of(endpoint)
    namespace = endpoint.get("HostComputeNamespace")
    listed = {
        "ID": endpoint["ID"].lower(),
        "Name": endpoint.get("Name") or documents.UNNAMED,
        "State": _ATTACHED_STATE if endpoint.get("_attached") else _CREATED,
        "Namespace": namespace and {"ID": namespace},
        "Type": network.get("Type"),
        "VirtualNetworkName": network.get("Name"),
        "EncapOverhead": 50 if network.get("Type") == "Overlay" else 0,
        "VirtualNetwork": endpoint["HostComputeNetwork"].lower(),
        "MacAddress": endpoint.get("MacAddress"),
        "DNSServerList": ",".join(dns.get("ServerList", [])),
        "DNSSuffix": ",".join(dns.get("Search", [])),
        "DNSDomain": dns.get("Domain"),
        "IsRemoteEndpoint": bool(endpoint.get("Flags", 0) & 1),
        "SharedContainers": [each for each in endpoint.get("_attached", []) if each != "host"],
        **{"IPv6Address" if ":" in a else "IPAddress": a for a in addresses(endpoint)},
        **{
            "GatewayAddressV6" if ":" in a else "GatewayAddress": a for a in gateways(endpoint) if a
        },
    }
    return {key: value for key, value in listed.items() if value}
