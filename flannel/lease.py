"""What stores and backends exchange, without knowing of each other."""

import json
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple, Protocol

import netaddr

from cni.config import Field
from cni.errors import CniError
from cni.text import parse_json
from flannel.netconf import MAX_VNI, NetConf
from flannel.underlay import Underlay
from vxlan.peers import Peer


class Lease(NamedTuple):
    """A node's entry as its store has it: whatever is unset or unreadable is None or empty."""

    subnet: IPv4Network | None
    public_ip: IPv4Address | None = None
    backend_type: str = ""
    backend_data: str = ""


class VtepData(NamedTuple):
    """The vxlan backend's data. A node that is starting may have no MAC; an old one, no VNI."""

    vni: int | None
    mac: bytes | None

    @classmethod
    def parse(cls, backend_data: str) -> "VtepData":
        data = Field(parse_json(backend_data.encode(), "its backend data"))
        vni = data["VNI"].number(0, MAX_VNI) if data["VNI"] else None
        return cls(vni, parse_mac(data["VtepMAC"]) if data["VtepMAC"] else None)

    def render(self) -> str:
        # Compact, with the MAC last: Go's flanneld finds its own by splitting the text.
        data = {"VNI": self.vni, "VtepMAC": (self.mac or b"").hex(":")}
        return json.dumps(data, separators=(",", ":"))


def lease_for(peer: Peer, config: NetConf) -> Lease:
    """What a node publishes."""
    data = VtepData(config.vni, peer.mac).render() if config.is_vxlan else "null"
    return Lease(peer.subnet, peer.public_ip, config.backend, data)


def parse_mac(field: Field) -> bytes:
    text = field.text().strip()
    mac = bytes(netaddr.EUI(text).packed) if netaddr.valid_mac(text) else b""
    if not any(mac) or mac[0] & 1:
        raise field.error(f"{text!r:.100} is not a unicast MAC address")
    return mac


def published_mac(lease: Lease) -> bytes | None:
    try:
        return VtepData.parse(lease.backend_data).mac
    except CniError:
        return None


class Update(NamedTuple):
    leases: Mapping[str, Lease | None]  # By node name; None for a node that has gone.
    is_complete: bool = False  # If so, nodes that it leaves out have gone too.


class Store(Protocol):
    is_read_only: bool  # If so, this node must match its lease, since it cannot change it.

    def watch(self) -> Iterator[Update]:
        """A complete listing, then changes, which may be empty, until it fails."""

    def publish(self, lease: Lease) -> None: ...

    def announce_ready(self) -> None: ...


class Backend(Protocol):
    def prepare(
        self, underlay: Underlay, subnet: IPv4Network, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        """Create, adopt or repair this end, with `mac` if it can. Returns its MAC, if any."""

    def sync(self, peers: list[Peer], /) -> int:
        """After `prepare`, make the OS hold exactly these peers. Returns the number of writes."""

    def prepare_for_pods(self, subnet: IPv4Network) -> None:
        """After `prepare`, whatever else must hold before subnet.env lets pods start."""

    def status(self) -> dict[str, Any]:
        """More keys for the status document."""
