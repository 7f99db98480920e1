"""The v1 API, and the compute service's hot attach, over the same objects as v2."""

import json
import re
from uuid import UUID

from hns.testing import rules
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


def call(hns: Objects, method: str, path: str, body: str) -> object:
    request = json.loads(body) if body else {}
    parts = re.fullmatch(r"/(\w+)/([^/]*)/?(\w*)", path)
    kind, object_id, verb = parts.groups() if parts else ("", "", "")
    match method, kind, bool(object_id), verb, bool(request):
        case "GET", "globals", True, "", False:
            return hns.version
        case "GET", "endpoints", False, "", False:
            return [_listed(endpoint) for endpoint in hns.objects["Endpoint"].values()]
        case "POST", "networks", False, "", True:
            return {"ID": hns.create("Network", _network(request))["ID"]}
        case "POST", "endpoints", False, "", True:
            validate(request, rules.V1_ENDPOINT, "request")
            network = hns.existing("Network", UUID(request["VirtualNetwork"]))
            return _listed(hns.create("Endpoint", _endpoint(request), network))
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
    attached = hns.existing("Endpoint", UUID(endpoint_id)).setdefault("_attached", [])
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


def _listed(endpoint: Document) -> Document:
    dns = endpoint.get("Dns", {})
    listed = {
        "ID": endpoint["ID"].lower(),
        "Name": endpoint.get("Name"),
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
