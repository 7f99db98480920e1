"""The v1 API, which Docker's sandboxes and the host's own endpoints use. It sees v2's objects."""

import json
from typing import Any
from uuid import UUID

from hns.document import NO_ID, decode, member, require_id, shaped
from hns.errors import check
from hns.native import Native
from hns.policies import to_v1
from hns.schema import Dns, Endpoint, EndpointSummary, Network, NetworkSummary

_HOST_COMPARTMENT = 1


class V1:
    """Get it as `Client.v1`. A ValueError names what this API cannot express."""

    def __init__(self, native: Native) -> None:
        self._native = native

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send any v1 request, and return the reply's `Output`."""
        reply = self._native.call("HNSCall", method, path, "" if body is None else json.dumps(body))
        envelope = decode("HNSCall", reply, dict)
        if not member(envelope, "Success"):
            check(f"HNSCall {method} {path}", 0, reply)
        return member(envelope, "Output")

    def network(self, network_id: UUID) -> NetworkSummary:
        found = self.call("GET", f"/networks/{_guid(network_id)}")
        summary = NetworkSummary.from_json(shaped("HNSCall", found or {}, dict))
        if summary.id == NO_ID:
            summary.id = network_id
        return summary

    def create_network(self, network: Network) -> None:
        self.call("POST", "/networks/", network_document(network))

    def create_endpoint(self, endpoint: Endpoint) -> EndpointSummary:
        created = self.call("POST", "/endpoints/", endpoint_document(endpoint))
        return endpoint_summary(created or {})

    def delete_endpoint(self, endpoint_id: UUID) -> None:
        self.call("DELETE", f"/endpoints/{_guid(endpoint_id)}")

    def attach_to_host(self, endpoint_id: UUID) -> None:
        """Give the host an adapter with the endpoint's address."""
        body = {"SystemType": "Host", "CompartmentId": _HOST_COMPARTMENT}
        self.call("POST", f"/endpoints/{_guid(endpoint_id)}/attach", body)

    def detach_container(self, endpoint_id: UUID, container_id: str) -> None:
        """Take one container off an endpoint that others share."""
        body = {"ContainerId": container_id, "SystemType": "Container"}
        self.call("POST", f"/endpoints/{_guid(endpoint_id)}/detach", body)

    def hot_attach(self, endpoint_id: UUID, container_id: str) -> None:
        """Give a running container the endpoint, through the Host Compute Service."""
        self._modify_container(container_id, "Add", endpoint_id)

    def hot_detach(self, endpoint_id: UUID, container_id: str) -> None:
        self._modify_container(container_id, "Remove", endpoint_id)

    def _modify_container(self, container_id: str, action: str, endpoint_id: UUID) -> None:
        request = {"ResourceType": "Network", "RequestType": action, "Settings": _guid(endpoint_id)}
        handle = self._native.call("HcsOpenComputeSystem", container_id)
        try:
            self._native.call("HcsModifyComputeSystem", handle, json.dumps(request))
        finally:
            self._native.close("HcsOpenComputeSystem", handle)


def endpoint_summary(reply: Any) -> EndpointSummary:
    summary = EndpointSummary.from_json(shaped("HNSCall", reply, dict))
    require_id("HNSCall", summary.id, reply)
    return summary


def network_document(network: Network) -> dict[str, Any]:
    adapters = network.policies_of("NetAdapterName")
    if network.flags or network.policies != adapters or any(s.policies for s in network.subnets):
        raise ValueError("flags, and policies other than NetAdapterName, need the v2 API")
    return _filled(
        Name=network.name,
        Type=network.type,
        NetworkAdapterName=adapters and adapters[0].settings.get("NetworkAdapterName"),
        Subnets=[
            _filled(AddressPrefix=str(subnet.prefix), GatewayAddress=str(subnet.gateway or ""))
            for subnet in network.subnets
        ],
        **_dns_fields(network.dns or Dns()),
    )


def endpoint_document(endpoint: Endpoint) -> dict[str, Any]:
    if endpoint.network_id is None:
        raise ValueError("an endpoint needs a network_id")
    if any(route.destination and route.destination.prefixlen for route in endpoint.routes):
        raise ValueError("a route other than the default needs the v2 API")
    addresses = {c.address.version: str(c.address) for c in endpoint.ip_configs if c.address}
    gateways = {r.next_hop.version: str(r.next_hop) for r in endpoint.routes if r.next_hop}
    return _filled(
        Name=endpoint.name,
        VirtualNetwork=_guid(endpoint.network_id),
        Policies=[to_v1(policy) for policy in endpoint.policies],
        MacAddress=endpoint.mac,
        IPAddress=addresses.get(4),
        IPv6Address=addresses.get(6),
        GatewayAddress=gateways.get(4),
        GatewayAddressV6=gateways.get(6),
        IsRemoteEndpoint=endpoint.is_remote,
        **_dns_fields(endpoint.dns or Dns()),
    )


def _dns_fields(dns: Dns) -> dict[str, str]:
    if dns.options:
        raise ValueError("DNS options need the v2 API")
    servers, search = ",".join(dns.servers), ",".join(dns.search)
    return {"DNSServerList": servers, "DNSSuffix": search, "DNSDomain": dns.domain}


def _filled(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}


def _guid(object_id: UUID) -> str:
    return str(object_id).upper()  # As v1 writes them, and so as hcsshim sends them back.
