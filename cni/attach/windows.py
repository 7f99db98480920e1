"""Attachments on Windows: an HNS endpoint in the sandbox's HCN namespace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from uuid import UUID

import hns
from cni.attach import windows_plan
from cni.cleanup import Step, attempt_all
from cni.config import Address
from cni.endpoint import Endpoint
from cni.errors import CniError, Code, ConfigError
from cni.request import Owner, Request
from cni.result import Result

_NETWORK_TYPES = {"bridge": ("L2Bridge", "L2Tunnel"), "overlay": ("Overlay",)}


class WindowsAttacher:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._client = request.hns_client or hns.Client()

    @contextmanager
    def site(self, endpoint: Endpoint) -> Iterator["_Site"]:
        namespace_id = _namespace_id(self._request)
        with _hns_errors(), ExitStack() as stack:
            network = self._network(endpoint)
            try:
                namespace = stack.enter_context(self._client.open_namespace(namespace_id))
            except hns.NotFoundError as error:
                message = f"CNI_NETNS {self._request.netns}: HNS has no such namespace"
                raise CniError(Code.INVALID_ENVIRONMENT, message) from error
            yield _Site(self._request, self._client, endpoint, network, namespace, namespace_id)

    def status(self, endpoint: Endpoint) -> set[Address]:
        with _hns_errors():
            return windows_plan.gateways(endpoint, self._network(endpoint))

    def detach(self) -> None:
        _remove_named(self._client, _endpoint_name(self._request))

    def sweep(self, keep: set[Owner]) -> None:
        suffix = f"_{self._request.network}"
        kept = {owner.container_id + suffix for owner in keep}
        with _hns_errors():
            networks = {network.id for network in self._client.networks(self._request.network)}
            attempt_all(
                partial(_remove_named, self._client, found.name)
                for found in self._client.endpoint_summaries()
                if found.network_id in networks and not found.is_remote
                if found.name.endswith(suffix) and found.name not in kept
            )

    def _network(self, endpoint: Endpoint) -> hns.Network:
        name, types = self._request.network, _NETWORK_TYPES[endpoint.kind]
        networks = self._client.networks(name)
        if not networks:
            message = f"HNS has no network named {name!r}"
            hint = "flanneld creates it; the config's name must be the same as its backend's"
            raise CniError(Code.TRY_AGAIN_LATER, message, hint)
        network = networks[0]
        if network.type.lower() not in map(str.lower, types):
            wanted = " or ".join(types)
            raise ConfigError(f"name: the HNS network {name!r} is {network.type}, not {wanted}")
        if endpoint.kind == "overlay" and network.provider_address is None:
            message = f"the HNS network {name!r} has no management address yet"
            raise CniError(Code.TRY_AGAIN_LATER, message)
        return network


class _Site:
    def __init__(
        self,
        request: Request,
        client: hns.Client,
        endpoint: Endpoint,
        network: hns.Network,
        namespace: hns.OpenNamespace,
        namespace_id: UUID,
    ) -> None:
        self._request, self._client, self._endpoint = request, client, endpoint
        self._network, self._namespace, self._namespace_id = network, namespace, namespace_id
        self._name = _endpoint_name(request)
        self._existing: hns.Endpoint | None = None
        self._name_is_on_another_network = False
        self.addresses_in_use: set[Address] = windows_plan.gateways(endpoint, network)
        for found in client.endpoint_summaries():
            if found.name != self._name:
                self.addresses_in_use.update(filter(None, (found.ipv4, found.ipv6)))
            elif found.network_id == network.id:
                self._existing = client.endpoint(_id(found))
            else:
                self._name_is_on_another_network = True
        self.is_attached = self._existing is not None

    def adopt(self) -> Result | None:
        if self._existing is None:
            return None
        if self._existing.namespace_id is None:
            self._namespace.add_endpoint(_id(self._existing))
        elif self._existing.namespace_id != self._namespace_id:
            message = f"CNI_NETNS {self._request.netns}: {self._name} is in another namespace"
            raise CniError(Code.INVALID_ENVIRONMENT, message, str(self._existing.namespace_id))
        return windows_plan.result(self._existing, self._network)

    def attach(self, addresses: Result, undo: list[Step]) -> Result:
        endpoint = self._supported(self._endpoint)
        wanted = windows_plan.make(self._request, self._name, endpoint, self._network, addresses)
        if self._name_is_on_another_network:
            _remove_named(self._client, self._name)
        # Creation can fail after the endpoint exists, so the undo goes by name.
        undo.append(partial(_remove_named, self._client, self._name))
        created = self._client.create_endpoint(wanted)
        result = windows_plan.result(created, self._network)
        if endpoint.loopback_dsr and not addresses.ips:  # HNS has only now chosen the address.
            policy = windows_plan.loopback_dsr(result.ips[0].address.ip)
            self._client.modify_endpoint(_id(created), "Add", [policy])
        self._namespace.add_endpoint(_id(created))
        return result

    def check(self, addresses: Result) -> None:
        if self._existing is None:
            raise CniError(Code.CHECK_FAILED, f"HNS has no endpoint {self._name} on the network")
        if self._existing.namespace_id != self._namespace_id:
            message = f"the endpoint {self._name} is not in the namespace {self._request.netns}"
            raise CniError(Code.CHECK_FAILED, message)
        expected = {ip.address.ip for ip in addresses.ips}
        for held in self._existing.ip_configs:
            if expected and held.address not in expected:
                message = f"the endpoint {self._name} has {held.address}, unlike prevResult"
                raise CniError(Code.CHECK_FAILED, message)

    def _supported(self, endpoint: Endpoint) -> Endpoint:
        if endpoint.loopback_dsr and not (version := self._client.version()).has_dsr:
            self._request.warn(f"loopbackDSR is skipped: HNS {version} does not have DSR")
            return endpoint._replace(loopback_dsr=False)
        return endpoint


@contextmanager
def _hns_errors() -> Iterator[None]:
    try:
        yield
    except hns.UnavailableError as error:
        raise CniError(Code.TRY_AGAIN_LATER, f"HNS is not answering: {error}") from error
    except hns.HnsError as error:
        raise CniError(Code.IO_FAILURE, str(error)) from error


def _namespace_id(request: Request) -> UUID:
    api_version = request.config["apiVersion"]
    if api_version.number(0, 2) == 1:
        message = "apiVersion: 1 (Docker) is not supported; use 2, or leave it out"
        raise CniError(Code.UNSUPPORTED_FIELD, message)
    try:
        return UUID(request.netns)
    except ValueError as error:
        message = f"CNI_NETNS {request.netns!r} is not the GUID of an HCN namespace"
        hint = "containerd passes one; Docker's sandboxes are not supported"
        raise CniError(Code.INVALID_ENVIRONMENT, message, hint) from error


def _endpoint_name(request: Request) -> str:
    return f"{request.owner.container_id}_{request.network}"


def _id(endpoint: hns.Endpoint | hns.EndpointSummary) -> UUID:
    if endpoint.id is None:
        raise CniError(Code.IO_FAILURE, f"HNS gave the endpoint {endpoint.name} no ID")
    return endpoint.id


def _remove_named(client: hns.Client, name: str) -> None:
    with _hns_errors():
        for endpoint in client.endpoints(name):
            if namespace_id := endpoint.namespace_id:
                with suppress(hns.NotFoundError), client.open_namespace(namespace_id) as namespace:
                    namespace.remove_endpoint(_id(endpoint))
            with suppress(hns.NotFoundError):
                client.delete_endpoint(_id(endpoint))
