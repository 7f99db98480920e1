"""VXLAN through HNS: an Overlay network, with one RemoteSubnetRoute policy for each peer."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import hns
from cni.config import Field, Prefix
from cni.errors import CniError
from flannel.backends.windows.leased_subnets import LeasedSubnets
from flannel.backends.windows.network import NotUpError, described
from flannel.backends.windows.reservations import Reservations
from flannel.errors import SetupError, check_writes
from flannel.inputs.reading import ipv4_address
from flannel.model.mac import parse_mac
from flannel.model.netconf.vxlan import Vxlan
from flannel.model.options import Options
from hns.client import RequestType
from vxlan.peers import Peer

log = logging.getLogger(__name__)

NON_PERSISTENT = 8
_ROUTE = "RemoteSubnetRoute"
_BATCH_SIZE = 500
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600


class Overlay:
    """The Overlay network and its policies, which are sent in batches while HNS takes them."""

    def __init__(
        self, config: Vxlan, client: hns.Client, leased: LeasedSubnets, options: Options
    ) -> None:
        self._config, self._client, self._may_batch = (
            config,
            client,
            not options.hns_single_policies,
        )
        self._batch_again_at, self._pause = 0.0, _FIRST_PAUSE_SECONDS
        self._network = hns.Network()
        self._host_route_refusals: list[str] = []
        self.writes = 0

    @staticmethod
    def held_peers(config: Vxlan, client: hns.Client) -> set[Peer]:
        networks = client.networks(config.name)
        routes = (each for network in networks for each in network.policies_of(_ROUTE))
        return {peer for route in routes if (peer := peer_in(route, config.vni))}

    def wanted(self, subnet: Prefix, adapter: str) -> hns.Network:
        vsid = hns.policy("VSID", IsolationId=self._config.vni)
        network = described(self._config.name, "Overlay", subnet, adapter, vsid)
        return replace(network, flags=NON_PERSISTENT)

    def check_version(self) -> None:
        if not (version := self._client.version()).supports(_ROUTE):
            raise SetupError(f"VXLAN needs HNS 9.2 (Windows Server 2019) or later, not {version}")

    def create(self, network: hns.Network, mac: bytes | None) -> None:
        create_overlay(self._client, network, mac)

    def prepare(self, network: hns.Network, adapter: hns.Adapter, subnet: Prefix) -> bytes:
        self._network = network
        if not network.router_mac:
            raise NotUpError(f"waiting for HNS to give the network {network.name} its MAC")
        if not network.policies_of("HostRoute"):
            refusals = self._send_singly("Add", [hns.policy("HostRoute")])
            for refusal in set(refusals) - set(self._host_route_refusals):
                log.warning("the host may not reach pods: HNS refused HostRoute: %s", refusal)
            self._host_route_refusals = refusals
        return parse_mac(Field(network.router_mac, "DrMacAddress"))

    def sync(self, peers: list[Peer]) -> None:
        changes = self._changes(peers)
        writes, failures = sum(map(len, changes.values())), []
        for action in list(changes):
            while self._is_batching() and len(changes[action]) > 1:
                changes = self._send_batch(action, changes, peers)
            failures += self._send_singly(action, changes[action])
        self.writes += writes
        check_writes(writes, failures)

    def prepare_for_pods(self, reservations: Reservations, subnet: Prefix) -> None:
        reservations.keep_source_vip(subnet)

    def removals(self) -> dict[str, Callable[[], None]]:
        return {}  # The policies go with the network.

    def _is_batching(self) -> bool:
        return self._may_batch and time.monotonic() >= self._batch_again_at

    def _changes(self, peers: list[Peer]) -> dict[RequestType, list[hns.Policy]]:
        missing, stale = set(peers), []
        for policy in self._network.policies_of(_ROUTE):
            if (peer := peer_in(policy, self._config.vni)) in missing:
                missing.remove(peer)
            elif self._is_ours(policy):
                stale.append(policy)
        return {"Remove": stale, "Add": list(map(self._policy_for, sorted(missing)))}

    def _is_ours(self, policy: hns.Policy) -> bool:
        """Others may lead traffic for an outside range into the tunnel."""
        try:
            return self._config.is_leasable(Field(policy.settings)["DestinationPrefix"].prefix())
        except CniError:
            return False

    def _send_batch(
        self, action: RequestType, before: dict[RequestType, list[hns.Policy]], peers: list[Peer]
    ) -> dict[RequestType, list[hns.Policy]]:
        """Returns the changes that are left. What real HNS does with a batch is unconfirmed."""
        batch = before[action][:_BATCH_SIZE]
        problem = self._send(action, batch)
        self._network = self._client.network(self._network.id)
        after = self._changes(peers)
        # One that took the place of earlier policies leaves more to add, and so counts as partial.
        done = len(before[action]) - len(after[action])
        if problem or done < len(batch):
            reason = problem or f"HNS applied {max(done, 0)} of {len(batch)}"
            log.warning("a batch failed, so policies go singly for %d s: %s", self._pause, reason)
            self._batch_again_at = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._pause = _FIRST_PAUSE_SECONDS
        return after

    def _send_singly(self, action: RequestType, policies: list[hns.Policy]) -> list[str]:
        """A refusal stops no other."""
        return [
            f"{action} {policy.settings.get('DestinationPrefix', policy.type)}: {problem}"
            for policy in policies
            if (problem := self._send(action, [policy]))
        ]

    def _send(self, action: RequestType, policies: list[hns.Policy]) -> str:
        """Returns HNS's refusal, if any."""
        try:
            self._client.modify_network(self._network.id, action, policies)
        except hns.UnavailableError:
            raise
        except hns.HnsError as error:
            return str(error)
        return ""

    def _policy_for(self, peer: Peer) -> hns.Policy:
        settings = {
            "DestinationPrefix": str(peer.subnet),
            "IsolationId": self._config.vni,
            "ProviderAddress": str(peer.public_ip),
            "DistributedRouterMacAddress": peer.mac.hex(":"),
        }
        return hns.Policy(_ROUTE, settings)


DATAPATH = Overlay


def create_overlay(client: hns.Client, network: hns.Network, mac: bytes | None) -> None:
    """Ask for the router MAC `mac`. HNS may take it, ignore it or refuse it."""
    if mac:
        asked = hns.policy("DrMacAddress", Address=mac.hex("-").upper())
        try:
            client.create_network(replace(network, policies=[*network.policies, asked]))
            return
        except hns.UnavailableError:
            raise
        except hns.HnsError as error:
            if client.networks(network.name):  # The failure came after the creation.
                raise
            log.warning("HNS refused a network with the MAC %s: %s", mac.hex(":"), error)
    client.create_network(network)


def peer_in(policy: hns.Policy, vni: int) -> Peer | None:
    """Compared as values, since HNS may spell a MAC its own way."""
    settings = Field(policy.settings)
    try:
        peer = Peer(
            settings["DestinationPrefix"].subnet(),
            ipv4_address(settings["ProviderAddress"]),
            parse_mac(settings["DistributedRouterMacAddress"]),
        )
    except CniError:
        return None
    return peer if settings["IsolationId"].value == vni else None
