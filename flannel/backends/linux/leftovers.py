"""What an earlier VNI, backend, Network or address family left in a Linux node's kernel.

A cluster changes its settings one node at a time. So an old path stays for as long as the node at
its other end has not published a lease that we can use.
"""

import logging
import re
import time
from collections.abc import Iterator, Set
from typing import Any

from cni.config import Prefix
from cni.subnet_env import SubnetEnv
from flannel.backends.linux import rules
from flannel.backends.linux.datapath import Datapath
from flannel.model.netconf import NetConf
from vxlan import gateways, links, peers, routes, vtep
from vxlan.firewall.tunnel_filter import TunnelFilter
from vxlan.links import Link
from vxlan.netlink import Socket

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # For the peers to hear of this node's new lease.
_VTEP_NAMES = {4: r"flannel\.(\d+)", 6: r"flannel-v6\.(\d+)"}


class Leftovers:
    """Removes one family's old devices and routes. Once none is left, it stops looking."""

    def __init__(self, config: NetConf, previous: SubnetEnv, datapath: Datapath[Any]) -> None:
        self._datapath = datapath
        self._config, self._version = config, config.network.version
        self._earlier_subnets = previous.subnets
        self._earlier_networks = [
            each
            for each in previous.networks
            if each.version == self._version and not each.overlaps(config.network)
        ]
        self._disabled = [
            each
            for each in previous.networks
            if each.version != self._version and not config.is_dual_stack
        ]
        self._unused_since: dict[str, float] = {}
        self._is_clean = False

    def remove(self, subnet: Prefix, awaited: Set[Prefix]) -> int:
        """Keeps the paths to the subnets in `awaited`. Returns the number of writes."""
        if self._is_clean:
            return 0
        config, writes, is_clean = self._config, 0, True
        with Socket() as socket:
            for network in self._disabled:  # Peers drop that family with this node's new lease.
                rules.remove(network)
                for device in self._old_vteps(socket, subnet, network.version):
                    writes += self._retire(socket, device, network.version)
            for network in (*self._earlier_networks, *self._disabled):
                writes += gateways.sync(routes.ANY_LINK, network, []).writes
                routes.remove_blackholes(socket, network)
            self._earlier_networks, self._disabled = [], []
            if not self._datapath.has_plain_routes:
                plain = gateways.held_peers(config.network)
                gone = [peer for peer in plain if peer.subnet not in awaited]
                gateways.replace(routes.ANY_LINK, gone, [])  # It deletes only what has our mark.
                is_clean = len(gone) == len(plain)
            for device in self._old_vteps(socket, subnet, self._version):
                if self._is_due(device, awaited):
                    writes += self._retire(socket, device, self._version)
                else:
                    is_clean = False
        self._is_clean = is_clean
        return writes

    def _old_vteps(self, socket: Socket, subnet: Prefix, version: int) -> Iterator[Link]:
        """The address tells one of this network's from that of another network's daemon."""
        ours = {each.network_address for each in (subnet, *self._earlier_subnets)}
        current = self._config.linux_devices()
        for link in links.every(socket):
            named = re.fullmatch(_VTEP_NAMES[version], link.name)
            if named and link.name not in current and vtep.is_flannels(link.name, int(named[1])):
                held = {each.ip for each in links.addresses(socket, link)}
                if held & ours and held <= ours:
                    yield link

    def _is_due(self, device: Link, awaited: Set[Prefix]) -> bool:
        reached = peers.held_peers(device.ifindex, self._config.network)
        if any(peer.subnet in awaited for peer in reached):
            self._unused_since.pop(device.name, None)
            return False
        now = time.monotonic()
        return now - self._unused_since.setdefault(device.name, now) >= _GRACE_SECONDS

    def _retire(self, socket: Socket, device: Link, version: int) -> int:
        listed = routes.routes(socket, version, device.ifindex)
        if theirs := [route for route in listed if route.gateway != route.destination]:
            log.warning("the old device %s stays, for the route to %s", device.name, theirs[0])
            return 0
        log.info("deleting %s, which no peer needs any more", device.name)
        socket.write(links.delete(device.name))
        TunnelFilter(device.name).remove()
        return 1
