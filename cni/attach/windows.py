"""Attachments on Windows: an HNS endpoint in the pod's sandbox."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import hns
from cni.attach import Site, windows_check, windows_nat, windows_plan, windows_sandbox
from cni.attach.windows_sandbox import Sandbox
from cni.cleanup import Step, attempt_all
from cni.config import Address
from cni.endpoint import Endpoint, covers
from cni.errors import CniError, Code, ConfigError
from cni.request import Owner, Request
from cni.result import Result
from hns.listing import EndpointListing

DEBUG_VARIABLE = "PYFLANNEL_HNS_DEBUG"

_NETWORK_TYPES = {"bridge": ("L2Bridge", "L2Tunnel"), "overlay": ("Overlay",)}


class WindowsAttacher:
    """Attaches pods to an HNS network and detaches them, for one CNI call."""

    def __init__(self, request: Request) -> None:
        self._request = request
        is_debugging = request.env.get(DEBUG_VARIABLE, "").lower() in ("1", "true")
        trace = request.log.append if is_debugging else None
        self._client = request.hns_client or hns.Client(trace=trace)

    @contextmanager
    def site(self, endpoint: Endpoint) -> Iterator["_Site"]:
        with hns_errors(), windows_sandbox.opened(self._request, self._client) as sandbox:
            yield _Site(self._request, self._client, endpoint, self._network(endpoint), sandbox)

    def status(self, endpoint: Endpoint) -> set[Address]:
        with hns_errors():
            return windows_plan.gateways(endpoint, self._network(endpoint))

    def addresses_in_use(self, reserved: Collection[Owner]) -> set[Address]:
        with hns_errors():
            return EndpointListing(self._client.v1).addresses()

    def detach(self) -> None:
        with hns_errors():
            windows_sandbox.leave(self._request, self._client, _endpoint_name(self._request))

    def sweep(self, keep: set[Owner]) -> set[Address]:
        suffix = f"_{self._request.network}"
        kept = {owner.container_id + suffix for owner in keep}
        with hns_errors():
            networks = {network.id for network in self._client.networks(self._request.network)}
            listing = EndpointListing(self._client.v1)
            ours = (found for found in listing.local() if found.network_id in networks)
        stale = [found for found in ours if found.name.endswith(suffix) and found.name not in kept]
        attempt_all(partial(self._remove, found) for found in stale)
        return self.addresses_in_use(()) if stale else listing.addresses()

    def _remove(self, found: hns.EndpointSummary) -> None:
        with hns_errors():
            windows_sandbox.remove(self._client, found.id)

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
        is_flannels = self._request.leased_subnet is not None
        if (endpoint.kind == "overlay" or is_flannels) and network.provider_address is None:
            message = f"the HNS network {name!r} has no management address yet"
            raise CniError(Code.TRY_AGAIN_LATER, message)
        # subnet.env survives a reboot, and so may describe an earlier lease.
        leased, held = self._request.leased_subnet, [s.prefix for s in network.subnets if s.prefix]
        if leased and not any(covers(prefix, leased) for prefix in held):
            message = f"subnet.env has {leased}, and the HNS network {', '.join(map(str, held))}"
            raise CniError(Code.TRY_AGAIN_LATER, message, "flanneld brings the two into line")
        return network


class _Site(Site):
    """One attachment during ADD or CHECK, with its HNS network, sandbox and endpoint."""

    def __init__(
        self,
        request: Request,
        client: hns.Client,
        endpoint: Endpoint,
        network: hns.Network,
        sandbox: Sandbox,
    ) -> None:
        self._request, self._client, self._endpoint = request, client, endpoint
        self._network, self._sandbox = network, sandbox
        self._name = _endpoint_name(request)
        self._listing = EndpointListing(client.v1)
        own = [each for each in self._listing.named(self._name) if each.network_id == network.id]
        self._existing = sandbox.read(own[-1]) if own else None
        self.is_attached = self._existing is not None

    def addresses_of_others(self, reserved: Collection[Owner]) -> set[Address]:
        """The addresses that were in use when this call began.

        One listing is enough: HNS itself refuses an address that another ADD has taken since.
        """
        return self._in_use

    @cached_property
    def _in_use(self) -> set[Address]:
        # None of them is the pod's own: a pod that has an endpoint is adopted, and needs no IPAM.
        return self._listing.addresses() | windows_plan.gateways(self._endpoint, self._network)

    def adopt(self) -> Result | None:
        if self._existing is None and self._request.is_workload:
            message = f"CNI_NETNS {self._request.netns}: that sandbox has no endpoint {self._name}"
            raise CniError(Code.INVALID_ENVIRONMENT, message)
        if self._existing is None:
            return None
        if not self._sandbox.holds(self._existing):
            self._sandbox.join(self._existing)
        return self._result(self._existing)

    def attach(self, addresses: Result, undo: list[Step]) -> Result:
        request, client = self._request, self._client
        addresses = windows_plan.usable(request, self._endpoint, self._network, addresses)
        endpoint = self._with_live_provider(self._supported(self._endpoint, addresses))
        wanted = windows_plan.make(request, self._name, endpoint, self._network, addresses)
        wanted = self._sandbox.fit(wanted)
        # Creation can fail after the endpoint exists, so the undo goes by name.
        undo.append(partial(windows_sandbox.leave, request, client, self._name))
        created = self._sandbox.create(wanted)
        result = self._result(created)
        if endpoint.loopback_dsr and not addresses.ips:  # HNS has only now chosen the address.
            policy = windows_plan.loopback_dsr(result.ips[0].address.ip)
            client.modify_endpoint(created.id, "Add", [policy])
        self._sandbox.join(created)
        return result

    def check(self, addresses: Result) -> None:
        if self._existing is None:
            raise CniError(Code.CHECK_FAILED, f"HNS has no endpoint {self._name} on the network")
        if not self._sandbox.holds(self._existing):
            message = f"the endpoint {self._name} is not in the namespace {self._request.netns}"
            raise CniError(Code.CHECK_FAILED, message)
        if changed := next(windows_check.changes(self._result(self._existing), addresses), None):
            message = f"the endpoint {self._name} has {changed}, unlike prevResult"
            raise CniError(Code.CHECK_FAILED, message)
        policies = self._client.endpoint(self._existing.id).policies
        own = [ip.address for ip in self._result(self._existing).ips]
        if difference := windows_nat.difference(policies, self._endpoint, own):
            message = f"the endpoint {self._name} has old NAT exceptions: its list {difference}"
            hint = "flanneld updates the list; if HNS refuses that, delete the pod"
            raise CniError(Code.CHECK_FAILED, message, hint)

    def _result(self, endpoint: hns.Endpoint) -> Result:
        ifname = self._request.owner.ifname if self._endpoint.port.reports_ifname else None
        return windows_plan.result(endpoint, self._network, ifname)

    def _supported(self, endpoint: Endpoint, addresses: Result) -> Endpoint:
        has_ipv6 = any(ip.address.version == 6 for ip in addresses.ips)
        if not has_ipv6 and not endpoint.loopback_dsr:
            return endpoint
        version = self._client.version()
        if has_ipv6 and not version.supports("DualStack"):
            message = f"IPv6 needs HNS 11.10 (Windows Server 2022) or later, not {version}"
            raise CniError(Code.UNSUPPORTED_FIELD, message)
        if endpoint.loopback_dsr and not version.supports("DSR"):
            self._request.warn(f"loopbackDSR is skipped: HNS {version} does not have DSR")
            return endpoint._replace(loopback_dsr=False)
        return endpoint

    def _with_live_provider(self, endpoint: Endpoint) -> Endpoint:
        """Replace a provider address that the node no longer has with the HNS network's.

        Installers write the node's address into the conflist, where it stays after the node moves.
        """
        actual = self._network.provider_address
        if actual is None:
            return endpoint
        addresses = []
        for written in endpoint.provider_addresses:
            if written != actual and not self._client.host.adapter_with(written):
                self._request.warn(f"ProviderAddress {written} is not this node's; using {actual}")
                written = actual
            elif written != actual and endpoint.kind == "overlay":
                self._request.warn(f"ProviderAddress is {written}, but HNS has {actual}")
            addresses.append(written)
        if endpoint.kind == "overlay":
            addresses.append(actual)
        return endpoint._replace(provider_addresses=list(dict.fromkeys(addresses)))


@contextmanager
def hns_errors() -> Iterator[None]:
    try:
        yield
    except hns.UnavailableError as error:
        raise CniError(Code.TRY_AGAIN_LATER, f"HNS is not answering: {error}") from error
    except hns.HnsError as error:
        raise CniError(Code.IO_FAILURE, str(error)) from error


def _endpoint_name(request: Request) -> str:
    return f"{request.sandbox_id}_{request.network}"
