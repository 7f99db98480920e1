"""What the daemon and the plugins make in the kernel, for `uninstall`."""

from collections.abc import Iterator
from functools import partial

from cni.attach.linux_rules import remove_network
from cni.endpoint import LinuxLink
from flannel.backends import linux_rules
from flannel.config.documents import LINUX_NETWORK
from flannel.errors import check_writes
from flannel.install import Step
from flannel.netconf import NetConf
from vxlan import bridge, gateways, links, routes, vtep
from vxlan.netlink import Socket
from vxlan.tunnel_filter import TunnelFilter

_BRIDGE = LinuxLink().bridge


class LinuxNetwork:
    def pods(self) -> list[str]:
        with Socket() as socket:
            switch = links.find(socket, _BRIDGE)
            return [v.name for v in links.veths(socket) if switch and v.master == switch.ifindex]

    def name(self, config: NetConf) -> str:
        return LINUX_NETWORK

    def steps(self, configs: list[NetConf]) -> Iterator[Step]:
        vteps = [c.name for c in configs if c.is_vxlan and vtep.is_flannels(c.name, c.vni)]
        for name in [*self.pods(), *vteps]:
            yield Step(f"delete the link {name}", partial(_delete_link, name))
        with Socket() as socket:
            has_bridge = links.find(socket, _BRIDGE) is not None
        if has_bridge:
            give_up = partial(_give_up_bridge, _BRIDGE, configs)
            yield Step(f"delete the link {_BRIDGE}, unless the host uses it too", give_up)
        for config in configs:
            yield Step(f"remove the routes and rules for {config.network}", partial(_clear, config))


def _delete_link(name: str) -> None:
    with Socket() as socket:
        socket.write(links.delete(name))


def _give_up_bridge(name: str, configs: list[NetConf]) -> None:
    with Socket() as socket:
        bridge.give_up(socket, name, [config.network for config in configs])


def _clear(config: NetConf) -> None:
    outcome = gateways.sync(routes.ANY_LINK, config.network, [])
    check_writes(outcome.writes, outcome.failures)
    with Socket() as socket:
        routes.remove_blackholes(socket, config.network)
    remove_network(LINUX_NETWORK)
    linux_rules.remove(config.network)
    TunnelFilter(config.name).remove()
