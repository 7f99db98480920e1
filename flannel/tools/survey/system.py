"""What a survey asks of the OS, in terms that belong to neither system."""

from typing import Any, NamedTuple, Protocol

from cni.config import Address, Prefix
from flannel.backends.underlay import Host
from flannel.model.netconf import NetConf
from vxlan.peers import Peer


class Device(NamedTuple):
    """This node's VTEP, or its HNS network."""

    name: str
    backend: str
    vni: int
    port: int
    mac: bytes
    local: Address | None  # The host's address that it sends from.
    subnet_start: Address | None
    is_up: bool
    other_addresses: tuple[Address, ...] = ()  # A VTEP may have some that are not ours.


class System(Protocol):
    @property
    def host(self) -> Host: ...

    def devices(self, version: int) -> list[Device]:
        """Every VTEP or HNS network that could be flannel's."""

    def peers(self, config: NetConf) -> set[Peer]:
        """Those that the OS has a whole path to. One with a plain route has no MAC."""

    def dump(self) -> dict[str, Any]:
        """Its network state, by file name, for a support bundle."""


def holds_subnet(device: Device, subnet: Prefix) -> bool:
    return subnet.network_address in (device.subnet_start, *device.other_addresses)
