"""host-gw on Linux: one route for each peer, via its public IP."""

from flannel.backends.linux.datapath import Datapath
from flannel.model.netconf.host_gw import HostGw
from vxlan import gateways
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer


class PlainRoutes(Datapath[HostGw]):
    has_plain_routes = True

    def peers_in_kernel(self) -> set[Peer]:
        return gateways.held_peers(self._config.network)

    def compare(self, socket: Socket, wanted: list[Peer]) -> list[Outcome]:
        ended, underlay = self._expected.replace(None, wanted, []), self._expected.underlay
        return [gateways.compare(socket, underlay, self._config.network, wanted, ended)]

    def replace(self, old: list[Peer], new: list[Peer]) -> list[Outcome]:
        self._expected.replace(old, new, [])
        return [gateways.replace(self._expected.underlay, old, new)]


DATAPATH = PlainRoutes
