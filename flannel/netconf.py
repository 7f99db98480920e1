"""net-conf.json: the cluster network and the backend's settings."""

from ipaddress import IPv4Network
from typing import NamedTuple

from cni import text
from cni.config import Field, Prefix
from cni.endpoint import covers
from flannel.errors import SetupError
from flannel.reading import ipv4_subnet, reading

MAX_VNI = 2**24 - 1
_VXLAN_OVERHEAD = 50
_SMALLEST_IPV4_MTU = 68
_WINDOWS_VNIS = range(4096, 65536)
_WINDOWS_PORT = 4789
_SET_IT_EVERYWHERE = 'give every node, Linux too, "VNI": 4096 and "Port": 4789'


class NetConf(NamedTuple):
    network: IPv4Network
    vni: int
    port: int  # Zero leaves it to the Linux kernel, whose default is 8472.
    mtu: int  # The underlay's; zero takes the interface's.
    name: str  # Of the Linux device or the HNS network.
    backend: str = "vxlan"
    dns_servers: tuple[str, ...] = ()  # Of an L2Bridge network.

    @property
    def is_vxlan(self) -> bool:
        return self.backend == "vxlan"

    @property
    def summary(self) -> str:
        return f"VNI {self.vni}" if self.is_vxlan else self.backend

    def is_leasable(self, prefix: Prefix) -> bool:
        """A route to a part of the network is ours; one to all of it is someone else's."""
        return covers(self.network, prefix) and prefix != self.network

    def pod_mtu(self, interface_mtu: int) -> int:
        if not self.is_vxlan:
            return interface_mtu
        if self.mtu > interface_mtu:
            raise SetupError(f"Backend.MTU is {self.mtu}, above the interface's {interface_mtu}")
        return (self.mtu or interface_mtu) - _VXLAN_OVERHEAD


def load(path: str, *, windows: bool) -> NetConf:
    with reading(path), open(path, "rb") as file:
        return parse(Field(text.parse_json(file.read(), path)), windows=windows)


def parse(config: Field, *, windows: bool) -> NetConf:
    backend = config["Backend"]
    backend_type = backend["Type"].text().strip().lower()
    if backend_type not in ("vxlan", "host-gw"):
        written = repr(backend["Type"].value) if backend["Type"] else "unset, which means udp,"
        raise backend["Type"].error(f'{written} is not supported; use "vxlan" or "host-gw"')
    if not config["EnableIPv4"].flag(default=True):
        raise config["EnableIPv4"].error("false is not supported")
    options = (backend["DirectRouting"], backend["GBP"], backend["Learning"])
    for option in (config["EnableIPv6"], *options):
        if option.flag():
            raise option.error("true is not supported")
    network = ipv4_subnet(config["Network"])
    if backend_type == "host-gw":
        listed = backend["DNSServerList"]
        servers = (Field(each, listed.path) for each in listed.text().replace(",", " ").split())
        dns = tuple(str(server.address()) for server in servers)
        return NetConf(network, 0, 0, 0, backend["Name"].text("cbr0"), backend_type, dns)
    if not windows:
        vni = backend["VNI"].number(0, MAX_VNI, default=1)
        if vni > 9_999_999:
            raise backend["VNI"].error(f"flannel.{vni} is too long for an interface's name")
        mtu = backend["MTU"].number(0, 65535)
        if 0 < mtu < _SMALLEST_IPV4_MTU + _VXLAN_OVERHEAD:
            raise backend["MTU"].error(f"{mtu} leaves no room for IPv4 inside VXLAN")
        return NetConf(network, vni, backend["Port"].number(0, 65535), mtu, f"flannel.{vni}")
    vni = backend["VNI"].number(0, MAX_VNI, default=_WINDOWS_VNIS[0])
    if vni not in _WINDOWS_VNIS:
        raise backend["VNI"].error(f"Windows needs 4096 to 65535, not {vni}; {_SET_IT_EVERYWHERE}")
    if (port := backend["Port"].number(0, 65535, default=_WINDOWS_PORT)) != _WINDOWS_PORT:
        raise backend["Port"].error(f"Windows can use only 4789, not {port}; {_SET_IT_EVERYWHERE}")
    return NetConf(network, vni, port, 0, backend["Name"].text(f"flannel.{vni}"))
