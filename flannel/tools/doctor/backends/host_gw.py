"""The checks of a host-gw node."""

from collections.abc import Iterator

from cni.config import Prefix
from flannel.model.netconf.host_gw import HostGw
from flannel.tools.doctor import windows
from flannel.tools.doctor.backends.base import BackendChecks, ProbeTarget
from flannel.tools.doctor.check import Problem
from flannel.tools.survey.system import Device


class HostGwChecks(BackendChecks[HostGw]):
    def linux_defaults(self) -> Iterator[Problem]:
        yield Problem("ok", "host-gw has no VNI and no port")

    def tunnel_senders(self) -> Iterator[Problem]:
        yield Problem("ok", "host-gw has no tunnel")

    def checksum_offload(self) -> Iterator[Problem]:
        yield Problem("ok", "host-gw has no VTEP")

    def windows_forwarding(self) -> Iterator[Problem]:
        return windows.forwarding(self._node, self._config)

    def windows_firewall(self) -> Iterator[Problem]:
        yield Problem("ok", "host-gw needs no port")

    def device(self) -> Iterator[Problem]:
        if self._node.client:
            yield from super().device()
        else:
            yield Problem("ok", "host-gw needs no device")

    def probe_target(self, subnet: Prefix, *, is_windows: bool) -> ProbeTarget:
        pods_gateway = subnet[2] if is_windows else subnet[1]
        return ProbeTarget(pods_gateway, self._node.env.mtu, must_answer=False)

    def _has_our_settings(self, device: Device) -> bool:
        return not device.vni


CHECKS = HostGwChecks
