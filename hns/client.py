"""HNS's objects, as methods that leave no handle open."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar
from uuid import UUID

from hns.document import NO_ID, decode, member, require_id, unreadable
from hns.errors import NotFoundError
from hns.iphelper import IpHelper
from hns.listing import EndpointListing
from hns.native import DllLoader, Exchange, Native, Timer, Trace, load_system_dll
from hns.schema import Endpoint, EndpointSummary, LoadBalancer, Namespace, Network, Policy
from hns.v1 import V1
from hns.version import Version

RequestType = Literal["Add", "Remove", "Update", "Refresh"]
_Object = TypeVar("_Object", Network, Endpoint, Namespace, LoadBalancer)

_SCHEMA = {"SchemaVersion": {"Major": 2, "Minor": 0}}
_QUERY = json.dumps(_SCHEMA)
# hcsshim sends these even when empty, and its requests are the ones known to work on Windows.
_BLANK_ENDPOINT: dict[str, Any] = {"Dns": {}, "Health": {"Extra": {}}}
_BLANK_NETWORK: dict[str, Any] = {**_BLANK_ENDPOINT, "MacPool": {}}


class OpenNamespace:
    """A namespace that is known to exist, for the length of a `with` block."""

    def __init__(self, native: Native, handle: int, namespace_id: UUID) -> None:
        self._native = native
        self._id = namespace_id
        self._handle = handle

    def read(self) -> Namespace:
        return _query(self._native, Namespace, self._handle, self._id)

    def add_endpoint(self, endpoint_id: UUID) -> None:
        self._modify("Add", endpoint_id)

    def remove_endpoint(self, endpoint_id: UUID) -> None:
        self._modify("Remove", endpoint_id)

    def _modify(self, action: RequestType, endpoint_id: UUID) -> None:
        request = _modify_request("Endpoint", action, {"EndpointId": str(endpoint_id)})
        self._native.call("HcnModifyNamespace", self._handle, request)


class Client:
    """The host's HNS.

    `load_dll` maps a DLL's name to an object that has its exports. `trace` gets a line for every
    request and every reply, and `timer` each call's name and seconds.
    """

    def __init__(
        self,
        load_dll: DllLoader = load_system_dll,
        *,
        trace: Trace | None = None,
        timer: Timer | None = None,
    ) -> None:
        self._native = Native(load_dll, trace, timer)
        self.v1 = V1(self._native)
        self.host = IpHelper(load_dll)

    def version(self) -> Version:
        output = self.v1.call("GET", "/globals/version")
        parts = [member(output, key) or 0 for key in ("Major", "Minor")]
        if not all(isinstance(part, int) for part in parts):
            raise unreadable("HNSCall", output)
        return Version(*parts)

    def networks(self, name: str | None = None) -> list[Network]:
        return [self._completed(network) for network in self._list(Network, name)]

    def network(self, network_id: UUID) -> Network:
        return self._completed(self._get(Network, network_id))

    def create_network(self, network: Network) -> Network:
        return self._create(Network, _BLANK_NETWORK | network.to_json())

    def modify_network(
        self, network_id: UUID, action: RequestType, policies: Iterable[Policy]
    ) -> None:
        """Add or remove policies. A removal repeats the policy's settings in full."""
        self._modify_policies("Network", network_id, action, policies)

    def delete_network(self, network_id: UUID) -> None:
        self._native.call("HcnDeleteNetwork", network_id)

    def endpoints(self, name: str | None = None) -> list[Endpoint]:
        return self._list(Endpoint, name)

    def endpoint_summaries(self) -> list[EndpointSummary]:
        """Every endpoint in one call, where `endpoints` makes three for each."""
        return EndpointListing(self.v1).every()

    def endpoint(self, endpoint_id: UUID) -> Endpoint:
        return self._get(Endpoint, endpoint_id)

    def create_endpoint(self, endpoint: Endpoint) -> Endpoint:
        if endpoint.network_id is None:
            raise ValueError("an endpoint needs a network_id")
        with self._open("Network", endpoint.network_id) as network:
            return self._create(Endpoint, _BLANK_ENDPOINT | endpoint.to_json(), network)

    def modify_endpoint(
        self, endpoint_id: UUID, action: RequestType, policies: Iterable[Policy]
    ) -> None:
        self._modify_policies("Endpoint", endpoint_id, action, policies)

    def update_endpoint(
        self, endpoint_id: UUID, change: Callable[[list[Policy]], list[Policy]]
    ) -> Endpoint:
        """Give the endpoint the policies `change(policies)`, and return it as HNS then has it.

        Nothing is written if nothing changes. HNS's `Update` may drop every policy that it is
        not given, so all are sent. Two callers that change one endpoint must take turns.
        """
        endpoint = self.endpoint(endpoint_id)
        wanted = change(list(endpoint.policies))
        if wanted == endpoint.policies:
            return endpoint
        self.modify_endpoint(endpoint_id, "Update", wanted)
        return self.endpoint(endpoint_id)

    def delete_endpoint(self, endpoint_id: UUID) -> None:
        self._native.call("HcnDeleteEndpoint", endpoint_id)

    def namespaces(self) -> list[Namespace]:
        return self._list(Namespace, None)

    def namespace(self, namespace_id: UUID) -> Namespace:
        return self._get(Namespace, namespace_id)

    def create_namespace(self, namespace: Namespace) -> Namespace:
        return self._create(Namespace, namespace.to_json())

    @contextmanager
    def open_namespace(self, namespace_id: UUID) -> Iterator[OpenNamespace]:
        with self._open("Namespace", namespace_id) as handle:
            yield OpenNamespace(self._native, handle, namespace_id)

    def delete_namespace(self, namespace_id: UUID) -> None:
        self._native.call("HcnDeleteNamespace", namespace_id)

    def load_balancers(self) -> list[LoadBalancer]:
        return self._list(LoadBalancer, None)

    def load_balancer(self, balancer_id: UUID) -> LoadBalancer:
        return self._get(LoadBalancer, balancer_id)

    def create_load_balancer(self, balancer: LoadBalancer) -> LoadBalancer:
        return self._create(LoadBalancer, balancer.to_json())

    def delete_load_balancer(self, balancer_id: UUID) -> None:
        self._native.call("HcnDeleteLoadBalancer", balancer_id)

    @contextmanager
    def recording(self) -> Iterator[list[Exchange]]:
        """Collect the HNS calls that are made inside the block, with their replies."""
        self._native.exchanges = []
        try:
            yield self._native.exchanges
        finally:
            self._native.exchanges = None

    def _completed(self, network: Network) -> Network:
        """Some Windows builds show a network's management address only through v1."""
        kind = network.type.lower()
        lacks_address = kind in ("overlay", "l2bridge", "l2tunnel") and not network.provider_address
        if lacks_address or (kind == "overlay" and not network.router_mac):
            with suppress(NotFoundError):
                network.summary = self.v1.network(network.id)
        return network

    @contextmanager
    def _open(self, kind: str, object_id: UUID) -> Iterator[int]:
        handle = self._native.call(f"HcnOpen{kind}", object_id)
        try:
            yield handle
        finally:
            self._native.close(f"HcnOpen{kind}", handle)

    def _list(self, cls: type[_Object], name: str | None) -> list[_Object]:
        query = _SCHEMA if name is None else {**_SCHEMA, "Filter": _compact({"Name": name})}
        function = f"HcnEnumerate{cls.__name__}s"
        listing = self._native.call(function, json.dumps(query))
        listed, found = decode(function, "[]" if listing in ("", "null") else listing, list), []
        try:
            ids = [UUID(str(each)) for each in listed]
        except ValueError as error:
            raise unreadable(function, listing) from error
        for object_id in ids:
            with suppress(NotFoundError):  # Deleted since it was listed.
                found.append(self._get(cls, object_id))
        # Callers delete what this returns, and how strictly HNS's filter matches is unconfirmed.
        return [each for each in found if name is None or getattr(each, "name", None) == name]

    def _get(self, cls: type[_Object], object_id: UUID) -> _Object:
        with self._open(cls.__name__, object_id) as handle:
            return _query(self._native, cls, handle, object_id)

    def _create(self, cls: type[_Object], document: dict[str, Any], *parent: int) -> _Object:
        settings = json.dumps(document | _SCHEMA)
        handle = self._native.call(f"HcnCreate{cls.__name__}", *parent, NO_ID, settings)
        try:
            return _query(self._native, cls, handle, None)
        finally:
            self._native.close(f"HcnCreate{cls.__name__}", handle)

    def _modify_policies(
        self, kind: str, object_id: UUID, action: RequestType, policies: Iterable[Policy]
    ) -> None:
        request = _modify_request("Policy", action, {"Policies": [p.to_json() for p in policies]})
        with self._open(kind, object_id) as handle:
            self._native.call(f"HcnModify{kind}", handle, request)


def _query(native: Native, cls: type[_Object], handle: int, opened: UUID | None) -> _Object:
    """`opened` is the ID that the handle was opened by, and None for a new object."""
    function = f"HcnQuery{cls.__name__}Properties"
    reply = decode(function, native.call(function, handle, _QUERY), dict)
    found = cls.from_json(reply)
    if opened is None:
        require_id(function, found.id, reply)
    elif found.id == NO_ID:
        found.id = opened
    return found


def _compact(document: dict[str, Any]) -> str:
    return json.dumps(document, separators=(",", ":"))


def _modify_request(resource: str, action: RequestType, settings: dict[str, Any]) -> str:
    return json.dumps({"ResourceType": resource, "RequestType": action, "Settings": settings})
