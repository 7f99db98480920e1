"""What every backend's settings have, and what each backend must say for itself."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from cni.config import Address, Field, Prefix
from cni.endpoint import Kind, covers
from flannel.errors import SetupError
from vxlan.peers import Peer

LARGEST_BACKEND_DATA = 8 << 10  # A real lease has some 100 bytes.
SMALLEST_MTU = {4: 68, 6: 1280}


@dataclass(frozen=True)
class NetConf(ABC):
    """The settings of one address family. Each backend is a subclass."""

    backend: ClassVar[str]  # Backend.Type, which leases repeat.
    hns_type: ClassVar[str]  # Of its HNS network, in lower case.
    windows_plugin: ClassVar[str]
    endpoint_kind: ClassVar[Kind]  # What that plugin attaches.
    windows_port: ClassVar[int] = 0  # The UDP port that a Windows node listens on, if any.
    windows_host_addresses: ClassVar[int] = 0  # How many of the pods' addresses the host takes.

    network: Prefix
    name: str  # Of the Linux device or the HNS network.
    _: KW_ONLY
    is_dual_stack: bool = False  # Whether the other family is enabled too.
    prefers_nftables: bool = False  # EnableNFTables.
    tunnel_sources: tuple[Prefix, ...] = ()  # Ranges that may send into the tunnel, beside nodes.
    nat_exceptions: tuple[Prefix, ...] = ()  # Ranges to which no pod's traffic is masqueraded.

    def is_leasable(self, prefix: Prefix) -> bool:
        """Whether it is a part of the network, and so could be a node's subnet."""
        return covers(self.network, prefix) and prefix != self.network

    @classmethod
    @abstractmethod
    def read(cls, keys: Field, network: Prefix, *, windows: bool) -> "NetConf":
        """Read net-conf.json's Backend, with that system's defaults and limits."""

    @classmethod
    @abstractmethod
    def keys_of_hns_network(cls, name: str, vni: int | None) -> dict[str, Any]:
        """The Backend keys, beside Type, that would make an HNS network with this name and VNI."""

    @abstractmethod
    def keys(self) -> dict[str, Any]:
        """The Backend keys in effect, beside Type and Name, as `read` takes them."""

    @abstractmethod
    def backend_data(self, own: Peer) -> str:
        """What this node publishes beside its subnet and its public IP."""

    @abstractmethod
    def peer(self, subnet: Prefix, public_ip: Address, backend_data: str) -> Peer | None:
        """Read another node's data. Returns None if it is not complete yet, or raises BadLease."""

    @abstractmethod
    def pod_mtu(self, interface_mtu: int) -> int:
        """The largest pod packet that fits this family's path."""

    @abstractmethod
    def check_public_ip(self, public_ip: Address, address: Address) -> None:
        """Raise SetupError if a node whose interface has `address` cannot use this public IP."""

    def check_mtu(self, interface: str, interface_mtu: int) -> str:
        """Raise SetupError if this family cannot cross the interface. Returns a warning, if any."""
        if (lack := SMALLEST_MTU[self.network.version] - self.pod_mtu(interface_mtu)) > 0:
            raise SetupError(
                f"{interface} has the MTU {interface_mtu}, and IPv{self.network.version} by "
                f"{self.backend} needs at least {interface_mtu + lack}"
            )
        return ""

    def shared_settings(self) -> dict[str, int]:
        """The values that must be the same on every node, by the names of `config`'s flags."""
        return {}

    def windows_objection(self) -> str:
        """Why Windows nodes cannot join a cluster with these settings, if they cannot."""
        return ""

    @classmethod
    def published_ids(cls, backend_data: str) -> tuple[int | None, bytes | None]:
        """The VNI and the MAC in any node's data, if this backend has them. Raises CniError."""
        return None, None

    def linux_devices(self) -> list[str]:
        """The names of the devices that the daemon makes on Linux."""
        return []

    def label(self) -> str:
        """A word or two for the log."""
        return self.backend

    def details(self, device_port: int | None) -> str:
        """More for `pyflannel status`, given the port of the device if there is one."""
        return ""
