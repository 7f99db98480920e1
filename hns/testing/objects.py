"""HNS's objects, and what creating, reading, changing and deleting does to them."""

import copy
import itertools
import threading
from collections.abc import Callable
from ipaddress import ip_address, ip_network
from uuid import UUID

from hns.testing import documents
from hns.testing.behaviour import USUAL
from hns.testing.documents import (
    ATTACHED,
    BAD_ADDRESS,
    BAD_POLICY,
    HAS_REFERENCES,
    NOT_FOUND,
    OBJECT_EXISTS,
    POLICY_EXISTS,
    POLICY_MISSING,
    PORT_EXISTS,
    Document,
    Refusal,
    addresses,
    gateways,
    subnets,
)
from hns.testing.host import ADDRESS, MemoryHost
from hns.testing.rules import require

KINDS = ("Network", "Endpoint", "Namespace", "LoadBalancer")
MISSING = {"Network": 0x803B0001, "Endpoint": 0x803B0002}
ROUTER_MAC = "00-15-5D-AA-BB-01"
_OWN_POLICIES: dict[str, Document] = {
    "L2Bridge": {"Type": "L2Driver"},
    "Overlay": {"Type": "EncapOverhead", "Settings": {"Overhead": 50}},
}


class Objects:
    """What one host's HNS holds. Both the v1 and the v2 API work on these."""

    def __init__(self) -> None:
        self.version = {"Major": 13, "Minor": 3}
        self.behaviour = USUAL
        self.host = MemoryHost()
        self.router_mac = ROUTER_MAC
        self.containers: set[str] = set()
        self.shorten_batch: Callable[[list[Document]], list[Document]] = lambda policies: policies
        self.queries_until_up = 2  # A new network has no address or MAC at first.
        self.objects: dict[str, dict[UUID, Document]] = {kind: {} for kind in KINDS}
        self.lock = threading.RLock()
        self._starting: dict[UUID, int] = {}
        self._last_number = 0xFF

    def follow(self) -> None:
        """Bring the host into line with the objects."""
        with self.lock:
            networks, endpoints = self.objects["Network"], self.objects["Endpoint"]
            working = [each for each in networks.values() if not each.get("_lost_switch")]
            self.host.follow(working, list(endpoints.values()))

    def add(self, kind: str, document: Document) -> Document:
        with self.lock:
            object_id = UUID(f"abcdef01-2345-4678-9abc-{self._next_number():012x}")
            self.objects[kind][object_id] = {**document, "ID": str(object_id).upper()}
            return self.objects[kind][object_id]

    def existing(self, kind: str, object_id: UUID) -> Document:
        if object_id not in self.objects[kind]:
            codes = {} if self.behaviour.has_one_not_found_code else MISSING
            raise Refusal(codes.get(kind, NOT_FOUND), "Element not found. ")
        return self.objects[kind][object_id]

    def create(self, kind: str, document: Document, network: Document | None = None) -> Document:
        if network is not None:  # Only an endpoint has one.
            self._complete_endpoint(document, network)
        for endpoint_id in document.get("HostComputeEndpoints", []):
            self.existing("Endpoint", UUID(endpoint_id))
        for subnet in subnets(document):
            require(gateways(subnet), "a subnet needs a default route")
            require(document["Type"] != "Overlay" or subnet.get("Policies"), "no VSID")
        if kind == "Network" and documents.is_external(document):
            self._bind(document)
        created = self.add(kind, document)
        if kind == "Network":
            self._starting[UUID(created["ID"])] = self.queries_until_up
        return created

    def read(self, found: Document) -> Document:
        if (object_id := UUID(found["ID"])) in self._starting:
            self._starting[object_id] -= 1
            if self._starting[object_id] < 0:
                del self._starting[object_id]
                self._bring_up(found)
                self.follow()
        shown = {key: value for key, value in found.items() if not key.startswith("_")}
        policies = shown.get("Policies", [])
        if "HostComputeNetwork" in shown:
            shown["Name"] = shown.get("Name") or documents.UNNAMED
            own = _OWN_POLICIES.get(self.network_of(found).get("Type", ""))
            if own and self.behaviour.shows_own_policies:
                shown["Policies"] = [*policies, own]
        elif shown.get("Type") == "L2Bridge" and self.behaviour.bridge_address_is_v1_only:
            shown["Policies"] = [each for each in policies if each["Type"] != "ProviderAddress"]
        return shown

    def network_of(self, endpoint: Document) -> Document:
        return self.objects["Network"].get(UUID(endpoint["HostComputeNetwork"]), {})

    def modify(self, kind: str, target: Document, request: Document) -> None:
        adding, settings = request["RequestType"] == "Add", request["Settings"]
        if kind == "Namespace":
            self._move(self.existing("Endpoint", UUID(settings["EndpointId"])), target, adding)
            return
        held = target.setdefault("Policies", [])
        if request["RequestType"] == "Update":
            own = {each["Type"] for each in _OWN_POLICIES.values()}  # `read` adds these.
            sent = [each for each in settings["Policies"] if each["Type"] not in own]
            types = {each["Type"] for each in sent}
            kept = [each for each in held if each["Type"] not in types]
            held[:] = [*kept, *sent] if self.behaviour.update_keeps_other_types else sent
            return
        taken = set(map(_identity, held))
        for policy in map(respelled, self.shorten_batch(settings["Policies"])):
            if adding and _identity(policy) in taken:
                raise Refusal(POLICY_EXISTS)
            if not adding and policy not in held:
                raise Refusal(POLICY_MISSING)
            if adding:
                held.append(policy)
            else:
                held.remove(policy)
            taken.add(_identity(policy))

    def delete(self, kind: str, object_id: UUID) -> None:
        found = self.existing(kind, object_id)
        namespace = UUID(found.get("HostComputeNamespace", str(UUID(int=0))))
        if namespace in self.objects["Namespace"]:
            if not self.behaviour.deletes_from_namespace:
                raise Refusal(HAS_REFERENCES)
            self._move(found, self.objects["Namespace"][namespace], adding=False)
        del self.objects[kind][object_id]
        for endpoint in self._endpoints_on(found):
            del self.objects["Endpoint"][UUID(endpoint["ID"])]

    def _next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def _endpoints_on(self, network: Document) -> list[Document]:
        return [e for e in self.objects["Endpoint"].values() if documents.is_on(e, network)]

    def _bind(self, network: Document) -> None:
        """Choose the network's adapter, and its router's MAC."""
        named = documents.settings(network, "NetAdapterName")
        name = named[0]["NetworkAdapterName"] if named else None
        if name and self.host.is_virtual(name):
            raise Refusal(self.behaviour.virtual_adapter_error)
        network["_address"] = self.host.address_of(name)
        for chosen in documents.settings(network, "DrMacAddress"):
            if self.behaviour.chosen_mac == "refused":
                raise Refusal(BAD_POLICY)
            if self.behaviour.chosen_mac == "taken":
                network["_mac"] = chosen["Address"]
            network["Policies"].remove({"Type": "DrMacAddress", "Settings": chosen})

    def _bring_up(self, network: Document) -> None:
        if not documents.is_external(network):
            return
        filled = {"ProviderAddress": {"ProviderAddress": network.get("_address", ADDRESS)}}
        if network["Type"] == "Overlay":
            filled["DrMacAddress"] = {"Address": network.get("_mac", self.router_mac)}
        policies = network.setdefault("Policies", [])
        policies += [{"Type": name, "Settings": settings} for name, settings in filled.items()]

    def _complete_endpoint(self, endpoint: Document, network: Document) -> None:
        require(UUID(endpoint["HostComputeNetwork"]) == UUID(network["ID"]), "the wrong network")
        endpoint["HostComputeNetwork"] = network["ID"]
        subnet, others = subnets(network)[0], self._endpoints_on(network)
        used = {address for other in others for address in addresses(other)}
        pool = itertools.islice(ip_network(subnet["IpAddressPrefix"]), 100, None)
        if "IpConfigurations" not in endpoint:
            free = next(str(address) for address in pool if str(address) not in used)
            endpoint["IpConfigurations"] = [{"IpAddress": free}]
        for config in endpoint["IpConfigurations"]:
            if config["IpAddress"] in used:
                raise Refusal(OBJECT_EXISTS)
            if not endpoint.get("Flags", 0) & 1:  # A remote endpoint's address is another node's.
                config["PrefixLength"] = _prefix_length(config["IpAddress"], network)
        if any(_host_ports(endpoint) & _host_ports(other) for other in others):
            raise Refusal(PORT_EXISTS)
        endpoint.setdefault("Routes", copy.deepcopy(subnet["Routes"]))
        endpoint.setdefault("MacAddress", f"00-15-5D-00-00-{self._next_number() % 256:02X}")

    def _move(self, endpoint: Document, namespace: Document, adding: bool) -> None:
        resource = {"Type": "Endpoint", "Data": {"Id": endpoint["ID"]}}
        resources = namespace.setdefault("Resources", [])
        if adding and "HostComputeNamespace" in endpoint:
            raise Refusal(ATTACHED)
        if adding:
            endpoint["HostComputeNamespace"] = namespace["ID"]
            resources.append(resource)
        elif resource in resources:
            del endpoint["HostComputeNamespace"]
            resources.remove(resource)
        else:
            raise Refusal(NOT_FOUND)


def _prefix_length(address: str, network: Document) -> int:
    for subnet in subnets(network):
        prefix = ip_network(subnet["IpAddressPrefix"])
        if ip_address(address) in prefix and address not in gateways(subnet):
            return prefix.prefixlen
    raise Refusal(BAD_ADDRESS)


def _host_ports(endpoint: Document) -> set[tuple[object, ...]]:
    mappings = documents.settings(endpoint, "PortMapping")
    return {(m["Protocol"], m["ExternalPort"], m.get("VIP"), m.get("Flags")) for m in mappings}


def _identity(policy: Document) -> tuple[str, str]:
    return policy["Type"], policy["Settings"].get("DestinationPrefix", str(policy["Settings"]))


def respelled(policy: Document) -> Document:
    """HNS writes MACs in upper case with dashes."""
    if mac := policy["Settings"].get("DistributedRouterMacAddress"):
        policy["Settings"]["DistributedRouterMacAddress"] = mac.upper().replace(":", "-")
    return policy
