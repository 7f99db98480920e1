"""What `doctor` asks of each backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from cni.config import Address, Prefix
from flannel.model.lease import published_mac
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import START_FLANNELD, Problem
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.system import Device, holds_subnet

_Config = TypeVar("_Config", bound=NetConf)


class ProbeTarget(NamedTuple):
    address: Address
    mtu: int
    must_answer: bool


class BackendChecks(ABC, Generic[_Config]):
    """One backend's checks of one family. A check that it does not need says why, as `ok`."""

    def __init__(self, node: NodeSurvey, config: _Config) -> None:
        self._node, self._config = node, config

    @abstractmethod
    def linux_defaults(self) -> Iterator[Problem]:
        """Do the settings suit both systems?"""

    @abstractmethod
    def tunnel_senders(self) -> Iterator[Problem]:
        """On Linux, may only nodes send into the tunnel?"""

    @abstractmethod
    def checksum_offload(self) -> Iterator[Problem]:
        """On Linux, may offloading spoil checksums?"""

    @abstractmethod
    def windows_forwarding(self) -> Iterator[Problem]:
        """Do the adapters forward, where they must?"""

    @abstractmethod
    def windows_firewall(self) -> Iterator[Problem]:
        """Does Windows Firewall admit what peers send?"""

    @abstractmethod
    def probe_target(self, subnet: Prefix, *, is_windows: bool) -> ProbeTarget:
        """Where to send a probe in a peer's subnet, if no pod's address is given."""

    @abstractmethod
    def _has_our_settings(self, device: Device) -> bool:
        """Whether a device of this backend has net-conf.json's VNI and port."""

    def device(self) -> Iterator[Problem]:
        """Is the device or the HNS network as the lease says?"""
        kind = "HNS network" if self._node.client else "device"
        if faults := list(self._device_faults()):
            cause = f"the {kind} {self._config.name} {', and '.join(faults)}"
            yield Problem("fail", cause, self._node_list_edit() or START_FLANNELD)

    def _node_list_edit(self) -> str:
        """flanneld can neither change an HNS network's MAC nor write to a node list."""
        node, path = self._node, self._node.flags.nodes_file
        device, claim = node.device(self._config), if_known(lambda: node.claim(self._config))
        mac = device.mac if device and node.client and path else b""
        if mac and claim and published_mac(claim) != mac:
            return f"in every copy of {path}, give {node.name} vtepMAC: {mac.hex(':')}"
        return ""

    def _device_faults(self) -> Iterator[str]:
        node, config = self._node, self._config
        if (device := node.device(config)) is None:
            yield "is missing"
            return
        if not device.is_up:
            yield "is down"
        if device.backend != config.backend:
            yield f"is for {device.backend}, not {config.backend}"
        elif not self._has_our_settings(device):
            yield f"has VNI {device.vni} and port {device.port}, unlike net-conf.json"
        if claim := if_known(lambda: node.claim(config)):
            if claim.subnet and not holds_subnet(device, claim.subnet):
                yield f"is not for the lease's {claim.subnet}"
            if (mac := published_mac(claim)) and mac != device.mac:
                yield f"has the MAC {device.mac.hex(':')}, while peers send to {mac.hex(':')}"
