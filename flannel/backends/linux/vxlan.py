"""vxlan on Linux: a VTEP, and a route, a neighbour and an FDB entry for each peer.

With DirectRouting, a peer on this node's LAN gets a plain route instead.
"""

import logging
from collections.abc import Collection, Iterator, Sequence, Set

from cni.config import Address, Prefix
from flannel.backends.linux.datapath import Datapath
from flannel.backends.linux.tunnel_guard import TunnelGuard
from flannel.backends.underlay import Underlay
from flannel.model.netconf.vxlan import Vxlan
from vxlan import gateways, links, peers, vtep
from vxlan.monitor import Expected
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer
from vxlan.routes import ANY_LINK

log = logging.getLogger(__name__)


class Tunnel(Datapath[Vxlan]):
    """One family's VTEP, its peers, and the filter on who may send into it."""

    def __init__(self, config: Vxlan, expected: Expected) -> None:
        super().__init__(config, expected)
        self._guard = TunnelGuard(config)

    @property
    def has_plain_routes(self) -> bool:
        return self._config.direct_routing

    def peers_in_kernel(self) -> set[Peer]:
        found = gateways.held_peers(self._config.network)
        with Socket() as socket:
            if device := links.find(socket, self._config.name):
                found |= peers.held_peers(device.ifindex, self._config.network)
        return found

    def prepare(
        self,
        underlay: Underlay,
        subnet: Prefix,
        earlier_subnets: Sequence[Prefix],
        mac: bytes | None,
        *,
        force_mac: bool,
    ) -> bytes:
        config = self._config
        self._guard.prepare(subnet, underlay.name, config.tunnel_sources)
        wanted = vtep.Vtep(
            name=config.name,
            vni=config.vni,
            port=config.port,
            parent=underlay.ifindex,
            local=_source_address(underlay),
            mtu=config.pod_mtu(underlay.mtu),
            subnet=subnet,
            network=config.network,
            gbp=config.gbp,
            learning=config.learning,
            other_local=underlay.public_ip,
            earlier_subnets=earlier_subnets,
        )
        self._expected.vtep, mac, changes = vtep.ensure(wanted, mac, force_mac=force_mac)
        if changes:
            log.info("%s: %s", config.name, ", ".join(changes))
        self.writes += len(changes)
        return mac

    def compare(self, socket: Socket, wanted: list[Peer]) -> list[Outcome]:
        network, expected, outcomes = self._config.network, self._expected, []
        direct, tunnelled = self._by_path(wanted)
        ended = expected.replace(None, direct, tunnelled)
        if self._config.direct_routing:
            outcomes.append(gateways.compare(socket, ANY_LINK, network, direct, ended))
        return [*outcomes, peers.compare(socket, expected.vtep, network, tunnelled)]

    def replace(self, old: list[Peer], new: list[Peer]) -> list[Outcome]:
        expected, (direct, tunnelled) = self._expected, self._by_path(new)
        old_direct = [peer for peer in old if peer.mac not in expected.by_mac]
        old_tunnelled = [peer for peer in old if peer.mac in expected.by_mac]
        expected.replace(old, direct, tunnelled)
        return [
            gateways.replace(ANY_LINK, old_direct, direct),
            peers.replace(expected.vtep, self._config.network.version, old_tunnelled, tunnelled),
        ]

    def _by_path(self, wanted: list[Peer]) -> tuple[Collection[Peer], list[Peer]]:
        """The peers that get a plain route, and those that get the tunnel."""
        direct: Collection[Peer] = ()
        if self._config.direct_routing:
            direct = gateways.on_link(wanted)
            # Any link may lead to a peer, and no event says when its routes go with it.
            self._expected.addresses, self._expected.are_peers_suspect = None, True
        return direct, [peer for peer in wanted if peer.mac and peer not in direct]

    def admit(self, senders: Set[bytes], changed: Set[bytes] | None = None) -> None:
        self.writes += self._guard.admit(senders, changed)

    def have_drifted(self) -> bool:
        return self._guard.have_drifted()

    def keepalives(self) -> list[Iterator[bool]]:
        return [self._guard.renewals()]


DATAPATH = Tunnel


def _source_address(underlay: Underlay) -> Address:
    """The public IP if any link has it, since that is the address that peers admit."""
    with Socket() as socket:
        is_local = any(each.ip == underlay.public_ip for each in links.addresses(socket))
    return underlay.public_ip if is_local else underlay.address
