"""host-gw on Linux: one route for each peer, via its public IP."""

from flannel.backends.linux.datapath import Datapath
from flannel.model.netconf.host_gw import HostGw
from vxlan import gateways
from vxlan.peers import Outcome, Peer


class PlainRoutes(Datapath[HostGw]):
    has_plain_routes = True

    def peers_in_kernel(self) -> set[Peer]:
        return gateways.held_peers(self._config.network)

    def write(self, wanted: list[Peer], old: list[Peer] | None) -> list[Outcome]:
        ended = self._expected.replace(old, wanted, [])
        if old is not None:
            return [gateways.replace(self._expected.underlay, old, wanted)]
        return [gateways.sync(self._expected.underlay, self._config.network, wanted, ended)]


DATAPATH = PlainRoutes
