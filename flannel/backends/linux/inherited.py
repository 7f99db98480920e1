"""The network that a Linux node had when the daemon started, as its kernel tells it."""

from collections.abc import Iterator
from functools import partial

from cni.cleanup import attempt_all
from cni.config import Prefix
from flannel.backends import underlay
from flannel.backends.linux import LinuxBackend
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from vxlan import gateways, routes, vtep
from vxlan.firewall.tunnel_filter import TunnelFilter


class InheritedNetwork:
    """One family's device, peers and admitted senders, read once and then wanted as they were.

    It needs no lease. It makes no device that was not there, since only the lease has the MAC.
    """

    def __init__(self, config: NetConf, options: Options, subnet: Prefix) -> None:
        self._config, self._subnet = config, subnet
        self._backend = LinuxBackend(config, options)
        # An unmarked route may be the operator's. Only a lease could show that it is flannel's.
        marked = gateways.held_peers(config.network, [routes.OUR_PROTOCOL])
        self._peers = [each for each in self._backend.held_peers() if each.mac or each in marked]
        self._device = next(filter(None, map(vtep.find, config.linux_devices())), None)
        self._locator: underlay.Locator | None = None
        self._senders: set[bytes] | None = None
        located = partial(underlay.Locator, underlay.this_host(), version=subnet.version)
        if self._device:
            self._locator = located(Options(iface=[self._device.parent]))
            if (tunnel_filter := TunnelFilter(config.name)).is_on():
                self._senders = tunnel_filter.nodes()
        elif self._peers and not config.linux_devices():
            self._locator = located(Options(iface_can_reach=self._peers[0].public_ip))

    def watches(self) -> list[Iterator[bool]]:
        return [*self._backend.drift(), *self._backend.keepalives()]

    def repair(self, config: NetConf) -> None:
        if config != self._config:
            self._config = config
            self._backend.reconfigure(config)
        attempt_all([self._repair_paths, partial(self._backend.prepare_for_pods, self._subnet)])

    def _repair_paths(self) -> None:
        if self._locator is None:
            return
        local, mac = (self._device.local, self._device.mac) if self._device else (None, None)
        self._backend.prepare(self._locator.locate(local), self._subnet, mac, force_mac=True)
        if self._senders is not None:
            self._backend.admit(self._senders)
        self._backend.sync(self._peers)
