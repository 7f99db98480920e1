"""The host-gw backend: a plain route to each peer, so all nodes must share a LAN."""

from dataclasses import dataclass
from typing import Any

from cni.config import Address, Field, Prefix
from flannel.errors import SetupError
from flannel.inputs.reading import comma_separated
from flannel.model.netconf.base import NetConf
from vxlan.peers import Peer

_DEFAULT_NAME = "cbr0"


@dataclass(frozen=True)
class HostGw(NetConf):
    """host-gw's keys in net-conf.json. Its leases carry no data."""

    backend = "host-gw"
    hns_type = "l2bridge"
    windows_plugin = "win-bridge"
    endpoint_kind = "bridge"
    windows_host_addresses = 1  # The pods' gateway endpoint.

    name: str = _DEFAULT_NAME
    dns_servers: tuple[str, ...] = ()  # Of the L2Bridge network.

    @classmethod
    def read(cls, keys: Field, network: Prefix, *, windows: bool) -> "HostGw":
        dns = tuple(str(server.address()) for server in comma_separated(keys["DNSServerList"]))
        return cls(network, keys["Name"].text(_DEFAULT_NAME), dns)

    @classmethod
    def keys_of_hns_network(cls, name: str, vni: int | None) -> dict[str, Any]:
        return {} if name == _DEFAULT_NAME else {"Name": name}

    def keys(self) -> dict[str, Any]:
        return {"DNSServerList": ",".join(self.dns_servers)}

    def backend_data(self, own: Peer) -> str:
        return "null"

    def peer(self, subnet: Prefix, public_ip: Address, backend_data: str) -> Peer:
        return Peer(subnet, public_ip, b"")

    def pod_mtu(self, interface_mtu: int) -> int:
        return interface_mtu

    def check_public_ip(self, public_ip: Address, address: Address) -> None:
        if public_ip != address:
            raise SetupError(f"host-gw cannot cross NAT, and {public_ip} is not {address}")
