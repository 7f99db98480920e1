"""The node's HNS network: adopted, replaced or created, and then waited for.

The first such network builds a virtual switch, and deleting the last takes it down. Either cuts
the host off for up to 25 s, moves its address to another adapter, and can lose its routes.
"""

import logging
import time
from collections.abc import Callable
from typing import Protocol
from uuid import UUID

import hns
from cni.config import Address, Prefix
from cni.endpoint import covers
from flannel.backends.underlay import Underlay
from flannel.backends.windows.host_link import HostLink
from flannel.errors import FlannelError, SetupError
from hns.listing import EndpointListing

log = logging.getLogger(__name__)

ON_THE_HOSTS_LINK = ("overlay", "l2bridge", "l2tunnel", "transparent")
_OUTAGE_SECONDS, _LONGEST_PATIENCE = 60, 3600
_REMEDY = "drain the node, stop kube-proxy and delete the network"


class NotUpError(FlannelError):
    """The network exists, but lacks a part that HNS should bring up."""


class NetworkMaker(Protocol):
    """How a backend describes, creates and completes its HNS network."""

    def wanted(self, subnet: Prefix, adapter: str) -> hns.Network: ...

    def check_version(self) -> None: ...

    def create(self, network: hns.Network, mac: bytes | None) -> None:
        """Create the network, with the router MAC `mac` if HNS lets us choose."""

    def prepare(self, network: hns.Network, adapter: hns.Adapter, subnet: Prefix) -> bytes:
        """Finish setting up a network that exists. Returns the MAC to publish, if any."""


class NodeNetwork:
    """Keeps the node's one HNS network in being, and the host's link across its creation."""

    def __init__(
        self,
        name: str,
        client: hns.Client,
        maker: NetworkMaker,
        link: HostLink,
        on_link_back: Callable[[], None],
        is_kube_proxys: Callable[[hns.EndpointSummary], bool],
    ) -> None:
        self._name, self._client, self._maker = name, client, maker
        self._host_link, self._on_link_back = link, on_link_back
        self._is_kube_proxys = is_kube_proxys
        self._link: tuple[UUID | None, int] | None = None
        self._was_cut = False
        self._down_since: float | None = None
        self._patience = _OUTAGE_SECONDS
        self.writes = 0

    def ensure(
        self, underlay: Underlay, subnet: Prefix, mac: bytes | None
    ) -> tuple[hns.Network, bytes]:
        """The network, and its MAC to publish. Raises until the network works; call again."""
        address = underlay.address
        self._host_link.repair()
        network = self._adopt(address, subnet) or self._create(address, subnet, mac)
        try:
            published = self._maker.prepare(network, self._adapter(network, underlay), subnet)
        except NotUpError as error:
            self._replace_if_down_for_long(network, address, error)
            raise
        self._down_since, self._patience = None, _OUTAGE_SECONDS
        return network, published

    def _adapter(self, network: hns.Network, underlay: Underlay) -> hns.Adapter:
        """The host's adapter on the network."""
        management, address = network.provider_address, underlay.address
        adapter = self._client.host.adapter_with(management) if management else None
        if not management or not adapter:
            self._was_cut = True
            lack = f"no adapter has {management}" if management else "it has no management address"
            raise NotUpError(f"waiting for HNS to bring up the network {self._name}: {lack}")
        self._host_link.settle(adapter, management)
        link = (network.id, adapter.ifindex)
        if link != self._link and management != address:
            log.warning("%s is bound to %s, but peers send to %s", self._name, management, address)
        if self._was_cut or self._link not in (None, link):
            log.info("the host is on %s (index %d)", adapter.name, adapter.ifindex)
            self._on_link_back()
        self._link, self._was_cut = link, False
        # The pods' MTU follows from the underlay's, which was read before this repair.
        if self._host_link.has_put_back_mtu:
            now = self._client.host.adapter_with(address)
            if now and now.mtu != underlay.mtu:
                raise FlannelError(f"the MTU of {now.name} has only just been put back")
        return adapter

    def _adopt(self, address: Address, subnet: Prefix) -> hns.Network | None:
        wanted, found = self._maker.wanted(subnet, ""), self._client.networks(self._name)
        if match := next((network for network in found if _matches(network, wanted)), None):
            return match
        for network in found:
            self._delete_if_unused(network, address, f"{_shown(network)}, not {_shown(wanted)}")
        return None

    def _replace_if_down_for_long(
        self, network: hns.Network, address: Address, error: NotUpError
    ) -> None:
        """A reboot can leave a network without its switch, and a new address can strand it."""
        self._down_since = self._down_since or time.monotonic()
        if time.monotonic() - self._down_since > self._patience:
            problem = f"still down after {self._patience} s ({error})"
            self._delete_if_unused(network, address, problem)
            # An HNS that is merely slow must get the time that it needs in the end.
            self._down_since, self._patience = None, min(2 * self._patience, _LONGEST_PATIENCE)

    def _delete_if_unused(self, network: hns.Network, address: Address, problem: str) -> None:
        mismatch = f"the HNS network {self._name} is {problem}"
        if live := self._live_endpoints(network):
            raise SetupError(f"{mismatch}; it has {live} endpoints, so {_REMEDY}")
        self._maker.check_version()
        self._host_link.routes.save(self._before_cut(address), address)
        log.warning("%s; replacing it", mismatch)
        self._client.delete_network(network.id)

    def _create(self, address: Address, subnet: Prefix, mac: bytes | None) -> hns.Network:
        self._maker.check_version()
        others = self._client.networks()
        for other in others:  # As after a change of VNI, which changes the name.
            prefixes = [each.prefix for each in other.subnets if each.prefix]
            if any(covers(each, subnet) or covers(subnet, each) for each in prefixes):
                clash = f"the HNS network {other.name} is {_shown(other)}"
                raise SetupError(
                    f"{clash}, which overlaps {subnet}; if it is no longer used, {_REMEDY}"
                )
        adapter = self._before_cut(address)
        wanted = self._maker.wanted(subnet, name_for_hns(adapter, others))
        with self._host_link.creating(self._name, adapter, address):
            log.info("creating the HNS network %s for %s on %s", self._name, subnet, adapter.name)
            self._maker.create(wanted, mac)
        self.writes += 1
        for network in self._client.networks(self._name):
            return network
        raise FlannelError(f"HNS created the network {self._name}, and does not list it")

    def _before_cut(self, address: Address) -> hns.Adapter:
        adapter = self._client.host.adapter_with(address)
        if adapter is None:
            raise FlannelError(f"waiting for an adapter to have this node's address, {address}")
        self._was_cut = True
        return adapter

    def _live_endpoints(self, network: hns.Network) -> int:
        return sum(
            not self._has_lost_its_sandbox(each)
            for each in EndpointListing(self._client.v1).local()
            if each.network_id == network.id and each.name != gateway_name(self._name)
            if not self._is_kube_proxys(each)
        )

    def _has_lost_its_sandbox(self, endpoint: hns.EndpointSummary) -> bool:
        """A persistent network keeps the endpoints of pods that a reboot has ended."""
        try:
            if namespace_id := self._client.endpoint(endpoint.id).namespace_id:
                self._client.namespace(namespace_id)
        except hns.NotFoundError:
            return True
        return False


def name_for_hns(adapter: hns.Adapter, networks: list[hns.Network]) -> str:
    """The adapter's name for a new network. Empty for a virtual adapter, which HNS refuses."""
    on_switches = [each for each in networks if each.type.lower() in ON_THE_HOSTS_LINK]
    # An operator may have renamed it. Without a name, HNS uses the switch that exists.
    is_bound = any(each.provider_address in adapter.addresses for each in on_switches)
    return "" if is_bound or adapter.name.startswith("vEthernet") else adapter.name


def described(
    name: str, network_type: str, subnet: Prefix, adapter: str, *policies: hns.Policy
) -> hns.Network:
    """A network with one subnet, whose policies these are. `adapter` may be empty."""
    pods = hns.Subnet(prefix=subnet, routes=[hns.Route.default(subnet[1])], policies=[*policies])
    return hns.Network(
        name=name,
        type=network_type,
        ipams=[hns.Ipam(subnets=[pods])],
        policies=[hns.policy("NetAdapterName", NetworkAdapterName=adapter)] if adapter else [],
    )


def gateway_name(network: str) -> str:
    return f"{network}_ep"


def _matches(network: hns.Network, wanted: hns.Network) -> bool:
    (pods,) = wanted.subnets
    return network.type.lower() == wanted.type.lower() and any(
        held.prefix == pods.prefix and held.gateway == pods.gateway and held.vni in (None, pods.vni)
        for held in network.subnets
    )


def _shown(network: hns.Network) -> str:
    subnets = (
        f"{each.prefix} via {each.gateway}" + (f", VNI {each.vni}" if each.vni else "")
        for each in network.subnets
    )
    return f"{network.type} ({'; '.join(subnets)})"
