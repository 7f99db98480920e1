"""The checks of a vxlan node."""

from collections.abc import Iterator

from cni.config import Prefix
from flannel.model.lease import Lease
from flannel.model.netconf.vxlan import KERNEL_PORT, WINDOWS_PORT, WINDOWS_VNIS, VtepData, Vxlan
from flannel.tools.doctor import windows
from flannel.tools.doctor.backends.base import BackendChecks, ProbeTarget
from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.system import Device

_FOR_WINDOWS = 'set "VNI": 4096 and "Port": 4789 in every node\'s Backend, and restart flanneld'


class VxlanChecks(BackendChecks[Vxlan]):
    def linux_defaults(self) -> Iterator[Problem]:
        node, config = self._node, self._config
        if node.client:
            if names := sorted(name for name, each in node.leases.items() if _vni(each) == 1):
                cause = f"Linux's default VNI 1, which Windows cannot use, is set on {some(names)}"
                yield Problem("fail", cause, _FOR_WINDOWS)
        else:
            device = node.device(config)
            port = device.port if device else config.port or KERNEL_PORT
            wrong = []
            if config.vni not in WINDOWS_VNIS:
                wrong.append(f"VNI {config.vni}")
            if port != WINDOWS_PORT:
                wrong.append(f"port {port}")
            if wrong and (names := sorted(node.windows_nodes)):
                cause = f"this node uses {' and '.join(wrong)}, which Windows cannot: {some(names)}"
                yield Problem("fail", cause, _FOR_WINDOWS)
            elif wrong:
                yield Problem("ok", "the cluster has no Windows node")

    def tunnel_senders(self) -> Iterator[Problem]:
        from flannel.tools.doctor import tunnel  # Only Linux can import it.

        return tunnel.senders(self._config)

    def checksum_offload(self) -> Iterator[Problem]:
        from flannel.tools.doctor import tunnel  # Only Linux can import it.

        return tunnel.checksum_offload(self._node, self._config)

    def windows_forwarding(self) -> Iterator[Problem]:
        yield Problem("ok", "an overlay needs none")

    def windows_firewall(self) -> Iterator[Problem]:
        return windows.firewall()

    def probe_target(self, subnet: Prefix, *, is_windows: bool) -> ProbeTarget:
        mtu = self._config.pod_mtu(self._node.underlay(self._config).mtu)
        if is_windows:
            return ProbeTarget(subnet[1], mtu, must_answer=False)  # The pods' gateway.
        return ProbeTarget(subnet[0], mtu, must_answer=True)  # The VTEP.

    def _has_our_settings(self, device: Device) -> bool:
        return device.vni == self._config.vni and self._config.port in (0, device.port)


CHECKS = VxlanChecks


def _vni(lease: Lease) -> int | None:
    return if_known(lambda: VtepData.parse(lease.ipv4.backend_data).vni)
