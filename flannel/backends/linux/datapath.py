"""What a backend does in a Linux kernel. Its module here names its class `DATAPATH`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from typing import Generic, TypeVar

from cni.config import Prefix
from flannel.backends.underlay import Underlay
from flannel.model.netconf import NetConf
from vxlan.monitor import Expected
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer

_Config = TypeVar("_Config", bound=NetConf)


class Datapath(ABC, Generic[_Config]):
    """One family's paths to its peers. The defaults suit a backend that has no device."""

    def __init__(self, config: _Config, expected: Expected) -> None:
        self._config, self._expected = config, expected
        self.writes = 0  # Except those that `compare` and `replace` return.

    @property
    @abstractmethod
    def has_plain_routes(self) -> bool:
        """Whether it may reach a peer by a route via that peer's public IP."""

    @abstractmethod
    def peers_in_kernel(self) -> set[Peer]:
        """The peers that the kernel has a whole path to. A peer with a plain route has no MAC."""

    @abstractmethod
    def compare(self, socket: Socket, wanted: list[Peer]) -> list[Outcome]:
        """Make the kernel hold exactly these peers. The outcome of the plain routes comes first."""

    @abstractmethod
    def replace(self, old: list[Peer], new: list[Peer]) -> list[Outcome]:
        """Like `compare`, but only put `new` in place of `old`."""

    def reconfigure(self, config: _Config) -> None:
        self._config = config

    def prepare(
        self,
        underlay: Underlay,
        subnet: Prefix,
        earlier_subnets: Sequence[Prefix],
        mac: bytes | None,
        *,
        force_mac: bool,
    ) -> bytes:
        """Create, adopt or repair the device. Returns its MAC."""
        return b""

    def admit(self, senders: Set[bytes], changed: Set[bytes] | None = None) -> None:
        """Let only these packed addresses send into the device."""

    def have_drifted(self) -> bool:
        """Whether the datapath's own firewall rules need repair."""
        return False

    def keepalives(self) -> list[Iterator[bool]]:
        return []
