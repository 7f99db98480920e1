"""The vxlan backend: a UDP tunnel to each peer."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from cni.config import Address, Field, Prefix
from cni.errors import CniError
from cni.text import parse_json
from flannel.model.faults import BadLease, FaultKind
from flannel.model.mac import parse_mac
from flannel.model.netconf.base import LARGEST_BACKEND_DATA, SMALLEST_MTU, NetConf
from vxlan.peers import Peer

MAX_VNI = 2**24 - 1
_VXLAN_OVERHEAD = {4: 50, 6: 70}
_LONGEST_INTERFACE_NAME = 15
WINDOWS_VNIS = range(4096, 65536)
WINDOWS_PORT = 4789
KERNEL_PORT = 8472
_SET_IT_EVERYWHERE = 'give every node, Linux too, "VNI": 4096 and "Port": 4789'
# As every flanneld writes it. Any other spelling costs five times as much to read.
_USUAL_DATA = re.compile(r'\{"VNI":([1-9][0-9]{0,6}),"VtepMAC":"([0-9a-f:]{17})"\}')


class VtepData(NamedTuple):
    """The vxlan backend's data. A node that is starting may have no MAC; an old one, no VNI."""

    vni: int | None
    mac: bytes | None

    @classmethod
    def parse(cls, backend_data: str) -> "VtepData":
        if usual := _USUAL_DATA.fullmatch(backend_data):
            return cls(int(usual[1]), parse_mac(Field(usual[2], "VtepMAC")))
        written = backend_data.encode(errors="replace")
        data = Field(parse_json(written, "its backend data", LARGEST_BACKEND_DATA))
        vni = data["VNI"].number(0, MAX_VNI) if data["VNI"] else None
        return cls(vni, parse_mac(data["VtepMAC"]) if data["VtepMAC"] else None)

    def render(self) -> str:
        # Compact, with the MAC last: Go's flanneld finds its own by splitting the text.
        data = {"VNI": self.vni, "VtepMAC": (self.mac or b"").hex(":")}
        return json.dumps(data, separators=(",", ":"))


@dataclass(frozen=True)
class Vxlan(NetConf):
    """vxlan's keys in net-conf.json, and its data in leases."""

    backend = "vxlan"
    hns_type = "overlay"
    windows_plugin = "win-overlay"
    endpoint_kind = "overlay"
    windows_port = WINDOWS_PORT

    vni: int
    port: int  # Zero leaves it to the Linux kernel, whose default is 8472.
    mtu: int = 0  # The underlay's; zero takes the interface's.
    direct_routing: bool = False
    gbp: bool = False
    learning: bool = False

    @classmethod
    def read(cls, keys: Field, network: Prefix, *, windows: bool) -> "Vxlan":
        return _read_for_windows(keys, network) if windows else _read_for_linux(keys, network)

    @classmethod
    def keys_of_hns_network(cls, name: str, vni: int | None) -> dict[str, Any]:
        keys: dict[str, Any] = {"VNI": vni or WINDOWS_VNIS[0], "Port": WINDOWS_PORT}
        if name != f"flannel.{keys['VNI']}":
            keys["Name"] = name
        return keys

    def keys(self) -> dict[str, Any]:
        return {
            "VNI": self.vni,
            "Port": self.port,
            "MTU": self.mtu,
            "GBP": self.gbp,
            "DirectRouting": self.direct_routing,
            "Learning": self.learning,
        }

    def backend_data(self, own: Peer) -> str:
        return VtepData(self.vni, own.mac).render()

    def peer(self, subnet: Prefix, public_ip: Address, backend_data: str) -> Peer | None:
        try:
            data = VtepData.parse(backend_data)
        except CniError as error:
            raise BadLease(FaultKind.BAD_BACKEND_DATA, error=str(error)) from error
        if data.vni not in (None, self.vni):
            raise BadLease(FaultKind.OTHER_VNI, theirs=data.vni, ours=self.vni)
        return Peer(subnet, public_ip, data.mac) if data.mac else None

    def pod_mtu(self, interface_mtu: int) -> int:
        """The VTEP has this MTU too."""
        return min(self.mtu or interface_mtu, interface_mtu) - _VXLAN_OVERHEAD[self.network.version]

    def check_mtu(self, interface: str, interface_mtu: int) -> str:
        super().check_mtu(interface, interface_mtu)
        if self.mtu <= interface_mtu:
            return ""
        return (
            f"Backend.MTU is {self.mtu}, above {interface}'s {interface_mtu}; "
            f"this node's pods get the MTU {self.pod_mtu(interface_mtu)}"
        )

    def check_public_ip(self, public_ip: Address, address: Address) -> None:
        """Any will do, since a tunnel can cross NAT."""

    def shared_settings(self) -> dict[str, int]:
        return {"vni": self.vni, "port": self.port or KERNEL_PORT}

    def windows_objection(self) -> str:
        if self.vni >= WINDOWS_VNIS.start and self.port == WINDOWS_PORT:
            return ""
        return f"Windows nodes cannot join VNI {self.vni} on port {self.port}"

    @classmethod
    def published_ids(cls, backend_data: str) -> tuple[int | None, bytes | None]:
        return VtepData.parse(backend_data)

    def linux_devices(self) -> list[str]:
        return [self.name]

    def label(self) -> str:
        return f"VNI {self.vni}"

    def details(self, device_port: int | None) -> str:
        port = (self.port if device_port is None else device_port) or "the kernel's default"
        return f"{self.name}, VNI {self.vni}, port {port}"


def _read_for_linux(backend: Field, network: Prefix) -> Vxlan:
    vni = backend["VNI"].number(0, MAX_VNI, default=1)
    name = f"flannel.{vni}" if network.version == 4 else f"flannel-v6.{vni}"
    if len(name) > _LONGEST_INTERFACE_NAME:
        raise backend["VNI"].error(f"{name} is too long for an interface's name")
    mtu = backend["MTU"].number(0, 65535)
    if 0 < mtu < SMALLEST_MTU[network.version] + _VXLAN_OVERHEAD[network.version]:
        raise backend["MTU"].error(f"{mtu} leaves no room for IPv{network.version} inside VXLAN")
    return Vxlan(
        network,
        name,
        vni,
        backend["Port"].number(0, 65535),
        mtu,
        direct_routing=backend["DirectRouting"].flag(),
        gbp=backend["GBP"].flag(),
        learning=backend["Learning"].flag(),
    )


def _read_for_windows(backend: Field, network: Prefix) -> Vxlan:
    for option in (backend["DirectRouting"], backend["GBP"]):
        if option.flag():
            raise option.error("true is not supported on Windows")
    vni = backend["VNI"].number(0, MAX_VNI, default=WINDOWS_VNIS[0])
    if vni not in WINDOWS_VNIS:
        raise backend["VNI"].error(f"Windows needs 4096 to 65535, not {vni}; {_SET_IT_EVERYWHERE}")
    if (port := backend["Port"].number(0, 65535, default=WINDOWS_PORT)) != WINDOWS_PORT:
        raise backend["Port"].error(f"Windows can use only 4789, not {port}; {_SET_IT_EVERYWHERE}")
    return Vxlan(network, backend["Name"].text(f"flannel.{vni}"), vni, port)
