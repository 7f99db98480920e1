"""Windows's two sandboxes: containerd's HCN namespace (v2), and Docker's container (v1)."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Protocol
from uuid import UUID

import hns
from cni.errors import CniError, Code
from cni.request import Request
from hns.listing import EndpointListing
from hns.v1 import endpoint_document


class Sandbox(Protocol):
    """What holds a pod's endpoint, and the HNS API that goes with it."""

    def read(self, found: hns.EndpointSummary) -> hns.Endpoint: ...

    def fit(self, wanted: hns.Endpoint) -> hns.Endpoint:
        """The endpoint as this API can create it. Raises if it cannot."""

    def create(self, wanted: hns.Endpoint) -> hns.Endpoint: ...
    def holds(self, endpoint: hns.Endpoint) -> bool: ...
    def join(self, endpoint: hns.Endpoint) -> None: ...


@contextmanager
def opened(request: Request, client: hns.Client) -> Iterator[Sandbox]:
    api_version = request.config["apiVersion"].number(0, 2)
    if _is_dockers(request) and api_version != 2:
        yield _Container(request, client)
        return
    if api_version == 1:
        hint = "leave apiVersion out, and the API follows from CNI_NETNS"
        raise _bad_netns(request, "apiVersion 1 needs Docker's none or container:<id>", hint)
    try:
        namespace_id = UUID(request.netns)
    except ValueError as error:
        hint = "Docker's none and container:<id> work too, unless apiVersion is 2"
        raise _bad_netns(request, "not the GUID of an HCN namespace", hint) from error
    with ExitStack() as stack:
        try:
            namespace = stack.enter_context(client.open_namespace(namespace_id))
        except hns.NotFoundError as error:
            raise _bad_netns(request, "HNS has no such namespace") from error
        if namespace.read().is_hosts_own and not request.allows_nodes_netns:
            raise _bad_netns(request, "it is the node's own")
        yield _Namespace(request, client, namespace, namespace_id)


def leave(request: Request, client: hns.Client, name: str) -> None:
    """Remove the endpoint; a workload container only lets go of its sandbox's.

    Names are not unique in HNS, so only an endpoint on the request's network counts.
    """
    networks = {network.id for network in client.networks(request.network)}
    if not _is_dockers(request):
        for endpoint in client.endpoints(name):
            if endpoint.network_id in networks:
                _remove(client, endpoint, request.warn)
        return
    container = request.owner.container_id
    for found in EndpointListing(client.v1).named(name):
        if found.network_id not in networks:
            continue
        if container in found.containers:
            detach = client.v1.detach_container if request.is_workload else client.v1.hot_detach
            try:
                detach(found.id, container)
            except hns.UnavailableError:
                raise
            except hns.HnsError as error:  # As for a container that has stopped.
                request.warn(f"{container} was not detached: {error}")
        if not request.is_workload:
            with suppress(hns.NotFoundError):
                client.v1.delete_endpoint(found.id)


def remove(client: hns.Client, endpoint_id: UUID) -> None:
    with suppress(hns.NotFoundError):
        _remove(client, client.endpoint(endpoint_id), lambda warning: None)


def _remove(client: hns.Client, endpoint: hns.Endpoint, warn: Callable[[str], None]) -> None:
    if namespace_id := endpoint.namespace_id:
        try:
            with suppress(hns.NotFoundError), client.open_namespace(namespace_id) as namespace:
                namespace.remove_endpoint(endpoint.id)
        except hns.UnavailableError:
            raise
        except hns.HnsError as error:  # As for a sandbox whose switch port has gone.
            warn(f"{endpoint.name} was not taken out of its namespace: {error}")
    with suppress(hns.NotFoundError):
        client.delete_endpoint(endpoint.id)


class _Namespace:
    """containerd's sandbox: an HCN namespace, used through the v2 API."""

    def __init__(
        self, request: Request, client: hns.Client, namespace: hns.OpenNamespace, guid: UUID
    ) -> None:
        self._request, self._client, self._namespace, self._id = request, client, namespace, guid

    def read(self, found: hns.EndpointSummary) -> hns.Endpoint:
        return self._client.endpoint(found.id)

    def fit(self, wanted: hns.Endpoint) -> hns.Endpoint:
        return wanted

    def create(self, wanted: hns.Endpoint) -> hns.Endpoint:
        return self._client.create_endpoint(wanted)

    def holds(self, endpoint: hns.Endpoint) -> bool:
        return endpoint.namespace_id == self._id

    def join(self, endpoint: hns.Endpoint) -> None:
        if other := endpoint.namespace_id:
            raise _bad_netns(self._request, f"{endpoint.name} is in another namespace", str(other))
        self._namespace.add_endpoint(endpoint.id)


class _Container:
    """Docker's sandbox: a container, used through the v1 API."""

    def __init__(self, request: Request, client: hns.Client) -> None:
        self._request, self._client = request, client
        self._container = request.owner.container_id
        self._found: hns.EndpointSummary | None = None

    def read(self, found: hns.EndpointSummary) -> hns.Endpoint:
        self._found = found
        return found.as_endpoint()

    def fit(self, wanted: hns.Endpoint) -> hns.Endpoint:
        # Not refused: kubelet gives every pod ndots, which Windows's resolver does not read.
        if wanted.dns and wanted.dns.options:
            self._request.warn(f"HNS's v1 API has no DNS options: {' '.join(wanted.dns.options)}")
            wanted = replace(wanted, dns=replace(wanted.dns, options=[]))
        try:
            endpoint_document(wanted)
        except ValueError as error:
            raise CniError(Code.UNSUPPORTED_FIELD, f"{error}, and Docker uses v1") from error
        return wanted

    def create(self, wanted: hns.Endpoint) -> hns.Endpoint:
        return self._client.v1.create_endpoint(wanted).as_endpoint()

    def holds(self, endpoint: hns.Endpoint) -> bool:
        return self._found is not None and self._container in self._found.containers

    def join(self, endpoint: hns.Endpoint) -> None:
        try:
            self._client.v1.hot_attach(endpoint.id, self._container)
        except hns.NotFoundError as error:
            message = f"CNI_CONTAINERID {self._container}: no such container is running"
            if self._found is None:
                raise CniError(Code.INVALID_ENVIRONMENT, message, str(error)) from error
            # Docker's shim asks for a pod's address with ADD, also once it has stopped.
            self._request.warn(message)


def _is_dockers(request: Request) -> bool:
    return request.netns == "none" or request.is_workload


def _bad_netns(request: Request, problem: str, details: str = "") -> CniError:
    return CniError(Code.INVALID_ENVIRONMENT, f"CNI_NETNS {request.netns}: {problem}", details)
