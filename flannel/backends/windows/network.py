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
from flannel.backends.windows.host_routes import SavedRoutes
from flannel.errors import FlannelError, SetupError
from hns.schema import id_of

log = logging.getLogger(__name__)

ON_THE_HOSTS_LINK = ("overlay", "l2bridge", "l2tunnel", "transparent")
_OUTAGE_SECONDS = 60
_REMEDY = "drain the node, stop kube-proxy and delete the network"


class NetworkMaker(Protocol):
    """How a backend describes and creates its HNS network."""

    def wanted(self, subnet: Prefix, adapter: str) -> hns.Network: ...

    def check_version(self) -> None: ...

    def create(self, network: hns.Network) -> None: ...


class NodeNetwork:
    """Keeps the node's one HNS network in being, and the host's routes across its creation."""

    def __init__(
        self,
        name: str,
        client: hns.Client,
        maker: NetworkMaker,
        saved_routes: SavedRoutes,
        on_link_back: Callable[[], None],
        is_kube_proxys: Callable[[hns.EndpointSummary], bool],
    ) -> None:
        self._name, self._client, self._maker = name, client, maker
        self._saved_routes, self._on_link_back = saved_routes, on_link_back
        self._is_kube_proxys = is_kube_proxys
        self._link: tuple[UUID | None, int] | None = None
        self._was_cut = False
        self._stranded_since: float | None = None
        self.writes = 0

    def ensure(self, address: Address, subnet: Prefix) -> tuple[hns.Network, hns.Adapter]:
        """The network and the host's adapter on it. Raises until both are there; call again."""
        self._saved_routes.restore()
        network = self._adopt(address, subnet) or self._create(address, subnet)
        management = network.provider_address
        adapter = self._client.host.adapter_with(management) if management else None
        if not management or not adapter:
            self._was_cut = True
            self._replace_if_stranded(network, address)
            lack = f"no adapter has {management}" if management else "it has no management address"
            raise FlannelError(f"waiting for HNS to bring up the network {self._name}: {lack}")
        self._saved_routes.settle(adapter, management)
        link = (network.id, adapter.ifindex)
        if link != self._link and management != address:
            log.warning("%s is bound to %s, but peers send to %s", self._name, management, address)
        if self._was_cut or self._link not in (None, link):
            log.info("the host is on %s (index %d)", adapter.name, adapter.ifindex)
            self._on_link_back()
        self._link, self._was_cut, self._stranded_since = link, False, None
        return network, adapter

    def _adopt(self, address: Address, subnet: Prefix) -> hns.Network | None:
        wanted, found = self._maker.wanted(subnet, ""), self._client.networks(self._name)
        if match := next((network for network in found if _matches(network, wanted)), None):
            return match
        for network in found:
            self._delete_if_unused(network, address, f"{_shown(network)}, not {_shown(wanted)}")
        return None

    def _replace_if_stranded(self, network: hns.Network, address: Address) -> None:
        """A network that outlived a change of the node's address may keep the old one."""
        if network.provider_address in (None, address):
            self._stranded_since = None
            return
        self._stranded_since = self._stranded_since or time.monotonic()
        if time.monotonic() - self._stranded_since > _OUTAGE_SECONDS:
            problem = f"bound to {network.provider_address}, and this node has {address}"
            self._delete_if_unused(network, address, problem)
            self._stranded_since = None

    def _delete_if_unused(self, network: hns.Network, address: Address, problem: str) -> None:
        mismatch = f"the HNS network {self._name} is {problem}"
        if live := self._live_endpoints(network):
            raise SetupError(f"{mismatch}; it has {live} endpoints, so {_REMEDY}")
        self._maker.check_version()
        self._before_cut(address)
        log.warning("%s; replacing it", mismatch)
        self._client.delete_network(id_of(network))

    def _create(self, address: Address, subnet: Prefix) -> hns.Network:
        self._maker.check_version()
        for other in self._client.networks():  # As after a change of VNI, which changes the name.
            prefixes = [each.prefix for each in other.subnets if each.prefix]
            if any(covers(each, subnet) or covers(subnet, each) for each in prefixes):
                clash = f"the HNS network {other.name} is {_shown(other)}"
                raise SetupError(
                    f"{clash}, which overlaps {subnet}; if it is no longer used, {_REMEDY}"
                )
        adapter = self._before_cut(address)
        log.info("creating the HNS network %s for %s on %s", self._name, subnet, adapter.name)
        self._maker.create(self._maker.wanted(subnet, adapter.name))
        self.writes += 1
        for network in self._client.networks(self._name):
            return network
        raise FlannelError(f"HNS created the network {self._name}, and does not list it")

    def _before_cut(self, address: Address) -> hns.Adapter:
        adapter = self._client.host.adapter_with(address)
        if adapter is None:
            raise FlannelError(f"waiting for an adapter to have this node's address, {address}")
        self._saved_routes.save(adapter, address)
        self._was_cut = True
        return adapter

    def _live_endpoints(self, network: hns.Network) -> int:
        return sum(
            each.network_id == network.id and each.name != gateway_name(self._name)
            for each in self._client.endpoint_summaries()
            if not each.is_remote and not self._is_kube_proxys(each)
        )


def described(
    name: str, network_type: str, subnet: Prefix, adapter: str, *policies: hns.Policy
) -> hns.Network:
    """A network with one subnet, whose policies these are."""
    pods = hns.Subnet(prefix=subnet, routes=[hns.Route.default(subnet[1])], policies=[*policies])
    return hns.Network(
        name=name,
        type=network_type,
        ipams=[hns.Ipam(subnets=[pods])],
        policies=[hns.policy("NetAdapterName", NetworkAdapterName=adapter)],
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
