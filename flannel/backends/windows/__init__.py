"""A Windows node: its HNS network, its peers, and what operators would otherwise script."""

from collections.abc import Callable
from ipaddress import IPv4Network
from typing import Any, NamedTuple

import hns
from cni.ipam import store
from flannel.backends.windows.bridge import Bridge
from flannel.backends.windows.host_routes import SavedRoutes
from flannel.backends.windows.network import NodeNetwork
from flannel.backends.windows.overlay import Overlay
from flannel.backends.windows.reservations import Reservations
from flannel.netconf import NetConf
from flannel.underlay import Underlay
from vxlan.peers import Peer


class Options(NamedTuple):
    ipam_directory: str = store.DEFAULT_DIRECTORY
    sweep_seconds: float = 60
    batches_policies: bool = True


class WindowsBackend:
    """`on_link_back` is called once HNS has rebuilt the host's link, which kills connections."""

    def __init__(
        self,
        config: NetConf,
        client: hns.Client,
        options: Options,
        saved_routes: SavedRoutes,
        on_link_back: Callable[[], None],
    ) -> None:
        self._datapath = (
            Overlay(config, client, batches=options.batches_policies)
            if config.is_vxlan
            else Bridge(config, client)
        )
        self._network = NodeNetwork(config.name, client, self._datapath, saved_routes, on_link_back)
        self._reservations = Reservations(
            client, config.name, options.ipam_directory, options.sweep_seconds
        )
        self._needs_source_vip = config.is_vxlan
        self._current = hns.Network()

    def prepare(
        self, underlay: Underlay, subnet: IPv4Network, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        """HNS chooses the MAC, whatever is asked."""
        self._current, adapter = self._network.ensure(underlay.address, subnet)
        return self._datapath.prepare(self._current, adapter, subnet)

    def sync(self, peers: list[Peer]) -> int:
        return self._datapath.sync(peers)

    def prepare_for_pods(self, subnet: IPv4Network) -> None:
        self._reservations.sweep_if_due(self._current.id)  # First, since it may make room.
        if self._needs_source_vip:
            self._reservations.keep_source_vip(subnet)

    def status(self) -> dict[str, Any]:
        return self._reservations.status()
