"""net-conf.json: the cluster network and the backend's settings."""

import logging
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from cni.config import Field, Prefix
from cni.endpoint import covers
from flannel.errors import SetupError
from flannel.inputs.reading import comma_separated, pod_network

log = logging.getLogger(__name__)

MAX_VNI = 2**24 - 1
_VXLAN_OVERHEAD = {4: 50, 6: 70}
_SMALLEST_MTU = {4: 68, 6: 1280}
_LONGEST_INTERFACE_NAME = 15
_MOST_TUNNEL_SOURCES = 1024
WINDOWS_VNIS = range(4096, 65536)
WINDOWS_PORT = 4789
KERNEL_PORT = 8472
_SET_IT_EVERYWHERE = 'give every node, Linux too, "VNI": 4096 and "Port": 4789'


class NetConf(NamedTuple):
    """The settings of one address family."""

    network: Prefix
    vni: int
    port: int  # Zero leaves it to the Linux kernel, whose default is 8472.
    mtu: int  # The underlay's; zero takes the interface's.
    name: str  # Of the Linux device or the HNS network.
    backend: str = "vxlan"
    dns_servers: tuple[str, ...] = ()  # Of an L2Bridge network.
    direct_routing: bool = False
    gbp: bool = False
    learning: bool = False
    prefers_nftables: bool = False  # EnableNFTables.
    tunnel_sources: tuple[Prefix, ...] = ()  # Ranges that may send into the tunnel, beside nodes.

    @property
    def is_vxlan(self) -> bool:
        return self.backend == "vxlan"

    def is_leasable(self, prefix: Prefix) -> bool:
        """Whether it is a part of the network, and so could be a node's subnet."""
        return covers(self.network, prefix) and prefix != self.network

    def pod_mtu(self, interface_mtu: int) -> int:
        """The largest packet of a pod's that fits this family's path. The VTEP has it too."""
        if not self.is_vxlan:
            return interface_mtu
        if self.mtu > interface_mtu:
            raise SetupError(f"Backend.MTU is {self.mtu}, above the interface's {interface_mtu}")
        return (self.mtu or interface_mtu) - _VXLAN_OVERHEAD[self.network.version]


def parse(config: Field, *, windows: bool) -> list[NetConf]:
    """One for each family that is enabled, IPv4 first."""
    backend, networks = config["Backend"], []
    backend_type = backend["Type"].text().strip().lower()
    if backend_type not in ("vxlan", "host-gw"):
        written = (
            f"{backend['Type'].value!r:.100}" if backend["Type"] else "unset, which means udp,"
        )
        raise backend["Type"].error(f'{written} is not supported; use "vxlan" or "host-gw"')
    if config["EnableIPv4"].flag(default=True):
        networks.append(pod_network(config["Network"], 4))
    elif windows or not config["EnableIPv6"].flag():
        reason = "Windows nodes are IPv4" if windows else "EnableIPv6 is not true either"
        raise config["EnableIPv4"].error(f"false cannot work: {reason}")
    if config["EnableIPv6"].flag() and windows:
        log.info("EnableIPv6 is for the Linux nodes; this one is IPv4")
    elif config["EnableIPv6"].flag():
        networks.append(pod_network(config["IPv6Network"], 6))
    read = _host_gw if backend_type == "host-gw" else _windows_vxlan if windows else _linux_vxlan
    nftables = config["EnableNFTables"].flag()
    sources = [each.prefix() for each in config["TunnelSources"].items(_MOST_TUNNEL_SOURCES)]
    return [
        read(backend, network)._replace(
            prefers_nftables=nftables,
            tunnel_sources=tuple(each for each in sources if each.version == network.version),
        )
        for network in networks
    ]


def _host_gw(backend: Field, network: Prefix) -> NetConf:
    dns = tuple(str(server.address()) for server in comma_separated(backend["DNSServerList"]))
    return NetConf(network, 0, 0, 0, backend["Name"].text("cbr0"), "host-gw", dns)


def _linux_vxlan(backend: Field, network: IPv4Network | IPv6Network) -> NetConf:
    vni = backend["VNI"].number(0, MAX_VNI, default=1)
    name = f"flannel.{vni}" if network.version == 4 else f"flannel-v6.{vni}"
    if len(name) > _LONGEST_INTERFACE_NAME:
        raise backend["VNI"].error(f"{name} is too long for an interface's name")
    mtu = backend["MTU"].number(0, 65535)
    if 0 < mtu < _SMALLEST_MTU[network.version] + _VXLAN_OVERHEAD[network.version]:
        raise backend["MTU"].error(f"{mtu} leaves no room for IPv{network.version} inside VXLAN")
    return NetConf(network, vni, backend["Port"].number(0, 65535), mtu, name)._replace(
        direct_routing=backend["DirectRouting"].flag(),
        gbp=backend["GBP"].flag(),
        learning=backend["Learning"].flag(),
    )


def _windows_vxlan(backend: Field, network: Prefix) -> NetConf:
    for option in (backend["DirectRouting"], backend["GBP"]):
        if option.flag():
            raise option.error("true is not supported on Windows")
    vni = backend["VNI"].number(0, MAX_VNI, default=WINDOWS_VNIS[0])
    if vni not in WINDOWS_VNIS:
        raise backend["VNI"].error(f"Windows needs 4096 to 65535, not {vni}; {_SET_IT_EVERYWHERE}")
    if (port := backend["Port"].number(0, 65535, default=WINDOWS_PORT)) != WINDOWS_PORT:
        raise backend["Port"].error(f"Windows can use only 4789, not {port}; {_SET_IT_EVERYWHERE}")
    return NetConf(network, vni, port, 0, backend["Name"].text(f"flannel.{vni}"))
