"""VXLAN through HNS: an Overlay network, with one RemoteSubnetRoute policy for each peer."""

import logging
from collections.abc import Iterable
from ipaddress import IPv4Network
from uuid import UUID

import hns
from cni.config import Field
from cni.errors import CniError
from flannel.errors import FlannelError, SetupError, check_writes
from flannel.lease import parse_mac
from flannel.netconf import NetConf
from flannel.reading import ipv4_address, ipv4_subnet
from flannel.underlay import Underlay
from hns.client import RequestType
from vxlan.peers import Peer

log = logging.getLogger(__name__)

_NON_PERSISTENT = 8
_ROUTE = "RemoteSubnetRoute"


class WindowsBackend:
    def __init__(self, config: NetConf, client: hns.Client) -> None:
        self._config, self._client = config, client
        self._network = hns.Network()
        self._refused_host_route: UUID | None = None

    def prepare(
        self, underlay: Underlay, subnet: IPv4Network, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        """HNS chooses the MAC, whatever is asked."""
        self._network = network = self._adopt(subnet) or self._create(subnet, underlay.name)
        if not network.provider_address or not network.router_mac:
            raise FlannelError(f"waiting for HNS to bring up the network {network.name}")
        if not network.policies_of("HostRoute") and self._refused_host_route != network.id:
            for failure in self._modify("Add", [hns.Policy("HostRoute")]):
                log.warning("the host may not reach pods: HNS refused HostRoute: %s", failure)
                self._refused_host_route = network.id
        return parse_mac(Field(network.router_mac, "DrMacAddress"))

    def sync(self, peers: list[Peer]) -> int:
        missing, stale = set(peers), []
        for policy in self._network.policies_of(_ROUTE):
            if (peer := self._peer_in(policy)) in missing:
                missing.remove(peer)
            else:
                stale.append(policy)
        failures = self._modify("Remove", stale)
        failures += self._modify("Add", map(self._policy_for, sorted(missing)))
        writes = len(stale) + len(missing)
        check_writes(writes, failures)
        return writes

    def _adopt(self, subnet: IPv4Network) -> hns.Network | None:
        for network in self._client.networks(self._config.name):
            if network.type.lower() == "overlay" and any(
                held.prefix == subnet and held.vni in (None, self._config.vni)
                for held in network.subnets
            ):
                return network
            self._delete_if_unused(network, subnet)
        return None

    def _delete_if_unused(self, network: hns.Network, subnet: IPv4Network) -> None:
        held = ", ".join(f"{each.prefix}, VNI {each.vni}" for each in network.subnets)
        mismatch = (
            f"the HNS network {network.name} is {network.type} ({held}), "
            f"and this node needs Overlay ({subnet}, VNI {self._config.vni})"
        )
        summaries = self._client.endpoint_summaries()
        if live := sum(each.network_id == network.id and not each.is_remote for each in summaries):
            raise SetupError(
                f"{mismatch}; it has {live} endpoints, so drain the node and delete it"
            )
        log.warning("%s; replacing it", mismatch)
        self._client.delete_network(_id(network))

    def _create(self, subnet: IPv4Network, adapter: str) -> hns.Network:
        if not (version := self._client.version()).has_remote_subnets:
            raise SetupError(f"VXLAN needs HNS 9.2 (Windows Server 2019) or later, not {version}")
        pods = hns.Subnet(
            prefix=subnet,
            routes=[hns.Route(next_hop=subnet[1], destination=IPv4Network("0.0.0.0/0"))],
            policies=[hns.Policy("VSID", {"IsolationId": self._config.vni})],
        )
        network = hns.Network(
            name=self._config.name,
            type="Overlay",
            flags=_NON_PERSISTENT,
            ipams=[hns.Ipam(subnets=[pods])],
            policies=[hns.Policy("NetAdapterName", {"NetworkAdapterName": adapter})],
        )
        log.info("creating the HNS network %s for %s", network.name, subnet)
        return self._client.create_network(network)

    def _modify(self, action: RequestType, policies: Iterable[hns.Policy]) -> list[str]:
        """One policy a request, as upstream sends them, so that a refusal stops no other."""
        failures = []
        for policy in policies:
            try:
                self._client.modify_network(_id(self._network), action, [policy])
            except hns.UnavailableError:
                raise
            except hns.HnsError as error:
                failures.append(f"{action} {policy.settings.get('DestinationPrefix', '')}: {error}")
        return failures

    def _policy_for(self, peer: Peer) -> hns.Policy:
        settings = {
            "DestinationPrefix": str(peer.subnet),
            "IsolationId": self._config.vni,
            "ProviderAddress": str(peer.public_ip),
            "DistributedRouterMacAddress": peer.mac.hex(":"),
        }
        return hns.Policy(_ROUTE, settings)

    def _peer_in(self, policy: hns.Policy) -> Peer | None:
        """Compared as values, since HNS may spell a MAC its own way."""
        settings = Field(policy.settings)
        try:
            peer = Peer(
                ipv4_subnet(settings["DestinationPrefix"]),
                ipv4_address(settings["ProviderAddress"]),
                parse_mac(settings["DistributedRouterMacAddress"]),
            )
        except CniError:
            return None
        return peer if settings["IsolationId"].value == self._config.vni else None


def _id(network: hns.Network) -> UUID:
    if network.id is None:
        raise FlannelError(f"HNS gave the network {network.name} no ID")
    return network.id
