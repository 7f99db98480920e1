"""A Windows node: its HNS network, its peers, and what operators would otherwise script."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import hns
from cni.config import Prefix
from cni.subnet_env import SubnetEnv
from flannel.backends.interface import backend_module
from flannel.backends.underlay import Underlay
from flannel.backends.windows.host_link import HostLink
from flannel.backends.windows.interface import Datapath
from flannel.backends.windows.leased_subnets import LeasedSubnets
from flannel.backends.windows.network import NodeNetwork
from flannel.backends.windows.pod_nat import PodNat
from flannel.backends.windows.reservations import Reservations
from flannel.model.faults import Fault
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from vxlan.peers import Peer


def held_peers(config: NetConf, client: hns.Client) -> set[Peer]:
    """The peers that the node has a path to. A peer with a plain route has no MAC."""
    return _datapath_type(config).held_peers(config, client)


def datapath(
    config: NetConf, client: hns.Client, leased: LeasedSubnets, options: Options
) -> Datapath:
    return _datapath_type(config)(config, client, leased, options)


def _datapath_type(config: NetConf) -> type[Datapath]:
    found: type[Datapath] = backend_module(__name__, config).DATAPATH
    return found


class WindowsBackend:
    """The HNS network and the reservations that every backend needs, around its datapath.

    `on_link_back` is called once HNS has rebuilt the host's link, which kills connections.
    """

    def __init__(
        self,
        config: NetConf,
        client: hns.Client,
        options: Options,
        on_link_back: Callable[[], None],
    ) -> None:
        self._config, self._client = config, client
        self._leased = LeasedSubnets(options.subnet_file)
        self._datapath = datapath(config, client, self._leased, options)
        self._link = HostLink(client, options.subnet_file, self._leased.has, on_link_back)
        self._reservations = Reservations(client, config.name, options)
        is_kube_proxys = self._reservations.is_kube_proxys
        self._network = NodeNetwork(
            config.name, client, self._datapath, self._link, on_link_back, is_kube_proxys
        )
        self._pod_nat, self._ip_masq = PodNat(client, config.name, options), options.ip_masq
        self._current = hns.Network()

    @property
    def writes(self) -> int:
        return self._network.writes + self._datapath.writes + self._pod_nat.writes

    def reconfigure(self, config: NetConf) -> None:
        self._config = config

    def prepare(
        self, underlay: Underlay, subnet: Prefix, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        """A new network is asked for a forced MAC, but HNS has the last word."""
        self._subnet = subnet
        self._leased.add([subnet])
        self._current, actual = self._network.ensure(underlay, subnet, mac if force_mac else None)
        return actual

    def held_peers(self) -> set[Peer]:
        return held_peers(self._config, self._client)

    def sync(self, peers: list[Peer], give_way: object = None) -> dict[Peer, Fault]:
        subnets = {self._subnet, *(peer.subnet for peer in peers)}
        self._leased.add(subnets)
        self._datapath.sync(peers)
        self._leased.keep_only(subnets)
        return {}

    def replace(self, old: list[Peer], new: list[Peer]) -> bool:
        """HNS removes a policy only as it spells it, so every change reads the network."""
        return False

    def needs_sync(self) -> bool:
        return True  # HNS announces no change.

    def retire(self, subnet: Prefix, awaited: Set[Prefix]) -> None:
        """An earlier HNS network is replaced, or named, when the new one is made."""

    def admit(self, senders: Set[bytes], changed: Set[bytes] | None = None) -> None:
        """HNS has no way to filter the tunnel's senders."""

    def prepare_for_pods(self, subnet: Prefix) -> None:
        self._reservations.sweep_if_due(self._current.id)  # First, since it may make room.
        self._datapath.prepare_for_pods(self._reservations, subnet)
        lease = SubnetEnv([self._config.network], [subnet], mtu=0, ip_masq=self._ip_masq)
        self._pod_nat.follow(self._current, lease, self._config.nat_exceptions)

    def drift(self) -> list[Iterator[bool]]:
        """HNS reports no changes, so the periodic pass finds drift."""
        return []

    def keepalives(self) -> list[Iterator[bool]]:
        return [self._link.watch()]

    def status(self) -> dict[str, Any]:
        return self._reservations.status() | {"oldNatPods": self._pod_nat.stale}
