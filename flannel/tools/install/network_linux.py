"""What the daemon and the plugins make in the kernel, for `uninstall`."""

import re
from collections.abc import Iterator
from functools import partial

from cni.attach.linux_pod import Names
from cni.attach.linux_rules import delete, remove_network
from cni.attach.linux_table import PodTable
from cni.endpoint import LinuxLink
from cni.ipam.known_stores import Location
from cni.leaks.linux import LinuxPods
from cni.leaks.traces import Holder
from flannel.backends.linux import rules as node_rules
from flannel.errors import check_writes
from flannel.model.netconf import NetConf
from flannel.tools.config.documents import LINUX_NETWORK
from flannel.tools.install import Step, devices, pods
from flannel.tools.install.pods import Lease
from vxlan import gateways, links, routes, veths
from vxlan.firewall.tunnel_filter import TunnelFilter
from vxlan.netlink import Socket

_BRIDGE = LinuxLink().bridge
_OUR_ALIAS = r"net[0-9a-f]{11}"  # `Names.mark`, of any network.


class LinuxNetwork:
    """One look at the node's links, and at the pods that are behind them."""

    def __init__(self, stores: list[Location], lease: Lease) -> None:
        self._stores, self._lease = stores, lease
        with Socket() as socket:
            self._veths = {link.name: link for link in links.veths(socket)}
            self._behind = {
                name: veths.addresses_behind(socket, link)
                for name, link in self._veths.items()
                if link.master and not re.fullmatch(_OUR_ALIAS, link.alias)
            }
        self.pods = pods.find(stores, lease.networks, self._has_our_name)
        # Go's veths have random names.
        reserved = {a for _, pod in self.pods if not pod.marked for a in pod.reservations}
        named = {name for _, pod in self.pods for name in pod.cached.host_links}
        self._own = [
            link
            for name, link in self._veths.items()
            if re.fullmatch(_OUR_ALIAS, link.alias)
            or name in named
            or self._behind.get(name, set()) & reserved
        ]

    def attached(self) -> list[str]:
        """Also whoever else has an address in the node's subnet, and would be cut off."""
        guests = (
            name
            for name, held in self._behind.items()
            if any(address in subnet for address in held for subnet in self._lease.subnets)
        )
        return sorted({*(link.name for link in self._own), *guests})

    def steps(self, configs: list[NetConf]) -> Iterator[Step]:
        yield from (devices.delete_link(link.name) for link in self._own)
        bridges = {_BRIDGE, *(str(pod.record["bridge"].value) for _, pod in self.pods)}
        with Socket() as socket:
            yield from devices.bridge_steps(socket, self._own, bridges, *self._lease)
            for config in configs:
                yield from devices.vtep_steps(socket, config, self._lease.subnets)
        yield Step("remove the pods' rules", self._remove_pod_rules)
        for config in configs:
            yield Step(f"remove the routes and rules for {config.network}", partial(_clear, config))

    def _has_our_name(self, network: str, holder: Holder) -> bool:
        return any(Names(network, owner).veth in self._veths for owner in holder.owners)

    def _remove_pod_rules(self) -> None:
        system = LinuxPods()
        for location, holder in self.pods:
            system.clear(location.network, holder)
        for key in PodTable().pods():  # Their reservations and saved configs may be gone.
            delete(key)
        remove_network(LINUX_NETWORK)


def _clear(config: NetConf) -> None:
    outcome = gateways.sync(routes.ANY_LINK, config.network, [])
    check_writes(outcome.writes, outcome.failures)
    with Socket() as socket:
        routes.remove_blackholes(socket, config.network)
    node_rules.remove(config.network)
    TunnelFilter(config.name).remove()
