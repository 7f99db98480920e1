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
from vxlan import gateways, links, routes
from vxlan.netlink import Socket

_BRIDGE = LinuxLink().bridge


class LinuxNetwork:
    def pods(self) -> list[str]:
        with Socket() as socket:
            bridge = links.find(socket, _BRIDGE)
            return [v.name for v in links.veths(socket) if bridge and v.master == bridge.ifindex]

    def name(self, config: NetConf) -> str:
        return LINUX_NETWORK

    def steps(self, configs: list[NetConf]) -> Iterator[Step]:
        with Socket() as socket:
            devices = [_BRIDGE, *(config.name for config in configs if config.is_vxlan)]
            present = [name for name in devices if links.find(socket, name)]
        for name in [*self.pods(), *present]:
            yield Step(f"delete the link {name}", partial(_delete_link, name))
        for config in configs:
            yield Step(f"remove the routes and rules for {config.network}", partial(_clear, config))


def _delete_link(name: str) -> None:
    with Socket() as socket:
        socket.write(links.delete(name))


def _clear(config: NetConf) -> None:
    outcome = gateways.sync(routes.ANY_LINK, config.network, [])
    check_writes(outcome.writes, outcome.failures)
    with Socket() as socket:
        routes.remove_blackholes(socket, config.network)
    remove_network(LINUX_NETWORK)
    linux_rules.remove(config.network)
